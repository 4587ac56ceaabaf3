"""The lists of the blocks that a mask leaves to each tile."""
