"""The portable kernels for `key_indices`. No two queries share their keys, so a tile is one query's group of heads."""

from attnkern.triton.portable.key_indices.backward import plan as plan_backward
from attnkern.triton.portable.key_indices.forward import plan as plan_forward

__all__ = ["plan_backward", "plan_forward"]
