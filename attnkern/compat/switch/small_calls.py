"""Hand a small call straight to the original, since it would also feel the time that it takes to route it.

Between a model's other calls this code runs from cold caches, and each further step shows in the model's time. What
does not pass here is routed, and may still be found small.
"""

import math
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnkern._torch import has_dual_level
from attnkern.api import invariance
from attnkern.compat.switch import routing
from attnkern.compat.switch.routing import Function


def before_sdpa(routed: Function, original: Function) -> Function:
    name = routed.__name__
    routing.small_calls[name] = 0

    def call(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any) -> Tensor:
        # The original no longer knows a CausalBias.
        is_plain = type(query) is type(value) is Tensor and (attn_mask is None or type(attn_mask) is Tensor)
        if is_plain and not is_dynamo_compiling():
            try:
                work = query.numel() * value.shape[-2]
            except (RuntimeError, IndexError):  # nested, or without that axis
                work = None
            # torch.jit.trace makes sizes tensors.
            is_small = type(work) is int and work < routing.least_work
            if is_small and query.is_cuda and not (invariance.is_on or has_dual_level()):
                routing.small_calls[name] += 1
                return original(query, key, value, attn_mask, *rest, **options)
        return routed(query, key, value, attn_mask, *rest, **options)

    return routing.named_as(routed, call)


def before_fused_op(name: str, routed: Function, original: Function, place: int) -> Function:
    """Its first argument is `[batch, seq, width]`, and the one in that `place` is the width.

    The shape is slow to read, so here the batch counts as one sequence, and each element as two bytes.
    """
    counts, least_work, most_bytes = routing.small_calls, routing.least_work, dict[int, int]()
    counts[name] = 0

    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            if (
                type(x := arguments[0]) is Tensor
                and not is_dynamo_compiling()
                and x.nbytes < most_bytes[arguments[place]]
                and x.is_cuda
                and not invariance.is_on
            ):
                out = original(*arguments, **keywords)
                counts[name] += 1
                return out
        except KeyError:
            most_bytes[arguments[place]] = 2 * math.isqrt(least_work * arguments[place])
            return call(*arguments, **keywords)
        except (IndexError, NotImplementedError):  # The call has keywords, or tangents, which the original lacks.
            pass
        return routed(*arguments, **keywords)

    return routing.named_as(routed, call)
