"""The 8-bit floating-point formats, and casts into them that saturate."""

import torch
from torch import Tensor

DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's own cast turns what fp8 cannot hold into NaN or infinity."""
    if dtype in DTYPES and tensor.dtype != dtype:
        largest = torch.finfo(dtype).max
        tensor = tensor.clamp(-largest, largest)
    return tensor.to(dtype)
