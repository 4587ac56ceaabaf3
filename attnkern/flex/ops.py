"""The ways into the Flex variants. Their code is imported at first use, because Dynamo takes seconds to import."""

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.variant import Result

_library = torch.library.Library("attnkern", "FRAGMENT")
_library.define(
    "flex_forward(Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks,"
    " SymInt? left, SymInt? right, float scale, float? softcap, bool return_lse) -> (Tensor, Tensor)"
)


def eager_forward(problem: Problem) -> Result:
    from attnkern.flex import eager

    return eager.forward(problem)


def inductor_forward(problem: Problem) -> Result:
    if torch.compiler.is_dynamo_compiling():
        # The caller's torch.compile gets one opaque op: it cannot trace a lock, a cache or another compilation.
        return torch.ops.attnkern.flex_forward.default(*problem)
    from attnkern.flex import inductor

    return inductor.forward(problem)


def _launch(problem: Problem) -> tuple[Tensor, Tensor]:
    """The op always returns both tensors. The lse is left unwritten if nobody asked for it."""
    from attnkern.flex import inductor

    out, lse = inductor.forward(problem)
    return out, problem.new_lse() if lse is None else lse


def _describe(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.new_out(), problem.new_lse()


for _backend in ("CUDA", "CPU"):
    _library.impl("flex_forward", lambda *fields: _launch(Problem(*fields)), _backend)
torch.library.register_fake("attnkern::flex_forward", lambda *fields: _describe(Problem(*fields)), lib=_library)
