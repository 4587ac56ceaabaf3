"""Plain work that takes a machine to its limits, which the rates of attention are shares of."""

from typing import NamedTuple

from benchmarks.harness.cases.dtypes import E4M3, ITEMSIZE, result_itemsize


class Matmul(NamedTuple):
    """Of two square matrices, into their own dtype, or from fp8 into bf16."""

    side: int
    dtype: str

    @property
    def flops(self) -> int:
        return 2 * self.side**3

    @property
    def bytes_moved(self) -> int:
        return self.side**2 * (2 * ITEMSIZE[self.dtype] + result_itemsize(self.dtype))


class Stream(NamedTuple):
    """A copy reads half of its bytes and writes the other half. A read only sums them."""

    bytes_moved: int
    writes: bool

    @property
    def flops(self) -> int:
        return 0


Limit = Matmul | Stream

# On an H100 each takes about a millisecond, so its launch and its last wave are lost in it.
_GPU_SIDE, _GPU_BYTES = 8192, 2 << 30
# The bytes are far beyond the caches that one core has to itself.
_CPU_SIDE, _CPU_BYTES = 512, 64 << 20

# By device, and by name.
LIMITS: dict[str, dict[str, Limit]] = {
    "cuda": {
        "matmul-bf16": Matmul(_GPU_SIDE, "bfloat16"),
        "matmul-e4m3": Matmul(_GPU_SIDE, E4M3),
        "copy": Stream(_GPU_BYTES, writes=True),
        "read": Stream(_GPU_BYTES, writes=False),
    },
    "cpu": {
        "matmul-bf16": Matmul(_CPU_SIDE, "bfloat16"),
        # Without instructions for bf16 this is the faster, and attention widens its inputs to use it.
        "matmul-fp32": Matmul(_CPU_SIDE, "float32"),
        "copy": Stream(_CPU_BYTES, writes=True),
        "read": Stream(_CPU_BYTES, writes=False),
    },
}
