"""The switch leaves the original the calls that it runs faster, and keeps the fast path of PyTorch's modules."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import attnkern
from attnkern.compat.switch import losses, routing
from attnkern.dispatch import backends
from tests.compat.test_switch import _by_head, _compiled, _reasons, either_way, launches  # noqa: F401
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw
from tests.support.replays import until_recorded

SHAPE = (2, 2, 20, 16)
pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:The PyTorch API of nested", "ignore::DeprecationWarning"
)


@pytest.fixture
def switch(launches, monkeypatch):  # noqa: F811
    """As on Hopper, and as if SHAPE were just large enough."""
    monkeypatch.setattr(losses, "LEAST_WORK", 2 * 2 * 20 * 20 * 16)
    monkeypatch.setattr(losses, "SHORT", 8)
    monkeypatch.setattr(losses, "_capability", lambda device: (9, 0))
    with attnkern.compat.activate() as switch:
        yield switch


@either_way
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "reason"),
    [
        (SHAPE, torch.float16, {}, None),
        ((2, 2, 19, 16), torch.float16, {}, "so small a call"),
        ((32, 2, 8, 16), torch.float16, {}, "up to 8 tokens"),
        (SHAPE, torch.float32, {}, None),
        ((1, 1, 20, 272), torch.float32, {}, "float32"),
        (SHAPE, torch.float16, {"dropout_p": 0.5}, "dropout"),
        (SHAPE, torch.float16, {"attn_mask": torch.zeros(20, 20, dtype=torch.float16, device=DEVICE)}, "float mask"),
        (SHAPE, torch.float16, {"attn_mask": torch.zeros(1, 20, dtype=torch.float16, device=DEVICE)}, None),
    ],
    ids=["ours", "small", "short", "float32", "wide float32", "dropout", "float mask", "float padding"],
)
def test_sdpa_keeps_the_calls_that_it_runs_faster(switch, wrap, shape, dtype, options, reason):
    (q,) = draw(shape, dtype=dtype)
    results = []
    for attend in (functional.scaled_dot_product_attention, torch._C._nn.scaled_dot_product_attention):
        torch.manual_seed(0)
        results.append(wrap(lambda q, attend=attend: attend(q, q, q, **options))(q))
    torch.testing.assert_close(*results, rtol=0, atol=4e-3)
    (given,) = set(_reasons(switch))
    assert given is None if reason is None else reason in given and torch.equal(*results)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_twice(switch, monkeypatch, use_reentrant):
    monkeypatch.setattr(routing, "avoids_losses", False)
    q, v, grad_out = draw(SHAPE, SHAPE, SHAPE, dtype=torch.float16)
    attend = functools.partial(functional.scaled_dot_product_attention, dropout_p=0.5)
    results = []
    for call in (attend, functools.partial(checkpoint, attend, use_reentrant=use_reentrant)):
        torch.manual_seed(0)
        values = v.clone().requires_grad_()
        out = call(q, q, values)
        out.backward(grad_out)
        results.append((out, values.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert set(_reasons(switch)) == {None}


@torch.no_grad()
def test_a_small_call_is_not_routed(switch, monkeypatch):
    layer, (x, q) = _encoder(), draw((1, 5, 32), (1, 2, 5, 16))
    exact = copy.deepcopy(layer).double()
    expected = exact(x.double()), exact.self_attn(*[x.double()] * 3)[0], _by_head(*[q.double()] * 3, causal=True)
    before = switch.counts
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(routing, "objection_to_tensors", lambda *_: pytest.fail("it was routed"))
    causal = functional.scaled_dot_product_attention(query=q, key=q, value=q, is_causal=True)
    assert_as_float64((layer(x), layer.self_attn(x, x, x)[0], causal), expected)
    assert [route.reason for route in switch.counts - before] == [losses.SMALL] * 3
    with attnkern.set_invariant(True), pytest.raises(pytest.fail.Exception):
        functional.scaled_dot_product_attention(q, q, q)


@pytest.mark.usefixtures("replays_on_this_device")
def test_a_repeated_call_is_routed_only_until_it_has_a_replay(launches, monkeypatch):  # noqa: F811
    q, other = draw((1, 1, 5, 16), (1, 1, 5, 16))
    with attnkern.compat.activate(always=True) as switch:
        until_recorded(lambda: functional.scaled_dot_product_attention(q, q, q))
        with monkeypatch.context() as patch:
            patch.setattr(routing, "objection_to_tensors", lambda *_: pytest.fail("it was routed"))
            out = functional.scaled_dot_product_attention(other, other, other)
    assert_as_float64(out, _by_head(*[other.double()] * 3))
    assert _reasons(switch) == [None] * 4
    # The replay is still there, but a switch that weighs speed has another route for the call.
    monkeypatch.setattr(losses, "LEAST_WORK", 0)
    with attnkern.compat.activate() as switch:
        functional.scaled_dot_product_attention(q, q, q)
    assert not any(route.is_ours for route in switch.counts)


def test_wide_float32_under_autocast_is_ours(switch):
    (q,) = draw((1, 1, 20, 272))
    with torch.autocast(DEVICE, torch.float16):
        assert functional.scaled_dot_product_attention(q, q, q).dtype == torch.float16
    assert _reasons(switch) == [None]


@pytest.mark.parametrize("cause", ["another card", "Gluon does not compile"])
def test_without_the_hopper_kernels_the_original_runs(switch, monkeypatch, cause):
    if cause == "another card":
        monkeypatch.setattr(losses, "_capability", lambda device: (8, 0))
    else:
        monkeypatch.setattr(backends.BACKENDS["hopper"], "failure", cause)
    functional.scaled_dot_product_attention(*draw(SHAPE, SHAPE, SHAPE, dtype=torch.float16))
    assert "only with its Hopper kernels" in switch.report()


def test_flex_attention_is_faster_only_when_it_is_compiled(switch):
    (q,) = draw((2, 2, 19, 16))
    with torch.no_grad():
        torch.testing.assert_close(_compiled(flex.flex_attention)(q, q, q), flex.flex_attention(q, q, q))
    assert {route.is_traced: route.is_ours for route in switch.counts} == {True: False, False: True}


def test_the_size_of_a_call_is_no_guard(switch):
    compiled = _compiled(lambda q: functional.scaled_dot_product_attention(q, q, q), dynamic=True)
    compiled(*draw((2, 3, 70, 16), dtype=torch.float16))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(*draw((2, 3, 10, 16), dtype=torch.float16))
    assert set(_reasons(switch)) == {None}


def test_a_malformed_call_raises_pytorchs_error(switch):
    (q,) = draw(SHAPE, dtype=torch.float16)
    with pytest.raises(TypeError, match="scaled_dot_product_attention"):
        functional.scaled_dot_product_attention(q, q, q, dropout_p="some")
    with pytest.raises(RuntimeError):
        functional.scaled_dot_product_attention(*[q[0, 0, 0]] * 3)


def _masks(kind):
    padding = torch.arange(20, device=DEVICE) >= torch.tensor([[20], [13]], device=DEVICE)
    later = torch.ones(20, 20, dtype=torch.bool, device=DEVICE).triu(1)
    return later if kind in ("causal", "both") else None, padding if kind in ("padding", "both") else None


def _encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, device=DEVICE, **options).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.2)
    return layer


@torch.no_grad()
@pytest.mark.parametrize("kind", ["none", "padding", "causal", "both"])
@pytest.mark.parametrize("norm_first", [False, True], ids=["norm last", "norm first"])
def test_an_encoder_layers_fast_path(launches, kind, norm_first):  # noqa: F811
    layer, (x,) = _encoder(norm_first=norm_first), draw((2, 20, 32))
    exact = copy.deepcopy(layer).double()(x.double(), *_masks(kind))
    with attnkern.compat.activate(always=True) as switch:
        assert_as_float64(layer(x, *_masks(kind)), exact)
    assert len(launches) == 1 and "1 call of nn.TransformerEncoderLayer: attnkern's kernels" in switch.report()


@torch.no_grad()
def test_a_compiled_fast_path_follows_the_switch(launches):  # noqa: F811
    layer, (x,) = _encoder(), draw((2, 20, 32))
    compiled, exact = _compiled(lambda x: layer(x)), copy.deepcopy(layer).double()(x.double())
    with attnkern.compat.activate(always=True):
        assert_as_float64(compiled(x), exact)
    assert_as_float64(compiled(x), exact)
    assert len(launches) == 1


@torch.no_grad()
def test_the_fast_path_keeps_its_own_gelu(launches):  # noqa: F811
    layer, (x,) = _encoder(activation="gelu"), draw((2, 20, 32))
    original = layer(x)
    with attnkern.compat.activate(always=True):
        torch.testing.assert_close(layer(x), original)
    assert len(launches) == 1


@torch.no_grad()
@pytest.mark.parametrize("need_weights", [False, True], ids=["ours", "weights"])
def test_multi_head_attentions_fast_path(launches, need_weights):  # noqa: F811
    module, (x,), (_, padding) = _encoder().self_attn, draw((2, 20, 32)), _masks("padding")
    exact = copy.deepcopy(module).double()(*[x.double()] * 3, padding)[0]
    with attnkern.compat.activate(always=True) as switch:
        out, weights = module(x, x, x, padding, need_weights)
    assert_as_float64(out, exact)
    assert (weights is not None) == need_weights and _reasons(switch) == [
        "need_weights is True" if need_weights else None
    ]


@torch.no_grad()
def test_an_encoder_still_skips_its_padding_and_can_be_scripted(launches):  # noqa: F811
    model, (x,), (_, padding) = nn.TransformerEncoder(_encoder(), 2).eval(), draw((2, 20, 32)), _masks("padding")
    original = model(x, src_key_padding_mask=padding)
    with attnkern.compat.activate(always=True) as switch:
        for each in (model, torch.jit.script(model)):
            assert torch.equal(each(x, src_key_padding_mask=padding), original)
    assert _reasons(switch) == ["the tensors are nested"] * 2
