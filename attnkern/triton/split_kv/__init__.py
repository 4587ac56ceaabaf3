"""The `split_kv` kernels, for few queries on many keys: a KV head's query heads share a tile, and keys are split."""

from attnkern.triton.split_kv.launch import plan as plan_forward

__all__ = ["plan_forward"]
