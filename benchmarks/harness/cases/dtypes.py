"""Dtypes by PyTorch's names for them, so that a case can be read without torch."""

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
ITEMSIZE = {E4M3: 1, E5M2: 1, "bfloat16": 2, "float16": 2, "float32": 4}
# By their names in the names of cases.
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": E4M3, "e5m2": E5M2}
# The inputs' and the output's, where both are varied.
PAIRS = [(source, target) for source in ("bf16", "fp16", "e4m3", "e5m2") for target in (source, "fp32")]


def result_itemsize(dtype: str, out_dtype: str | None = None) -> int:
    """fp8 queries give bf16, unless another dtype is asked for."""
    return max(ITEMSIZE[dtype], ITEMSIZE["bfloat16"]) if out_dtype is None else ITEMSIZE[out_dtype]
