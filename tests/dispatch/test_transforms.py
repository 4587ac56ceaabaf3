"""`vmap`, `grad` and second derivatives, against the same transform of plain PyTorch in float64."""

from functools import partial

import pytest
import torch
from torch.func import grad, jacrev, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
from attnkern.dispatch import backends
from attnkern.triton.backend import TritonBackend
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw

SAMPLES, Q, KV = 3, (2, 6, 4, 16), (2, 9, 2, 16)
OFFSETS = torch.tensor([0, 2, 9], device=DEVICE)
DISTANCES = (torch.arange(9, device=DEVICE) - torch.arange(6, device=DEVICE)[:, None] - 3).abs()


def _with_table(q, k, v, table, **options):
    return attnkern.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[b, h, j], **options)


def _with_blocks(q, k, v, sinks, **options):
    blocks = create_block_mask(lambda b, h, i, j: j <= i + h, None, 4, 6, 9, DEVICE, BLOCK_SIZE=2)
    return attnkern.attention(q, k, v, sinks=sinks, block_mask=blocks, **options)


def _by_head(q):
    rows, keys, heads = (torch.arange(size, device=DEVICE) for size in (6, 9, 4))
    return torch.where(keys <= rows[:, None] + heads[:, None, None], 0, -torch.inf).to(q.dtype)


# The shapes of the inputs, our function, and its plain twin.
CALLS = {
    "causal": ((Q, KV, KV), partial(attnkern.attention, causal=True), partial(plain.attention, causal=True)),
    "bias": (
        (Q, KV, KV, (4, 6, 9)),
        lambda q, k, v, bias, **options: attnkern.attention(q, k, v, bias=bias, **options),
        lambda q, k, v, bias: plain.attention(q, k, v, bias=bias),
    ),
    "table": ((Q, KV, KV, (2, 4, 9)), _with_table, lambda q, k, v, x: plain.attention(q, k, v, bias=x[:, :, None])),
    "slopes": (
        (Q, KV, KV, (4,)),
        lambda q, k, v, slopes, **options: attnkern.attention(q, k, v, alibi_slopes=slopes / 8, **options),
        lambda q, k, v, slopes: plain.attention(q, k, v, bias=-slopes[:, None, None] / 8 * DISTANCES),
    ),
    "sinks and blocks": (
        (Q, KV, KV, (4,)),
        _with_blocks,
        lambda q, k, v, sinks: plain.attention(q, k, v, sinks=sinks, bias=_by_head(q)),
    ),
    "packed": (
        ((9, 4, 16), KV[1:], KV[1:]),
        lambda q, k, v, **options: attnkern.varlen_attention(q, k, v, OFFSETS, OFFSETS, 7, 7, causal=True, **options),
        partial(plain.packed_attention, offsets=OFFSETS, causal=True),
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)
each_variant = pytest.mark.parametrize("variant", ["triton", "torch"])


def _compare(transform, name, variant, tensors):
    _, ours, exact = CALLS[name]
    actual = transform(partial(ours, variant=variant))(*tensors)
    assert_as_float64(actual, transform(exact)(*(x.double() for x in tensors)))


def _gradients(function, count):
    return grad(lambda *tensors: function(*tensors).sin().sum(), tuple(range(count)))


@each_variant
@each_call
def test_per_sample_gradients_of_shared_inputs(variant, name):
    first, *rest = CALLS[name][0]
    in_dims = (1, *[None] * len(rest))
    tensors = draw((first[0], SAMPLES, *first[1:]), *rest)
    _compare(lambda function: vmap(_gradients(function, len(tensors)), in_dims), name, variant, tensors)


@each_variant
@each_call
def test_gradients_through_vmap(variant, name):
    tensors = draw(*((SAMPLES, *shape) for shape in CALLS[name][0]))
    _compare(lambda function: partial(plain.both_passes, vmap(function)), name, variant, tensors)


def test_nested_maps_are_one_launch_of_the_default_kernel(monkeypatch):
    batches, forward = [], TritonBackend.forward
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    monkeypatch.setattr(TritonBackend, "forward", lambda self, p: batches.append(p.batch) or forward(self, p))
    # So few queries would go to split_kv, were the need for gradients not seen.
    _compare(lambda f: _gradients(vmap(vmap(f)), 3), "causal", None, draw((2, 3, *Q), (2, 3, *KV), (2, 3, *KV)))
    assert batches == [12]


def test_the_jacobian_of_the_lse():
    def lse(attend, q, k):
        return attend(q, k, k, return_lse=True)[1]

    q, k = draw((1, 3, 2, 16), (1, 4, 1, 16))
    actual = jacrev(partial(lse, partial(attnkern.attention, variant="triton")), (0, 1))(q, k)
    assert_as_float64(actual, jacrev(partial(lse, plain.attention), (0, 1))(q.double(), k.double()))


def test_each_sample_has_its_own_offsets_or_cache():
    q, offsets = draw((2, 9, 2, 16))[0], torch.tensor([[0, 2, 9], [0, 5, 9]], device=DEVICE)
    out = vmap(lambda q, cu: attnkern.varlen_attention(q, q, q, cu, cu, 9, 9))(q, offsets)
    exact = [plain.packed_attention(*[x.double()] * 3, cu) for x, cu in zip(q, offsets, strict=True)]
    assert_as_float64(out, torch.stack(exact))
    out = vmap(lambda x, n: attnkern.kvcache_attention(x[None, :1], x[None], x[None], n))(q, offsets[:, 1:2])
    assert_as_float64(out[1], plain.attention(q[1:, :1].double(), *[q[1:, :5].double()] * 2))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap_in_both_passes(randomness):
    q, k, v = draw(Q, KV, KV)

    def loss(v):
        return attnkern.attention(q, k, v, dropout_p=0.5).sum()

    d_v, losses = vmap(torch.func.grad_and_value(loss), randomness=randomness)(v.expand(2, *KV))
    assert bool(losses[0] == losses[1]) == (randomness == "same")
    # The loss is linear in v.
    assert_as_float64((d_v.double() * v).sum((1, 2, 3, 4)), losses)


def test_the_sdpa_adapter_with_a_mask_for_each_sample():
    def per_sample(attend, q, keep):
        return vmap(grad(lambda q, keep: attend(q, q, q, keep).sin().sum()))(q, keep)

    (q,), keep = (
        draw((3, 2, 6, 16)),
        torch.arange(6, device=DEVICE) < torch.tensor([[[2]], [[6]], [[4]]], device=DEVICE),
    )
    exact = per_sample(torch.nn.functional.scaled_dot_product_attention, q.double(), keep)
    assert_as_float64(per_sample(scaled_dot_product_attention, q, keep), exact)


def test_a_compiled_transform_runs_eagerly():
    def compiled(function):
        return torch.compile(vmap(_gradients(function, 3)), backend="aot_eager")

    _, ours, exact = CALLS["causal"]
    tensors = draw((2, *Q), (2, *KV), (2, *KV))
    assert_as_float64(compiled(ours)(*tensors), vmap(_gradients(exact, 3))(*(x.double() for x in tensors)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": torch.empty(Q, device=DEVICE)}, "cannot write out"),
        ({"score_mod": lambda score, b, h, q_idx, kv_idx: torch.special.i0(score)}, "cannot be lowered"),
    ],
)
def test_what_a_transform_cannot_do_is_refused(options, message):
    with pytest.raises(attnkern.Unsupported, match=message):
        vmap(partial(attnkern.attention, **options))(*draw((2, *Q), (2, *KV), (2, *KV)))


def _penalty_by_autograd(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    first = torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().mean() for x in first), leaves)


def _penalty_by_func(function, *tensors):
    first = _gradients(function, len(tensors))
    return grad(lambda *each: sum(x.square().mean() for x in first(*each)), tuple(range(len(tensors))))(*tensors)


@pytest.mark.parametrize(("variant", "penalty"), [("triton", _penalty_by_autograd), ("torch", _penalty_by_func)])
@each_call
def test_a_second_derivative(variant, penalty, name):
    _compare(lambda function: partial(penalty, function), name, variant, draw(*CALLS[name][0]))


def test_a_second_derivative_through_the_sdpa_adapter():
    tensors, options = draw((2, 4, 6, 16), (2, 2, 9, 16), (2, 2, 9, 16)), {"is_causal": True, "enable_gqa": True}
    with sdpa_kernel(SDPBackend.MATH):
        pytorch = partial(torch.nn.functional.scaled_dot_product_attention, **options)
        exact = _penalty_by_autograd(pytorch, *(x.double() for x in tensors))
    assert_as_float64(_penalty_by_autograd(partial(scaled_dot_product_attention, **options), *tensors), exact)


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_a_second_derivative_with_every_option_matches_finite_differences(is_packed):
    q, k, v, sinks, slopes = draw((1, 7, 2, 3), (1, 5, 1, 3), (1, 5, 1, 2), (2,), (2,), dtype=torch.float64)
    # Some queries see no key, and some tokens lie outside every sequence.
    packing = [*(torch.tensor(x, device=DEVICE) for x in ([0, 4, 6], [1, 2, 5])), 4, 3]
    options = {"window": (2, 0), "softcap": 2.0, "alibi_slopes": slopes, "dropout_p": 0.25}

    def attend(q, k, v, sinks=None):
        torch.manual_seed(0)
        if is_packed:
            return attnkern.varlen_attention(q[0], k[0], v[0], *packing, sinks=sinks, **options)
        return attnkern.attention(q, k, v, sinks=sinks, **options)

    for count in (3, 4):
        leaves = [x.requires_grad_() for x in (q, k, v, sinks)[:count]]
        assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)
