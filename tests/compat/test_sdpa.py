"""`scaled_dot_product_attention` against PyTorch's own."""

import inspect
import random
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnkern
from attnkern.compat import sdpa
from attnkern.compat.sdpa import scaled_dot_product_attention
from tests.support.machine import DEVICE, HALF, ON_GPU

SHAPE = (2, 4, 9, 8)


def pytorch(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*args, **options)


def draw(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def both_passes(function, tensors, dtype=None, **options):
    """The output and the gradient of each float tensor, after casting those to `dtype`."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x for x in tensors]
    out = function(*inputs, **options)
    (weights,) = draw(out.shape, dtype=HALF)
    leaves = [x for x in inputs if x.requires_grad]
    return out, *torch.autograd.grad(out, leaves, weights.to(out.dtype), materialize_grads=True)


def assert_as_pytorch(*tensors, **options):
    actual = both_passes(scaled_dot_product_attention, tensors, **options)
    torch.testing.assert_close(actual, both_passes(pytorch, tensors, **options))


def unfused(query, key, value, attn_mask=None, *, is_causal=False, enable_gqa=False):
    """Every step rounds to the dtype of the inputs, which PyTorch's math backend avoids by widening them."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -torch.inf)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ value


def assert_within_twice_the_error(actual, rounded, exact):
    for ours, theirs, truth in zip(actual, rounded, exact, strict=True):
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max()


@pytest.fixture
def on_a_kernel(monkeypatch):
    """On a CPU the default variant is plain PyTorch."""
    if not ON_GPU:
        monkeypatch.setattr(sdpa, "attention", partial(attnkern.attention, variant="triton"))


def test_signature_is_that_of_the_op():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = inspect.signature(scaled_dot_product_attention).parameters.values()
    ours = [(p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default) for p in parameters]
    assert ours == [(argument.name, argument.kwarg_only, argument.default_value) for argument in schema]


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 3), (2, 3), (2, 3)],
        [(2, 3, 2), (2, 3, 2), (2, 3, 2)],
        [(2, 3), (1, 3), (1, 3)],
        [(1, 1), (2, 3), (2, 3)],
        [(2, 3), (2, 1), (2, 3)],
        [(2, 3), (), (3,)],
        [(), (3,), (2, 1)],
        [(2, 1, 3), (1, 4, 1), (4, 3)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading):
    assert_as_pytorch(*draw((*leading[0], 5, 8), (*leading[1], 7, 8), (*leading[2], 7, 6)))


@pytest.mark.parametrize(("seq_q", "seq_k"), [(9, 9), (4, 9), (9, 4), (1, 9), (9, 1)])
def test_causal_aligns_at_the_top_left(seq_q, seq_k):
    assert_as_pytorch(*draw((2, 3, seq_q, 8), (2, 3, seq_k, 8), (2, 3, seq_k, 8)), is_causal=True)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(9, 9), (4, 9), (9, 4)])
def test_causal_needs_no_mod_and_no_copy(seq_q, seq_k, monkeypatch):
    calls = []
    monkeypatch.setattr(sdpa, "attention", lambda *qkv, **options: calls.append((qkv, options)) or qkv[0])
    tensors = draw((2, 4, seq_q, 8), (2, 2, seq_k, 8), (2, 2, seq_k, 8))
    scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    ((qkv, options),) = calls
    assert [x.data_ptr() for x in qkv] == [x.data_ptr() for x in tensors]
    assert not any(options.get(name) for name in ("bias", "mask_mod", "score_mod"))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(9, 9), (4, 9), (9, 4)])
def test_causal_bias(make, seq_q, seq_k):
    tensors, mask = draw((2, 3, seq_q, 8), (2, 3, seq_k, 8), (2, 3, seq_k, 8)), make(seq_q, seq_k)
    actual = both_passes(scaled_dot_product_attention, tensors, attn_mask=mask)
    torch.testing.assert_close(actual, both_passes(pytorch, tensors, attn_mask=mask._materialize(DEVICE)))


@pytest.mark.parametrize("is_boolean", [True, False])
@pytest.mark.parametrize("shape", [(), (7,), (5, 7), (5, 1), (4, 1, 7), (3, 1, 5, 7), (2, 1, 1, 1, 7), (2, 3, 4, 5, 7)])
def test_masks_broadcast(shape, is_boolean):
    *qkv, mask = draw((2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8), shape)
    assert_as_pytorch(*qkv, mask > -0.5 if is_boolean else mask)


@pytest.mark.parametrize("rows", ["one", "all"])
@pytest.mark.parametrize(("seq_q", "seq_k"), [(9, 9), (4, 9), (9, 4)])
def test_mask_beside_causal(seq_q, seq_k, rows):
    """PyTorch's fused backends take both. Its math backend does not, so it gets their sum."""
    tensors = draw((2, 3, seq_q, 8), (2, 3, seq_k, 8), (2, 3, seq_k, 8), (2, 1, 1 if rows == "one" else seq_q, seq_k))
    later = torch.full((seq_q, seq_k), -torch.inf, device=DEVICE).triu(1)
    expected = both_passes(lambda q, k, v, mask: pytorch(q, k, v, mask + later), tensors)
    torch.testing.assert_close(both_passes(scaled_dot_product_attention, tensors, is_causal=True), expected)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float64).min])
def test_fully_masked_rows(hidden):
    *qkv, mask = draw(SHAPE, SHAPE, SHAPE, (9, 9))
    mask = mask > -1 if hidden is False else mask
    mask[2] = hidden
    assert_as_pytorch(*qkv, mask)


@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("form", ["rows", "causal rows", "causal padding"])
def test_rows_of_a_huge_finite_mask_have_pytorchs_gradients(hidden, form, on_a_kernel):
    """The reference is float32 too, since it is rounding that makes such a row's weights equal."""
    shape = (1, 1, 1 if form == "causal padding" else 20, 20)
    *qkv, mask = draw(*[(1, 1, 20, 64)] * 3, shape, dtype=torch.float32)
    mask[..., :5, : 20 if form == "rows" else 5] = hidden
    later = torch.full((20, 20), 0 if form == "rows" else -torch.inf, device=DEVICE).triu(1)
    expected = both_passes(lambda q, k, v, mask: pytorch(q, k, v, mask + later), [*qkv, mask])
    actual = both_passes(scaled_dot_product_attention, [*qkv, mask], is_causal=form != "rows")
    without_gradients = scaled_dot_product_attention(*qkv, mask, is_causal=form != "rows")
    # Both sides round sums of 64 products to float32. A lost count would be an error of several times the gradient.
    torch.testing.assert_close((without_gradients, *actual), (expected[0], *expected), rtol=0, atol=5e-5)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.7, 2, torch.tensor(0.5)], ids=str)
def test_scale(scale):
    assert_as_pytorch(*draw(SHAPE, SHAPE, SHAPE), scale=scale)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(12, 12), (3, 3), (1, 1), (2, 4), (6, 1), (4, 6)])
def test_grouped_heads(key_heads, value_heads):
    tensors = draw((2, 12, 5, 8), (2, key_heads, 7, 8), (1, value_heads, 7, 8), (12, 5, 7))
    assert_as_pytorch(*tensors, enable_gqa=True)


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    q, k = draw((2, 4, 32, 8), (2, 4, 32, 8))
    identity = torch.eye(32, dtype=q.dtype, device=DEVICE)
    torch.manual_seed(0)
    actual = both_passes(lambda q, k: scaled_dot_product_attention(q, k, identity, None, 0.25), [q, k])
    kept = actual[0] != 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(actual, both_passes(lambda q, k: pytorch(q, k, identity) * kept / 0.75, [q, k]))
    torch.manual_seed(0)
    assert torch.equal(scaled_dot_product_attention(q, k, identity, dropout_p=0.25), actual[0])
    assert not torch.equal(scaled_dot_product_attention(q, k, identity, dropout_p=0.25), actual[0])


def test_dropout_of_everything():
    assert_as_pytorch(*draw(SHAPE, SHAPE, SHAPE, (9, 9)), dropout_p=1.0)


@pytest.mark.parametrize("empty", ["batch", "heads", "seq_q", "seq_k", "dim_v"])
def test_empty_shapes(empty):
    sizes = {"batch": 2, "heads": 3, "seq_q": 4, "seq_k": 5, "dim": 8, "dim_v": 6, empty: 0}
    batch, heads, seq_q, seq_k, dim, dim_v = sizes.values()
    tensors = draw((batch, heads, seq_q, dim), (batch, heads, seq_k, dim), (batch, heads, seq_k, dim_v))
    out, *gradients = both_passes(scaled_dot_product_attention, tensors, is_causal=True)
    torch.testing.assert_close(out, pytorch(*tensors, is_causal=True))
    torch.testing.assert_close(gradients, [torch.zeros_like(x) for x in tensors])


def test_head_dim_of_zero_weighs_keys_equally():
    assert_as_pytorch(*draw((2, 3, 4, 0), (2, 3, 5, 0), (2, 3, 5, 6)), is_causal=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_calls(seed):
    rng = random.Random(seed)
    batch = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    seq_q, seq_k, dim, dim_v = (rng.randint(1, 12) for _ in range(4))
    options = {"enable_gqa": rng.random() < 0.5, "scale": rng.choice([None, rng.uniform(-1, 1)])}

    def some_of(sizes):
        return [rng.choice([1, size]) for size in sizes][rng.randint(0, len(sizes)) :]

    key_heads, value_heads = rng.choices([1, 2, 3, 6] if options["enable_gqa"] else [1, 6], k=2)
    *tensors, mask = draw(
        (*batch, 6, seq_q, dim),
        (*some_of(batch), key_heads, seq_k, dim),
        (*some_of(batch), value_heads, seq_k, dim_v),
        some_of([*batch, 6, seq_q, seq_k]),
    )
    masks = rng.choice([[], [], [mask], [mask > 0]])
    assert_as_pytorch(*tensors, *masks, is_causal=not masks and rng.random() < 0.7, **options)


@pytest.mark.parametrize(
    "form", ["more keys", "more queries", "float mask", pytest.param("boolean mask", marks=pytest.mark.gpu)]
)
def test_16_bits_on_a_kernel(form, on_a_kernel):
    seq_q, seq_k = (150, 70) if form == "more queries" else (70, 150)
    *tensors, mask = draw((1, 2, seq_q, 64), (1, 1, seq_k, 64), (1, 1, seq_k, 64), (seq_q, seq_k), dtype=HALF)
    tensors += {"boolean mask": [mask > -1], "float mask": [mask]}.get(form, [])
    options = {"is_causal": len(tensors) == 3, "enable_gqa": True}
    actual = both_passes(scaled_dot_product_attention, tensors, **options)
    assert {x.dtype for x in actual} == {HALF}
    exact = both_passes(pytorch, tensors, torch.float64, **options)
    assert_within_twice_the_error(actual, both_passes(unfused, tensors, **options), exact)


@pytest.mark.parametrize("dtypes", [[torch.float32] * 4, [torch.float32, torch.float16, torch.bfloat16, torch.float32]])
def test_autocast_casts_every_input(dtypes):
    drawn = draw(*[(1, 2, 70, 64)] * 3, (70, 70))
    tensors = [x.to(dtype) for x, dtype in zip(drawn, dtypes, strict=True)]
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = both_passes(scaled_dot_product_attention, tensors)
        assert [x.dtype for x in actual] == [x.dtype for x in both_passes(pytorch, tensors)]
    cast = [x.bfloat16() for x in tensors]
    assert_within_twice_the_error(actual, both_passes(unfused, cast), both_passes(pytorch, cast, torch.float64))


def test_autocast_leaves_float64():
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_as_pytorch(*draw(SHAPE, SHAPE, SHAPE, (9, 9)))


def test_float32_mask_beside_another_dtype():
    *qkv, mask = draw(SHAPE, SHAPE, SHAPE, (9, 9))
    assert_as_pytorch(*qkv, mask.float())


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


MALFORMED = [
    ("query", lambda: {"query": [1.0]}),
    ("query", lambda: {"query": ones(8)}),
    ("query", lambda: {name: ones(*SHAPE, dtype=torch.int32) for name in ("query", "key", "value")}),
    ("key", lambda: {"key": ones(*SHAPE, dtype=torch.float64)}),
    ("key", lambda: {"key": ones(*SHAPE).to("meta")}),
    ("key", lambda: {"key": ones(2, 4, 9, 7)}),
    ("key", lambda: {"key": ones(3, 4, 9, 8)}),
    ("key.*enable_gqa", lambda: {"key": ones(2, 2, 9, 8), "value": ones(2, 2, 9, 8)}),
    ("value", lambda: {"value": ones(2, 3, 9, 8), "enable_gqa": True}),
    ("value", lambda: {"value": ones(2, 4, 10, 8)}),
    ("enable_gqa", lambda: {"key": ones(9, 8), "enable_gqa": True}),
    ("enable_gqa", lambda: {"enable_gqa": None}),
    ("attn_mask", lambda: {"attn_mask": ones(9, 9, dtype=torch.int64)}),
    ("attn_mask", lambda: {"attn_mask": ones(9, 9, dtype=torch.float16)}),
    ("attn_mask", lambda: {"attn_mask": ones(9, 8)}),
    ("attn_mask", lambda: {"attn_mask": ones(3, 2, 4, 9, 9)}),
    ("attn_mask", lambda: {"attn_mask": causal_lower_right(4, 9)}),
    ("is_causal", lambda: {"attn_mask": causal_upper_left(9, 9), "is_causal": True}),
    ("is_causal", lambda: {"is_causal": 1}),
    ("dropout_p", lambda: {"dropout_p": 1.5}),
    ("dropout_p", lambda: {"dropout_p": None}),
    ("scale", lambda: {"scale": "1"}),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "changes"), MALFORMED, ids=[name for name, _ in MALFORMED])
def test_what_pytorch_refuses_is_refused_by_name(name, changes):
    arguments = {"query": ones(*SHAPE), "key": ones(*SHAPE), "value": ones(*SHAPE), **changes()}
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)):
        pytorch(**arguments)
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        scaled_dot_product_attention(**arguments)


def _jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets).transpose(1, 2)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("key_lengths", [None, [6, 2]], ids=["self", "cross"])
def test_jagged_tensors(key_lengths, is_compiled):
    of_q = torch.tensor([0, 3, 8], device=DEVICE)
    of_k = of_q if key_lengths is None else torch.tensor([0, 6, 8], device=DEVICE)
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if is_compiled else attend

    def ours(q, k, v):
        query = _jagged(q, of_q)
        # The sum needs the same jagged size.
        return (attend(query, _jagged(k, of_k), _jagged(v, of_k)) + query).transpose(1, 2).values()

    def each_sequence(q, k, v):
        keys = (x.transpose(0, 1).split(key_lengths or [3, 5], 1) for x in (k, v))
        sequences = zip(q.transpose(0, 1).split([3, 5], 1), *keys, strict=True)
        return torch.cat([pytorch(*each, is_causal=True, enable_gqa=True) for each in sequences], 1).transpose(0, 1) + q

    tensors = draw((8, 4, 8), (8, 2, 8), (8, 2, 8))
    torch.testing.assert_close(both_passes(ours, tensors), both_passes(each_sequence, tensors))


def test_other_uses_of_nested_tensors_are_refused_by_name():
    nested, dense = torch.nested.nested_tensor([ones(3, 2, 8), ones(5, 2, 8)], layout=torch.jagged), ones(2, 2, 3, 8)
    with pytest.raises(ValueError, match=r"query has shape .* expected \[batch, heads, jagged, dim\]"):
        scaled_dot_product_attention(nested, nested, nested)
    nested = nested.transpose(1, 2)
    with pytest.raises(TypeError, match="key is a nested tensor"):
        scaled_dot_product_attention(dense, nested, nested)
    with pytest.raises(TypeError, match="key is no jagged tensor"):
        scaled_dot_product_attention(nested, dense, dense)
    with pytest.raises(ValueError, match="attn_mask is given"):
        scaled_dot_product_attention(nested, nested, nested, ones(1))


@pytest.mark.parametrize("form", [pytest.param("more keys", marks=pytest.mark.gpu), "more queries", "float mask"])
def test_one_graph_serves_every_length(form):
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, dynamic=True, backend=backend)
    for stance, short, long in [("default", 70, 150), ("fail_on_recompile", 81, 133)]:
        seq_q, seq_k = (long, short) if form == "more queries" else (short, long)
        tensors = draw((3, 4, seq_q, 64), (3, 2, seq_k, 64), (3, 2, seq_k, 64), (seq_q, seq_k), dtype=HALF)
        tensors = tensors if form == "float mask" else tensors[:3]
        options = {"is_causal": form != "float mask", "enable_gqa": True}
        with torch.compiler.set_stance(stance):
            actual = both_passes(compiled, tensors, **options)
        exact = both_passes(pytorch, tensors, torch.float64, **options)
        assert_within_twice_the_error(actual, both_passes(unfused, tensors, **options), exact)


def test_causal_bias_compiles():
    torch.compiler.reset()
    tensors, mask = draw((2, 3, 4, 8), (2, 3, 9, 8), (2, 3, 9, 8)), causal_lower_right(4, 9)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*tensors, mask), pytorch(*tensors, mask._materialize(DEVICE)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [True, False])
def test_cuda_graphs(is_causal):
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, mode="reduce-overhead")
    drawn = draw((1, 2, 70, 64), (1, 2, 150, 64), (1, 2, 150, 64), (70, 150), dtype=HALF)
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        tensors = [x.roll(step, -1) for x in (drawn[:3] if is_causal else drawn)]
        actual = [x.detach().clone() for x in both_passes(compiled, tensors, is_causal=is_causal)]
        exact = both_passes(pytorch, tensors, torch.float64, is_causal=is_causal)
        assert_within_twice_the_error(actual, both_passes(unfused, tensors, is_causal=is_causal), exact)


@pytest.mark.parametrize(("kv_heads", "is_masked"), [(4, False), (4, True), (2, False)])
@pytest.mark.parametrize("is_by_head", [True, False])
def test_output_is_laid_out_like_the_query(is_by_head, kv_heads, is_masked):
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(2, 5, heads, 8, generator=generator).double().transpose(1, 2) for heads in (4, kv_heads, kv_heads)
    ]
    tensors = [tensor.contiguous() if is_by_head else tensor for tensor in tensors]
    options = {"attn_mask": torch.eye(5, dtype=torch.bool).cummax(0).values if is_masked else None, "enable_gqa": True}
    out = scaled_dot_product_attention(*tensors, **options)
    assert out.stride() == tensors[0].stride()
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(*tensors, **options))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_tokens_stay_outermost_as_in_multi_head_attention(kv_heads, is_causal):
    tensors = [x.permute(1, 2, 0, 3) for x in draw((5, 3, 4, 8), (7, 3, kv_heads, 8), (7, 3, kv_heads, 6))]
    assert_as_pytorch(*tensors, is_causal=is_causal, enable_gqa=True)
    assert scaled_dot_product_attention(*tensors, enable_gqa=True).permute(2, 0, 1, 3).is_contiguous()


@pytest.mark.usefixtures("on_a_kernel", "replays_on_this_device")
@pytest.mark.parametrize(
    ("order", "is_masked"), [((0, 1, 2, 3), False), ((0, 2, 1, 3), False), ((2, 0, 1, 3), False), ((0, 2, 1, 3), True)]
)
def test_a_repeated_call_skips_the_checks(order, is_masked):
    """`order` has the axes as they lie in memory."""

    def step(number):
        *tensors, mask = (x.roll(number, -1) for x in draw(*[(2, 2, 9, 32)] * 3, (2, 1, 1, 9), dtype=HALF))
        tensors = [torch.empty_permuted(x.shape, order, dtype=HALF, device=DEVICE).copy_(x) for x in tensors]
        tensors += [mask] * is_masked
        actual = both_passes(scaled_dot_product_attention, tensors)
        assert_within_twice_the_error(
            actual, both_passes(unfused, tensors), both_passes(pytorch, tensors, torch.float64)
        )

    for number in range(5 if is_masked else 3):
        step(number)
    with mock.patch.object(sdpa, "_checked_inputs", side_effect=AssertionError):
        step(7)
