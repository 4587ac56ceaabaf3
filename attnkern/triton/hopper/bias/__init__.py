"""A dense bias or mask in the Hopper kernels: its pipeline, the blocks that it hides, and its gradient."""
