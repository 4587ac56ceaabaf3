"""Attention in ordinary operations that autograd and ONNX know. It holds every score, so its memory is quadratic."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from attnkern.backend import Unsupported
from attnkern.problem import Problem, Result
from attnkern.reference.mods import TileMods
from attnkern.reference.tiles import working_dtype
from attnkern.semantics import dropout, dtypes


def attend(problem: Problem, purpose: str) -> Result:
    """`purpose` names what it is used for, in a refusal. Packed sequences are one sequence with a mask."""
    if problem.is_cached or 1 in (problem.k.itemsize, problem.result_dtype.itemsize):
        raise Unsupported(f"attention with a cache or fp8 has no {purpose}")
    if problem.mods is not None and problem.mods.opaque is not None:
        raise Unsupported(f"{problem.mods.opaque.reason}, and so has no {purpose}")
    dtype = working_dtype(problem)
    q, k, v = (tensor.transpose(1, 2).to(dtype) for tensor in (problem.q, problem.k, problem.v))
    if problem.key_indices is not None and problem.seq_k > 0:
        place, ahead, is_hidden, rows = _chosen_places(problem, problem.key_indices)
        k, v = (_gathered(tensor, rows, is_hidden) for tensor in (k, v))
    else:
        place, ahead, is_hidden = _places(problem)
        if problem.group > 1:
            k, v = (_by_head(tensor, problem.group) for tensor in (k, v))
    with dtypes.autocast_off(q.device.type):
        logits = _logits(problem, _product(q, k.transpose(-2, -1)), place, ahead, is_hidden)
        weights, lse = _softmax(logits, problem.sinks)
        if problem.dropout_seed is not None:
            indices = (place[name] for name in ("b", "h", "q_idx", "kv_idx"))
            weights = (
                weights * dropout.kept(problem.dropout_seed, problem.dropout_p, *indices) / (1 - problem.dropout_p)
            )
        out = _product(weights, v).transpose(1, 2).to(problem.result_dtype).contiguous()
    if not problem.return_max_scores:
        return Result(out, lse.float())
    return Result(out, lse.float(), None, functional.pad(logits.detach(), (0, 1), value=-math.inf).amax(3).float())


def _by_head(tensor: Tensor, group: int) -> Tensor:
    return tensor[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _product(by_query: Tensor, matrix: Tensor) -> Tensor:
    """With five axes, each query has a `matrix` of its own for each KV head."""
    if matrix.ndim == 4:
        return by_query @ matrix
    by_group = by_query.unflatten(1, (matrix.shape[1], by_query.shape[1] // matrix.shape[1])).transpose(2, 3)
    return (by_group @ matrix).transpose(2, 3).flatten(1, 2)


def _gathered(tensor: Tensor, rows: Tensor, is_hidden: Tensor) -> Tensor:
    """`[batch, kv_heads, seq_q, n, dim]`. What is hidden is zeroed, since a weight of zero would not stop a NaN."""
    chosen = tensor.gather(2, rows.flatten(2)[..., None].expand(-1, -1, -1, tensor.shape[3]))
    of_kv_heads = is_hidden[:, :: max(1, is_hidden.shape[1] // tensor.shape[1])]
    return chosen.unflatten(2, rows.shape[2:]).masked_fill(of_kv_heads[..., None], 0)


def _chosen_places(problem: Problem, indices: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
    """`_places` with a column for each entry of the `indices`, and for each KV head the rows of k that they name."""
    b, h, q_idx = (_axis(problem, axis) for axis in range(3))
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        start_k, seq_q, seq_k = (torch.full_like(b, number) for number in (0, problem.seq_q, problem.seq_k))
    else:
        b, q_idx, seq_q = _within_sequence(q_idx, problem.cu_seqlens_q)
        start_k, end_k = (problem.cu_seqlens_k[index.long()].int() for index in (b.clamp(min=0), b + 1))
        seq_k = end_k - start_k
    chosen = indices.transpose(1, 2).long()
    ahead = chosen - q_idx - (seq_k - seq_q)
    is_hidden = _outside_window(problem, ahead, (chosen < 0) | (chosen >= seq_k))
    rows = (start_k + chosen).masked_fill(is_hidden, 0).clamp(0, problem.seq_k - 1)
    kv_idx, ahead = (_by_head(x.masked_fill(is_hidden, 0).int(), problem.group) for x in (chosen, ahead))
    place = {"b": b.clamp(min=0), "h": h, "q_idx": q_idx, "kv_idx": kv_idx, "row": q_idx}
    return place, ahead, _by_head(is_hidden, problem.group), rows


def _axis(problem: Problem, axis: int) -> Tensor:
    size = (problem.batch, problem.heads, problem.seq_q, problem.seq_k)[axis]
    return torch.arange(size, dtype=torch.int32, device=problem.q.device).view([1] * axis + [-1] + [1] * (3 - axis))


def _places(problem: Problem) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The inputs of a mod, how far each key lies after each query, and the pairs of different sequences."""
    b, h, q_idx, kv_idx = (_axis(problem, axis) for axis in range(4))
    if problem.cu_seqlens_q is None or problem.cu_seqlens_k is None:
        ahead = kv_idx - q_idx - (problem.seq_k - problem.seq_q)
        is_hidden = torch.zeros_like(ahead, dtype=torch.bool)
    else:
        b, q_idx, seq_q = _within_sequence(q_idx, problem.cu_seqlens_q)
        of_key, kv_idx, seq_k = _within_sequence(kv_idx, problem.cu_seqlens_k)
        ahead, is_hidden = (kv_idx - seq_k) - (q_idx - seq_q), (b != of_key) | (b < 0)
    return {"b": b.clamp(min=0), "h": h, "q_idx": q_idx, "kv_idx": kv_idx, "row": q_idx}, ahead, is_hidden


def _within_sequence(tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence or else -1, its index there, and that sequence's length. ONNX has no searchsorted."""
    starts, ends = offsets[:-1].int(), offsets[1:].int()
    is_inside = ((tokens[..., None] >= starts) & (tokens[..., None] < ends)).int()
    numbers = torch.arange(1, offsets.shape[0], device=tokens.device)
    number, start, end = ((is_inside * each).sum(-1).int() for each in (numbers, starts, ends))
    return number - 1, tokens - start, end - start


def _logits(problem: Problem, products: Tensor, place: dict[str, Tensor], ahead: Tensor, is_hidden: Tensor) -> Tensor:
    scores = products * problem.scale
    if problem.q_descale is not None:
        # A graph with symbolic sizes passes its scale as a descale, whose elements are equal.
        scores = scores * problem.q_descale[:1, :1]
    if problem.softcap is not None:
        scores = (scores / problem.softcap).tanh() * problem.softcap
    if problem.alibi_slopes is not None:
        scores = scores - problem.alibi_slopes[place["b"].long(), place["h"].long()].to(scores.dtype) * ahead.abs()
    if problem.mods is not None:
        mods = TileMods(problem.mods, place)
        scores, is_hidden = mods.changed(scores), is_hidden | mods.hidden()
    return scores.masked_fill(_outside_window(problem, ahead, is_hidden), -math.inf)


def _outside_window(problem: Problem, ahead: Tensor, is_hidden: Tensor) -> Tensor:
    """Together with those that are hidden already."""
    if problem.left is not None:
        is_hidden = is_hidden | (ahead < -problem.left)
    if problem.right is not None:
        is_hidden = is_hidden | (ahead > problem.right)
    return is_hidden


def _softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights and the lse. A row that sees no key gives no NaN, in any derivative."""
    if sinks is None:
        logits = functional.pad(logits, (0, 1), value=-math.inf)
    else:
        sinks = sinks.to(logits.dtype).clamp(max=torch.finfo(logits.dtype).max)
        logits = torch.cat((logits, sinks[:, None, None].expand(*logits.shape[:3], 1)), 3)
    row_max = logits.detach().amax(3, keepdim=True)
    is_empty = row_max == -math.inf
    weights = (logits - row_max.masked_fill(is_empty, 0)).exp()
    row_sum = weights.sum(3, keepdim=True).masked_fill(is_empty, 1)
    return weights[..., :-1] / row_sum, (row_max + row_sum.log()).squeeze(3)
