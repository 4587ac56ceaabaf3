"""The sm_90 kernel in Gluon: one warp feeds shared memory by TMA, and warpgroups take turns on the tensor cores."""
