"""What `FlopCounterMode` counts for an op. As for PyTorch's own attention, masks and windows take nothing off."""

from collections.abc import Callable
from typing import Any, Literal

from torch.utils.flop_counter import register_flop_formula

from attnkern.problem import Problem
from attnkern.semantics.offsets import has_values, requests_of, spans_of


def register(
    op: Any, problem_of: Callable[[tuple[Any, ...]], Problem], pass_: Literal["forward", "backward", "jvp"]
) -> None:
    """`problem_of` takes the op's arguments."""

    @register_flop_formula(op.overloadpacket, get_raw=True)
    def count(*arguments: Any, out_val: Any) -> int:
        problem = problem_of(arguments)
        # The backward pass computes the scores again, and two gradients for each of the two products.
        terms = 3 * problem.dim + 2 * problem.dim_v if pass_ == "backward" else problem.score_dim + problem.dim_v
        if pass_ == "jvp":
            # The op starts with the tangents of q, k and v. Each takes a product, and so does that of the weights.
            t_q, t_k, t_v = (tangent is not None for tangent in arguments[:3])
            terms += (t_q + t_k) * problem.dim + (1 + t_v) * problem.dim_v
        return 2 * problem.heads * terms * _chosen_pairs(problem)


def _chosen_pairs(problem: Problem) -> int:
    if problem.mods is None or (grid := problem.mods.grid) is None or not grid.chosen:
        return _pairs(problem)
    return min(_pairs(problem), problem.batch * problem.seq_q * grid.chosen * grid.keys)


def _pairs(problem: Problem) -> int:
    """Of a query and a key. It waits for the lengths. Where a tracer hides them, it takes their bounds."""
    if problem.key_indices is not None:
        return problem.batch * problem.seq_q * problem.chosen_keys
    if problem.cache_seqlens is not None and has_values(problem.cache_seqlens):
        requests = requests_of(problem)
        return int((requests.length_q * requests.end_key).sum())
    if problem.cu_seqlens_k is None:
        return problem.batch * problem.seq_q * problem.seq_k
    if has_values(problem.cu_seqlens_k):
        spans = spans_of(problem)
        return int((spans.length_q * spans.length_k).sum())
    return problem.seq_q * problem.max_seqlen_k
