"""Writes new tokens to a cache, in place and without reading a value on the host."""

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.problem import NewTokens, Problem
from attnkern.reference.pool import movable, places, table_of
from attnkern.requests import requests_of
from attnkern.spans import locate


def append(problem: Problem, new: NewTokens) -> None:
    """An indexed write has no mask, so a token that must be skipped repeats the write of one that must not.

    Where all must be skipped, one slot is given back what it holds.
    """
    if new.k.numel() == 0 or problem.k.numel() == 0 or problem.seq_k == 0 or problem.sequences == 0:
        return
    token = torch.arange(new.k.shape[0] * problem.seq_new, device=new.k.device)
    request, position, has_room = _destinations(problem, token)
    page, slot, has_page = places(problem.k, table_of(problem), request, position)
    is_written = has_room & has_page
    token = torch.where(is_written, token, (token * is_written).amax())
    request, page, slot, is_written = (x[token] for x in (request, page, slot, is_written))
    for cache, tokens, descale in ((problem.k, new.k, problem.k_descale), (problem.v, new.v, problem.v_descale)):
        rows = movable(tokens)[token // problem.seq_new, token % problem.seq_new]
        if tokens.dtype != cache.dtype:
            rows = movable(_quantised(rows, None if descale is None else descale[request], cache.dtype))
        slots = movable(cache)
        slots[page, slot] = torch.where(is_written[:, None, None], rows, slots[page, slot])


def _destinations(problem: Problem, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's request, its position there, and whether it belongs to a request that fits."""
    requests = requests_of(problem)
    if problem.is_packed:
        request, inside = locate(token, requests.start_q, requests.start_q + requests.length_q)
        index, has_room = token - requests.start_q[request], inside & requests.fits[request]
    else:
        request, index = token // problem.seq_new, token % problem.seq_new
        has_room = requests.fits[request]
    return request, (requests.end_key - requests.new)[request] + index, has_room


def _quantised(rows: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows = rows.float()
    if descale is not None:
        rows = (rows / descale[..., None]).masked_fill_(descale[..., None] == 0, 0)
    return fp8.cast(rows, dtype)
