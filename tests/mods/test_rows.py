"""Mods that reduce short rows of captured tensors: their Programs, and the loops that kernels make of those."""

from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern.api.attention import problem_of
from attnkern.mods.ir.program import evaluate
from attnkern.triton.codegen.loops import has_loop, rolled
from tests.support import plain
from tests.support.cases import each_variant
from tests.support.machine import DEVICE, ON_GPU
from tests.support.mods import ONE_KERNEL, Modded, Mods, check_modded
from tests.support.serving import Cached
from tests.support.training import Packed, Step, each_of

LENGTH = 6
A, B, WEIGHTS = plain.draw((LENGTH, 12), (2, LENGTH, 12), (12,))
HALF_A, POINTS, COLUMNS, SHORT = A.bfloat16(), (3 * A).int(), A.T.contiguous(), A[:, :1]

# Each gives a number from the score and the indices. `True` says that a kernel runs it as a loop.
EXPRESSIONS = {
    "dot": (lambda s, h, q, k: s + torch.dot(A[q], B[h, k]), True),
    "matmul": (lambda s, h, q, k: A[q] @ B[h][k] + s + WEIGHTS.inner(A[k]), True),
    "rounded once": (lambda s, h, q, k: HALF_A[q].dot(HALF_A[k]), True),
    "a row keeps its dtype": (lambda s, h, q, k: (HALF_A[q] * s.round()).float().sum(), True),
    "distance": (lambda s, h, q, k: s * ((A[q] - A[k]).square() * WEIGHTS.abs()).sum(-1).add(1).sqrt(), True),
    "variance": (lambda s, h, q, k: (A[q] * s - (A[q] * s).mean(0, keepdim=True)).square().mean(), True),
    "columns": (lambda s, h, q, k: COLUMNS[:, q].dot(A[k].to(s.dtype)), True),
    "sums of sums": (lambda s, h, q, k: (A[q] + A[k] + s).sum(), True),
    "integers": (lambda s, h, q, k: (POINTS[q] + 1 - POINTS[k][1]).abs().sum(), True),
    "member": (lambda s, h, q, k: (POINTS[q] == k.unsqueeze(-1)).any(dim=-1), True),
    "all": (lambda s, h, q, k: (POINTS[q] <= k[None]).all(), True),
    "count": (lambda s, h, q, k: torch.where(A[q] > 0, A[k] > s, False).sum(), True),
    "slice": (lambda s, h, q, k: (A[q] * A[k])[2:].sum() + (A[q] + s)[-1], True),
    "stepped slice": (lambda s, h, q, k: (A[q] * A[k])[::2].sum(), False),
    "one element": (lambda s, h, q, k: SHORT[q].dot(SHORT[k]), False),
}


def _traced(score_mod):
    q = torch.empty(1, LENGTH, 2, 16, device=DEVICE)
    return problem_of(q, q, q, score_mod=score_mod).mods


def _by_pair(expression, scores):
    """PyTorch's own result, with real tensors for each pair."""
    indices = torch.cartesian_prod(*(torch.arange(n, dtype=torch.int32, device=DEVICE) for n in scores.shape))
    return torch.stack([expression(scores[h, q, k], h, q, k).float() for h, q, k in indices]).view_as(scores)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_program_gives_what_pytorch_does(name):
    expression, is_loop = EXPRESSIONS[name]
    mods = _traced(lambda s, b, h, q, k: expression(s, h, q, k))
    assert mods.opaque is None and has_loop(rolled(mods.score)) == is_loop
    (scores,) = plain.draw((2, LENGTH, LENGTH))
    indices = torch.meshgrid(*(torch.arange(n, dtype=torch.int32, device=DEVICE) for n in scores.shape), indexing="ij")
    inputs = dict(zip(("score", "h", "q_idx", "kv_idx"), (scores, *indices), strict=True))
    torch.testing.assert_close(evaluate(mods.score, mods.tensors, inputs)[0], _by_pair(expression, scores))


def test_a_kernel_runs_every_kind_of_loop():
    def total(s, h, q, k):
        return sum(expression(s, h, q, k).float() for name, (expression, _) in EXPRESSIONS.items()) / 16

    q, k = plain.draw(*[(1, LENGTH, 2, 16)] * 2)
    _, lse = attnkern.attention(
        q, k, k, score_mod=lambda s, b, *indices: total(s, *indices), return_lse=True, variant="triton"
    )
    scores = torch.einsum("qhd,khd->hqk", q[0], k[0]) / 4
    torch.testing.assert_close(lse[0], _by_pair(total, scores).logsumexp(2))


def test_only_the_length_of_a_row_makes_a_new_program():
    def program(*shape):
        rows = torch.zeros(shape, device=DEVICE)
        mods = _traced(lambda s, b, h, q, k: s + rows[q].dot(rows[k]))
        return mods.score or mods.opaque.reason

    assert program(LENGTH, 64) == program(100, 64) != program(LENGTH, 63)
    assert "a row of more than 64 elements" in program(LENGTH, 65)


@pytest.mark.parametrize(
    "expression",
    [
        lambda q, k: A[q].dot(HALF_A[k]),
        lambda q, k: (A[q] + SHORT[:, 0]).sum(),
        lambda q, k: A[q].sum(1),
        lambda q, k: A[q] + k,
    ],
)
def test_what_pytorch_refuses_is_refused(expression):
    with pytest.raises(ValueError, match="score_mod"):
        _traced(lambda s, b, h, q, k: s + expression(q, k))


def test_a_compiled_call_follows_the_length_of_a_row():
    def attend(q, rows):
        return attnkern.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + rows[i].dot(rows[j]), variant="triton")

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 7):
        q, rows = plain.draw((1, LENGTH, 2, 16), (LENGTH, length))
        exact = plain.attention(*[q.double()] * 3, bias=rows.double() @ rows.double().T)
        plain.assert_as_float64(compiled(q, rows), exact)


def rotary(extent):
    """A second product, as in MLA, whose keys the heads share. Its factor depends on the product itself."""
    length = 64 if ON_GPU else 10
    queries = (extent.normal(extent.sequences, extent.heads, extent.positions, length) / length).requires_grad_()
    keys = extent.normal(extent.sequences, extent.positions, length).requires_grad_()

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + torch.sin((queries[b, h, q_idx] * keys[b, kv_idx]).sum(-1))

    return Mods({"score_mod": score_mod}, {"queries": queries, "keys": keys})


def chosen_blocks(extent):
    chosen = extent.integers(0, extent.positions // 4 + 1, extent.heads, extent.positions // 16 + 1, 10)
    return Mods(
        {"mask_mod": lambda b, h, q_idx, kv_idx: (chosen[h, q_idx // 16] == (kv_idx // 8)[..., None]).any(-1)}, {}
    )


STEP = Step(150, 150, dim=128) if ON_GPU else Step(20, 40)


@each_of(
    ([Modded(STEP, rotary, chosen_blocks)], (*ONE_KERNEL, *(() if ON_GPU else ("flex_eager",)))),
    ([Modded(replace(Packed((30, 9), causal=True), deterministic=True), rotary)], ONE_KERNEL[:1]),
)
def test_both_passes(variant, case):
    check_modded(variant, case)


@each_variant([Modded(Cached(2, (70, 9)), rotary, chosen_blocks)], ("split_kv",))
def test_a_cache(variant, case):
    check_modded(variant, case)
