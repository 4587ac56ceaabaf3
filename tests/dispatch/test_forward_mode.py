"""`jvp` and dual tensors, alone and with other transforms, against plain PyTorch in float64."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
from attnkern.dispatch import backends
from attnkern.reference import tiles, unfused
from attnkern.triton.backend import TritonBackend
from tests.dispatch.test_transforms import CALLS, KV, OFFSETS, SAMPLES, Q, _compare, each_call, each_variant
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw
from tests.support.training import UNCOMPILED


def _directions(tensors):
    return tuple(x.to(like.dtype) for x, like in zip(draw(*(x.shape for x in tensors), seed=2), tensors, strict=True))


def _by_func(function, *tensors):
    return jvp(function, tensors, _directions(tensors))


def _by_duals(function, *tensors):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, tensors, _directions(tensors)))))


each_way = pytest.mark.parametrize("way", [_by_func, _by_duals])


@pytest.mark.parametrize(("variant", "way"), [(UNCOMPILED[0], _by_func), ("torch", _by_duals)])
@each_call
def test_a_tangent_of_every_input(variant, way, name):
    _compare(lambda function: partial(way, function), name, variant, draw(*CALLS[name][0]))


@pytest.mark.parametrize("variant", ["split_kv", "flex_eager"])
def test_a_variant_without_a_kernel_for_tangents(variant):
    _compare(lambda function: partial(_by_func, function), "causal", variant, draw(Q, KV, KV))


@each_way
@each_variant
def test_a_training_step_is_one_fused_pass_and_one_backward_pass(monkeypatch, variant, way):
    """As MeanFlow trains: two layers, and a target made of the detached tangent."""

    def step(attend, x, weight):
        weight = weight.clone().requires_grad_()
        out, tangent = way(lambda x: attend(*[attend(x @ weight, x, x) @ weight] * 3), x)
        return out, torch.autograd.grad((out - tangent.detach()).square().mean(), weight)

    monkeypatch.delattr(unfused, "attend")
    monkeypatch.delattr(TritonBackend, "forward")
    x, weight = draw(KV, (16, 16))
    _compare(lambda function: partial(step, function), "causal", variant, [x, weight / 4])


@pytest.mark.parametrize("is_mapped_inside", [False, True])
def test_a_map_on_either_side_is_one_launch_of_the_default_kernel(monkeypatch, is_mapped_inside):
    batches, fused = [], TritonBackend.plan_jvp
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    monkeypatch.delattr(TritonBackend, "forward")
    monkeypatch.setattr(
        TritonBackend, "plan_jvp", lambda self, p, *rest: batches.append(p.batch) or fused(self, p, *rest)
    )

    def transform(function):
        if is_mapped_inside:
            return partial(_by_func, vmap(function))
        return vmap(lambda *tensors: jvp(function, tensors, tensors))

    _compare(transform, "causal", None, draw((3, *Q), (3, *KV), (3, *KV)))
    assert batches == [6]


@each_call
def test_tangents_for_each_sample_and_then_gradients(name):
    def transform(function):
        def run(*tensors):
            leaves = tuple(x.clone().requires_grad_() for x in tensors)
            tangents = tuple(x.to(tensors[0].dtype) for x in draw(*((SAMPLES, *x.shape) for x in tensors), seed=2))
            out, t_out = vmap(lambda *each: jvp(function, leaves, each), out_dims=(None, 0))(*tangents)
            return t_out, torch.autograd.grad(out.sin().sum(), leaves)

        return run

    _compare(transform, name, UNCOMPILED[0], draw(*CALLS[name][0]))


def _with_lse(attend, q, k):
    out, lse = attend(q, k, k, return_lse=True)
    return out.sin().sum() + lse.sin().sum()


def _through_the_tangent(function):
    return grad(lambda q, k: _by_func(function, q, k)[1].sin(), (0, 1))


def _backward_inside_the_level(function):
    def run(*tensors):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.clone().requires_grad_(), x.cos()) for x in tensors]
            return [tuple(forward_ad.unpack_dual(x)) for x in torch.autograd.grad(function(*duals), duals)]

    return run


def _with_a_later_tangent(function):
    def run(q, k):
        q = q.clone().requires_grad_()
        with forward_ad.dual_level():
            loss = function(q, k) * forward_ad.make_dual(q.new_tensor(2.0), q.new_tensor(3.0))
            return tuple(forward_ad.unpack_dual(torch.autograd.grad(loss, q)[0]))

    return run


def _thrice(function):
    for _ in range(3):
        function = partial(lambda inner, q, k: jvp(inner, (q, k), (q.cos(), k.sin()))[1], function)
    return function


COMPOSED = {
    "jacfwd": partial(jacfwd, argnums=(0, 1)),
    "hessian": hessian,
    "jacfwd of k, of jacfwd of q": lambda function: jacfwd(jacfwd(function), 1),
    "jvp thrice": _thrice,
    "grad of the tangent": _through_the_tangent,
    "backward inside the level": _backward_inside_the_level,
    "a later tangent": _with_a_later_tangent,
    "compiled jvp": lambda function: torch.compile(lambda *x: jvp(function, x, x), backend="aot_eager"),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_with_other_transforms(name):
    q, k = draw((1, 2, 2, 3), (1, 3, 1, 3))
    actual = COMPOSED[name](partial(_with_lse, partial(attnkern.attention, variant=UNCOMPILED[0])))(q, k)
    assert_as_float64(actual, COMPOSED[name](partial(_with_lse, plain.attention))(q.double(), k.double()))


@pytest.mark.parametrize("is_packed", [False, True], ids=["dense", "packed"])
def test_every_option_over_several_tiles_matches_finite_differences(monkeypatch, is_packed):
    monkeypatch.setattr("attnkern.reference.jvp.TILE_ROWS", 3)
    monkeypatch.setattr(tiles, "TILE_KEYS", 2)
    tensors = draw((1, 7, 2, 3), (1, 5, 1, 3), (1, 5, 1, 2), (2,), (2,), (5,), dtype=torch.float64)
    # Some queries see no key, and some tokens lie outside every sequence.
    packing = [*(torch.tensor(x, device=DEVICE) for x in ([0, 4, 6], [1, 2, 5])), 4, 3]

    def attend(q, k, v, sinks, slopes, table):
        torch.manual_seed(0)
        options = {"window": (2, 0), "softcap": 2.0, "alibi_slopes": slopes, "dropout_p": 0.25, "sinks": sinks}
        options["score_mod"] = lambda score, b, h, i, j: (score * table[j - i]).sin()
        if is_packed:
            return attnkern.varlen_attention(q[0], k[0], v[0], *packing, **options)
        return attnkern.attention(q, k, v, **options)

    ahead, behind = (attend(*map(partial(torch.add, alpha=x), tensors, _directions(tensors))) for x in (1e-6, -1e-6))
    torch.testing.assert_close(_by_func(attend, *tensors)[1], (ahead - behind) / 2e-6)


def test_without_keys_only_the_sinks_move_the_lse():
    q, k, sinks = draw(Q, (2, 0, 2, 16), (4,))
    _, (t_out, t_lse) = _by_func(lambda q, x: attnkern.attention(q, k, k, sinks=x, return_lse=True), q, sinks)
    assert not t_out.any()
    assert torch.equal(t_lse, _directions((q, sinks))[1][:, None].expand(2, 4, 6))


@each_way
def test_merged_parts_and_the_sdpa_adapter(way):
    def merged(q, k, v):
        halves = [attnkern.attention(q, k[:, x], v[:, x], return_lse=True) for x in (slice(4), slice(4, None))]
        return attnkern.merge_attention(*zip(*halves, strict=True))[0]

    def adapted(*tensors):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), enable_gqa=True).transpose(1, 2)

    tensors = draw(Q, KV, KV)
    for function in (merged, adapted):
        assert_as_float64(way(function, *tensors), way(plain.attention, *(x.double() for x in tensors)))


def test_the_switch_sends_a_tangent_to_the_kernel(monkeypatch):
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    (x,) = draw(KV)
    with attnkern.compat.activate(), FlopCounterMode(display=False) as counter:
        actual = _by_func(lambda x: torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3), x)
    assert_as_float64(actual, _by_func(lambda x: plain.attention(x, x, x).transpose(1, 2), x.double()))
    ((op, flops),) = counter.get_flop_counts()["Global"].items()
    assert str(op).endswith("_jvp")
    assert flops == 6 * 2 * x.numel() * x.shape[1]


def _cached(q):
    return attnkern.kvcache_attention(q, *[torch.ones(KV, device=DEVICE)] * 2, OFFSETS[1:])


REFUSED = {
    "cache": _cached,
    "cache under vmap": lambda q: vmap(_cached)(q[None]),
    "new tokens": lambda q: attnkern.kvcache_attention(*draw(Q, Q, Q), OFFSETS[:1].expand(2), k_new=q, v_new=q),
    "write_cache": lambda q: attnkern.write_cache(*draw(Q, Q), q[0, :3], q[0, :3], OFFSETS),
    "fp8": lambda q: attnkern.attention(q, q, q, out_dtype=torch.float8_e4m3fn),
    "out": lambda q: attnkern.attention(q, q, q, out=torch.empty(Q, device=DEVICE)),
    "opaque": lambda q: attnkern.attention(q, q, q, score_mod=lambda score, *_: torch.special.i0(score)),
}


@each_way
@pytest.mark.parametrize("name", REFUSED)
def test_a_tangent_is_never_dropped(way, name):
    with pytest.raises(attnkern.Unsupported, match=r"has a tangent|torch\.func transform"):
        way(REFUSED[name], *draw(Q))


@each_way
def test_a_traced_graph_refuses_a_tangent(way):
    (q,) = draw(Q)
    graph = make_fx(lambda q: attnkern.attention(q, q, q, variant="triton"))(q)
    with pytest.raises(attnkern.Unsupported, match="has a tangent"):
        way(graph, q)
