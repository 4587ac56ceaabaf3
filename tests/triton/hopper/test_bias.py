"""`hopper` loads a bias by TMA, skips the blocks that a mask hides, and sums the gradient in its backward kernel."""

import math
import random
from unittest import mock

import pytest
import torch

from attnkern.mods.ir.traced import EMPTY, FULL, PARTIAL, UserMods
from attnkern.mods.trace import trace
from attnkern.offline import compile_attention, compile_backward
from attnkern.problem import Problem
from attnkern.triton.hopper.backward import workspace
from attnkern.triton.hopper.bias import host
from attnkern.triton.portable import mod_gradients
from benchmarks.harness.resources import most_usage
from tests.support.machine import DEVICE, HALF, ON_GPU, OTHER_HALF
from tests.support.mods import Bias, Modded, Mods, check_modded, check_with, train_with
from tests.support.settings import SHARED_MEMORY, SM90
from tests.support.training import Step, forward

LEAST = torch.finfo(torch.bfloat16).min
SIDE = 64


def _problem(bias, seq_q, seq_k, left=None, right=None, score_mod=None):
    q, k = (torch.empty(2, seq, 3, 16, dtype=HALF, device=DEVICE) for seq in (seq_q, seq_k))
    mods = trace(UserMods(bias, None, score_mod, None), q)
    return Problem(q, k, k, None, None, left, right, 0.25, None, False, mods=mods)


def _drawn_mask(draw, seq_q, seq_k, hiding):
    """Padding, documents or a causal mask, with some rows that hide everything and perhaps a stray number."""
    rows, keys = torch.arange(seq_q)[:, None] + seq_k - seq_q, torch.arange(seq_k).expand(seq_q, -1)
    cuts = [draw.randrange(1, seq_k) for _ in range(2)]
    seen = [draw.choice([keys < cut, keys >= cut, rows // cut == keys // cut, keys <= rows]) for cut in cuts]
    seen = torch.stack(seen)[:, None]
    seen[0, :, draw.randrange(seq_q) :][:, : draw.choice([0, 1, 200])] = False
    if hiding is False:
        return seen.to(DEVICE)
    mask = torch.where(seen, 0.0, hiding)
    mask[1, 0, draw.randrange(seq_q), draw.randrange(seq_k)] = draw.choice([0.0, 1.5])
    return mask.to(DEVICE)


def _scanned(problem):
    loaded = host.loaded(problem, host.DenseBias.of(problem), SIDE, SIDE, SIDE)
    for launch in loaded.launches:
        launch.run()
    return loaded.problem.mods.grid.kinds, loaded.descriptor.base


@pytest.mark.parametrize("seed", range(30 if ON_GPU else 3))
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_scan_leaves_out_only_what_changes_no_weight(seed):
    draw = random.Random(seed)
    seq_q, seq_k, hiding = draw.randrange(2, 130), draw.randrange(257, 330), (LEAST, -math.inf, False)[seed % 3]
    left, right = draw.choice([(None, None), (None, 0), (70, 9)])
    mask = _drawn_mask(draw, seq_q, seq_k, hiding)
    kinds, source = _scanned(_problem(mask, seq_q, seq_k, left, right))
    kinds = kinds.repeat_interleave(SIDE, 2).repeat_interleave(SIDE, 3)[:, :, :seq_q, :seq_k]
    gaps = (torch.arange(seq_k) - torch.arange(seq_k - seq_q, seq_k)[:, None]).to(DEVICE)
    in_band = (gaps >= -(seq_k if left is None else left)) & (gaps <= (seq_q if right is None else right))

    def weights(bias):
        bias = torch.where(bias != 0, 0.0, -math.inf) if hiding is False else bias
        return bias.masked_fill(~in_band, -math.inf).softmax(-1).nan_to_num()

    neutral, hidden = (1, 0) if hiding is False else (0, -math.inf)
    as_read = source[..., :seq_k].masked_fill(kinds == FULL, neutral).masked_fill(kinds == EMPTY, hidden)
    assert torch.equal(weights(as_read), weights(mask))


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_least_number_hides_a_block_unless_a_row_has_nothing_else_or_it_holds_a_nan():
    mask = torch.zeros(2, 1, 2 * SIDE, 5 * SIDE, device=DEVICE)
    mask[..., SIDE + 9 :] = LEAST
    mask[0, 0, SIDE + 3], mask[1, 0, 5, 3 * SIDE] = LEAST, math.nan
    padded = [FULL, PARTIAL, EMPTY, EMPTY, EMPTY]
    expected = [[padded, [PARTIAL] * 5], [[FULL, PARTIAL, EMPTY, PARTIAL, EMPTY], padded]]
    assert _scanned(_problem(mask, *mask.shape[2:]))[0][:, 0].tolist() == expected


def test_only_a_plain_sum_with_a_dense_tensor_leaves_its_program():
    table = torch.zeros(3, 8, 8, device=DEVICE)
    assert host.DenseBias.of(_problem(None, 8, 8, score_mod=lambda s, b, h, q, k: table[h, q, k] + s))
    for score_mod in (
        lambda s, b, h, q, k: s + table[h, k, q],
        lambda s, b, h, q, k: s + table[0, q, k],
        lambda s, b, h, q, k: s + table[h, q, k].half(),
        lambda s, b, h, q, k: s - table[h, q, k],
        lambda s, b, h, q, k: 2 * s + table[h, q, k],
        lambda s, b, h, q, k: s + s,
    ):
        assert host.DenseBias.of(_problem(None, 8, 8, score_mod=score_mod)) is None
    assert host.DenseBias.of(_problem(table, 8, 8)) and host.DenseBias.of(_problem(table.double(), 8, 8)) is None


def _shared_bytes(compile_pass, dim, dtype):
    q, k, v, _ = Step(70, 600, batch=2, dim=dim, dtype=torch.bfloat16).inputs("cpu")
    bias = torch.zeros(70, 600, dtype=dtype).requires_grad_(dtype != torch.bool and compile_pass is compile_backward)
    return most_usage(compile_pass(q, k, v, bias=bias, variant="hopper", capability=SM90)).shared_bytes


@pytest.mark.cross_product
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.bool], ids=str)
@pytest.mark.parametrize("dim", [16, 64, 96, 128, 192, 256])
@pytest.mark.parametrize("compile_pass", [compile_attention, compile_backward])
def test_a_bias_fits_in_shared_memory(without_interpreter, compile_pass, dim, dtype):
    assert 0 < without_interpreter(_shared_bytes, compile_pass, dim, dtype) <= SHARED_MEMORY[SM90]


@pytest.fixture
def _no_second_pass():
    with mock.patch.object(mod_gradients, "_plan", side_effect=AssertionError("a second pass over the weights")):
        yield


@pytest.mark.gpu
@pytest.mark.usefixtures("_no_second_pass")
@pytest.mark.parametrize(
    "case",
    [
        Modded(Step(333, 520, batch=3, heads=4, kv_heads=2), Bias("hqk", HALF)),
        Modded(Step(201, 405, batch=3, heads=4, causal=True), Bias("hqk", HALF)),
        Modded(Step(333, 405, batch=2, heads=3, dim=128, causal=True), Bias("bhqk", HALF)),
        Modded(Step(70, 99, batch=40, heads=4, dim=32, dtype=OTHER_HALF, dropout_p=0.2), Bias("hqk", OTHER_HALF)),
        Modded(Step(130, 405, batch=2, heads=3, dim=256), Bias("b1qk", HALF)),
    ],
    ids=str,
)
def test_the_gradient_comes_from_the_backward_kernel(case):
    check_modded("hopper", case)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [{"dim": 256}, {"dim": 192, "dim_v": 128}, {"dim": 128, "alibi": "heads"}], ids=str)
def test_the_gradient_keeps_weights_that_are_subnormal_in_float16(shape):
    """These kernels hold weights in 16 bits. The scale spreads them, and a large dO keeps their gradients normal."""
    step = Step(200, 520, batch=2, heads=3, dtype=torch.float16, scale=2.5 / math.sqrt(shape["dim"]), **shape)
    call, mods = Modded(step, Bias("bhqk", torch.float16)).call_and_mods()
    call = call._replace(d_out=64 * call.d_out)
    check_with(train_with("hopper", call, mods), call, mods)


@pytest.mark.gpu
def test_no_stage_is_loaded_again_before_it_has_been_read():
    """Three programs on an SM keep shared memory so busy that a read can take longer than a load."""
    call, _ = Modded(Step(1024, 256, batch=64, heads=12), Bias("hqk", HALF)).call_and_mods()
    first, *others = (forward("hopper", call).out for _ in range(8))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
def test_a_shared_bias_in_rounds():
    with mock.patch.multiple(workspace, MOST_BYTES=1, LEAST_WAVES=1e-3):
        check_modded("hopper", Modded(Step(333, 520, batch=3, heads=2), Bias("hqk", HALF)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_masks_match_float64(seed):
    draw = random.Random(seed)
    seq_q, seq_k, hiding = draw.randrange(257, 700), draw.randrange(520, 900), (LEAST, -math.inf, False)[seed % 3]
    seq_k -= seq_k % 16 * (seed % 2)
    mask = _drawn_mask(draw, seq_q, seq_k, hiding)
    mask = mask if hiding is False else mask.bfloat16().requires_grad_()
    call = Step(seq_q, seq_k, batch=2, heads=3, causal=seed % 4 == 0).call().with_options(bias=mask)
    mods = Mods({}, {"bias": mask})
    check_with(train_with("hopper", call, mods), call, mods)


@pytest.mark.gpu
@pytest.mark.parametrize("axes", ["hqk", "bhqk"])
def test_deterministic_gradients_have_equal_bits(axes):
    case = Modded(Step(333, 520, batch=8, heads=4, deterministic=True), Bias(axes, HALF))
    (first, first_bias), (second, second_bias) = check_modded("hopper", case), check_modded("hopper", case)
    assert torch.equal(first.dq, second.dq) and torch.equal(*first_bias, *second_bias)
