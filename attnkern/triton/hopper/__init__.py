"""The sm_90 kernels in Gluon: one warp feeds shared memory by TMA, and warpgroups feed the tensor cores."""
