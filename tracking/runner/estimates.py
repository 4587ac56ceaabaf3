"""What preparing a point asks of the machine, so that the pool can share the points out."""

from benchmarks.harness.cases import CASES, CORNERS, INFERENCE_CORNERS, Case, Pass, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import ITEMSIZE
from benchmarks.harness.sets import DEFAULT, GRIDS
from tracking.analysis.rates import LIMIT_SUITES
from tracking.analysis.variants import default_kernel
from tracking.runner.points import Point

_BYTES_PER_ELEMENT = 2
# How many times q, k, v and the output are held. A backward pass adds their gradients and float32 accumulators.
_FORWARD_COPIES, _BACKWARD_COPIES = 2, 6
_GRADIENT_CHECK_BYTES = 3 << 30
_BIAS_CHECK_BYTES = 3 << 30
_OUTPUT_CHECK_BYTES = 2 << 30
_PREFILL_CHECK_BYTES = 5 << 30
_BLOCK_MASK_BYTES = 1 << 30
_LIMIT_BYTES = 3 << 30
_LONG_PREFILL = 4096
_FLOAT64_COPIES = 4


def group(point: Point) -> tuple[str, ...]:
    """Points of one group share compilations or checks, and other groups can be prepared meanwhile."""
    if point.suite in LIMIT_SUITES.values():
        return (point.variant,)
    grid, case = GRIDS[point.suite], case_named(point.case)
    # cuDNN builds a plan for each shape in each process. As the reference of our default variant, it has them already.
    ours = default_kernel(point.suite)
    variant = ours if point.variant == "cudnn" else point.variant
    if isinstance(case, CacheCase):
        # Heads and queries decide the kernel, and there are too many shapes for one worker to build cuDNN's plans.
        return variant, f"{max(case.queries)} queries of {case.heads} heads on {case.kv_heads}", case.dtype
    if case.mod or case.blocks:
        # FlexAttention is compiled for each case and pass, once for all variants, and our kernels for each mod.
        return point.case.rpartition("-")[0], grid.pass_.name
    if point.case not in CASES and point.variant in (DEFAULT, "cudnn", "fa2", "efficient"):
        # A shape of one's own. These peers compile nothing, and would each build cuDNN's plan again as the reference.
        return point.case, grid.pass_.name
    if point.case in CORNERS or point.case in INFERENCE_CORNERS:
        # Nearly each has kernels of its own.
        return variant, point.case
    if ours == DEFAULT:
        return variant, *_kernel_and_plans(case, grid.pass_)
    if case.out_dtype is not None:
        return variant, case.dtype, str(case.dim)
    if grid.pass_ is Pass.FORWARD and not case.is_packed:
        return (variant,) if case.dtype == "bfloat16" else (variant, case.dtype)
    # A backward kernel is slow to compile, and so is cuDNN's plan for each shape: one grid is enough for a worker.
    return variant, point.case.rpartition("-")[0]


def _kernel_and_plans(case: Case, pass_: Pass) -> tuple[str, ...]:
    """In a large grid, a group has a kernel or two, and at most a few dozen shapes for cuDNN to plan."""
    kernel = (pass_.name, case.dtype, f"{case.dim} and {case.dim_v}", "packed" if case.is_packed else "dense")
    # The reference of packed sequences has no plans. The fp16 grids have the most shapes for each kernel.
    return (*kernel, f"{case.heads} heads") if case.dtype == "float16" and not case.is_packed else kernel


def gpu_bytes(point: Point) -> int:
    """A generous estimate of the most that the point holds on the card."""
    if point.suite in LIMIT_SUITES.values():
        return _LIMIT_BYTES
    case = case_named(point.case)
    if isinstance(case, CacheCase):
        # An fp8 tensor is drawn in 16 bits first.
        largest = case.for_reference.bytes_held
        # Every query of a request is checked, so a long prefill needs more room than a decode.
        check = _PREFILL_CHECK_BYTES if max(case.queries) >= _LONG_PREFILL else _OUTPUT_CHECK_BYTES
        # The oracle holds several float64 copies of a request's keys and values.
        check += _FLOAT64_COPIES * 8 * max(case.keys) * case.kv_heads * case.dim
        return largest + _FORWARD_COPIES * case.bytes_held + check
    tensors = case.elements * max(_BYTES_PER_ELEMENT, ITEMSIZE[case.dtype]) + case.bias_bytes
    if GRIDS[point.suite].pass_ is not Pass.FORWARD:
        # SDPA writes a bias's gradient for each sequence, and then sums them.
        of_a_bias = case.batch * case.bias_bytes + _BIAS_CHECK_BYTES if case.bias else 0
        return _BACKWARD_COPIES * tensors + _GRADIENT_CHECK_BYTES + of_a_bias
    # The check holds an output of another dtype in float32, twice.
    copies = _FORWARD_COPIES + (case.out_dtype is not None)
    return copies * tensors + _OUTPUT_CHECK_BYTES + (0 if case.mod is None else _BLOCK_MASK_BYTES)
