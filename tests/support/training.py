"""The inputs of a training step as a record, dense or packed, and the one way in which tests run one."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import attnkern
from tests.support.cases import EVERY_OPTION, KERNELS, VARIANTS, Case, each_variant, require
from tests.support.machine import CARD_KERNEL, DEVICE, ON_GPU

# Each switch costs a GPU several compilations, and each call costs the interpreter seconds. So the variants that
# share the source of `triton` get only the cases that every variant gets.
MAIN_KERNELS = (CARD_KERNEL, "triton")
MAIN = (*MAIN_KERNELS, "torch")
MAIN_AND_FLEX = (*MAIN, *(name for name in VARIANTS if name.startswith("flex")))
OWN = (*KERNELS, "torch")
# For cases that are not worth a compilation.
UNCOMPILED = ("torch",) if ON_GPU else ("triton", "torch")

GROUPED = {"heads": 4, "kv_heads": 2} if ON_GPU else {"heads": 2, "kv_heads": 1}
# One compilation with every term of the gradients, and one for packed sequences with every switch besides.
EVERY_TERM = {**EVERY_OPTION, "d_lse": True}
EVERY_SWITCH = {**EVERY_TERM, "deterministic": True, "dropout_p": 0.25}
PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


class Call(NamedTuple):
    """Packed tensors have no batch axis, and their offsets are among the options."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    options: dict
    seed: int | None = None  # set before the call, for dropout

    @property
    def is_packed(self):
        return "cu_seqlens_q" in self.options

    @property
    def inputs(self):
        """Those that have gradients."""
        sinks = self.options.get("sinks")
        return [self.q, self.k, self.v] + ([] if sinks is None else [sinks])

    def with_options(self, **options):
        return self._replace(options=self.options | options)

    def with_inputs(self, q, k, v, sinks=None):
        return self._replace(q=q, k=k, v=v).with_options(sinks=sinks)

    def with_leaves(self):
        """The same memory, as inputs that need a gradient."""
        return self.with_inputs(*(tensor.detach().requires_grad_() for tensor in self.inputs))

    def with_each(self, change):
        return self._replace(**{name: change(getattr(self, name)) for name in ("q", "k", "v", "d_out")})


class Result(NamedTuple):
    out: Tensor
    lse: Tensor
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    d_sinks: Tensor | None = None


@dataclass(frozen=True)
class Step(Case):
    d_lse: bool = False  # whether the loss uses the lse too
    deterministic: bool = False
    dropout_p: float = 0.0

    @property
    def compilation(self):
        switches = (self.d_lse, self.deterministic, self.dropout_p > 0)
        return f"{type(self).__name__}{super().compilation}{switches}"

    def call(self, device=DEVICE):
        q, k, v, options = self.inputs(device)
        generator = torch.Generator().manual_seed(self.seed + 1)
        d_out = torch.randn(*q.shape[:3], v.shape[3], generator=generator).to(device, self.dtype)
        d_lse = torch.randn(self.batch, self.heads, self.seq_q, generator=generator).to(device) if self.d_lse else None
        options |= {"deterministic": self.deterministic, "dropout_p": self.dropout_p}
        return Call(q, k, v, d_out, d_lse, options, self.seed if self.dropout_p else None)


@dataclass(frozen=True)
class Packed(Step):
    """`seq_q` and `seq_k` hold the length of each sequence. Without `seq_k`, the keys have the queries' lengths."""

    seq_q: tuple[int, ...] = ()
    seq_k: tuple[int, ...] | None = None
    outside: tuple[int, int] = (0, 0)  # tokens before the first sequence, and after the last
    batch: int = field(default=1, init=False, repr=False)

    def __str__(self):
        sides = (self.seq_q, self.seq_k or self.seq_q)
        names = ["+".join(map(str, side)) if len(side) < 9 else f"{sum(side)}in{len(side)}" for side in sides]
        return Case.__str__(dataclasses.replace(self, seq_q=names[0], seq_k=names[1]))

    def call(self, device=DEVICE):
        sides = (self.seq_q, self.seq_k or self.seq_q)
        seq_q, seq_k = (sum(side) + sum(self.outside) for side in sides)
        shared = {f.name: getattr(self, f.name) for f in dataclasses.fields(Step)}
        dense = Step(**shared | {"seq_q": seq_q, "seq_k": seq_k}).call(device)
        offsets = (list(itertools.accumulate(side, initial=self.outside[0])) for side in sides)
        packing = [torch.tensor(side, dtype=torch.int32, device=device) for side in offsets]
        packing += [max(side, default=0) for side in sides]
        call = dense.with_each(lambda tensor: tensor[0]).with_options(**dict(zip(PACKING, packing, strict=True)))
        if self.alibi == "batch":
            slopes = 0.2 * torch.rand(len(self.seq_q), self.heads, generator=torch.Generator().manual_seed(self.seed))
            call = call.with_options(alibi_slopes=slopes.to(device))
        return call._replace(d_lse=dense.d_lse[0]) if self.d_lse else call


def each_of(*groups):
    """Parametrises a test over `variant` and `case`, from pairs of cases and the variants that get them."""
    marks = [each_variant(cases, variants) for cases, variants in groups]
    return pytest.mark.parametrize(("variant", "case"), [pair for mark in marks for pair in mark.args[1]], ids=str)


def require_call(variant, call):
    if variant is not None:
        require(variant, call.q, call.k, call.v, return_lse=True, **call.options)


def attend(variant, call):
    """The output and the lse, with nothing else that a compiler or a CUDA graph would have to capture."""
    function = attnkern.varlen_attention if call.is_packed else attnkern.attention
    return function(call.q, call.k, call.v, variant=variant, return_lse=True, **call.options)


def forward(variant, call):
    require_call(variant, call)
    if call.seed is not None:
        torch.manual_seed(call.seed)
    return Result(*attend(variant, call))


def backward(result, call, **keywords):
    """Completes the result of a call whose inputs are leaves."""
    ends = [(result.out, call.d_out)] + ([] if call.d_lse is None else [(result.lse, call.d_lse)])
    outputs, d_outputs = zip(*ends, strict=True)
    gradients = torch.autograd.grad(outputs, call.inputs, d_outputs, **keywords)
    return Result(result.out.detach(), result.lse.detach(), *gradients)


def train(variant, call):
    call = call.with_leaves()
    return backward(forward(variant, call), call)
