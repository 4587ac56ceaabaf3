"""Mods on the Flex variants: their block lists and the cache of those, what they compile, and what they refuse."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.api.attention import problem_of
from attnkern.api.validation import validate_packed
from attnkern.dispatch import with_traced
from attnkern.flex import masks
from attnkern.flex.backend import blocks, inductor, sparsity
from attnkern.flex.backend.blocks import BLOCK, Documents
from attnkern.flex.backend.operands import Operands
from benchmarks.harness.oracles import gradient_oracle, oracle
from tests.flex.test_backend import DEVICE, check, compilations, inputs, traced_only  # noqa: F401
from tests.flex.test_gradients import BOTH, EAGER, leaves, unfused  # noqa: F401

SEQ_Q, SEQ_K = 400, 650
TOKENS = 150 if DEVICE == "cuda" else 20


def document_ids(*lengths):
    return torch.repeat_interleave(torch.tensor(lengths, device=DEVICE))


def operands_of(batch=2, seq_q=SEQ_Q, seq_k=SEQ_K, **options):
    return Operands.of(problem_of(*inputs(batch, seq_q, seq_k, 2, 2, 16, 16), **options))


def kinds_in(lists, columns):
    """0 for a block that is not listed, 1 for a partial and 2 for a full one."""

    def listed(counts, indices):
        in_use = torch.arange(indices.shape[3], device=DEVICE) < counts[..., None]
        assert (indices.diff()[in_use[..., 1:]] > 0).all()
        return ((indices[..., None] == torch.arange(columns, device=DEVICE)) & in_use[..., None]).sum(3)

    return listed(*lists[:2]) + 2 * listed(*lists[2:])


def listed_kinds(operands):
    operands, query_blocks = inductor._following_the_mask(operands, both_ways=True)
    rows, columns = operands.blocks.partial_indices.shape[2:]
    kinds = kinds_in(operands.blocks, columns)
    assert torch.equal(kinds, kinds_in(query_blocks, rows).mT)
    return kinds


def kinds_by_brute_force(seen):
    blocks = [row.split(BLOCK, -1) for row in seen.split(BLOCK, -2)]
    rows = [torch.stack([block.any((-2, -1)).long() + block.all((-2, -1)) for block in row], -1) for row in blocks]
    return torch.stack(rows, -2)


def every_pair(batch=2, seq_q=SEQ_Q, seq_k=SEQ_K):
    return torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in (batch, 2, seq_q, seq_k)), indexing="ij")


def by_sequence_and_head(b, h, q_idx, kv_idx):
    return (q_idx // 140 + kv_idx // 260 + b + 2 * h) % 3 != 1


@pytest.mark.parametrize("window", [(None, None), (200, 0)])
@pytest.mark.parametrize(
    ("mask_mod", "axes"),
    [(masks.causal(), (1, 1)), (masks.natten(26, 25, 5), (1, 1)), (by_sequence_and_head, (2, 2))],
    ids=["causal", "natten", "by_sequence_and_head"],
)
def test_empty_blocks_are_skipped_and_full_ones_marked(mask_mod, axes, window, monkeypatch):
    monkeypatch.setitem(sparsity._PAIRS_AT_A_TIME, DEVICE, 1)
    pairs = every_pair()
    ahead = pairs[3] - pairs[2] - (SEQ_K - SEQ_Q)
    seen = mask_mod(*pairs) & ~oracle.hidden_keys(ahead, False, window)
    kinds = listed_kinds(operands_of(mask_mod=mask_mod, window=window))
    assert kinds.shape[:2] == axes
    assert torch.equal(kinds.expand(2, 2, -1, -1), kinds_by_brute_force(seen))


@pytest.mark.parametrize("block_size", [128, 256, (48, 80)])
def test_a_block_mask_keeps_its_empty_and_full_blocks(block_size):
    block_mask = create_block_mask(by_sequence_and_head, 2, 2, 512, 768, DEVICE, block_size)
    kinds = listed_kinds(operands_of(2, 512, 768, block_mask=block_mask))
    seen = by_sequence_and_head(*every_pair(2, 512, 768))
    if block_size == 256:
        expected = kinds_by_brute_force(seen).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
        expected = (expected.amax((3, 5)) > 0).long() + (expected.amin((3, 5)) == 2)
        assert torch.equal(kinds, expected.repeat_interleave(2, 2).repeat_interleave(2, 3))
    else:
        assert torch.equal(kinds, kinds_by_brute_force(seen))


@pytest.mark.parametrize("max_seqlen", [700, 1])
def test_packed_lists_follow_the_mask_as_far_as_the_longest_length_reaches(max_seqlen):
    q = inputs(1, 830, 830, 2, 2, 16, 16)[0][0]
    offsets = torch.tensor([0, 130, 830], device=DEVICE)
    problem = with_traced(*validate_packed(q, q, q, offsets, offsets, 700, 700, mask_mod=masks.causal())[:2])
    problem = problem._replace(max_seqlen_k=max_seqlen)
    kinds = listed_kinds(Operands.of(problem, Documents.of(problem)))
    seen = masks.document_mask(document_ids(130, 700))(*every_pair(1, 830, 830))
    exact = kinds_by_brute_force(seen[:, :1])
    if max_seqlen == 700:
        assert torch.equal(kinds, exact)
    else:
        assert ((kinds == exact) | (kinds == 1)).all() and not torch.equal(kinds, exact)


@pytest.fixture
def builds(monkeypatch):
    """Starts from an empty cache, and grows by one whenever a mask is evaluated."""
    calls, kinds_of = [], sparsity.kinds_of
    monkeypatch.setattr(blocks, "_entries", type(blocks._entries)())
    monkeypatch.setattr(sparsity, "kinds_of", lambda *given, **named: calls.append(1) or kinds_of(*given, **named))
    return calls


def test_a_repeated_mask_is_evaluated_once_for_each_shape(builds):
    for seq_q in (SEQ_Q, 300, SEQ_Q, 300):
        listed_kinds(operands_of(seq_q=seq_q, mask_mod=masks.causal()))
    assert len(builds) == 2


def test_lists_follow_every_write_to_a_captured_tensor():
    ids = document_ids(SEQ_K)
    mask_mod = masks.document_mask(ids, causal=False)

    def is_exact():
        kinds, exact = listed_kinds(operands_of(mask_mod=mask_mod)), kinds_by_brute_force(mask_mod(*every_pair()))
        assert ((kinds == exact) | (kinds == 1)).all()
        return bool((kinds == exact).all())

    assert is_exact()
    ids.copy_(document_ids(256, SEQ_K - 256))
    assert is_exact()
    # No version counter sees this one.
    ids.data.copy_(document_ids(128, SEQ_K - 128))
    assert is_exact()


def test_the_lists_of_a_mask_are_not_kept_if_they_are_large(builds, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_CACHED_BLOCKS", 3)
    for _ in range(2):
        listed_kinds(operands_of(mask_mod=masks.causal()))
    assert len(builds) == 2


def test_more_mods_than_the_recompile_limit_are_all_compiled_and_kept(traced_only):  # noqa: F811
    with torch._dynamo.config.patch(recompile_limit=2):
        for reach in [0, 1, 2] * 2:
            check("flex_inductor", *inputs(1, 6, 6, 1, 1), mask_mod=masks.sliding_window(reach))
            check(EAGER, *inputs(1, 6, 6, 1, 1), mask_mod=masks.sliding_window(reach))
    # A GPU also compiles the search for each mask's blocks.
    assert len(traced_only) == (6 if DEVICE == "cuda" else 3)


@pytest.mark.slow
def test_new_captured_values_and_sizes_share_one_compilation():
    def run(batch, seq_q, seq_k):
        ids = document_ids(140, 20, max(seq_q, seq_k) - 160).expand(batch, -1)
        bias = torch.randn(batch, 1, seq_k, seq_q, device=DEVICE).mT
        check("flex_inductor", *inputs(batch, seq_q, seq_k), mask_mod=masks.document_mask(ids), bias=bias)

    run(2, 170, 190)
    before = compilations()
    run(3, 161, 130)
    run(2, 130, 180)
    assert compilations() == before


def train(variant, captured, *tensors, **options):
    out = attnkern.attention(*tensors, variant=variant, **options)
    d_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, (*tensors, *captured), d_out)
    with torch.no_grad():
        oracle.check(out, None, *tensors, **options)
    gradient_oracle.check(gradients[:3], *tensors, d_out, **options)
    shares = gradient_oracle.captured_shares(captured, *tensors, d_out, **options)
    for gradient, tensor, share in zip(gradients[3:], captured, shares, strict=True):
        gradient_oracle.check_captured("the gradient", gradient, tensor, [share])


def with_calls_into_pytorch():
    """Mods that no kernel of ours can run. One table is read twice and from its end, and is NaN for hidden pairs."""
    table, gain = torch.randn(6, 9, device=DEVICE, requires_grad=True), torch.ones((), device=DEVICE).requires_grad_()

    def score_mod(score, b, h, q_idx, kv_idx):
        near = table[h, -1 - (q_idx - kv_idx).clamp(0, 8)] * torch.sqrt(q_idx - kv_idx + 0.5) / 8
        return torch.erfinv(0.9 * torch.tanh(score * gain)) + near + table[h, 0] * score

    def mask_mod(b, h, q_idx, kv_idx):
        return (kv_idx <= q_idx) & (torch.lgamma(kv_idx + 1.0) < 2 * TOKENS - 10)

    return [table, gain], {"score_mod": score_mod, "mask_mod": mask_mod}


@pytest.mark.parametrize("variant", BOTH)
def test_operations_that_our_kernels_lack_run_in_both_passes(variant):
    captured, mods = with_calls_into_pytorch()
    bias = torch.randn(TOKENS, TOKENS, device=DEVICE, requires_grad=True)
    train(variant, [*captured, bias], *leaves(2, TOKENS, TOKENS), bias=bias, softcap=5.0, **mods)


def test_they_are_traced_with_the_fused_backward_pass(unfused):  # noqa: F811
    captured, mods = with_calls_into_pytorch()
    train("flex_inductor", captured, *leaves(2, 20, 20), **mods)
    assert any(key[0] is inductor._fused_backward for key in inductor._COMPILED)


@pytest.mark.parametrize("variant", BOTH)
def test_they_run_inside_the_callers_graph(variant):
    (table, _), mods = with_calls_into_pytorch()
    q, k, v = leaves(2, TOKENS, TOKENS)

    def attend(q, k, v):
        return attnkern.attention(q, k, v, variant=variant, **mods)

    results = [run(q, k, v) for run in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*results)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), table) for out in results), atol=1e-2, rtol=1e-3)


def test_what_inductor_cannot_compile_is_named():
    def reasons(tensors):
        return "; ".join(attnkern.explain(*tensors, score_mod=lambda s, *_: torch.lgamma(s))["flex_inductor"])

    assert "lgamma" not in reasons(inputs())
    assert "the derivative of lgamma" in reasons(leaves())


@pytest.mark.parametrize("variant", [EAGER, "flex_inductor"])
def test_a_long_reduction_is_refused(variant):
    rows = torch.randn(300, 65, device=DEVICE)
    with pytest.raises(attnkern.Unsupported, match="single elements"):
        attnkern.attention(*inputs(), score_mod=lambda s, b, h, q, kv: s + (rows[q] * rows[kv]).sum(), variant=variant)


def test_atomic_sums_are_refused_where_determinism_is_asked_for():
    def reasons(bias):
        return "; ".join(attnkern.explain(*leaves(), bias=bias, deterministic=True)["flex_inductor"])

    assert "atomics" not in reasons(torch.zeros(300, device=DEVICE))
    assert "atomics" in reasons(torch.zeros(300, device=DEVICE, requires_grad=True))


@pytest.mark.parametrize("variant", BOTH)
def test_garbage_between_sequences_stays_out_of_a_captured_gradient(variant):
    offsets = torch.tensor([2, 20, 45], device=DEVICE)
    bias = torch.randn(25, 25, device=DEVICE, requires_grad=True)

    def gradient(filling):
        q, k, v = (tensor[0] for tensor in inputs(1, 50, 50))
        for tensor in (q, k, v):
            tensor[:2] = tensor[45:] = filling
        out = attnkern.varlen_attention(q, k, v, offsets, offsets, 25, 25, bias=bias, variant=variant)
        return torch.autograd.grad(out, bias, torch.ones_like(out))

    torch.testing.assert_close(gradient(math.nan), gradient(0.0))


def test_lists_that_are_not_kept_compile_nothing_new(traced_only, monkeypatch):  # noqa: F811
    """As while a CUDA graph is captured, when nothing may be compiled."""
    mask_mod = masks.document_mask(document_ids(2, 4))
    check("flex_inductor", *inputs(1, 6, 6, 1, 1), mask_mod=mask_mod)
    before = len(traced_only)
    monkeypatch.setattr("attnkern.flex.backend.blocks.place_of", lambda device: None)
    check("flex_inductor", *inputs(1, 6, 6, 1, 1), mask_mod=mask_mod)
    assert len(traced_only) == before
