"""The rotary kernel and its plain form against a product of complex numbers in float64."""

import pytest
import torch

from attnkern import offline
from attnkern.compat.flash import rotary as plain
from attnkern.triton.kvcache import rotary as kernel
from tests.compat.flash_calls import tables, turned
from tests.support.cases import Case, assert_identical, require
from tests.support.layouts import every_second
from tests.support.machine import DEVICE


@pytest.mark.parametrize("rotate", [kernel.rotate, plain.rotate_in_torch], ids=["kernel", "plain"])
@pytest.mark.parametrize(
    ("dim", "pairs", "step", "interleaved"), [(64, 32, 1, True), (59, 24, 1, False), (40, 3, 0, True)]
)
def test_result_is_rounded_once_and_a_position_outside_the_tables_gives_nan(rotate, dim, pairs, step, interleaved):
    x, k, v, _ = Case(2, 2, batch=4, heads=9, dim=dim).inputs()
    require("triton" if rotate is kernel.rotate else "torch", x, k, v)
    cos, sin = tables(20, pairs, x.dtype)
    starts = torch.tensor([0, 18, -2, 2**32], device=DEVICE)
    strided = (every_second(3)(x), every_second(1)(cos), every_second(0)(sin), every_second(0)(starts))
    out = rotate(*strided, step, interleaved)
    positions = starts[:2, None] + step * torch.arange(2, device=DEVICE)
    assert_identical(out[:2], turned(x[:2], cos, sin, positions, interleaved))
    assert out[2:, ..., : 2 * pairs].isnan().all()


def _compiled_name():
    x, table = torch.empty(2, 1, 8, 128, dtype=torch.bfloat16), torch.empty(9, 32)
    launch = kernel.launch_of(x, x, table, table, torch.zeros(2, dtype=torch.int32), 1, False)
    with offline.active_driver(offline._AbsentDriver((9, 0))):
        return launch.compile().name


def test_kernel_compiles_for_hopper(without_interpreter):
    assert without_interpreter(_compiled_name) == "rotate_heads"
