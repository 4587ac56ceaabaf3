"""Reads a case from words joined by dashes, as in `b4-h32-kv8-s4096-d128-causal`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dense import Case, document_lengths, packed
from benchmarks.harness.cases.dtypes import DTYPES, E4M3, E5M2
from benchmarks.harness.cases.mods import FLEX_MODS

GRAMMAR = f"""\
A shape is words joined by dashes, in any order, as in b4-h32-kv8-s4096-d128-causal or b16-h32-kv8-k8192-decode-page16.
  bN hN kvN       batch (1), query heads (required), KV heads (as many as query heads)
  sN kN           queries (required, but for decode) and keys (as many as queries)
  dN vN           head dim of q and k (128), and of v (the same)
  DTYPE           {", ".join(DTYPES)}; bf16 by default
  causal, full    a mask that aligns at the bottom right, or none (the default)
  windowN         a query sees at most N keys to its left
  softcapX, sinks, invariant
  topN            each query chooses N of the keys that it could see, at random, by key_indices
  cvX             log-normal lengths with this coefficient of variation: packed sequences, or the keys of a cache
  QonK, NxQonK    one more sequence, or N, of Q queries on K keys, as in 63x1on500-1on120000. It may be repeated
Without a cache:
  alibi, deterministic, dropoutX, out=DTYPE
  bias            a learned bias [1, heads, queries, keys], which gets its gradient
  pad=KIND        float or bool: a mask [batch, 1, queries, keys] that hides up to half of a sequence's keys
  latent          v is the first vN columns of k
  mod=NAME        {", ".join(FLEX_MODS)}
On a cache, which each of these words asks for:
  cache, decode   sN queries, or one, on kN keys
  pageN           shuffled pages of N tokens
  cache=DTYPE     e4m3 or e5m2 keys and values
  write           the call also writes the keys and values of its queries
  mla             v is the first vN columns of k
  qv              with mla: those columns of q are passed as qv, and k has a cache of its own for the others
Also on a cache:
  sNtoM           drafts: the requests have N, N + 1, ... M queries in turn
  packed          the queries lie end to end, even if every request has as many"""

# A case lists the length of every sequence, so a larger batch would take long even to refuse.
_LARGEST_BATCH = 1 << 16
_WORD = re.compile(r"([a-z]+)(?:=(.*)|([0-9.]+))?", re.DOTALL)
_COUNT = "([1-9][0-9]{0,8})"
_LISTED, _RANGE = re.compile(f"(?:{_COUNT}x)?{_COUNT}on{_COUNT}"), re.compile(f"s{_COUNT}to{_COUNT}")
_SIZES = ("b", "h", "kv", "s", "k", "d", "v")
_SHARED = (*_SIZES, "dtype", "mask", "window", "softcap", "sinks", "invariant", "top", "cv", "QonK")
_ON_A_CACHE = ("cache", "decode", "page", "write", "mla")
_WITH_A_MOD = ("b", "h", "kv", "s", "d", "v", "dtype", "mod")
_WITH_A_BIAS = (*_SIZES, "dtype", "dropout", "deterministic")
_FLAGS = "alibi bias sinks deterministic invariant cache decode write mla latent qv packed".split()  # noqa: SIM905

Words = dict[str, Any]


def parse(name: str) -> Case | CacheCase:
    """Raises ValueError, which says what is wrong."""
    words: Words = {}
    for word in name.split("-"):
        if match := _LISTED.fullmatch(word):
            words.setdefault("QonK", []).append(tuple(map(int, match.groups("1"))))
            continue
        if match := _RANGE.fullmatch(word):
            word, words["sNtoM"] = f"s{match[1]}", int(match[2])
        key, value = _read(word)
        _require(key not in words, f"{word!r} says again what an earlier word has said")
        words[key] = value
    _require("h" in words, "it lacks the number of heads, as in h32")
    _require(words["h"] % words.get("kv", words["h"]) == 0, "the query heads are not a multiple of the KV heads")
    batch = words.get("b", 1) + sum(count for count, _, _ in words.get("QonK", ()))
    _require(batch <= _LARGEST_BATCH + ("QonK" in words), f"the batch is over {_LARGEST_BATCH}")
    is_all_listed = "QonK" in words and words.keys().isdisjoint(("b", "k", "cv"))
    _require("s" in words or "decode" in words or is_all_listed, "it lacks the number of queries, as in s4096")
    return _cached(words) if any(key in words for key in _ON_A_CACHE) else _uncached(words)


def is_meant_as_a_shape(name: str) -> bool:
    """Whether its heads are given, or it begins with its batch or length. No named case does either."""
    return re.search(r"^[bs]=?[0-9]|(^|-)h=?[0-9]", name) is not None


def _uncached(words: Words) -> Case:
    if "mod" in words:
        _require_only(words, _WITH_A_MOD, "a mod")
    for word in ("bias", "pad"):
        if word in words:
            _require_only({key: value for key, value in words.items() if value != "full"}, (*_WITH_A_BIAS, word), word)
            _require(words.get("dtype") not in (E4M3, E5M2), f"{word} is not measured with fp8")
    _require(words.keys().isdisjoint(("sNtoM", "packed", "qv")), "sNtoM, packed and qv are words for a cache")
    fields: Words = _shared(words) | {
        "out_dtype": words.get("out"),
        "alibi": "alibi" in words,
        "bias": "bias" in words,
        "padding": words.get("pad"),
        "latent": "latent" in words,
        "deterministic": "deterministic" in words,
        "dropout_p": words.get("dropout", 0.0),
        "mod": words.get("mod"),
    }
    if "QonK" in words:
        _require(words.keys().isdisjoint(("b", "s", "k", "cv")), "without a cache, QonK replaces b, s, k and cv")
        case = packed(_listed(words), **fields)
    else:
        seq_k = None if words.get("k") == words["s"] else words.get("k")
        case = Case(batch=words.get("b", 1), seq=words["s"], seq_k=seq_k, variation=words.get("cv"), **fields)
    _require(min(*case.lengths, *case.key_lengths) > 0, "its sequences are too short to vary so much")
    _require(not case.latent or case.dim_v <= case.dim, "with latent, v cannot be wider than k")
    _require(not (case.dropout_p and case.chosen), "dropout is not measured with top")
    _require(case.dropout_p < 1, "dropout takes a number below 1")
    is_square = not case.is_packed and case.seq_k is None
    _require(is_square or not case.dropout_p, "dropout is measured only on a dense batch with as many keys as queries")
    return case


def _cached(words: Words) -> CacheCase:
    _require_only(words, (*_SHARED, *_ON_A_CACHE, "sNtoM", "packed", "qv"), "a cache")
    _require("k" in words or "decode" not in words, "it lacks the number of keys, as in k4096")
    shared = _shared(words)
    cache_dtype = words.get("cache") or shared["dtype"]
    requests = [*(_drawn(words) if "s" in words or "decode" in words else ()), *_listed(words)]
    fits = all(queries <= keys for queries, keys in requests)
    _require(fits, "a cache holds the keys of its queries, so it cannot have fewer keys than queries")
    is_narrower = cache_dtype in (E4M3, E5M2) and shared["dtype"] not in (E4M3, E5M2)
    _require(cache_dtype == shared["dtype"] or is_narrower, "a cache has the dtype of q, or fp8 beside a wider q")
    _require("mla" not in words or shared["dim_v"] <= shared["dim"], "with mla, v cannot be wider than k")
    has_both_parts = "mla" in words and shared["dim_v"] < shared["dim"]
    _require("qv" not in words or has_both_parts, "qv takes mla, with v narrower than k")
    queries, keys = zip(*requests, strict=True)
    return CacheCase(
        queries=queries,
        keys=keys,
        cache_dtype=cache_dtype,
        page_size=words.get("page"),
        packs_queries="packed" in words,
        latent="mla" in words,
        through_qv="qv" in words,
        writes="write" in words,
        **shared,
    )


def _drawn(words: Words) -> Iterable[tuple[int, int]]:
    """The queries and keys of the `b` requests."""
    batch, fewest = words.get("b", 1), words.get("s", 1)
    most: int = words.get("sNtoM") or fewest
    _require(fewest <= most, "in sNtoM, N is over M")
    # The keys are shuffled, so the queries need not be.
    queries, mean = [fewest + index % (most - fewest + 1) for index in range(batch)], words.get("k") or most
    if "cv" not in words or mean < most:
        return zip(queries, [mean] * batch, strict=True)
    return zip(queries, map(max, queries, document_lengths(batch, mean, words["cv"])), strict=True)


def _listed(words: Words) -> list[tuple[int, int]]:
    return [(queries, keys) for count, queries, keys in words.get("QonK", ()) for _ in range(count)]


def _shared(words: Words) -> dict[str, Any]:
    dim = words.get("d", 128)
    return {
        "heads": words["h"],
        "kv_heads": words.get("kv", words["h"]),
        "dim": dim,
        "dim_v": words.get("v", dim),
        "dtype": words.get("dtype", "bfloat16"),
        "causal": words.get("mask") == "causal",
        "left": words.get("window"),
        "softcap": words.get("softcap"),
        "sinks": "sinks" in words,
        "invariant": "invariant" in words,
        "chosen": words.get("top"),
        "with_baseline": False,
    }


def _read(word: str) -> tuple[str, Any]:
    if word in DTYPES:
        return "dtype", DTYPES[word]
    if word in ("causal", "full"):
        return "mask", word
    if word in _FLAGS:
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
    **dict.fromkeys(("b", "h", "kv", "s", "k", "d", "v", "page", "top"), _whole(1)),
    "window": _whole(0),
    **dict.fromkeys(("softcap", "cv", "dropout"), ("a number above 0", _positive)),
    **dict.fromkeys(("out", "cache"), _one_of(DTYPES)),
    "mod": _one_of(FLEX_MODS),
    "pad": _one_of({"float": "float", "bool": "bool"}),
}


def _require_only(words: Words, allowed: tuple[str, ...], subject: str) -> None:
    others = [words[key] if key == "mask" else key for key in words if key not in allowed]
    _require(not others, f"{subject} is not measured with {', '.join(others)}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
