"""An engine's batches: uneven, causal, with packed queries on shuffled pages. Add names, never change one."""

import math
import random

from benchmarks.harness.cases import grammar
from benchmarks.harness.cases.cache import CacheCase


def _batch(words: str) -> CacheCase:
    case = grammar.parse(f"{words}-causal-packed")
    assert isinstance(case, CacheCase)
    return case


def _uneven(count: int) -> str:
    """The first of 96 decodes on 200 to 9400 keys, 3300 in the mean: shuffled quantiles of a Weibull distribution."""
    spread = [(-math.log(1 - (rank + 0.5) / 96)) ** (1 / 1.785) for rank in range(96)]
    keys = [round(200 + 9200 * (each - spread[0]) / (spread[-1] - spread[0])) for each in spread]
    generator = random.Random(0)
    return "-".join(f"1on{each}" for each in sorted(keys, key=lambda _: generator.random())[:count])


SERVING = {
    "serve-one-long": _batch("h32-kv8-63x1on500-1on120000-page16"),
    "serve-long-chunk": _batch("h8-kv1-256on65536-page16"),
    "serve-long-drafts": _batch("h64-kv8-2x16on32768-page16"),
    "serve-uneven-and-chunk": _batch(f"h32-kv8-{_uneven(96)}-1900on5000-page16"),
    "serve-uneven": _batch(f"h32-kv8-{_uneven(96)}-page16"),
    "serve-uneven-page1": _batch(f"h32-kv8-{_uneven(96)}-page1"),
    "serve-uneven-dim64": _batch(f"h64-kv8-d64-{_uneven(96)}-page16"),
    "serve-uneven-window": _batch(f"h64-kv8-d64-{_uneven(96)}-window128-page16"),
    "serve-uneven-8on1": _batch(f"h8-kv1-{_uneven(32)}-page16"),
    "serve-prefills": _batch("h32-kv8-4096on4096-2500on9000-page16"),
    "serve-drafts": _batch("h64-kv8-32x8on8192-page16"),
}
# The first that `nox -s cliffs` drew with seed 0. They are written out, so that its draws are free to change.
_DRAWN = (
    "b75-h64-kv8-d64-s3-k1377-cv0.9-page16",
    "b28-h16-kv2-d128-s1-k11180-cv1.2-page16",
    "b272-h16-kv8-d256-s1-k749-cv1.2-page16",
    "b2-h16-kv2-d128-s1to5-k1558-cv0.5-page1",
    "b99-h64-kv8-d128-s2-k1349-cv0.6-page16",
    "b17-h32-kv8-d128-s1-k9447-cv1.5-457on1148-page64",
    "b13-h64-kv8-d64-s3-k358-cv1.5-432on5267-page16",
    "b22-h64-kv8-d64-s5-k14096-cv0.9-page16",
    "b5-h8-kv1-d128-s2-k563-cv1.0-page16",
    "b149-h64-kv8-d64-s1to6-k5459-cv1.5-page16",
    "b5-h8-kv1-d128-s1to6-k7485-cv0.9-page16",
    "b43-h16-kv2-d128-s1to6-k16131-cv0.3-page16",
    "b124-h8-kv1-d128-s1-k703-cv0.6-page16",
    "b2-h64-kv8-d64-s1-k471-cv0.5-page16",
    "b1-h8-kv1-d128-s5-k3591-page16",
    "b1-h16-kv8-d256-s1-k280-133on7287-page64",
    "b11-h32-kv8-d128-s1-k390-cv1.2-page16",
    "b1-h16-kv2-d128-s1-k390-page16",
    "b188-h64-kv8-d64-s1to5-k431-cv0.3-page1",
    "b4-h28-kv4-d128-s1-k3063-cv0.9-page16",
)
DRAWN = {f"drawn-batch{number:02}": _batch(words) for number, words in enumerate(_DRAWN, 1)}
LATENT = {
    "latent-decode-128heads": _batch("b128-h128-kv1-d576-v512-mla-s1-k4096-page64"),
    "latent-drafts-128heads": _batch("b128-h128-kv1-d576-v512-mla-s2-k4096-page64"),
    "latent-decode-16heads": _batch("b64-h16-kv1-d576-v512-mla-s1-k8192-page64"),
    **{
        f"latent-{kind}-{heads}heads": _batch(f"h{heads}-kv1-d576-v512-mla-{words}")
        for kind, words, numbers_of_heads in (
            ("decode", "b64-s1-k8192-page64", (8, 32, 64)),
            ("drafts", "b64-s2-k8192-page64", (16,)),
            ("drafts3", "b32-s3-k4096-cv0.5-page64", (32,)),
            ("drafts4", "b32-s4-k8192-page64", (16, 128)),
            ("uneven", f"{_uneven(96)}-page64", (16, 64, 128)),
            ("onelong", "31x1on500-1on120000-page64", (16, 128)),
            ("single", "1on32768-page64", (128,)),
            ("page16", f"{_uneven(96)}-page16", (16, 128)),
            ("qv", f"{_uneven(96)}-qv-page64", (16, 128)),
            ("fp8kv", f"{_uneven(96)}-cache=e4m3-page64", (16, 128)),
            ("prefill", "1024on8192-page64", (16,)),
            ("mixed", f"{_uneven(32)}-256on4096-page64", (128,)),
        )
        for heads in numbers_of_heads
    },
}
# The prompts of `benchmarks/generate.py`, and the heads of its model.
PROMPTS = {
    "generate-unpadded": grammar.parse("h32-kv8-4x1on512-causal-cache"),
    "generate-padded": grammar.parse("h32-kv8-1on512-1on400-1on300-1on200-causal-cache"),
}
SERVING_CASES = SERVING | DRAWN | LATENT | PROMPTS
