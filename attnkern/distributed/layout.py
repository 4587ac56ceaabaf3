"""Which tokens of a sequence each rank holds."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Layout = Literal["zigzag", "contiguous"]


def shard(tensor: Tensor, rank: int, world_size: int, *, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """A copy of the tokens that `rank` holds. It serves for inputs, labels and positions alike.

    Args:
        tensor: The whole sequence, along `dim`.
        rank: The rank within its group.
        world_size: The size of that group.
        layout: "zigzag" cuts the sequence into `2 * world_size` chunks, and gives rank `r` the `r`th from each end.
            "contiguous" cuts it into `world_size`, and gives it the `r`th.
    """
    check_layout(layout)
    _check_tensor("tensor", tensor, dim)
    _check_integer("rank", rank)
    _check_integer("world_size", world_size)
    if world_size < 1:
        raise ValueError(f"world_size is {world_size}; expected at least 1")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}; expected 0 to {world_size - 1}, a rank within the group")
    own = chunks_of(rank, world_size, layout)
    length = _chunk_length("tensor", tensor, dim, len(own) * world_size)
    return torch.cat([tensor.narrow(dim, chunk * length, length) for chunk in own], dim)


def unshard(shards: Sequence[Tensor], *, dim: int = 1, layout: Layout = "zigzag") -> Tensor:
    """The whole sequence, from the shard of every rank in the order of the ranks. It undoes `shard`."""
    check_layout(layout)
    if not isinstance(shards, list | tuple):
        raise TypeError(f"shards is a {type(shards).__name__}; expected a list or tuple with a tensor for each rank")
    if not shards:
        raise ValueError("shards is empty; expected a tensor for each rank")
    chunks = {}
    for rank, part in enumerate(shards):
        name, own = f"shards[{rank}]", chunks_of(rank, len(shards), layout)
        _check_tensor(name, part, dim)
        if part.shape != shards[0].shape:
            raise ValueError(f"{name} has shape {tuple(part.shape)}; expected {tuple(shards[0].shape)}, as shards[0]")
        length = _chunk_length(name, part, dim, len(own))
        for place, chunk in enumerate(own):
            chunks[chunk] = part.narrow(dim, place * length, length)
    return torch.cat([chunks[chunk] for chunk in range(len(chunks))], dim)


def chunks_of(rank: int, world_size: int, layout: str) -> tuple[int, ...]:
    """Under a causal mask an early chunk has little work and a late one much, so zigzag pairs them."""
    return (rank, 2 * world_size - 1 - rank) if layout == "zigzag" else (rank,)


def check_layout(layout: object) -> None:
    if layout not in ("zigzag", "contiguous"):
        raise ValueError(f"layout is {layout!r}; expected 'zigzag' or 'contiguous'")


def _check_tensor(name: str, tensor: object, dim: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    _check_integer("dim", dim)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"dim is {dim}; expected an axis of {name}, which has shape {tuple(tensor.shape)}")


def _check_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} is {value!r}; expected an integer")


def _chunk_length(name: str, tensor: Tensor, dim: int, chunks: int) -> int:
    if tensor.shape[dim] % chunks:
        raise ValueError(f"{name} has {tensor.shape[dim]} tokens along dim {dim}; expected a multiple of {chunks}")
    return tensor.shape[dim] // chunks
