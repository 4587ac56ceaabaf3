"""Products of float32 tiles from bfloat16 parts. The interpreter's attention kernels leave the parts out."""

import math

import pytest
import torch
import triton
import triton.language as tl

from attnkern.triton.common.mma import SLICE, sliced_product
from attnkern.triton.common.split_product import parts_of
from tests.support.machine import DEVICE, INTERPRETED, ON_GPU

pytestmark = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or the interpreter")
FLOAT32 = torch.finfo(torch.float32)
# wgmma takes 64 rows, and mma.sync fewer.
ROWS, KEYS = 64, 16


@triton.jit
def _split(x, parts, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    found = parts_of(tl.load(x + places))
    for index in tl.static_range(3):
        tl.store(parts + index * COUNT + places, found[index])


@triton.jit
def _multiply(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, SWAPPED: tl.constexpr):
    down, across, acc = tl.arange(0, M)[:, None], tl.arange(0, N), tl.zeros([M, N], tl.float32)
    for first in range(0, K, STEP):
        columns = first + tl.arange(0, STEP)[None, :]
        acc = sliced_product(tl.load(a + down * K + columns), tl.load(b + across[:, None] * K + columns), acc, SWAPPED)
    tl.store(out + down * N + across[None, :], acc)


def _product(a, b, step=None, swapped=False):
    out = torch.empty(len(a), len(b), device=DEVICE)
    _multiply[(1,)](a.to(DEVICE), b.to(DEVICE), out, len(a), len(b), a.shape[1], step or a.shape[1], swapped)
    return out.cpu()


def _operands(dim, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(ROWS, dim, generator=generator), torch.randn(KEYS, dim, generator=generator)


def test_the_parts_add_up_to_any_finite_number():
    bits = torch.randint(-(2**31), 2**31, (1024,), generator=torch.Generator().manual_seed(0))
    x = bits.int().view(torch.float32).nan_to_num()
    x[:5] = torch.tensor([FLOAT32.max, FLOAT32.min, FLOAT32.tiny, 1e-42, 0.0])
    parts = torch.empty(3, len(x), dtype=torch.bfloat16, device=DEVICE)
    _split[(1,)](x.to(DEVICE), parts, len(x))
    error = (parts.cpu().double().sum(0) - x.double()).abs()
    assert (error <= torch.where(x.abs() < 2.0**-110, 2.0**-134, 0).double()).all()


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 2))
@pytest.mark.parametrize("dim", [16, 128])
def test_a_product_is_as_exact_as_float32_whatever_the_size_of_each_column(dim, seed):
    a, b = _operands(dim, seed)
    sizes = torch.logspace(-25, 25, dim)
    a, b = a * sizes, b / sizes
    error = (_product(a, b) - a.double() @ b.double().T).abs() / (a.abs().double() @ b.abs().double().T)
    assert error.max() < 3 * FLOAT32.eps


def test_a_product_with_one_keeps_every_bit():
    a, _ = _operands(KEYS)
    a[0, :2] = torch.tensor([FLOAT32.max, FLOAT32.min])
    assert torch.equal(_product(a, torch.eye(KEYS)), a)


def test_infinity_and_nan_go_where_float32_takes_them():
    a, b = _operands(16)
    a[0, 0], a[1, 1], a[2, 2], a[3, :2], b[0, 3] = math.inf, -math.inf, math.nan, math.inf, -math.inf
    # A number without smaller parts, and a zero.
    b[1, 0], b[2, 0] = 1.0, 0.0
    torch.testing.assert_close(_product(a, b), (a.double() @ b.double().T).float(), equal_nan=True)


@pytest.mark.gpu
def test_a_product_has_the_same_bits_swapped_and_in_steps():
    a, b = _operands(128)
    whole = _product(a, b)
    assert torch.equal(_product(b, a, swapped=True).T, whole)
    assert torch.equal(_product(a, b, step=SLICE.value), whole)
