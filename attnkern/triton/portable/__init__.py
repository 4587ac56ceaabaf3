"""The kernels for any card from sm_80 on. Read them first: each is its whole algorithm in about 25 lines."""

from attnkern.triton.portable.backward import plan as plan_backward
from attnkern.triton.portable.forward import plan as plan_forward
from attnkern.triton.portable.jvp import plan as plan_jvp

__all__ = ["plan_backward", "plan_forward", "plan_jvp"]
