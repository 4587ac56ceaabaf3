"""The small kernels that prepare new tokens for a cache, and write them to it."""
