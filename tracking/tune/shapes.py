"""The shapes on which a row is tried, in the words of `grammar.GRAMMAR`. The row adds its head dims and dtype."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.harness.cases.dtypes import DTYPES


class Shapes(NamedTuple):
    """A shape that does not select the row is passed over."""

    # Most lie off the benchmarks' grid, so that no setting is fitted to it. The first few differ the most.
    timed: tuple[str, ...]
    # What else the row must run. Each compiles anew, so only a winner is checked on them.
    checked: tuple[str, ...]


_WITH_OPTIONS = (
    "b2-h6-kv2-s700-k1100-causal-window300-alibi-fp16",
    "b2-h3-s1801-full-softcap30-sinks",
    "b5-h4-kv2-s1900-cv0.5-full",
)
_ON_A_CACHE = (
    "b3-h6-kv2-s301-k1000-causal-page16-fp16",
    "b2-h6-kv2-s200-k777-causal-cache=e4m3",
)
_FORWARD_CHECKS = (*_WITH_OPTIONS, "b2-h3-s1700-full-out=fp32", "b2-h3-s900-causal-e5m2", *_ON_A_CACHE)
_BACKWARD_CHECKS = (*_WITH_OPTIONS, "b2-h6-kv2-s1100-causal-deterministic")

_DENSE = (
    "b3-h20-kv4-s3000-causal",
    "b12-h16-s1024-full",
    "b1-h12-s8192-full",
    "b24-h12-s600-causal",
    "b2-h16-s7000-causal",
    "b5-h8-s2200-full",
)
# float32 takes six MMAs for one.
_SHORTER = ("b3-h10-kv2-s1500-causal", "b12-h8-s512-full", "b1-h6-s3000-full", "b24-h6-s300-causal")

FORWARD, FORWARD_FLOAT32 = Shapes(_DENSE, _FORWARD_CHECKS), Shapes(_SHORTER, _FORWARD_CHECKS)
BACKWARD, BACKWARD_FLOAT32 = Shapes(_DENSE, _BACKWARD_CHECKS), Shapes(_SHORTER, _BACKWARD_CHECKS)
# For a kernel without fp8, a cache or a deterministic pass of its own.
HALF_ONLY = Shapes(_DENSE, _WITH_OPTIONS)
# At head dim 64, only long rows of float32 compute their weights again.
LONG_BACKWARD = Shapes(("b1-h4-s5000-causal", "b2-h4-s4200-full", "b2-h6-kv2-s600-k4500-full"), _BACKWARD_CHECKS)
SHORT = Shapes(
    ("b7-h12-s300-causal", "b8-h16-s128-full", "b1-h32-kv8-s200-causal", "b24-h20-s250-full", "b2-h8-s4000-k77-full"),
    ("b2-h6-kv2-s70-k210-causal-window30-fp16", "b2-h3-s181-full-sinks", "b2-h3-s170-full-out=fp32"),
)
PREFILL = Shapes(
    (
        "b3-h20-kv4-s3000-causal-page16",
        "b12-h16-s512-k1664-full-cache",
        "b1-h32-kv8-s2048-k9000-causal-page16",
        "b24-h12-kv4-s300-k700-causal-cache",
    ),
    (*_ON_A_CACHE, "b2-h3-s333-k900-full-page64"),
)
# Some rows for fp8 serve calls with and without a cache.
FP8 = Shapes(
    (*PREFILL.timed[:2], *_DENSE[:4], *PREFILL.timed[2:]),
    (*_FORWARD_CHECKS, "b2-h3-s333-k900-full-page64"),
)
DECODE = Shapes(
    (
        "b16-h32-kv8-k4096-decode",
        "b3-h20-kv4-k30000-decode-page16",
        "b100-h12-kv2-k700-decode",
        "b10-h16-kv4-s16-k3000-causal-cache",
        "b48-h28-kv4-k3000-decode-page16",
        "b1-h32-kv8-k9000-decode",
    ),
    (
        "b3-h16-kv2-s8-k2500-causal-page16-fp16",
        "b3-h16-kv2-s4-k2500-causal-cache=e4m3",
        "b3-h16-kv2-s8-k2500-causal-page64-e4m3",
        "b3-h64-kv1-k2500-decode-mla",
        "b2-h8-kv2-s100-k900-causal-cache",
    ),
)
DRAFTS = Shapes(
    (
        "b60-h64-kv8-s3-k1500-cv0.9-causal-packed-page16",
        "b20-h32-kv4-s1to6-k12000-cv0.6-causal-packed-page16",
        "b3-h16-kv2-s5-k4000-causal-packed-page64",
    ),
    ("b3-h16-kv2-s8-k2500-causal-page16-fp16",),
)
LATENT = Shapes(
    (
        "b64-h16-kv1-k4096-decode",
        "b3-h128-kv1-k30000-decode-page64",
        "b100-h32-kv1-k700-decode",
        "b10-h16-kv1-s4-k3000-causal-cache",
    ),
    ("b3-h16-kv1-s4-k2500-causal-page16-fp16",),
)
# Each has a little fewer KV heads in its batch than an H100 has SMs.
UNCUT = Shapes(
    (
        "b16-h32-kv8-k1088-decode",
        "b30-h20-kv4-k6000-decode",
        "b28-h16-kv4-s4-k1500-causal-cache",
        "b8-h16-k400-decode",
        "b15-h24-kv8-k3000-decode",
    ),
    ("b16-h16-kv8-s3-k333-causal-cache-fp16",),
)


def completed(shape: str, defaults: Iterable[str]) -> str:
    """With those of the words on which it is silent."""
    said = {_subject(word) for word in shape.split("-")}
    return "-".join([shape, *(word for word in defaults if _subject(word) not in said)])


def forced(shape: str, words: Iterable[str]) -> str:
    """With those words in place of its own."""
    subjects = {_subject(word): word for word in words}
    return completed("-".join(word for word in shape.split("-") if _subject(word) not in subjects), subjects.values())


def _subject(word: str) -> str:
    return "dtype" if word in DTYPES else re.split("[^a-z]", word)[0]
