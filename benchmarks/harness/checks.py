"""Runs a point once and holds its result to the oracles, on as much of it as float64 can afford."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.cases import Case, Pass
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.inputs import PACKING, Inputs, key_owners, make_output_gradient
from benchmarks.harness.oracles import cache_oracle, gradient_oracle, oracle
from benchmarks.harness.oracles.mod_oracle import Origin
from benchmarks.harness.passes import make_call
from benchmarks.harness.peers import settings_of

_CHECKED_ROWS = 64
# A gigabyte in float64. A whole prefill is never sampled, since its stored error is that of all its rows.
_SCORES_OF_A_SAMPLED_CHUNK = 1 << 27
# The slowest call that is measured takes well under a second.
_HUNG_AFTER_SECONDS = 20.0
_ORDER_OF_SUMS = ("deterministic", "invariant")
_DROPOUT_SEED = 0
_DEVIATIONS_OF_THE_KEPT_SHARE = 6


class _Part(NamedTuple):
    """One sequence and one KV head with its query heads: a whole problem of its own."""

    # Each indexes a dense or a packed tensor, and gives a batch of one.
    queries: tuple[slice | None, slice]
    keys: tuple[slice | None, slice | Tensor]
    heads: slice
    kv_heads: slice
    origin: Origin

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.queries][:, :, self.heads]

    def of_inputs(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return self.of_queries(q), *(tensor[self.keys][:, :, self.kv_heads] for tensor in (k, v))


def output_error(case: Case, variant: str, inputs: Inputs) -> float:
    """The relative L2 error of the output. Raises AssertionError if the output is wrong."""
    if case.dropout_p:
        torch.manual_seed(_DROPOUT_SEED)
    return max(_dense_error(case, variant, out, inputs) for out in _outputs(variant, inputs))


def _outputs(variant: str, inputs: Inputs) -> Iterator[Tensor]:
    return (_finished(call, inputs) for call in settings_of(make_call(variant, inputs, Pass.FORWARD)))


def _dense_error(case: Case, variant: str, out: Tensor, inputs: Inputs) -> float:
    q, k, v, options = inputs
    if not case.is_packed and case.mod is None and not case.dropout_p:
        options = {name: value for name, value in options.items() if name not in _ORDER_OF_SUMS}
        return oracle.check(out, None, q, k, v, rows=checked_rows(case.seq), **options)
    _require_finite("out", out, (*q.shape[:-1], case.dim_v), oracle.result_dtype(q, options.get("out_dtype")), q.device)
    errors = []
    for part in _parts(case):
        found, tensors = part.of_queries(out), part.of_inputs(q, k, v)
        options = _oracle_options(case, inputs, part)
        if case.dropout_p:
            options["keep"] = _kept_weights(case, variant, inputs, part, with_gradients=False)
        errors.append(oracle.check(found, None, *tensors, rows=checked_rows(found.shape[1]), **options))
    return errors[0]


def cached_error(case: CacheCase, variant: str, inputs: Inputs) -> float:
    """The same on a cache, over the first and last requests and those with the most and fewest keys and queries."""
    extremes = {counts.index(extreme(counts)) for counts in (case.keys, case.queries) for extreme in (min, max)}
    q, k, v, options = inputs
    chosen = {0, case.batch - 1, *extremes}
    rows = {
        index: checked_rows(queries)
        for index in chosen
        if (queries := case.queries[index]) < case.keys[index]
        and queries * case.keys[index] * case.heads >= _SCORES_OF_A_SAMPLED_CHUNK
    }
    outs = _outputs(variant, inputs)
    return max(cache_oracle.check(out, None, q, k, v, requests=chosen, rows=rows, **options) for out in outs)


def gradient_error(case: Case, variant: str, inputs: Inputs) -> float:
    """The worst relative L2 error of dq, dk and dv. Raises AssertionError if one of them, or d_bias, is wrong."""
    torch.manual_seed(_DROPOUT_SEED)
    calls = settings_of(make_call(variant, inputs, Pass.BACKWARD))
    return max(_gradient_error(case, variant, call, inputs) for call in calls)


def _gradient_error(case: Case, variant: str, call: Callable[[], Any], inputs: Inputs) -> float:
    # The second call's: every call that is timed finds the graph already used.
    first, gradients = (_finished(call, inputs) for _ in range(2))
    if case.deterministic or case.invariant:
        oracle.require(all(map(torch.equal, first, gradients)), "the gradients of two deterministic calls differ")
    del first
    q, k, v, _ = inputs
    gradients, of_learned = gradients[:3], gradients[3:]
    for name, gradient, tensor in zip(("dq", "dk", "dv"), gradients, (q, k, v), strict=True):
        _require_finite(name, gradient, tensor.shape, tensor.dtype, tensor.device)

    d_out, errors = make_output_gradient(inputs), []
    for part in _parts(case):
        options = _gradient_options(case, variant, inputs, part)
        tensors = (*part.of_inputs(*gradients), *part.of_inputs(q, k, v), part.of_queries(d_out))
        if case.chosen is not None and not (case.sinks or case.alibi):
            tensors, options = _with_heads_as_queries(tensors, options)
        errors.append(gradient_oracle.check(tensors[:3], *tensors[3:], **options))
    if case.bias:
        _check_bias_gradient(case, variant, inputs, of_learned[0], d_out)
    return errors[0]


def _check_bias_gradient(case: Case, variant: str, inputs: Inputs, d_bias: Tensor, d_out: Tensor) -> None:
    """It is a sum over the batch, so the first and the last head are checked on every sequence."""
    bias, batch = inputs.options["bias"], (slice(None), slice(None))
    _require_finite("d_bias", d_bias, bias.shape, bias.dtype, bias.device)
    for head, kv_head in {0: 0, case.heads - 1: case.kv_heads - 1}.items():
        part = _Part(batch, batch, slice(head, head + 1), slice(kv_head, kv_head + 1), Origin(0, head))
        options = _gradient_options(case, variant, inputs, part)
        tensors = (*part.of_inputs(*inputs[:3]), part.of_queries(d_out))
        shares = gradient_oracle.captured_shares([options["bias"]], *tensors, **options)
        gradient_oracle.check_captured(f"d_bias of head {head}", d_bias[:, part.heads], options["bias"], shares)


def _gradient_options(case: Case, variant: str, inputs: Inputs, part: _Part) -> dict[str, Any]:
    options = _oracle_options(case, inputs, part)
    options.pop("out_dtype", None)  # With gradients it is that of q.
    if case.dropout_p:
        options["keep"] = _kept_weights(case, variant, inputs, part, with_gradients=True)
    return options


def _with_heads_as_queries(
    tensors: Sequence[Tensor], options: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The oracle would copy K and V for each of 128 heads. The chosen keys lie inside the band, so that can go."""
    lists = options["key_indices"].repeat_interleave(tensors[0].shape[2], 1)
    others = {name: value for name, value in options.items() if name not in ("causal", "window")}
    return tuple(tensor.flatten(1, 2)[:, :, None] for tensor in tensors), others | {"key_indices": lists}


def checked_rows(seq: int) -> Tensor:
    """The first and last query rows, and a seeded sample between them: all of float64 would take minutes."""
    sample = torch.randperm(seq, generator=torch.Generator().manual_seed(0))[: _CHECKED_ROWS - 2]
    return torch.cat([sample, torch.tensor([0, seq - 1])]).unique()


def _parts(case: Case) -> list[_Part]:
    """The longest sequence, whose error is the steadiest and is stored, then the shortest, the first and the last."""
    lengths = case.lengths
    chosen = dict.fromkeys([lengths.index(max(lengths)), lengths.index(min(lengths)), 0, case.batch - 1])
    return [_part(case, index) for index in chosen]


def _part(case: Case, index: int) -> _Part:
    # The first sequence has the first head, and the last the last.
    head, group = index * (case.kv_heads - 1) // max(1, case.batch - 1), case.heads // case.kv_heads
    heads, kv_heads = slice(head * group, (head + 1) * group), slice(head, head + 1)
    queries, keys = (slice(sum(each[:index]), sum(each[: index + 1])) for each in (case.lengths, case.key_lengths))
    if case.is_packed:
        return _Part((None, queries), (None, keys), heads, kv_heads, Origin(index, heads.start))
    if case.is_one_row:
        own = (key_owners(case) == index).nonzero().flatten() if case.has_pages else keys
        origin = Origin(0, heads.start, queries.start, keys.start)
        return _Part((slice(None), queries), (slice(None), own), heads, kv_heads, origin)
    sequence = (slice(index, index + 1), slice(None))
    return _Part(sequence, sequence, heads, kv_heads, Origin(index, heads.start))


def _oracle_options(case: Case, inputs: Inputs, part: _Part) -> dict[str, Any]:
    # A part has gathered its own pages, and sees all of them.
    applied = (*PACKING, *_ORDER_OF_SUMS, *(["mask_mod"] if case.has_pages else []))
    lists = {"key_indices": inputs.options["key_indices"][part.queries]} if case.chosen else {}
    if case.blocks is not None:
        lists["block_indices"] = inputs.options["block_indices"][:, :, part.kv_heads]
    # Only a part's own heads of a learned bias, or the oracle would hold the gradients of all in float64.
    bias = {"bias": inputs.options["bias"].detach()[:, part.heads], "origin": Origin()} if case.bias else {}
    return {
        name: value[part.heads] if name in ("alibi_slopes", "sinks") else value
        for name, value in inputs.options.items()
        if name not in applied
    } | {"origin": part.origin, **lists, **bias}


def _kept_weights(case: Case, variant: str, inputs: Inputs, part: _Part, *, with_gradients: bool) -> Tensor:
    """Dropout's mask, read from outside: with the same seed and with columns of the identity for V, out is weights."""
    identity = torch.eye(case.dim_v, dtype=inputs.v.dtype, device=inputs.v.device)
    # Gradients are on or off as in the call that is checked, so that the same kernel runs.
    q, k = (tensor.detach().requires_grad_(with_gradients) for tensor in (inputs.q, inputs.k))
    columns = []
    for first in range(0, case.seq, case.dim_v):
        v = torch.zeros_like(inputs.v)
        v[:, first : first + case.dim_v] = identity[: case.seq - first, None]
        torch.manual_seed(_DROPOUT_SEED)
        out = make_call(variant, Inputs(q, k, v.requires_grad_(with_gradients), inputs.options), Pass.FORWARD)()
        columns.append(part.of_queries(out) != 0)
    keep = torch.cat(columns, dim=3)[..., : case.seq].transpose(1, 2)

    pairs = sum(case.visible_pairs(case.seq, keys) for keys in case.unpadded_lengths[part.queries[0] or slice(None)])
    p, weights = case.dropout_p, keep.shape[1] * pairs
    dropped = 1 - int(keep.sum()) / weights
    allowed = _DEVIATIONS_OF_THE_KEPT_SHARE * math.sqrt(p * (1 - p) / weights)
    oracle.require(abs(dropped - p) <= allowed, f"{dropped:.4f} of the weights are dropped; expected {p}")
    return keep


def _require_finite(name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    oracle.check_form(name, tensor, tuple(shape), dtype, device)
    oracle.require(bool(oracle.widened(tensor).isfinite().all()), f"{name} holds NaN or infinity")


def _finished(call: Callable[[], Any], inputs: Inputs) -> Any:
    """Gives up on a deadlocked kernel long before the timeout does, which has to allow for compiling."""
    result = call()
    if inputs.q.is_cuda:
        done = torch.cuda.Event()
        done.record()
        deadline = time.monotonic() + _HUNG_AFTER_SECONDS
        while not done.query():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the kernel is still running after {_HUNG_AFTER_SECONDS:.0f} s")
            time.sleep(1e-3)
    return result
