"""Chosen keys agree with float64 in both passes, on seeded random shapes, in every variant that takes them."""

import random

import pytest
import torch

from tests.support.formats import E4M3
from tests.support.key_indices import Chosen, check_chosen
from tests.support.machine import ON_GPU, OTHER_HALF
from tests.support.mods import Bias, checkers, curved, documents, learned
from tests.support.serving import Cached
from tests.support.training import EVERY_OPTION, EVERY_SWITCH, MAIN_KERNELS, Packed, Step

MLA = {"dim": 576, "dim_v": 512}
# A row is one compilation: the kind of case, its fixed options, recipes of mods, and the keywords of `Chosen`.
KINDS = {
    "plain": (Step, {}, (), {}),
    "switches": (Packed, EVERY_SWITCH | {"outside": (0, 1), "dim": 40, "dim_v": 24}, (), {"index_dtype": torch.int64}),
    "mods": (Step, {"d_lse": True}, (documents, learned, Bias("b1qk")), {"by_head": False}),
    "latent": (Step, MLA, (), {"latent": True}),
    "paged": (Cached, EVERY_OPTION | {"append": True}, (), {"index_dtype": torch.int64}),
    "ragged-fp8": (Cached, {"kv_dtype": E4M3, "page_size": None, "outside": (1, 1)}, (checkers, curved), {}),
    "paged-latent": (Cached, MLA | {"pool": "latent", "page_size": 64}, (), {"by_head": False}),
    "wide": (Packed, {"dim": 512, "dtype": OTHER_HALF, "sinks": True}, (), {}),
    "float32": (Step, {"dim": 192, "dim_v": 128, "dtype": torch.float32}, (), {}),
    "packed-mods": (Packed, {"dropout_p": 0.2, "deterministic": True}, (checkers, learned), {}),
    "large-group": (Step, {"dim": 128, "deterministic": True}, (), {}),
}
INTERPRETED_KINDS = list(KINDS)[:6]


def drawn(name, seed, *, is_fast):
    kind, fixed, recipes, keywords = KINDS[name]
    draws = random.Random(f"{name} {seed}")
    is_wide = fixed.get("dim", 0) > 256
    # A group's size, as a power of two from 16 up, is part of the compilation too.
    groups = [(1, 128), (1, 70), (2, 16)] if ON_GPU else [(1, 3)]
    groups = groups if is_wide else [(2, 3), (1, 16), (3, 1)]
    groups = [(1, 200)] if name == "large-group" else groups
    kv_heads, group = groups[seed % len(groups)]
    sequences, longest = draws.randint(1, 3) if is_fast else 1 + (kind is not Step), (400 if ON_GPU else 50)
    seq_q = tuple(draws.randint(1, 20) if is_fast else 1 + (kind is not Packed) for _ in range(sequences))
    seq_k = tuple(draws.randint(0, longest) + max(seq_q) for _ in range(sequences))
    sizes = {"seq_q": seq_q, "seq_k": seq_k}
    if kind is Step:
        sizes = {"seq_q": seq_q[0], "seq_k": seq_k[0], "batch": sequences}
    elif kind is Cached and "outside" not in fixed:
        sizes["seq_q"] = seq_q[0]
    case = kind(**sizes, heads=kv_heads * group, kv_heads=kv_heads, causal=draws.random() < 0.4, seed=seed, **fixed)
    return Chosen(case, draws.randint(1 if is_fast else 9, longest), *recipes, **keywords)


def _pairs():
    for name in KINDS if ON_GPU else list(KINDS)[:-1]:
        yield from (("torch", drawn(name, seed, is_fast=True)) for seed in range(1 + (name == "plain")))
        for variant in MAIN_KERNELS if ON_GPU else ("triton",) * (name in INTERPRETED_KINDS):
            yield from ((variant, drawn(name, seed, is_fast=ON_GPU)) for seed in range(3 if ON_GPU else 1))


@pytest.mark.parametrize(("variant", "case"), list(_pairs()), ids=str)
def test_matches_float64(variant, case):
    check_chosen(variant, case)
