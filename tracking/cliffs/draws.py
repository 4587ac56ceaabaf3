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


SIZES = {
    "cuda": Sizes(requests=300, keys=16384, chunk=2048, cache_bytes=2 << 30, seq=8192, elements=1 << 26),
    "cpu": Sizes(requests=8, keys=256, chunk=64, cache_bytes=8 << 20, seq=128, elements=1 << 17),
}
# Query heads, KV heads and head dim: those of open models, whole or shared among cards.
_LAYOUTS = ((32, 8, 128), (64, 8, 128), (28, 4, 128), (16, 2, 128), (8, 1, 128), (64, 8, 64), (16, 8, 256))
_TRAINING_HEADS = ((8, 8), (12, 12), (16, 16), (8, 1), (16, 2), (28, 4), (32, 8))
_TRAINING_OPTIONS = (
    *("full", "full", "causal", "causal", "causal", "causal-window256", "causal-window1024", "causal-softcap30"),
    *("causal-alibi", "causal-sinks", "causal-deterministic", "causal-dropout0.125", "full-dropout0.125"),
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
    (heads, kv_heads), dim = draw.one_of(_TRAINING_HEADS), draw.one_of((32, 64, 64, 96, 128, 128, 128, 192, 256))
    dtype, options = draw.one_of(("bf16",) * 7 + ("fp16", "fp16", "fp32")), draw.one_of(_TRAINING_OPTIONS)
    seq = draw.log_uniform(sizes.seq / 64, sizes.seq)
    batch = max(1, draw.log_uniform(sizes.elements / 16, sizes.elements) // (seq * heads * dim))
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
