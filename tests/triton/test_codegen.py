"""The jit functions that are written from Programs compute what PyTorch computes, and compile into every kernel."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from attnkern.api.attention import problem_of
from attnkern.mods.ir.builder import Builder
from attnkern.mods.ir.program import COMPARISONS, ON_BITS, ON_FLOATS, ON_INTEGERS, ON_NUMBERS, evaluate
from attnkern.mods.ir.traced import TracedMods
from attnkern.offline import compile_attention, compile_backward
from attnkern.triton.codegen.functions import clauses_of, lower, score_function
from attnkern.triton.common.mods import tile_pairs
from attnkern.triton.common.sequences import dense_sequence
from attnkern.triton.config import tables
from attnkern.triton.runtime.arguments import scoring_of
from benchmarks.harness.resources import most_usage
from tests.support.machine import DEVICE, INTERPRETED, ON_GPU
from tests.support.settings import SHARED_MEMORY, SM86, SM90, spill_limit

runs_kernels = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or the interpreter")
SIDE, FIRST_QUERY, FIRST_KEY = 16, 48, 32
REALS = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 49.0, 1e-3, 1.00390625, 1.01171875, -20.0, 3.5, torch.inf, -torch.inf]
WHOLES = [0, 1, -1, 2, -2, 3, -3, 7, -7, 16, -16, 100, -129, 40000, 2**31 - 1, -(2**31) + 1]


@triton.jit
def _tabulate(mods, function: tl.constexpr, tables, row, key, SIDE: tl.constexpr):
    side = tl.arange(0, SIDE)
    place = side[:, None] * SIDE + side[None, :]
    pairs = tile_pairs(mods, dense_sequence(tl.program_id(0), row, key), 2, row, key, side, side)
    results = function(place.to(tl.float32), pairs, mods.captured)
    for result in tl.static_range(len(tables)):
        tl.store(tables[result] + place, results[result])


def _problem(**options):
    q = torch.zeros(1, 64, 3, 16, dtype=torch.float16, device=DEVICE)
    return problem_of(q, q, q, **options)


def _check(program, tensors, rtol=0.0):
    lowered = lower(_problem()._replace(mods=TracedMods(score=program, tensors=tensors)), SIDE, SIDE)
    side = torch.arange(SIDE, dtype=torch.int32, device=DEVICE)
    queries, keys = FIRST_QUERY + side[:, None], FIRST_KEY + side[None, :]
    inputs = {"q_idx": queries, "row": queries, "kv_idx": keys, "b": side[None, :1], "h": side[None, 2:3]}
    expected = [result.expand(SIDE, SIDE) for result in evaluate(program, tensors, inputs)]
    tables = tuple(result.new_empty(SIDE, SIDE) for result in expected)
    _tabulate[(1,)](lowered.mods, score_function(program, lowered.context), tables, FIRST_QUERY, FIRST_KEY, SIDE)
    for index, table, result in zip(program.results, tables, expected, strict=True):
        step = program.steps[index]
        tolerance = rtol if step.dtype.is_floating_point else 0.0
        torch.testing.assert_close(
            table, result, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text, step=step: f"{step}: {text}"
        )


def _indices(builder):
    return builder.step("q_idx", torch.int32), builder.step("kv_idx", torch.int32)


def _operands(dtype):
    """Every pair of some awkward values."""
    builder = Builder()
    values = torch.tensor([*REALS, torch.nan] if dtype.is_floating_point else WHOLES, device=DEVICE).to(dtype)
    x, y = (builder.step("load", dtype, [index.apply("mod", SIDE)], 0) for index in _indices(builder))
    return builder, x, y, (values,)


@runs_kernels
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_ops_are_those_of_pytorch(dtype):
    builder, x, y, tensors = _operands(dtype)
    right = {"floordiv": y.eq(0).where(5, y), "mod": y.eq(0).where(5, y), "shl": y & 15, "shr": y & 15}
    ops = (*ON_NUMBERS, *ON_INTEGERS, *ON_BITS, *COMPARISONS)
    results = [x.apply(op) if op in ("neg", "abs", "not") else x.apply(op, right.get(op, y)) for op in ops]
    results += [x.apply(op, number) for op in ("floordiv", "mod") for number in (1, 8, 7, -8)]
    _check(builder.program(*results, ~(x < y) ^ x.to(torch.bool), x.like(-(2**31)), x.like(2**31 + 5)), tensors)


@runs_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_ops_are_those_of_pytorch(dtype):
    builder, x, y, tensors = _operands(dtype)
    binary = ("add", "sub", "mul", "div", "min", "max", *COMPARISONS)
    results = [x.apply(op, y) if op in binary else x.apply(op) for op in (*ON_NUMBERS, *ON_FLOATS, *COMPARISONS)]
    constants = [x.like(number) for number in (0.1, -torch.inf, torch.nan)]
    _check(builder.program(*results, *constants, 1 / -x, x * 20 * 0.05, x / 3), tensors, rtol=1e-5)


@runs_kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int16, torch.bool])
def test_narrow_dtypes_are_loaded_and_rounded_as_by_pytorch(dtype):
    wide = torch.float32 if dtype.is_floating_point else torch.int32
    builder, x, y, (values,) = _operands(wide)
    narrow = builder.step("load", dtype, [_indices(builder)[0].apply("mod", SIDE)], 1)
    _check(builder.program(narrow.to(wide), (x * y).to(dtype).to(wide)), (values, values.to(dtype)))


@runs_kernels
def test_shortcuts_for_indices_change_no_result():
    builder = Builder()
    q, k = _indices(builder)
    gaps = [gap.to(torch.float32) for gap in (q - k, k - q, abs(k - q), -abs(q - k), (q - k).to(torch.int64))]
    # The last of these overflows, and so is negative for some pairs.
    dividends = (q, k, q - k - 20, q * 1103515245 + k)
    parts = [x.apply(op, number) for x in dividends for op in ("floordiv", "mod") for number in (7, 8, 16, 48)]
    _check(builder.program(*gaps, *parts, (q.to(torch.float32) / 49).apply("floor")), ())


@runs_kernels
@pytest.mark.parametrize("shape", [(5, 7), (64, 40), (1, 1), (60, 64)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_indices_wrap_and_are_then_clamped(shape, is_transposed):
    builder = Builder()
    q, k = _indices(builder)
    table = torch.randn(shape, device=DEVICE)
    far = (q - k - 16).to(torch.int64) * 2**33
    places = [(builder.step("row", torch.int32), k), (k - q + 10, q - k - 20), (far, -far), (q.like(-1), q.like(99))]
    loads = [builder.step("load", torch.float32, place, 0) for place in places]
    _check(builder.program(*loads), (table.T if is_transposed else table,))


@pytest.mark.parametrize(
    ("of_score", "options", "divisor"),
    [
        (lambda s: 20 * torch.tanh(s / 20), {}, 20),
        (lambda s: s / 20, {"softcap": 5.0}, 1),
        (lambda s: s / 20, {"alibi_slopes": torch.ones(3, device=DEVICE)}, 1),
        (lambda s: s + torch.tanh(s / 20), {}, 1),
        (lambda s: (s / 20).floor(), {}, 1),
        # A hidden score is -inf, and must stay so.
        (lambda s: s / -20, {}, 1),
        (lambda s: s / 1e30, {}, 1),
        (lambda s: 20 / s, {}, 1),
    ],
)
def test_only_a_first_division_goes_into_the_scale(of_score, options, divisor):
    problem = _problem(scale=0.5, score_mod=lambda score, b, h, q, k: of_score(score), **options)
    assert (lower(problem).context.score_divisor, scoring_of(problem).scale) == (divisor, 0.5 / divisor)


@pytest.mark.parametrize(
    ("mask_mod", "count"),
    [
        (lambda b, h, q, k: (q >= k) | (k < 9), 1),
        (lambda b, h, q, k: (q >= k) & (q - k < 9), 2),
        (lambda b, h, q, k: (k < 3) | ((q >= k) & (q - k < 9)), 2),
        (lambda b, h, q, k: ((k < 3) & (q > 5)) | ((q >= k) & (q - k < 9)), 1),
        (lambda b, h, q, k: (q >= k) & (q != 20) & (k != 3) & (q - k != 5) & (q + k != 30) & (k < 60), 4),
    ],
)
def test_clauses_hold_together_where_the_mask_does(mask_mod, count):
    q, k = torch.arange(64, dtype=torch.int32)[:, None], torch.arange(64, dtype=torch.int32)[None, :]
    clauses = clauses_of(_problem(mask_mod=mask_mod).mods.mask)
    holding = [evaluate(clause, (), {"q_idx": q, "kv_idx": k})[0].expand(64, 64) for clause in clauses]
    assert len(clauses) == count
    assert torch.equal(torch.stack(holding).all(0), mask_mod(0, 0, q, k))


def _kernels(compile_pass, variant, dim=128, length=256, capability=SM90, **options):
    q = torch.empty(1, length, 2, dim, dtype=torch.bfloat16)
    return compile_pass(q, q, q, variant=variant, capability=capability, **options)


def _hashes(sizes, step):
    hashes = set()
    for rows, columns in sizes:
        table = torch.empty(rows, columns)
        (kernel,) = _kernels(
            compile_attention, "triton", 16, 16, score_mod=lambda s, b, h, q, k, t=table: s + t[h, k] * step
        )
        hashes.add(kernel.hash)
    return hashes


def test_a_kernel_belongs_to_its_program_and_not_to_the_sizes_of_its_tensors(without_interpreter):
    sizes = [(1, 1), (2, 16), (16, 17), (3, 1), (32, 256)]
    one, other = without_interpreter(_hashes, sizes, 2.0), without_interpreter(_hashes, sizes[:1], 3.0)
    assert len(one) == 1
    assert one != other


def _with_every_kind_of_mod(compile_pass, variant, dim, capability):
    ids, table = torch.empty(256, dtype=torch.int64), torch.empty(256, 256, dtype=torch.int64)
    kernels = _kernels(
        compile_pass,
        variant,
        dim,
        capability=capability,
        mask_mod=lambda b, h, q, k: (ids[q] == ids[k]) & (table[q, k] > 0),
        score_mod=lambda s, b, h, q, k: torch.tanh(s),
        bias=torch.empty(256, 256, requires_grad=compile_pass is compile_backward),
        deterministic=True,
    )
    return most_usage(kernels).shared_bytes


@pytest.mark.cross_product
@pytest.mark.parametrize("compile_pass", [compile_attention, compile_backward])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("variant", "capability"), [("hopper", SM90), ("triton", SM90), ("triton_persistent_tma", SM90), ("triton", SM86)]
)
def test_what_mods_load_fits_each_card(without_interpreter, compile_pass, variant, dim, capability):
    assert (
        without_interpreter(_with_every_kind_of_mod, compile_pass, variant, dim, capability)
        <= SHARED_MEMORY[capability]
    )


def _alibi(score, b, h, q_idx, kv_idx):
    return score + (kv_idx - q_idx) * torch.exp2(-0.5 * (h + 1))


def _spills_with_causal_as_a_mask(score_mod):
    with mock.patch.object(tables, "SHORT_KEYS", 0):
        _, kernel = _kernels(compile_attention, "hopper", mask_mod=lambda b, h, q, k: q >= k, score_mod=score_mod)
    return most_usage([kernel]).spill_bytes


@pytest.mark.parametrize("score_mod", [None, _alibi])
def test_causal_as_a_mask_leaves_hopper_without_spills(without_interpreter, score_mod):
    assert without_interpreter(_spills_with_causal_as_a_mask, score_mod) <= spill_limit(0)


def _compiles_distance_under_a_mask():
    mods = {"mask_mod": lambda b, h, q, k: q >= k, "score_mod": lambda s, b, h, q, k: s + (q - k)}
    return [kernel.name for kernel in _kernels(compile_attention, "hopper", **mods)]


def test_a_distance_under_a_mask_does_not_crash_the_compiler(without_interpreter):
    assert without_interpreter(_compiles_distance_under_a_mask) == ["list_blocks", "hopper_forward"]
