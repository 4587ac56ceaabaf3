"""Cases whose queries, keys and output differ in dtype, and what tests need to handle fp8."""

import dataclasses
from dataclasses import dataclass

import torch

from tests.support.cases import FORWARD_KERNELS, Case
from tests.support.machine import DEVICE, ON_HOPPER

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The `triton*` variants share their source, so the others of them get only the cases that every variant gets.
SERVING_KERNELS = ("hopper", "triton", "split_kv")
SERVING = (*SERVING_KERNELS, "torch")
EVERY_SERVING = (*FORWARD_KERNELS, "torch")
# For cases that are worth fewer compilations. Without its card `triton` stands in for `hopper`.
PREFILLING = ("hopper" if ON_HOPPER else "triton", "torch")
SPLITTING = ("split_kv", "torch")
TUNED = (*PREFILLING, "split_kv")
# Each KV head has its own descale, so there are two even in the interpreter.
TWO_GROUPS = {"heads": 4, "kv_heads": 2}

_SMALLEST_DESCALES = {"q": 0.03, "k": 0.02, "v": 0.05}


@dataclass(frozen=True)
class Mixed(Case):
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    descales: bool = True  # whether each fp8 tensor has one for every KV head of the batch

    @property
    def compilation(self):
        return f"{super().compilation}{self.kv_dtype}{self.out_dtype}{self.descales}"

    def inputs(self, device=DEVICE):
        """With their descales, fp8 values are standard normal too."""
        *tensors, options = Case.inputs(dataclasses.replace(self, dtype=FP32), "cpu")
        stored = []
        for index, (side, tensor) in enumerate(zip("qkv", tensors, strict=True)):
            dtype = self.dtype if side == "q" else self.kv_dtype or self.dtype
            if dtype.itemsize == 1 and self.descales:
                descale = options[f"{side}_descale"] = self._descale(side, index)
                tensor = tensor / descale.repeat_interleave(tensor.shape[2] // descale.shape[1], 1)[:, None, :, None]
            stored.append(tensor.to(dtype).to(device))
        return *stored, on_device(options | {"out_dtype": self.out_dtype}, device)

    def _descale(self, side, shift):
        """Neighbours differ by far more than fp8 rounds, and none is a power of two."""
        steps = (torch.arange(self.batch * (self.kv_heads or self.heads)) + shift + self.seed) % 5
        return _SMALLEST_DESCALES[side] * 1.7 ** steps.view(self.batch, self.kv_heads or self.heads)


def on_device(arguments, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}


def bits(tensor):
    """A view that PyTorch can index, stack and compare, be it fp8 or NaN."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def through_bits(change, tensor):
    return change(bits(tensor)).view(tensor.dtype)


def filled(tensor, values):
    """A new tensor like this one. Where e4m3 has no infinity, it gets its largest number."""
    values = torch.as_tensor(values, dtype=FP32)
    if tensor.dtype == E4M3:
        values = values.clamp(-448, 448)
    return values.expand(tensor.shape).contiguous().to(tensor.dtype).to(tensor.device)


def assert_same_bits(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(bits(found), bits(wanted), rtol=0, atol=0)
