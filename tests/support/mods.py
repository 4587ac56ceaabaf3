"""Masks, score functions and biases for tests, and the one way in which tests run and grade a call that has them.

Each recipe is one program, and so costs a GPU several compilations for each variant. Sizes and values cost none.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tests.support.cases import Case
from tests.support.grading import check, check_learned
from tests.support.machine import DEVICE, ON_HOPPER
from tests.support.serving import Cached, serve_and_check
from tests.support.training import MAIN, Call, Packed, Result, forward

# For checks that reach nothing of a kernel's own. Without its card `triton` stands in for `hopper`.
ONE_KERNEL = ("hopper" if ON_HOPPER else "triton", "torch")
MAIN_AND_EAGER = (*MAIN, "flex_eager")


class Extent(NamedTuple):
    """What a recipe must cover."""

    sequences: int
    heads: int
    seq_q: int  # the longest
    seq_k: int
    device: str
    generator: torch.Generator

    @property
    def positions(self):
        return max(self.seq_q, self.seq_k)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32).to(self.device)

    def document_ids(self):
        """Three documents in each sequence, the middle one the longest."""
        third = self.positions // 3 + 1
        first_end, last_start = self.integers(0, third, 2, self.sequences, 1)
        position = torch.arange(self.positions, device=self.device)
        return (position > first_end).int() + (position > self.positions - last_start).int()


class Mods(NamedTuple):
    options: dict
    tensors: dict[str, Tensor]  # what the options read

    @property
    def learned(self):
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    def __or__(self, other):
        return Mods(self.options | other.options, self.tensors | other.tensors)


def documents(extent):
    ids = extent.document_ids()
    return Mods({"mask_mod": lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b, kv_idx]}, {"ids": ids})


def checkers(extent):
    """Captures nothing, differs by head, and leaves some rows empty. Its squares hold whole tiles and straddle some."""

    def mask_mod(b, h, q_idx, kv_idx):
        return ((q_idx // 144 + kv_idx // 136 + h) % 3 != 1) & (q_idx != 7)

    return Mods({"mask_mod": mask_mod}, {})


def curved(extent):
    """Its slope depends on the score, and the rest on every index."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return 3 * torch.tanh(score / 2) + torch.sin(0.1 * (q_idx - 2 * kv_idx) + b - h)

    return Mods({"score_mod": score_mod}, {})


def learned(extent):
    """A factor for each head, and a table by distance that is read from both of its ends."""
    gain = (1 + extent.normal(extent.heads) / 4).requires_grad_()
    table = extent.normal(extent.heads, 41).requires_grad_()

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * gain[h] + table[h, (q_idx - kv_idx).clamp(-20, 20)]

    return Mods({"score_mod": score_mod}, {"gain": gain, "table": table})


def undefined_ahead(extent):
    """NaN, in value and in every derivative, for keys after the query. Needs `causal` and equal lengths."""
    decay = torch.tensor(0.1, device=extent.device, requires_grad=True)

    def score_mod(score, b, h, q_idx, kv_idx):
        return (score - decay) * torch.sqrt((q_idx - kv_idx + 0.5) / 64)

    return Mods({"score_mod": score_mod}, {"decay": decay})


def masking_score(extent):
    """Hides by -inf: the first blocks of late rows, and all of row 7."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where((kv_idx < q_idx - 9) | (q_idx == 7), -math.inf, score)

    return Mods({"score_mod": score_mod}, {})


@dataclass(frozen=True)
class Bias:
    """`axes` spells its shape: a letter of "bhqk" for an axis in full, and 1 for one that is broadcast."""

    axes: str = "bhqk"
    dtype: torch.dtype = torch.float32
    learns: bool = True

    @property
    def __name__(self):
        return f"bias[{self.axes}]{str(self.dtype).removeprefix('torch.')}{'' if self.learns else 'fixed'}"

    def __call__(self, extent):
        sizes = dict(zip("bhqk1", (*extent[:4], 1), strict=True))
        values = extent.normal(*map(sizes.get, self.axes))
        bias = values > -0.5 if self.dtype == torch.bool else values.to(self.dtype).requires_grad_(self.learns)
        return Mods({"bias": bias}, {"bias": bias})


EVERY_MOD = (documents, learned, Bias("b1qk"))


class Modded:
    """A case of any kind, with the mods of some recipes."""

    def __init__(self, case: Case, *recipes: Callable[[Extent], Mods]):
        self.case, self.recipes = case, recipes

    def __getattr__(self, name):
        return getattr(vars(self).get("case"), name)

    def __str__(self):
        return f"{self._names}:{self.case}"

    @property
    def compilation(self):
        return self._names + self.case.compilation

    @property
    def _names(self):
        return "+".join(recipe.__name__ for recipe in self.recipes)

    def mods(self, device=DEVICE):
        extent = Extent(*_sizes(self.case), device, torch.Generator().manual_seed(self.case.seed))
        mods = Mods({}, {})
        for recipe in self.recipes:
            mods |= recipe(extent)
        return mods

    def call_and_mods(self, device=DEVICE):
        call, mods = self.case.call(device), self.mods(device)
        return call.with_options(**mods.options) if isinstance(call, Call) else call | mods.options, mods


def _sizes(case):
    if isinstance(case, Cached):
        return len(case.seq_k), case.heads, max(case.seq_q) if case.is_packed else case.seq_q, case.slots
    if isinstance(case, Packed):
        return len(case.seq_q), case.heads, max(case.seq_q), max(case.seq_k or case.seq_q)
    return case.batch, case.heads, case.seq_q, case.seq_k


def differentiate(result, call, mods):
    """The whole result, and the gradients of what is learned. The inputs of `call` are leaves."""
    ends = [(result.out, call.d_out)] + ([] if call.d_lse is None else [(result.lse, call.d_lse)])
    outputs, d_outputs = zip(*ends, strict=True)
    gradients = torch.autograd.grad(outputs, [*call.inputs, *mods.learned.values()], d_outputs)
    own = len(call.inputs)
    return Result(result.out.detach(), result.lse.detach(), *gradients[:own]), gradients[own:]


def train_with(variant, call, mods):
    call = call.with_leaves()
    return differentiate(forward(variant, call), call, mods)


def check_with(outcome, call, mods):
    result, gradients = outcome
    check(result, call)
    if mods.learned:
        check_learned(gradients, mods.learned, call)
    return outcome


def check_modded(variant, case):
    """Both passes, or on a cache the only one."""
    call, mods = case.call_and_mods()
    if isinstance(call, Call):
        return check_with(train_with(variant, call, mods), call, mods)
    with torch.no_grad():
        return serve_and_check(variant, call)
