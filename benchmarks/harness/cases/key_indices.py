"""Queries that each choose some keys, as in DeepSeek-V3.2. Add names, never change one."""

from benchmarks.harness.cases import grammar

_LATENT = "kv1-d576-v512-top2048-causal"

CHOSEN = {
    f"chosen-{name}": grammar.parse(words)
    for name, words in {
        "128heads-1024on16384": f"h128-{_LATENT}-latent-s1024-k16384",
        "128heads-4096on16384": f"h128-{_LATENT}-latent-s4096-k16384",
        "128heads-1024on65536": f"h128-{_LATENT}-latent-s1024-k65536",
        "64heads-1024on16384": f"h64-{_LATENT}-latent-s1024-k16384",
        "16heads-1024on16384": f"h16-{_LATENT}-latent-s1024-k16384",
        "128heads-packed": f"h128-{_LATENT}-latent-512on16384-2x256on4096",
        "128heads-deterministic": f"h128-{_LATENT}-latent-s1024-k16384-deterministic",
        "64heads-dim512": "h64-kv1-d512-top512-causal-latent-sinks-s1024-k4096",
        "32on2-dim128": "h32-kv2-d128-top1024-causal-s4096-k16384",
    }.items()
}
CHOSEN_DECODE = {
    f"chosen-{name}": grammar.parse(f"{_LATENT}-mla-page64-packed-{words}")
    for name, words in {
        "decode-128heads": "b128-h128-s1-k16384",
        "decode-16heads": "b128-h16-s1-k16384",
        "decode-single": "b1-h128-s1-k65536",
        "decode-uneven": "b64-h128-s1-k8192-cv1",
        "drafts-128heads": "b64-h128-s2-k16384",
        "fp8kv-128heads": "b128-h128-s1-k16384-cache=e4m3",
    }.items()
}
