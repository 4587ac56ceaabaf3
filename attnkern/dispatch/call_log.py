"""`attnkern.record`: the calls that a program makes, in the words in which the tools take a shape."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from attnkern.problem import Call, Problem, default_out_dtype

_DTYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}

# One for each `record` that is open. Each counts the lines of its file.
open_logs: dict[object, Counter[str]] = {}


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the distinct attention calls made inside it, in any thread, to a file that the tools take as shapes.

    A line holds a count, a pass and a shape, and the most frequent come first. Meanwhile calls wait for the GPU to read
    their lengths, and compiled functions run eagerly. Calls in a CUDA graph are not seen.
    """
    with open(path, "w", encoding="utf-8") as file, torch.compiler.set_stance("force_eager"):
        counts = open_logs[file] = Counter()
        try:
            yield
        finally:
            del open_logs[file]
            file.write("# Calls of attnkern: count, pass, shape\n")
            file.writelines(f"{count} {line}\n" for line, count in counts.most_common())


def add(call: Call) -> None:
    problem = call.problem
    if problem.is_empty or problem.q.is_meta or (problem.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if lengths := _lengths(problem):
        words, left_out = _options(call)
        line = f"{'training' if problem.needs_gradient else 'forward'} {'-'.join([*lengths, *words])}"
        for counts in list(open_logs.values()):
            counts[line + f"  # without {', '.join(left_out)}" * bool(left_out)] += 1


def _lengths(problem: Problem) -> list[str]:
    """Empty if no sequence has both a query and a key."""
    queries = _differences(problem.cu_seqlens_q) or [problem.seq_q] * problem.batch
    keys = _differences(problem.cu_seqlens_k) or [problem.seq_k] * problem.batch
    if problem.cache_seqlens is not None:
        held = problem.cache_seqlens - (0 if problem.cache_leftpad is None else problem.cache_leftpad)
        new = queries if problem.is_packed and problem.seq_new else [problem.seq_new] * len(queries)
        # In a shape, a cache holds the keys of its queries.
        keys = [max(old + added, count) for old, added, count in zip(held.tolist(), new, queries, strict=True)]
    pairs = [pair for pair in zip(queries, keys, strict=True) if min(pair) > 0]
    if len(set(pairs)) == 1 and (problem.is_cached or not problem.is_packed):
        return [f"b{len(pairs)}", f"s{pairs[0][0]}", f"k{pairs[0][1]}"]
    runs = ((len(list(run)), *pair) for pair, run in itertools.groupby(pairs))
    return [f"{count}x" * (count > 1) + f"{seq_q}on{seq_k}" for count, seq_q, seq_k in runs]


def _differences(offsets: Tensor | None) -> list[int]:
    return [] if offsets is None else offsets.diff().tolist()


def _options(call: Call) -> tuple[list[str], list[str]]:
    """The other words of the shape, and the arguments that a shape has no word for."""
    problem, mods, new, _ = call
    q, k, is_cached, has_gradient = problem.q, problem.k, problem.is_cached, problem.needs_gradient
    words = [f"h{problem.heads}", f"kv{problem.kv_heads}", f"d{problem.score_dim}"]
    words += [f"v{problem.dim_v}"] * (problem.dim_v != problem.score_dim)
    left_out = [name for name in ("bias", "mask_mod", "score_mod") if mods and getattr(mods, name) is not None]

    def option(is_used: object, word: str, *, unless: bool = False, name: str = "") -> None:
        if is_used:
            (left_out if unless else words).append(name or word if unless else word)

    option(True, _DTYPES.get(q.dtype, "float64"), unless=q.dtype not in _DTYPES)
    option(problem.right == 0, "causal")
    option(0 < (problem.right or 0) < problem.seq_q, "a window to the right", unless=True)
    option(problem.left not in (None, problem.seq_k), f"window{problem.left}")
    option(problem.softcap, f"softcap{problem.softcap or 0:.9f}".rstrip("0").rstrip("."))
    option(problem.sinks is not None, "sinks")
    if problem.key_indices is not None:
        option(True, f"top{problem.chosen_keys}", unless=problem.dropout_p > 0, name="key_indices")
    option(mods and mods.blocks, "block_indices", unless=True)
    option(problem.alibi_slopes is not None, "alibi", unless=is_cached)
    option(problem.deterministic and not problem.invariant, "deterministic", unless=is_cached)
    option(problem.invariant, "invariant")
    is_square = not problem.is_packed and problem.seq_q == problem.seq_k
    dropout = f"dropout{problem.dropout_p:.9f}".rstrip("0")
    option(problem.dropout_p, dropout, unless=not (has_gradient and is_square), name="dropout")
    out = f"out={_DTYPES.get(problem.result_dtype)}"
    option(problem.result_dtype != default_out_dtype(q), out, unless=is_cached or has_gradient, name="out_dtype")
    option(k.dtype != q.dtype, f"cache={_DTYPES.get(k.dtype)}", unless=not is_cached, name="fp8 keys")
    if is_cached:
        option(problem.page_table is not None, f"page{k.shape[1]}")
        option(problem.page_table is None and k.dtype == q.dtype, "cache")
        option(problem.is_packed, "packed")
        option(new is not None, "write")
        shares_keys = problem.v.data_ptr() == k.data_ptr() and problem.dim_v <= problem.dim
        option(shares_keys or problem.qv is not None, "mla")
    return words, left_out
