"""What happens when a call on a GPU names no variant, and only `torch` can run it."""

import threading
import warnings

import torch

from attnkern import _torch
from attnkern.backend import Unsupported
from attnkern.dispatch import backends
from attnkern.problem import Problem


class _Thread(threading.local):
    # Set while the switch tries a call, which it would rather hand back to the function that it replaced.
    refuses = False


this_thread = _Thread()
_warned: set[str] = set()


def notice(problem: Problem) -> None:
    """Warns once for each reason. Under torch.compile that happens as the call is traced, and breaks no graph."""
    if problem.q.device.type != backends.KERNEL_DEVICE or problem.is_empty:
        return
    rows = backends.BACKENDS
    # The kernel that comes closest has the reasons that a user can act on.
    refusals = [(name, row.reasons(problem)) for name, row in rows.items() if row.cards is not None]
    fewest = min(len(reasons) for _, reasons in refusals)
    closest = [refusal for refusal in refusals if len(refusal[1]) == fewest][:1]
    if problem.mods is not None and problem.mods.opaque is not None:
        closest.append(("flex_inductor", rows["flex_inductor"].reasons(problem)))
    reason = ". ".join(f"Variant {name!r} cannot run it: {'; '.join(reasons)}" for name, reasons in closest)
    if not torch.compiler.is_compiling() and this_thread.refuses:
        raise Unsupported("; ".join(closest[0][1]))
    _warn_once(reason)


@_torch.called_when_traced
def _warn_once(reason: str) -> None:
    if reason not in _warned:
        warnings.warn(
            f"attnkern runs this call on plain PyTorch, which is far slower than its kernels. {reason}. "
            "attnkern.explain has every variant's reasons, and variant='torch' runs without this warning",
            RuntimeWarning,
            2,
        )
        # Only now, so that a filter that makes it an error does so for every call.
        _warned.add(reason)
