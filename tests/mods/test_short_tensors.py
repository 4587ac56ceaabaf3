"""A packed sequence or a request that is too long for a mod's tensor raises, or gets NaN where lengths are not read."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attnkern import kvcache_attention, varlen_attention
from attnkern.flex import masks
from benchmarks.harness.oracles import oracle
from tests.support.machine import DEVICE, ON_GPU

COVERED, LENGTHS = 16, (10, 30, 16)
STARTS = (0, 10, 40, 56)
KERNELS = ["torch", "triton", *["hopper"] * ON_GPU]


def _options(kind, size=COVERED, device=DEVICE):
    table = torch.linspace(-1, 1, size, device=device)
    return {
        "ids": {"mask_mod": masks.document_mask(torch.arange(size, device=device) // 8)},
        "by key": {"score_mod": lambda score, b, h, q_idx, kv_idx: score + table[kv_idx]},
        "bias": {"bias": table[:, None] * table},
    }[kind]


def _inputs(*shape, device=DEVICE):
    torch.manual_seed(0)
    return torch.randn(3, *shape, 2, 16, device=device).half().unbind()


def _int32(numbers, device=DEVICE):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


@pytest.fixture
def lengths_unread(monkeypatch):
    monkeypatch.setattr("attnkern.semantics.offsets.has_values", lambda tensor: False)


@pytest.mark.parametrize("kind", ["ids", "by key"])
def test_it_raises_where_the_lengths_can_be_read(kind):
    options, offsets = _options(kind, device="cpu"), _int32(STARTS, "cpu")
    with pytest.raises(ValueError, match="expected a size of at least 30"):
        varlen_attention(*_inputs(56, device="cpu"), offsets, offsets, 56, 56, **options)
    q, k, v = _inputs(3, 40, device="cpu")
    with pytest.raises(ValueError, match="expected a size of at least 30"):
        kvcache_attention(q[:, :1], k, v, _int32(LENGTHS, "cpu"), **options)
    assert kvcache_attention(q[:, :1], k, v, _int32((10, 0, 16), "cpu"), **options).isfinite().all()


def _check_packed(out, q, k, v, kind):
    assert out[10:40].isnan().all()
    for rows in (slice(0, 10), slice(40, 56)):
        options = _options("ids" if kind == "block_mask" else kind)
        if kind == "bias":
            options["bias"] = options["bias"][: rows.stop - rows.start, : rows.stop - rows.start]
        oracle.check(out[None, rows].detach(), None, *(x[None, rows].detach() for x in (q, k, v)), **options)


@pytest.mark.usefixtures("lengths_unread")
@pytest.mark.parametrize("kind", ["ids", "by key", "bias"])
@pytest.mark.parametrize("variant", [*KERNELS, "flex_eager"])
def test_only_the_long_packed_sequence_gets_nan_in_both_passes(variant, kind):
    q, k, v = (x.requires_grad_() for x in _inputs(56))
    offsets, most = _int32(STARTS), COVERED if kind == "bias" else 30
    out = varlen_attention(q, k, v, offsets, offsets, most, most, variant=variant, **_options(kind))
    _check_packed(out, q, k, v, kind)
    for gradient in torch.autograd.grad(out, (q, k, v), torch.ones_like(out)):
        assert gradient[10:40].isnan().all() and gradient[:10].isfinite().all() and gradient[40:].isfinite().all()


@pytest.mark.usefixtures("lengths_unread")
@pytest.mark.parametrize("variant", KERNELS)
def test_a_sequence_that_outgrows_its_block_mask_gets_nan(variant):
    (q, k, v), offsets = _inputs(56), _int32(STARTS)
    mask = create_block_mask(lambda b, h, i, j: (i // 8 == j // 8) & (j <= i), 1, 1, COVERED, COVERED, DEVICE, 8)
    out = varlen_attention(q, k, v, offsets, offsets, COVERED, COVERED, block_mask=mask, variant=variant)
    _check_packed(out, q, k, v, "block_mask")


@pytest.mark.usefixtures("lengths_unread")
def test_the_block_lists_of_an_invalid_sequence_do_not_serve_it_once_it_is_covered():
    (q, k, v), offsets = _inputs(56), _int32(STARTS)
    for size in (COVERED, 30):
        options = _options("ids", 30) | _options("by key", size)
        out = varlen_attention(q, k, v, offsets, offsets, 30, 30, variant="triton", **options)
    oracle.check(out[None, 10:40], None, *(x[None, 10:40] for x in (q, k, v)), **options)


@pytest.mark.usefixtures("lengths_unread")
@pytest.mark.parametrize("kind", ["ids", "by key"])
@pytest.mark.parametrize("variant", [*KERNELS, "split_kv"])
def test_only_the_long_request_gets_nan(variant, kind):
    q, k, v = _inputs(3, 40)
    out, covered = (
        kvcache_attention(q[:, :2], k, v, _int32(LENGTHS), variant=variant, num_splits=2, **options)
        for options in (_options(kind), _options(kind, 30))
    )
    assert out[1].isnan().all() and out[::2].isfinite().all() and covered.isfinite().all()
    assert kind != "ids" or torch.equal(out[::2], covered[::2])


@pytest.mark.usefixtures("lengths_unread")
@pytest.mark.parametrize("variant", [*KERNELS, "split_kv"])
def test_a_request_with_more_queries_than_its_bias_has_rows_gets_nan(variant):
    (q, _, _), (_, k, v) = _inputs(56), _inputs(3, 40)
    options = {"cu_seqlens_q": _int32(STARTS), "max_seqlen_q": COVERED, "bias": torch.ones(COVERED, 40, device=DEVICE)}
    out = kvcache_attention(q, k, v, _int32((40, 40, 40)), variant=variant, **options)
    assert out[10:40].isnan().all() and out[:10].isfinite().all() and out[40:].isfinite().all()
