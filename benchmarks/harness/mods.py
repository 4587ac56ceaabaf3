"""The measured mods, written as a user of FlexAttention would. Every variant and peer gets these same callables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.cases import Case
from benchmarks.harness.mod_cases import CANVAS, PAGES, Mod

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def keywords(case: Case, device: torch.device) -> dict[str, Any]:
    assert case.mod is not None
    found: dict[str, Any] = {}
    if case.has_documents:
        found["mask_mod"] = document_mask(document_ids(case, device))
    elif case.has_pages:
        ids, owners = document_ids(case, device), key_owners(case).to(device)
        found["mask_mod"] = lambda b, h, q_idx, kv_idx: ids[q_idx] == owners[kv_idx]
    elif case.mod.mask is not None:
        found["mask_mod"] = _mask(case.mod)
    if case.mod.score is not None:
        found["score_mod"] = _score(case.mod, case.heads)
    return found


def document_ids(case: Case, device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(case.lengths)).to(device, torch.int32)


def key_owners(case: Case) -> Tensor:
    """The sequence that each key of the row belongs to, when whole pages are shuffled."""
    pages = document_ids(case, torch.device("cpu")).view(-1, PAGES.size)
    return pages[torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))].flatten()


def document_mask(ids: Tensor) -> MaskMod:
    return lambda b, h, q_idx, kv_idx: (ids[q_idx] == ids[kv_idx]) & (q_idx >= kv_idx)


def _mask(mod: Mod) -> MaskMod:
    size = mod.size

    def natten(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        reach = size // 2
        row = (q_idx // CANVAS).clamp(reach, CANVAS - 1 - reach)
        column = (q_idx % CANVAS).clamp(reach, CANVAS - 1 - reach)
        return ((row - kv_idx // CANVAS).abs() <= reach) & ((column - kv_idx % CANVAS).abs() <= reach)

    masks: dict[str | None, MaskMod] = {
        "causal": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx,
        "window": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (q_idx - kv_idx <= size),
        "prefix": lambda b, h, q_idx, kv_idx: (kv_idx < size) | (q_idx >= kv_idx),
        "natten": natten,
    }
    return masks[mod.mask]


def _score(mod: Mod, heads: int) -> ScoreMod:
    cap = mod.size
    scores: dict[str | None, ScoreMod] = {
        "noop": lambda score, b, h, q_idx, kv_idx: score,
        "rel": lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx),
        "head_bias": lambda score, b, h, q_idx, kv_idx: score + 2 * h,
        "alibi": lambda score, b, h, q_idx, kv_idx: score + (kv_idx - q_idx) * torch.exp2(-8.0 * (h + 1) / heads),
        "softcap": lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap),
    }
    return scores[mod.score]
