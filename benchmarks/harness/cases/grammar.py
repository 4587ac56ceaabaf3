"""Reads a case from words joined by dashes, as in `b4-h32-kv8-s4096-d128-causal`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dense import Case
from benchmarks.harness.cases.dtypes import DTYPES, E4M3, E5M2
from benchmarks.harness.cases.mods import FLEX_MODS

GRAMMAR = f"""\
A shape is words joined by dashes, in any order, as in b4-h32-kv8-s4096-d128-causal or b16-h32-kv8-k8192-decode-page16.
  bN hN kvN       batch (1), query heads (required), KV heads (as many as query heads)
  sN kN           queries (required, but for decode) and keys (as many as queries)
  dN vN           head dim of q and k (128), and of v (the same)
  DTYPE           {", ".join(DTYPES)}; bf16 by default
  causal, full    a mask that aligns at the bottom right, or none (the default)
Without a cache:
  windowN         a query sees at most N keys to its left
  softcapX, alibi, sinks, deterministic, out=DTYPE
  cvX             packed sequences, whose lengths have the mean sN and this coefficient of variation
  mod=NAME        {", ".join(FLEX_MODS)}
On a cache, which each of these words asks for:
  cache, decode   sN queries, or one, on kN keys
  pageN           shuffled pages of N tokens
  cache=DTYPE     e4m3 or e5m2 keys and values
  write           the call also writes the keys and values of its queries
  mla             v is the first vN columns of k"""

# A case lists the length of every sequence, so a larger batch would take long even to refuse.
_LARGEST_BATCH = 1 << 16
_WORD = re.compile(r"([a-z]+)(?:=(.*)|([0-9.]+))?", re.DOTALL)
_SHARED = ("b", "h", "kv", "s", "k", "d", "v", "dtype", "mask")
_ON_A_CACHE = ("cache", "decode", "page", "write", "mla")
_WITH_A_MOD = ("b", "h", "kv", "s", "d", "v", "dtype", "mod")

Words = dict[str, Any]


def parse(name: str) -> Case | CacheCase:
    """Raises ValueError, which says what is wrong."""
    words: Words = {}
    for word in name.split("-"):
        key, value = _read(word)
        _require(key not in words, f"{word!r} says again what an earlier word has said")
        words[key] = value
    _require("h" in words, "it lacks the number of heads, as in h32")
    _require(words["h"] % words.get("kv", words["h"]) == 0, "the query heads are not a multiple of the KV heads")
    _require(words.get("b", 1) <= _LARGEST_BATCH, f"the batch is over {_LARGEST_BATCH}")
    _require("s" in words or "decode" in words, "it lacks the number of queries, as in s4096")
    return _cached(words) if any(key in words for key in _ON_A_CACHE) else _uncached(words)


def is_meant_as_a_shape(name: str) -> bool:
    """Whether its heads are given, or it begins with its batch or length. No named case does either."""
    return re.search(r"^[bs]=?[0-9]|(^|-)h=?[0-9]", name) is not None


def _uncached(words: Words) -> Case:
    if "mod" in words:
        _require_only(words, _WITH_A_MOD, "a mod")
    case = Case(
        batch=words.get("b", 1),
        seq=words["s"],
        seq_k=None if words.get("k") == words["s"] else words.get("k"),
        out_dtype=words.get("out"),
        left=words.get("window"),
        softcap=words.get("softcap"),
        alibi="alibi" in words,
        sinks="sinks" in words,
        deterministic="deterministic" in words,
        variation=words.get("cv"),
        mod=words.get("mod"),
        **_shared(words),
    )
    shortest = min(*case.lengths, *case.key_lengths)
    _require(shortest > 0, "its sequences are too short to vary so much")
    return case


def _cached(words: Words) -> CacheCase:
    _require_only(words, (*_SHARED, *_ON_A_CACHE), "a cache")
    _require("k" in words or "decode" not in words, "it lacks the number of keys, as in k4096")
    shared, batch, queries = _shared(words), words.get("b", 1), words.get("s", 1)
    keys, cache_dtype = words.get("k", queries), words.get("cache") or shared["dtype"]
    _require(queries <= keys, "a cache holds the keys of its queries, so it cannot have fewer keys than queries")
    is_narrower = cache_dtype in (E4M3, E5M2) and shared["dtype"] not in (E4M3, E5M2)
    _require(cache_dtype == shared["dtype"] or is_narrower, "a cache has the dtype of q, or fp8 beside a wider q")
    _require("mla" not in words or shared["dim_v"] <= shared["dim"], "with mla, v cannot be wider than k")
    return CacheCase(
        queries=(queries,) * batch,
        keys=(keys,) * batch,
        cache_dtype=cache_dtype,
        page_size=words.get("page"),
        latent="mla" in words,
        writes="write" in words,
        **shared,
    )


def _shared(words: Words) -> dict[str, Any]:
    dim = words.get("d", 128)
    return {
        "heads": words["h"],
        "kv_heads": words.get("kv", words["h"]),
        "dim": dim,
        "dim_v": words.get("v", dim),
        "dtype": words.get("dtype", "bfloat16"),
        "causal": words.get("mask") == "causal",
        "with_baseline": False,
    }


def _read(word: str) -> tuple[str, Any]:
    if word in DTYPES:
        return "dtype", DTYPES[word]
    if word in ("causal", "full"):
        return "mask", word
    if word in ("alibi", "sinks", "deterministic", "cache", "decode", "write", "mla"):
        return word, None
    match = _WORD.fullmatch(word)
    if match is None or match[1] not in _VALUES:
        raise ValueError(f"{word!r} is not a word of a shape")
    expected, convert = _VALUES[match[1]]
    value = convert(match[2] or match[3] or "")
    _require(value is not None, f"in {word!r}, {match[1]} takes {expected}")
    return match[1], value


_Value = tuple[str, Callable[[str], Any]]  # what is expected, and what reads it or gives None


def _whole(least: int) -> _Value:
    def convert(text: str) -> int | None:
        return int(text) if re.fullmatch("[0-9]{1,9}", text) and int(text) >= least else None

    return f"a whole number from {least} up, of at most nine digits", convert


def _positive(text: str) -> float | None:
    return (float(text) or None) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text) else None


def _one_of(choices: Mapping[str, Any]) -> _Value:
    return f"one of {', '.join(choices)}", choices.get


_VALUES: dict[str, _Value] = {
    **dict.fromkeys(("b", "h", "kv", "s", "k", "d", "v", "page"), _whole(1)),
    "window": _whole(0),
    **dict.fromkeys(("softcap", "cv"), ("a number above 0", _positive)),
    **dict.fromkeys(("out", "cache"), _one_of(DTYPES)),
    "mod": _one_of(FLEX_MODS),
}


def _require_only(words: Words, allowed: tuple[str, ...], subject: str) -> None:
    others = [words[key] if key == "mask" else key for key in words if key not in allowed]
    _require(not others, f"{subject} is not measured with {', '.join(others)}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
