"""The sm_90 kernels in Gluon: one warp feeds shared memory by TMA, and warpgroups feed the tensor cores."""

from attnkern.triton.hopper.backward.launch import plan as plan_backward
from attnkern.triton.hopper.forward.launch import plan as plan_forward
from attnkern.triton.hopper.jvp.launch import plan as plan_jvp

__all__ = ["plan_backward", "plan_forward", "plan_jvp"]
