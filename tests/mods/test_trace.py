"""Programs against the callables that they were traced from, and their derivatives against autograd."""

import functools
import math
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from attnkern.mods.ir.derivative import load_gradients, with_slope
from attnkern.mods.ir.program import ON_FLOATS, ON_INTEGERS, OPS, Program, evaluate, inside
from attnkern.mods.ir.traced import UserMods
from attnkern.mods.trace import trace

_random = torch.Generator().manual_seed(0)
LENGTH = 12
TABLE = torch.randn(2, 3, LENGTH, LENGTH, generator=_random)
SLOPES = torch.rand(3, generator=_random) + 0.5
IDS = torch.arange(LENGTH) // 5
POINTS = torch.randint(0, 5, (LENGTH, 2), generator=_random)
BYTES = torch.randint(0, 256, (LENGTH,), generator=_random, dtype=torch.uint8)
FLAGS = torch.rand(2, LENGTH, generator=_random) < 0.5
OFFSET, HALVES = torch.tensor(3), SLOPES.bfloat16()


def _pairs(dtype):
    b, h, q_idx, kv_idx = torch.cartesian_prod(*map(torch.arange, (2, 3, LENGTH, LENGTH))).int().T
    score = 2 * torch.randn(len(b), generator=torch.Generator().manual_seed(1), dtype=dtype)
    score[:9] = torch.tensor([0, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2])  # the corners of clamp, abs and round
    return {"score": score, "b": b, "h": h, "q_idx": q_idx, "kv_idx": kv_idx}


def _traced(mask_mod=None, score_mod=None, dtype=torch.float32):
    return trace(UserMods(None, mask_mod, score_mod, None), torch.empty(0, dtype=dtype))


def _as_flex_runs_it(mod, *inputs):
    def on_one_pair(*each):
        with TransformGetItemToIndex():
            return mod(*each)

    return torch.vmap(on_one_pair)(*inputs)


def _causal(b, h, q, k):
    return q >= k


def _within(reach, b, h, q, k):
    return (q - k).abs() <= reach


def _updated_in_place(b, h, q, k):
    seen = q >= k
    seen &= k > 1
    seen.logical_or_(q == 0)
    return seen


def _updated_under_another_name(b, h, q, k):
    seen = alias = q + b + h >= k
    alias &= k > 1
    return seen


def _unpacked(b, h, q, k):
    (q_x, q_y), (k_x, k_y) = POINTS[q], POINTS[k]
    return (q_x <= k_x) & (q_y != k_y)


def _t5_bucket(score, b, h, q, k):
    distance = torch.abs(k - q)
    far = 4 + (torch.log(distance.float() / 4) / math.log(9 / 4) * 4).to(torch.long)
    bucket = torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 7)))
    return score + TABLE[0, :, 0][h, bucket]


def _partly_without_gradient(score, b, h, q, k):
    with torch.no_grad():
        size = score.abs() + 1
    return score / size


class _Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(1.5))
        self.relative = torch.nn.Embedding(2 * LENGTH, 3)

    def forward(self, score, b, h, q, k):
        return score * self.gain + self.relative(q - k + LENGTH)[h]


class _Window:
    reach = 2

    def __call__(self, b, h, q, k):
        return _within(self.reach, b, h, q, k)


MASKS = {
    "and and or": or_masks(and_masks(_causal, noop_mask, _Window()), functools.partial(_within, 0)),
    "documents": lambda b, h, q, k: (IDS[q] == IDS[k]) & FLAGS[b][k] & ~FLAGS[b, q],
    "negative index": lambda b, h, q, k: IDS[q - k] > IDS[-1 - h],
    "index of an index": lambda b, h, q, k: IDS[POINTS[q, 0]] == POINTS[k][1],
    "aten index": lambda b, h, q, k: torch.ops.aten.index(FLAGS, [b, k]),
    "no axes": lambda b, h, q, k: (OFFSET + q >= k) & (IDS[OFFSET] < k) & (OFFSET * 2).gt(q),
    "unpacked": _unpacked,
    "in place": _updated_in_place,
    "in place, by an alias": _updated_under_another_name,
    "product of bools": lambda b, h, q, k: (q > k) * (k > 2) + (q == 0),
    "order of bools": lambda b, h, q, k: (q > k) < (k > 2),
    "logical": lambda b, h, q, k: torch.logical_xor(q % 3, k > 4).logical_and(torch.logical_not(h)),
    "where of bools": lambda b, h, q, k: torch.where(h > 0, q >= k, True),
    "constants": lambda b, h, q, k: (q.new_zeros((), dtype=torch.bool) | (q > torch.tensor(2))) & torch.tensor(True),
    "numpy number": lambda b, h, q, k: q - k < numpy.int64(3),
    "numpy number on the left": lambda b, h, q, k: numpy.int64(3) > numpy.sqrt(2) * q - numpy.float32(2) * k,
    "float limit": lambda b, h, q, k: q - k < 2.5,
    "nothing seen": lambda b, h, q, k: q.new_zeros((), dtype=torch.bool),
}
# Of a = q - 6 and c = k - 6, which have every sign. Each is exact.
ON_INDICES = {
    "floor division": lambda a, c: a // 4 + 100 * (a // -3) + 10000 * (17 // (2 * c + 1)),
    "remainder": lambda a, c: a % 4 + 100 * (a % -3) + 10000 * (a % (2 * c + 1)),
    "truncation": lambda a, c: torch.div(a, 2 * c + 1, rounding_mode="trunc") + 100 * torch.fmod(a, -4),
    "float floor division": lambda a, c: (a * 0.5) // 0.1,
    "bits": lambda a, c: ((a & c) | (a ^ 5)) + ~c,
    "shifts": lambda a, c: (a << 2) + (a >> 1) + (1 << c.abs()) + (a >> c) + (a << c),
    "powers": lambda a, c: a**2 + 2**c + a ** c.abs() + 3 ** a.abs() + a.clamp(-1, 1) ** c,
    "extremes": lambda a, c: torch.minimum(a, c) + 20 * a.maximum(c) + 400 * a.clamp(c - 3, c) + a.clamp_min(0),
    "signs": lambda a, c: a.sign() * abs(c) - (-a) + (+c) + torch.sub(a, c, alpha=3),
    "int32 wraps": lambda a, c: (a * 1103515245 + c) % 1000,
    "int64 does not": lambda a, c: (a.long() * 1103515245 + c) % 1000,
    "bytes wrap": lambda a, c: BYTES[a] + BYTES[c] + a.to(torch.int8) * 100,
    "bools count": lambda a, c: (a > 0) + 2 + (c > 0).int(),
    "casts": lambda a, c: (a / 4).int() + (c / 4).floor() + a.bool() + (a / 2).round() + (c / 4).ceil().type_as(a),
    "bfloat16 rounds": lambda a, c: HALVES[a % 3] * (c * 77) + HALVES[0],
    "bfloat16 compares": lambda a, c: (HALVES[a % 3] * 0 + 0.1 == 0.1) + 2 * (HALVES[c % 3] < a),
    "tensor on the left": lambda a, c: (
        OFFSET // (2 * a + 1) + OFFSET % (2 * c + 1) + OFFSET**c + (OFFSET << a) - (OFFSET & c)
    ),
    "where promotes": lambda a, c: torch.where(a > c, 1, 0.5) + a.where(c > 0, c) + torch.where(a > 0, a, 0.25),
}
# Of the score.
ON_REALS = {
    **{name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "sin", "cos", "tanh", "sinh", "cosh", "erf")},
    **{name: getattr(torch, name) for name in ("atan", "asinh", "sigmoid", "abs", "square", "relu", "frac", "trunc")},
    **{name: getattr(F, name) for name in ("softplus", "logsigmoid", "silu", "gelu", "elu", "leaky_relu", "softsign")},
    **{
        name: lambda x, name=name: getattr(x * x + 0.25, name)()
        for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")
    },
    **{name: lambda x, name=name: getattr(torch, name)(x / 9) for name in ("log1p", "tan", "asin", "acos", "atanh")},
    "hardtanh": F.hardtanh,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "tiny arguments": lambda x: (torch.log1p(x * 1e-9) + torch.expm1(x * 1e-9) + torch.sinh(x * 1e-9)) * 1e9,
    "huge arguments": lambda x: (torch.sigmoid(x * 200) + F.softplus(x * 200, beta=2)) / 200,
    "atan2": lambda x: torch.atan2(x + 0.1, x.cos()),
    "logaddexp": lambda x: torch.logaddexp(x, x.new_ones(())),
    "fixed powers": lambda x: x**3 + x.abs() ** 1.7 + (x * x + 1) ** -0.5 + x**0,
    "half powers of 0": lambda x: x.abs() ** 1.5 + x.relu() ** 2.5,
    "roots of a floor": lambda x: x.relu().sqrt() + (2 * (x - 0.1).clamp(min=0)) ** 0.5,
    "poles at a limit": lambda x: (x * 0.9).clamp(-1, 1).acos() + 3 * (x * 0.9).clamp(-1, 1).asin(),
    "pole in a limit": lambda x: (1 / x.relu()).tanh() + x.relu().log().sigmoid(),
    "free powers": lambda x: 2**x + (x.abs() + 1) ** x.sin() + (x - 0.1) ** (x > 0).add(2).float(),
    "clamp": lambda x: x.clamp(-1, 1) + torch.clamp(x, min=0) + x.clip(max=x.sin()),
    "ties": lambda x: torch.maximum(x, torch.zeros_like(x)) + torch.min(x, torch.ones(())),
    "remainders": lambda x: x % 0.75 + torch.fmod(x, -0.75),
    "quotients": lambda x: x / 3 + 3 / (x * x + 1) + x / (x.exp() + 1),
    "detach": lambda x: x * x.detach() + (x.round() - x).detach(),
    "non-finite": lambda x: torch.nan_to_num(x.masked_fill(x > 1, math.inf), posinf=7.0) + x.isfinite() + x.isnan(),
    "three operands": lambda x: torch.lerp(x, x * x, 0.25) + torch.addcmul(x, x, x, value=2),
    "its own dtype": lambda x: x + torch.tensor(0.1, dtype=x.dtype, device=x.device) + torch.full((), 2),
}
SCORES = {
    **{name: lambda s, b, h, q, k, f=f: f(s) for name, f in ON_REALS.items()},
    "alibi": lambda s, b, h, q, k: s + torch.exp2(-((h + 1) * 8.0 / 4)) * (k - q),
    "hides": lambda s, b, h, q, k: torch.where(q >= k, s, -float("inf")),
    "chained": lambda s, b, h, q, k: s + TABLE[b][h][q][k] * TABLE[:, h][..., k][b, 0] - TABLE[1, h, q][k],
    "read twice": lambda s, b, h, q, k: torch.tanh(s * SLOPES[h]) / SLOPES[2 - h],
    "views": lambda s, b, h, q, k: s * (2 * SLOPES).exp()[h] + TABLE.mT[b, h, q, k] + SLOPES.sum(),
    "constants that must be real": lambda s, b, h, q, k: s * math.log(torch.tensor(3)) + (SLOPES * torch.ones(()))[h],
    "buckets": _t5_bucket,
    "no_grad": _partly_without_gradient,
    "ignores the score": lambda s, b, h, q, k: SLOPES[h] * q,
}


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mods, pairs = _traced(mask_mod=MASKS[name]), _pairs(torch.float32)
    assert mods.opaque is None
    expected = _as_flex_runs_it(MASKS[name], *list(pairs.values())[1:])
    assert torch.equal(evaluate(mods.mask, mods.tensors, pairs)[0].expand_as(expected), expected)


@pytest.mark.parametrize("name", ON_INDICES)
def test_arithmetic_on_indices_is_exact(name):
    def mod(score, b, h, q, k):
        result = ON_INDICES[name](q - 6, k - 6)
        dtypes.append(result.dtype)
        return result.double()

    dtypes, pairs = [], _pairs(torch.float64)
    mods = _traced(score_mod=mod, dtype=torch.float64)
    assert mods.opaque is None
    assert torch.equal(evaluate(mods.score, mods.tensors, pairs)[0], _as_flex_runs_it(mod, *pairs.values()))
    assert dtypes[0] == dtypes[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SCORES)
def test_scores_and_their_slopes(name, dtype):
    mods, pairs = _traced(score_mod=SCORES[name], dtype=dtype), _pairs(dtype)
    assert mods.opaque is None
    result, slope = evaluate(with_slope(mods.score), mods.tensors, pairs)
    score = pairs["score"].requires_grad_()
    expected = _as_flex_runs_it(SCORES[name], *pairs.values()).to(dtype)
    (expected_slope,) = torch.autograd.grad(expected + 0 * score, score, torch.ones_like(score))
    torch.testing.assert_close(result, expected.detach())
    torch.testing.assert_close(slope.expand_as(score), expected_slope)


@pytest.mark.parametrize("name", [*MASKS, *SCORES])
def test_programs_are_well_typed_and_survive_their_text(name):
    program = _traced(mask_mod=MASKS[name]).mask if name in MASKS else with_slope(_traced(score_mod=SCORES[name]).score)
    assert Program.of(program.steps, program.results).text == program.text
    for op, dtype, operands, _ in program.steps:
        assert op in OPS
        assert op in ("load", "cast") or dtype == torch.bool or dtype.itemsize >= 4
        assert op not in (ON_INTEGERS if dtype.is_floating_point else ON_FLOATS)
        alike = () if op == "load" else operands[op == "where" :]
        assert len({program.steps[operand].dtype for operand in alike}) <= 1


def test_shares_add_up_to_the_gradients_of_parameters():
    module, pairs = _Learned().double(), _pairs(torch.float64)

    def mod(score, b, h, q, k):
        return torch.sin(module(score, b, h, q, k)) * module.relative.weight[-k, 0]

    mods = _traced(score_mod=mod, dtype=torch.float64)
    d_logits = torch.randn(len(pairs["b"]), dtype=torch.float64)
    (score, _, h, q, k), weight = pairs.values(), module.relative.weight
    logits = torch.sin(score * module.gain + weight[q - k + LENGTH, h]) * weight[-k, 0]
    expected = torch.autograd.grad(logits, mods.tensors, d_logits)
    program, shares = load_gradients(mods.score, (0, 1))
    results, sums = evaluate(program, mods.tensors, pairs), [torch.zeros_like(x) for x in mods.tensors]
    for slot, factor, indices in shares:
        terms, place = d_logits * results[factor], inside([results[i] for i in indices], sums[slot].shape)
        sums[slot] += sums[slot].new_zeros(sums[slot].shape).index_put(place, terms, True) if place else terms.sum()
    assert len(shares) == 3
    torch.testing.assert_close(sums, list(expected))


@pytest.mark.parametrize(
    "mod",
    [
        lambda s, b, h, q, k: torch.where(s > 0, s.sqrt(), 0),
        lambda s, b, h, q, k: s.relu().log(),
        lambda s, b, h, q, k: (s + torch.where(q < k, -math.inf, 0)) * s.exp(),
    ],
)
def test_no_slope_is_nan_for_a_branch_not_taken_or_a_logit_without_weight(mod):
    mods = _traced(score_mod=mod)
    assert evaluate(with_slope(mods.score), (), _pairs(torch.float32))[1].isfinite().all()


@pytest.mark.parametrize(
    "mod",
    [
        lambda b, h, q, k: q - k < sys.maxsize,
        lambda b, h, q, k: (q.clamp(max=sys.maxsize) == q) & (k.clamp_min(-sys.maxsize) == k),
        lambda b, h, q, k: (q % 2**32 == q) & (q.fmod(2**32) == q),
        lambda b, h, q, k: (k // 2**40 == 0) & (k.div(2**40, rounding_mode="trunc") == 0),
        lambda b, h, q, k: (torch.where(q < k, k, sys.maxsize) > q) & (k.masked_fill(k <= q, 2**31) > q),
    ],
)
def test_a_limit_beyond_int32_does_not_wrap(mod):
    mods = _traced(mask_mod=mod)
    assert evaluate(mods.mask, (), _pairs(torch.float32))[0].all()


def test_indices_outside_a_tensor_are_clamped_and_a_zero_divisor_does_not_raise():
    mods, pairs = _traced(score_mod=lambda s, b, h, q, k: SLOPES[q - 6] + 0 * (q // k)), _pairs(torch.float32)
    expected = SLOPES[[0, 0, 0, 0, 1, 2, 0, 1, 2, 2, 2, 2]][pairs["q_idx"]]
    assert torch.equal(evaluate(mods.score, mods.tensors, pairs)[0], expected)


def test_mods_that_change_nothing_are_dropped():
    assert _traced(and_masks(noop_mask, noop_mask), lambda s, b, h, q, k: s.to(s.dtype)) is None


def test_a_program_names_only_the_inputs_that_it_uses():
    program = _traced(mask_mod=and_masks(_causal, lambda b, h, q, k: (h + 1, k > 2)[1])).mask
    assert program.inputs == {"q_idx", "kv_idx"}
    assert {frozenset({"kv_idx"}), frozenset(), program.inputs} <= set(program.depends)


def test_new_values_and_sizes_of_a_captured_tensor_give_the_same_program():
    def documents(ids):
        return _traced(mask_mod=lambda b, h, q, k: ids[q] == ids[k])

    other = torch.arange(100)[::2]
    assert documents(IDS).mask is documents(other).mask
    assert len(documents(other).tensors) == 1
    assert documents(other).tensors[0] is other
    assert documents(other.int()).mask != documents(other).mask


def test_a_changed_number_is_never_missed():
    settings, window = {"gain": None}, _Window()

    def mod(score, b, h, q, k):
        return score + q / settings["gain"] + q * settings["gain"]

    programs = set()
    for settings["gain"] in (2, 2.0, 3, 0.0, -0.0, math.nan):
        programs.add(_traced(score_mod=mod).score)
    for window.reach in (1, 2):
        programs.add(_traced(mask_mod=window).mask)
    assert len(programs) == 8


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

    generate_vmap_rule = True


@torch.library.custom_op("test_mod_tracing::tanh", mutates_args=())
def _other_tanh(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_other_tanh.register_vmap(lambda info, in_dims, x: (x.clone(), in_dims[0]))


@pytest.mark.parametrize(
    ("mod", "named"),
    [
        (lambda s, b, h, q, k: torch.special.i0(s), "i0"),
        (lambda s, b, h, q, k: s + s.lgamma(), "lgamma"),
        (lambda s, b, h, q, k: s + POINTS[q].prod(), "prod"),
        (lambda s, b, h, q, k: s + (TABLE[b, h] * s)[0, 0], "mul of a tensor with axes"),
        (lambda s, b, h, q, k: s + POINTS[q][1:][0], "getitem with these arguments"),
        (lambda s, b, h, q, k: s.round(decimals=1), "round with these arguments"),
        (lambda s, b, h, q, k: _Reversed.apply(s), "autograd.Function"),
        (lambda s, b, h, q, k: _other_tanh(s), "test_mod_tracing.tanh"),
    ],
)
def test_what_cannot_be_lowered_is_named_and_stays_callable(mod, named):
    mods, pairs = _traced(_causal, mod), _pairs(torch.float32)
    assert mods.opaque.reason.startswith("score_mod uses")
    assert named in mods.opaque.reason
    assert (mods.score, mods.tensors, mods.opaque.mask_mod) == (None, (), None)
    assert mods.mask is not None
    assert torch.equal(*(_as_flex_runs_it(each, *pairs.values()) for each in (mods.opaque.score_mod, mod)))
