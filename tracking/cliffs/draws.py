"""Seeded random calls, as shapes in the words of `grammar.GRAMMAR`."""

import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from benchmarks.harness.cases import case_named

_Choice = TypeVar("_Choice")


class Sizes(NamedTuple):
    """The largest of each. A call must be made and checked in well under a second."""

    requests: int
    keys: int  # of a request, in the mean
    chunk: int
    cache_bytes: int
    seq: int
    elements: int  # of q, in training
    tokens: int  # of a batch, in training
    scores: int  # of a call with a bias or a dense mask. SDPA holds a bias's gradient for each of them.


SIZES = {
    "cuda": Sizes(300, 16384, 2048, cache_bytes=2 << 30, seq=8192, elements=1 << 26, tokens=1 << 18, scores=1 << 28),
    "cpu": Sizes(8, 256, 64, cache_bytes=8 << 20, seq=128, elements=1 << 17, tokens=1 << 10, scores=1 << 19),
}
_SHORTEST = 32
# Dropout's mask is read with one call for each head dim's worth of keys.
_MOST_CALLS_FOR_A_MASK = 64
# Query heads, KV heads and head dim: those of open models, whole or shared among cards.
_LAYOUTS = ((32, 8, 128), (64, 8, 128), (28, 4, 128), (16, 2, 128), (8, 1, 128), (64, 8, 64), (16, 8, 256))
_TRAINING_DIMS = (16, 32, 32, 64, 64, 64, 96, 128, 128, 128, 192, 256)
_TRAINING_HEADS = ((4, 4), (8, 8), (12, 12), (16, 16), (8, 1), (16, 2), (28, 4), (32, 8))
_DENSE_MASKS = ("bias", "bias", "bias-dropout0.125", "pad=float", "pad=bool", "pad=float-dropout0.125")
# What SDPA takes. No other peer has float32 without a mod.
_SDPA_OPTIONS = (
    "full",
    "full",
    "causal",
    "causal",
    "causal",
    "causal-dropout0.125",
    "full-dropout0.125",
    *_DENSE_MASKS,
)
_TRAINING_OPTIONS = (
    *_SDPA_OPTIONS,
    *("causal-window256", "causal-window1024", "causal-softcap30"),
    *("causal-alibi", "causal-sinks", "causal-deterministic"),
    *("causal-cv0.5", "causal-cv1", "full-cv0.5", "mod=document", "mod=prefix_lm", "mod=rel"),
)


class _Draws:
    """Built on `random` alone, the only method whose sequence Python promises to keep."""

    def __init__(self, seed: int) -> None:
        self.uniform = random.Random(seed).random

    def one_of(self, choices: Sequence[_Choice]) -> _Choice:
        return choices[int(self.uniform() * len(choices))]

    def log_uniform(self, low: float, high: float) -> int:
        return round(low * math.exp(self.uniform() * math.log(high / low)))


def _serving(draw: _Draws, sizes: Sizes) -> str:
    heads, kv_heads, dim = draw.one_of(_LAYOUTS)
    batch = draw.log_uniform(1, sizes.requests)
    room = sizes.cache_bytes // (4 * kv_heads * dim * batch)
    keys = draw.log_uniform(sizes.keys / 64, min(sizes.keys, room))
    drafts = draw.one_of((2, 3, 4, 5, 6))
    words = [f"b{batch}-h{heads}-kv{kv_heads}-d{dim}", draw.one_of(("s1", "s1", f"s{drafts}", f"s1to{drafts}"))]
    words.append(f"k{keys}")
    if batch > 1:
        # No lengths of a batch vary by the root of its size less one.
        words.append(f"cv{min(draw.one_of((0.3, 0.6, 0.9, 1.2, 1.5)), math.sqrt(batch - 1) / 2):.1f}")
    if draw.uniform() < 0.3:
        chunk = draw.log_uniform(sizes.chunk / 32, sizes.chunk)
        words.append(f"{chunk}on{chunk + draw.log_uniform(sizes.keys / 64, sizes.keys)}")
    return "-".join([*words, "causal-packed", f"page{draw.one_of((16,) * 8 + (1, 64))}"])


def _training(draw: _Draws, sizes: Sizes) -> str:
    (heads, kv_heads), dim = draw.one_of(_TRAINING_HEADS), draw.one_of(_TRAINING_DIMS)
    dtype = draw.one_of(("bf16",) * 5 + ("fp16", "fp32"))
    options = draw.one_of(_SDPA_OPTIONS if dtype == "fp32" else _TRAINING_OPTIONS)
    longest = min(sizes.seq, math.isqrt(sizes.scores // heads)) if options in _DENSE_MASKS else sizes.seq
    if "dropout" in options:
        longest = min(longest, _MOST_CALLS_FOR_A_MASK * dim)
    seq = draw.log_uniform(_SHORTEST, longest)
    tokens = min(sizes.tokens, draw.log_uniform(sizes.elements / 16, sizes.elements) // (heads * dim))
    if options in _DENSE_MASKS:
        tokens = min(tokens, sizes.scores // (heads * seq))
    batch = max(1, tokens // seq)
    return f"b{batch}-h{heads}-kv{kv_heads}-s{seq}-d{dim}-{dtype}-{options}"


KINDS: dict[str, Callable[[_Draws, Sizes], str]] = {"serving": _serving, "training": _training}


def shapes(kind: str, seed: int, count: int, device: str) -> list[str]:
    """All differ. A larger count adds to the shapes of a smaller one."""
    draw, found = _Draws(seed), dict[str, None]()
    while len(found) < count:
        name = KINDS[kind](draw, SIZES[device])
        try:
            case_named(name).flops  # noqa: B018
        except ValueError:
            continue  # Too few sequences, or too short, to vary so much.
        found[name] = None
    return list(found)
