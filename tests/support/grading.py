"""Grades both passes of a call with the oracles: a packed one sequence by sequence, and dropout by its own mask."""

import itertools

import torch

from benchmarks.harness.oracles import gradient_oracle, oracle, tangent_oracle
from benchmarks.harness.oracles.mod_oracle import Mods, Origin
from tests.support.machine import HALF
from tests.support.training import PACKING, Call, Result, forward, train

# The head dim of the plain compilation.
_KEYS_AT_ONCE = 64


def check_step(variant, case):
    return train_and_check(variant, case.call())


def train_and_check(variant, call):
    result = train(variant, call)
    check(result, call)
    return result


def check(result, call, *, keep=None, ignored=()):
    """Checks the gradients too if there are any. `ignored` has the indices of packed sequences."""
    dense = _for_the_oracles(call, keep)
    if not call.is_packed:
        _check_dense(result, dense, with_sinks=True)
        return
    parts = []
    for index, rows, keys in spans(call):
        if index not in ignored:
            parts.append(_sequence_of(dense, index, rows, keys))
            try:
                _check_dense(cut(result, rows, keys), parts[-1], with_sinks=False)
            except AssertionError as error:
                raise AssertionError(f"sequence {index}, of queries {rows} and keys {keys}: {error}") from None
    assert result.out.shape == call.d_out.shape
    assert result.lse.shape == (call.q.shape[1], call.q.shape[0])
    if result.d_sinks is not None:
        _check_shared_sinks(result.d_sinks, parts)


def check_tangents(tangents, call, twin):
    """`twin` is the call with the tangents of q, k and v in their place."""
    dense = _for_the_oracles(call, None)
    if not call.is_packed:
        tangent_oracle.check(*tangents[:2], dense[:3], twin[:3], **dense.options)
        return
    for index, rows, keys in spans(call):
        part, its_twin = (_sequence_of(x, index, rows, keys) for x in (dense, twin._replace(options=dense.options)))
        if part.q.numel():
            tangent_oracle.check(*cut(tangents, rows, keys)[:2], part[:3], its_twin[:3], **part.options)


def check_learned(gradients, learned, call):
    """`learned` names the tensors that a score mod reads, or the bias. Packed sequences share them."""
    dense = _for_the_oracles(call, None)
    parts = [_sequence_of(dense, *span) for span in spans(call) if span[0] is not None] if call.is_packed else [dense]
    shares = [gradient_oracle.captured_shares(list(learned.values()), *part[:5], **part.options) for part in parts]
    for (name, tensor), gradient, own in zip(learned.items(), gradients, zip(*shares, strict=True), strict=True):
        gradient_oracle.check_captured(f"d_{name}", gradient, tensor, own)


def spans(call):
    """The index, queries and keys of each sequence. Tokens outside have the index None, and nothing to pair with."""
    offsets_q, offsets_k = (call.options[name].tolist() for name in PACKING[:2])
    for index, (rows, keys) in enumerate(zip(*map(itertools.pairwise, (offsets_q, offsets_k)), strict=True)):
        yield index, slice(*rows), slice(*keys)
    for rows in (slice(0, offsets_q[0]), slice(offsets_q[-1], None)):
        yield None, rows, slice(0, 0)
    for keys in (slice(0, offsets_k[0]), slice(offsets_k[-1], None)):
        yield None, slice(0, 0), keys


def cut(result, rows, keys):
    """One sequence of a packed result, as a batch of one."""
    gradients = () if result.dq is None else (result.dq[None, rows], result.dk[None, keys], result.dv[None, keys])
    return Result(result.out[None, rows], result.lse[None, :, rows], *gradients)


def read_mask(variant, call):
    """Which weights `call` keeps: `[batch, heads, seq_q, seq_k]`, or if packed `[heads, tokens_q, max_seqlen_k]`.

    With equal scores and an identity for v, the output is the weights.
    """
    device = call.q.device
    q, k = (torch.zeros(*x.shape[:-1], _KEYS_AT_ONCE, dtype=HALF, device=device) for x in (call.q, call.k))
    place = torch.arange(k.shape[-3], device=device)
    if call.is_packed:
        for _, _, keys in spans(call):
            place[keys] -= keys.start
    width = call.options.get("max_seqlen_k", k.shape[-3])
    options = {name: value for name, value in call.options.items() if name in (*PACKING, "dropout_p")}
    parts = [q[..., :0]]
    for first in range(0, width, _KEYS_AT_ONCE):
        identity = place[:, None, None] == torch.arange(first, first + _KEYS_AT_ONCE, device=device)
        parts.append(forward(variant, Call(q, k, k + identity, None, None, options, call.seed)).out)
    return torch.cat(parts, -1)[..., :width].transpose(-2, -3) != 0


def _for_the_oracles(call, keep):
    if keep is None and call.options.get("dropout_p"):
        keep = read_mask("torch", call)
    options = {name: value for name, value in call.options.items() if name not in (*PACKING, "deterministic")}
    return call.with_each(torch.detach)._replace(options=options | {"keep": keep})


def _check_dense(result, call, *, with_sinks):
    *tensors, options, _ = call
    oracle.check(result.out.detach(), result.lse.detach(), *tensors[:3], **options)
    if result.dq is not None:
        gradient_oracle.check(result[2:] if with_sinks else result[2:5], *tensors, **options)


def _sequence_of(call, index, rows, keys):
    q, k, v, d_out = call.q[None, rows], call.k[None, keys], call.v[None, keys], call.d_out[None, rows]
    options = call.options | {"origin": Origin(batch=index)}
    if (slopes := options.get("alibi_slopes")) is not None and slopes.ndim == 2:
        options["alibi_slopes"] = None if index is None else slopes[index]
    if options.get("key_indices") is not None:
        options["key_indices"] = options["key_indices"][None, rows]
    if options["keep"] is not None:
        options["keep"] = options["keep"][None, :, rows, : k.shape[1]]
    if index is None:
        # What a token outside holds must not matter, even to the oracle.
        q, k, v, d_out = map(torch.zeros_like, (q, k, v, d_out))
        options = {name: value for name, value in options.items() if name not in Mods._fields}
    return Call(q, k, v, d_out, None if call.d_lse is None else call.d_lse[None, :, rows], options)


def _check_shared_sinks(d_sinks, parts):
    assert d_sinks.dtype == parts[0].options["sinks"].dtype
    exact, allowed = zip(*(gradient_oracle.sinks_gradient(*part[:5], **part.options) for part in parts), strict=True)
    # The sequences round independently of each other.
    exact, allowed = torch.stack(exact).sum(0), torch.stack(allowed).norm(dim=0)
    assert ((d_sinks - exact).abs() <= allowed).all(), f"d_sinks is {d_sinks}; expected {exact} within {allowed}"
