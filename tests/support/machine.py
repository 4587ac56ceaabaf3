"""Where the tests run: on the GPU if there is one, and otherwise on the CPU with Triton's interpreter."""

import gc
import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = "cuda" if ON_GPU else "cpu"
# The interpreter runs bfloat16 as float32, so only float16 reaches the 16-bit settings there.
HALF = torch.bfloat16 if ON_GPU else torch.float16
OTHER_HALF = torch.float16 if ON_GPU else torch.bfloat16
# Room for a few cold compilations on a busy machine.
HANG_SECONDS = 90 if ON_GPU else 300


def with_peak_bytes(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return call(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
