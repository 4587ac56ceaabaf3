"""The card that is tuned."""

import os
from typing import NamedTuple

import torch

from attnkern.backend import Capability
from attnkern.triton._compat import INTERPRETED
from tracking.interpreter import SetupError

OLDEST = (8, 0)
# A CUDA context, the largest shape and the oracle's float64.
_BYTES_PER_WORKER = 4864 << 20


class Machine(NamedTuple):
    device: str
    name: str
    uuid: str
    capability: Capability
    workers: int  # as many as its cores and the card's memory have room for


def has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def this_machine() -> Machine:
    if not has_gpu():
        raise SetupError(f"tuning needs an NVIDIA GPU, and torch {torch.__version__} finds none. --list needs no GPU")
    if INTERPRETED:
        raise SetupError("TRITON_INTERPRET is set, and the interpreter's time is not the card's")
    card = torch.cuda.get_device_properties(0)
    if (card.major, card.minor) < OLDEST:
        raise SetupError(f"the kernels need sm_80 or later, and {card.name} is sm_{card.major}{card.minor}")
    workers = max(1, min(len(os.sched_getaffinity(0)), card.total_memory // _BYTES_PER_WORKER))
    return Machine("cuda", card.name, str(card.uuid), (card.major, card.minor), workers)
