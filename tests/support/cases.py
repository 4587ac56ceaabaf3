"""A test's inputs as a record, and the one way in which tests call and grade a variant."""

from dataclasses import dataclass, field, fields

import pytest
import torch

import attnkern
from benchmarks.harness.oracles import oracle
from tests.support.machine import CARD_KERNEL, DEVICE, HALF, ON_GPU

# Without the other card's kernel, which would only be skipped.
_NAMES = tuple(name for name in attnkern.variants() if name == CARD_KERNEL or name not in ("hopper", "ampere"))
# The variants that launch kernels of the package's own for both passes, and those that do for the forward pass.
KERNELS = tuple(name for name in attnkern.variants() if name.startswith((CARD_KERNEL, "triton")))
FORWARD_KERNELS = (*KERNELS, "split_kv")
# Inductor takes ten seconds and more to compile each new kind of input, so it gets chosen tests only.
QUICK_VARIANTS = tuple(name for name in _NAMES if name != "flex_inductor")
VARIANTS = _NAMES if ON_GPU else QUICK_VARIANTS
# Each has one of two switches. `triton` runs the same code with neither, and `triton_persistent_tma` with both.
ONE_SWITCH = ("triton_tma", "triton_persistent")

EVERY_OPTION = {"window": (70, 20), "scale": 0.3, "softcap": 4.0, "alibi": "batch", "sinks": True}


@dataclass(frozen=True)
class Case:
    seq_q: int = 130
    seq_k: int = 130
    batch: int = 1
    heads: int = 2
    kv_heads: int | None = None
    dim: int = 64
    dim_v: int | None = None
    dtype: torch.dtype = HALF
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # slopes for each of the "heads", or for each head of the "batch"
    sinks: bool = False
    seed: int = 0
    # Where the case runs besides the default places.
    inductor: bool = field(default=False, repr=False)
    interpreter: bool = field(default=True, repr=False)

    def __str__(self):
        changed = [f.name for f in fields(self)[2:] if f.repr and getattr(self, f.name) != f.default]
        words = [name if getattr(self, name) is True else f"{name}={getattr(self, name)}" for name in changed]
        return ",".join([f"{self.seq_q}x{self.seq_k}", *words]).replace("torch.", "").replace(" ", "")

    @property
    def compilation(self):
        """Equal for cases that share a compiled kernel. Empty for the plain one, which most other tests use too."""
        left, _ = self.window or (None, None)
        switches = (left is not None, self.softcap is not None, self.alibi, self.sinks, (self.scale or 0) < 0)
        key = (self.dim, self.dim_v or self.dim, self.dtype, any(switches) and switches, self.scale == 0)
        return "" if key == (64, 64, HALF, False, False) else str(key)

    def inputs(self, device=DEVICE):
        """q, k, v and the options."""
        generator = torch.Generator().manual_seed(self.seed)
        kv_shape = (self.batch, self.seq_k, self.kv_heads or self.heads)
        shapes = (
            (self.batch, self.seq_q, self.heads, self.dim),
            (*kv_shape, self.dim),
            (*kv_shape, self.dim_v or self.dim),
        )
        q, k, v = (torch.randn(shape, generator=generator).to(device, self.dtype) for shape in shapes)
        options = {"causal": self.causal, "window": self.window, "scale": self.scale, "softcap": self.softcap}
        if self.alibi is not None:
            shape = {"heads": (self.heads,), "batch": (self.batch, self.heads)}[self.alibi]
            options["alibi_slopes"] = (0.2 * torch.rand(shape, generator=generator)).to(device)
        if self.sinks:
            # Near the lse of the keys, so that neither side is negligible.
            options["sinks"] = (3 + torch.randn(self.heads, generator=generator)).to(device)
        return q, k, v, options


def each_variant(cases, variants=VARIANTS):
    """Parametrises a test over `variant` and `case`. The interpreter gives a variant with one switch only one case."""
    is_covered = not ON_GPU and {"triton", "triton_persistent_tma"} <= set(variants)
    pairs = []
    for variant in variants:
        wanted = [(variant, case) for case in cases if _is_wanted(variant, case)]
        pairs += wanted[:1] if is_covered and variant in ONE_SWITCH else wanted
    return pytest.mark.parametrize(("variant", "case"), pairs, ids=str)


def _is_wanted(variant, case):
    if variant == "flex_inductor":
        return case.inductor
    if variant == "split_kv" and not ON_GPU and case.dtype != HALF and isinstance(case.seq_q, int) and case.seq_q > 64:
        # The interpreter runs these as float32, in tiles so small that each takes seconds.
        return False
    return case.interpreter or ON_GPU or variant == "torch"


def require(variant, q, k, v, **options):
    """Skips the test if the variant says that it cannot run. dispatch/test_backends.py pins what it may say that of."""
    if variant is not None and (reasons := attnkern.explain(q, k, v, **options)[variant]):
        pytest.skip(f"{variant}: {'; '.join(reasons)}")


def attend(variant, q, k, v, **options):
    require(variant, q, k, v, return_lse=True, **options)
    return attnkern.attention(q, k, v, variant=variant, return_lse=True, **options)


def attend_and_check(variant, q, k, v, **options):
    out, lse = attend(variant, q, k, v, **options)
    oracle.check(out, lse, q, k, v, **options)
    return out, lse


def check_case(variant, case):
    q, k, v, options = case.inputs()
    return attend_and_check(variant, q, k, v, **options)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
