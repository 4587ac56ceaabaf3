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
# "80" or "89": the GPU stands in for that card. It is a variable so that workers and child processes get it too.
STAND_IN = os.environ.get("ATTNKERN_TEST_SM")
# The interpreter plays sm_90.
THIS_CARD = torch.cuda.get_device_capability() if ON_GPU else (9, 0)
if STAND_IN:
    from benchmarks.harness.subject import standing_in

    if not ON_GPU:
        raise RuntimeError(f"ATTNKERN_TEST_SM is {STAND_IN}, and only a GPU can stand in for that card")
    THIS_CARD = divmod(int(STAND_IN), 10)
    _for_this_process = standing_in(THIS_CARD)
    _for_this_process.__enter__()
ON_HOPPER = ON_GPU and THIS_CARD == (9, 0)
# The variant that is written for it.
CARD_KERNEL = "ampere" if THIS_CARD[0] == 8 else "hopper"


def with_peak_bytes(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    return call(), torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
