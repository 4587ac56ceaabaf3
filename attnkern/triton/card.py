"""What a launcher needs to know about the GPU."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        # The interpreter plays a tiny Hopper, so that small inputs give a persistent program several tiles.
        return Card((9, 0), 2)
    properties = torch.cuda.get_device_properties(device)
    return Card((properties.major, properties.minor), properties.multi_processor_count)
