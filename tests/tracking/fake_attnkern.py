"""Stands in for attnkern/__init__.py in a scratch repository. A commit's FAULTS say what goes wrong at which length."""

import collections
import os
import signal
import time
from pathlib import Path

import torch

FAULTS = {}
_calls = collections.Counter()


class Unsupported(Exception):
    pass


def variants():
    return ("torch",)


def attention(q, k, v, *, causal=False, variant=None):
    seq = q.shape[1]
    _calls[seq] += 1
    fault = FAULTS.get(seq)
    if fault == "refuse":
        raise Unsupported("it would not fit in memory")
    if fault == "unimplemented":
        raise NotImplementedError("PyTorch raises this itself")
    if fault == "full disk":
        Path("/dev/full").write_text("a compiler's cache")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(3600)
    if fault == "pause" and _calls[seq] > 1 and "PAUSE_FILE" in os.environ:
        # The first call is the check, so this is in the middle of timing.
        Path(os.environ["PAUSE_FILE"]).write_text(str(os.getpid()))
        time.sleep(3600)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    is_causal = not causal if fault == "wrong" else causal
    for _ in range({"double": 1, "quadruple": 3}.get(fault, 0)):
        torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=is_causal)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)
