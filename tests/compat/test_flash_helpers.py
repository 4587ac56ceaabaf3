"""The padding and rotary helpers that models import from flash_attn."""

from functools import partial

import pytest
import torch

from attnkern.compat.flash import padding, rotary_layers
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, both_passes, draw

either_pairing = pytest.mark.parametrize("interleaved", [False, True])


def _tensor(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def test_padding_undoes_unpadding_in_both_passes():
    (x,), mask = draw((3, 4, 2, 5)), _tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    tokens, indices, offsets, longest, used = padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()]) and offsets.dtype == used.dtype == torch.int32
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    actual = both_passes(lambda x: padding.pad_input(padding.unpad_input(x, mask)[0], indices, 3, 4), x)
    torch.testing.assert_close(actual, both_passes(lambda x: x * mask[..., None, None], x), rtol=0, atol=0)


def test_unused_tokens_get_slots():
    _, indices, offsets, _, used = padding.unpad_input(
        *draw((1, 4, 2)), _tensor([[1, 0, 0, 0]]), _tensor([[0, 1, 0, 0]])
    )
    assert (indices.tolist(), offsets.tolist(), used.tolist()) == ([0, 1], [0, 2], [1])


def test_concatenated_samples():
    lengths = _tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(*draw((2, 4, 3)), lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"attention_mask has shape \(1, 3\)"):
        padding.unpad_input(*draw((1, 4, 2)), _tensor([[1, 1, 1]]))


def _turned(x, factors, interleaved):
    """By complex numbers. `factors` is `[..., seq, pairs]`."""
    pairs = factors.shape[-1]
    first = torch.arange(0, 2 * pairs, 2) if interleaved else torch.arange(pairs)
    second = first + (1 if interleaved else pairs)
    turned, out = torch.complex(x[..., first], x[..., second]) * factors[..., None, :], x.clone()
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@either_pairing
@pytest.mark.parametrize("form", ["number", "tensor", "packed", "in place", "torch"])
def test_apply_rotary_emb(form, interleaved):
    x, cos, sin = draw((2, 5, 3, 16), (9, 6), (9, 6))
    starts = _tensor([3, 1] if form in ("tensor", "packed") else [2, 2])
    apply = partial(rotary_layers.apply_rotary_emb, cos=cos, sin=sin, interleaved=interleaved)
    ours = {
        "number": partial(apply, seqlen_offsets=2),
        "tensor": partial(apply, seqlen_offsets=starts),
        "packed": lambda x: apply(x.flatten(0, 1), seqlen_offsets=starts, cu_seqlens=_tensor([0, 5, 10])).view_as(x),
        "in place": lambda x: (apply(copy := x.clone(), inplace=True, seqlen_offsets=2), copy)[1],
        "torch": lambda x: rotary_layers.apply_rotary_emb_torch(x, cos[2:7], sin[2:7], interleaved),
    }[form]
    factors = torch.complex(cos.double(), sin.double())[starts[:, None] + torch.arange(5, device=DEVICE)]
    exact = both_passes(lambda x: _turned(x, factors, interleaved), x, dtype=torch.float64)
    assert_as_float64(both_passes(ours, x), exact)


def test_the_conjugate_turns_back_in_place():
    x, angles = draw((2, 5, 3, 16), (5, 8))
    turned = rotary_layers.apply_rotary(x, angles.cos(), angles.sin())
    assert rotary_layers.apply_rotary(turned, angles.cos(), angles.sin(), inplace=True, conjugate=True) is turned
    assert_as_float64(turned, x)


@either_pairing
@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_module(form, scale_base, interleaved):
    module = rotary_layers.RotaryEmbedding(8, 100, interleaved, scale_base, DEVICE)
    positions = torch.arange(2, 7, dtype=torch.float64, device=DEVICE)[:, None]
    fractions = torch.arange(4, dtype=torch.float64, device=DEVICE) / 4
    unit = (1j * positions / 100**fractions).exp()
    decay = 1 if scale_base is None else ((fractions + 0.4) / 1.4) ** ((positions - 3) / scale_base)

    def ours(x):
        if form == "q and kv":
            q, kv = module(x[:, :, 0].clone(), x[:, :, 1:].clone(), seqlen_offset=2)
            return torch.cat((q[:, :, None], kv), 2)
        if form == "grouped":
            return module(x.flatten(2, 3).clone(), seqlen_offset=2, num_heads_q=2).view_as(x)
        return module(x.clone(), seqlen_offset=2)

    def exact(x):
        q, k, v = x.unbind(2)
        return torch.stack((_turned(q, unit * decay, interleaved), _turned(k, unit / decay, interleaved), v), 2)

    (x,) = draw((2, 5, 3, 2, 12))
    assert_as_float64(both_passes(ours, x), both_passes(exact, x, dtype=torch.float64))
