"""Checks of what tensors hold, where that can be read without waiting for a GPU."""

from torch import Tensor

from attnkern.dispatch import is_sharded
from attnkern.problem import Problem
from attnkern.semantics.key_indices import check_distinct
from attnkern.semantics.offsets import may_read, requests_of


def check_values(problem: Problem) -> None:
    """Does nothing where it would have to wait for a GPU unasked, or where a tracer or vmap hides the values."""
    _check_lengths_and_descales(problem)
    # Each rank checks its own part of a DTensor.
    if problem.key_indices is not None and not is_sharded(problem.q):
        check_distinct(problem)


def _check_lengths_and_descales(problem: Problem) -> None:
    if problem.cu_seqlens_q is None and problem.cache_seqlens is None and problem.k.itemsize > 1:
        return
    descales = {"q_descale": problem.q_descale, "k_descale": problem.k_descale, "v_descale": problem.v_descale}
    given = [t for t in (problem.cu_seqlens_q, problem.cache_seqlens, *descales.values()) if t is not None]
    if not (given and may_read(given[0])):
        return
    for name, descale in descales.items():
        if descale is not None and (bad := descale[~(descale.isfinite() & (descale >= 0))]).numel():
            raise ValueError(f"{name} holds {bad[0]}; expected finite numbers that are at least 0")
    if problem.cu_seqlens_q is not None:
        check_side("q", problem.cu_seqlens_q, problem.seq_q, problem.max_seqlen_q)
    if problem.cu_seqlens_k is not None:
        check_side("k", problem.cu_seqlens_k, problem.seq_k, problem.max_seqlen_k)
    if problem.cache_seqlens is not None:
        _check_cache(problem, problem.cache_seqlens)


def check_side(side: str, offsets: Tensor, tokens: int, most: int) -> None:
    offsets = offsets.cpu()
    name, lengths = f"cu_seqlens_{side}", offsets.diff()
    if (at := _first((offsets < 0) | (offsets > tokens))) is not None:
        raise ValueError(f"{name} has {offsets[at]} at index {at}; expected 0 to {tokens}, the tokens in {side}")
    if (at := _first(lengths < 0)) is not None:
        raise ValueError(f"{name} falls from {offsets[at]} to {offsets[at + 1]} at index {at + 1}; expected it to rise")
    if (at := _first(lengths > most)) is not None:
        raise ValueError(f"max_seqlen_{side} is {most}; expected at least {lengths[at]}, the length of sequence {at}")


def _check_cache(problem: Problem, cached: Tensor) -> None:
    if problem.cache_leftpad is not None and (at := _first(problem.cache_leftpad < 0)) is not None:
        raise ValueError(f"cache_leftpad has {problem.cache_leftpad[at]} at index {at}; expected at least 0")
    requests = requests_of(problem)
    if (at := _first(~requests.fits)) is not None:
        raise ValueError(
            f"cache_seqlens has {cached[at]} at index {at}; expected 0 to {problem.seq_k - requests.new[at]}: the "
            f"{'cache' if problem.page_table is None else 'page_table'} holds {problem.seq_k} tokens a request, "
            f"and {requests.new[at]} are new"
        )
    if problem.page_table is not None and (bad := requests.bad_pages(problem).nonzero()).numel():
        request, page = bad[0].tolist()
        raise ValueError(
            f"page_table has {problem.page_table[request, page]} at index ({request}, {page}); "
            f"expected 0 to {problem.k.shape[0] - 1}, the pages of the cache"
        )


def _first(flags: Tensor) -> int | None:
    return int(flags.nonzero()[0]) if flags.any() else None
