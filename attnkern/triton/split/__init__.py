"""The `split_kv` kernels, for few queries on many keys: a KV head's query heads share a tile, and keys are split."""
