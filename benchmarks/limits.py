"""What the machine reaches on plain work: the limits that attention's rates are set against."""

import functools

import torch
from torch import Tensor

from benchmarks.harness import sets, timer
from benchmarks.harness.cases.dtypes import ITEMSIZE
from benchmarks.harness.cases.limits import LIMITS, Limit, Matmul, Stream
from benchmarks.harness.oracles import oracle
from benchmarks.harness.suite import Samples, Skip, samples, unit

_FIRST_WITH_FP8 = (8, 9)
_CHECKED_SIDE = 64
# Relative L2. Far above what bf16 and the short sums of fp8 tensor cores lose, and far below another product's.
_LARGEST_ERROR = 0.1


class Gpu:
    version = "1"
    grid = sets.LIMITS_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 180

    def prepare(self, case: str, variant: str) -> None:
        make_call(LIMITS[self.grid.device][case], self.grid.device)

    @unit("seconds")
    def track_seconds(self, case: str, variant: str) -> Samples:
        return samples(seconds(LIMITS[self.grid.device][case], self.grid.device))


class Cpu(Gpu):
    version = "1"
    grid = sets.LIMITS_CPU
    params = grid.axes


def seconds(limit: Limit, device: str) -> list[float]:
    # A flush by writing would leave the stream its dirty lines to store.
    calls = {"limit": make_call(limit, device)}
    return timer.side_by_side(calls, device=device, clean_l2=isinstance(limit, Stream))["limit"]


def make_call(limit: Limit, device: str) -> timer.Call:
    if device == "cpu":
        torch.set_num_threads(1)  # As for attention.
    generator = torch.Generator(device).manual_seed(0)
    return _matmul(limit, generator) if isinstance(limit, Matmul) else _stream(limit, generator)


def _matmul(limit: Matmul, generator: torch.Generator) -> timer.Call:
    device, is_fp8 = generator.device, ITEMSIZE[limit.dtype] == 1
    if is_fp8 and device.type == "cuda" and torch.cuda.get_device_capability() < _FIRST_WITH_FP8:
        raise Skip("this card has no fp8 tensor cores")
    size, dtype = (limit.side, limit.side), getattr(torch, limit.dtype)
    a, b = (torch.randn(size, generator=generator, device=device, dtype=torch.float32).to(dtype) for _ in range(2))
    one = torch.ones((), dtype=torch.float32, device=device)

    # cuBLAS takes fp8 only with the second matrix by columns.
    def call() -> Tensor:
        if is_fp8:
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return a @ b.T

    corner = slice(_CHECKED_SIDE)
    exact = a[corner].float().double() @ b[corner].float().double().T
    error = float((call()[corner, corner] - exact).norm() / exact.norm())
    oracle.require(error < _LARGEST_ERROR, f"the product has a relative error of {error:.3g}")
    return call


def _stream(limit: Stream, generator: torch.Generator) -> timer.Call:
    elements = limit.bytes_moved // ITEMSIZE["float32"] // (2 if limit.writes else 1)
    source = torch.randn(elements, generator=generator, device=generator.device, dtype=torch.float32)
    return functools.partial(torch.empty_like(source).copy_, source) if limit.writes else source.sum
