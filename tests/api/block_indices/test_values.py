"""A block of queries sees only the blocks of keys that it lists, in both passes and whatever the kernels' tiles are."""

import random

import pytest
import torch

from tests.mods.test_block_mask import Listed
from tests.support.block_indices import Blocks
from tests.support.cases import assert_identical
from tests.support.formats import TUNED
from tests.support.machine import ON_GPU
from tests.support.mods import ONE_KERNEL, Bias, Modded, check_modded, curved, documents
from tests.support.serving import Cached, serve
from tests.support.training import EVERY_SWITCH, GROUPED, MAIN_KERNELS, OWN, Packed, Step, each_of, train

KV_HEADS = GROUPED["kv_heads"]
LONG = Step(700, 1000, batch=2, **GROUPED, inductor=True) if ON_GPU else Step(130, 140, heads=1)
SHORT = Step(300, 410, batch=2, **GROUPED) if ON_GPU else Step(9, 140, batch=2, **GROUPED)
PACKED = (
    Packed((200, 0, 9), (330, 5, 70), outside=(2, 3), **GROUPED) if ON_GPU else Packed((7, 3), (70, 130), **GROUPED)
)
MIXED = Cached((1, 150 if ON_GPU else 66, 0), (200, 330 if ON_GPU else 140, 5), causal=True, append=True)
ON_GPU_OR_TORCH = ONE_KERNEL if ON_GPU else ["torch"]


@each_of(
    ([Modded(LONG, Blocks())], (*OWN, "flex_eager", "flex_inductor") if ON_GPU else ONE_KERNEL),
    ([Modded(SHORT, Blocks(64, 64, KV_HEADS, torch.int64))], (*ON_GPU_OR_TORCH, "flex_eager")),
    ([Modded(LONG, Blocks(192, 320, 1, has_batch=False))], ON_GPU_OR_TORCH),
    ([Modded(Step(200, 300, **GROUPED, **EVERY_SWITCH), Blocks(64, 128))], ON_GPU_OR_TORCH),
    ([Modded(SHORT, Blocks(64, 64), documents, curved, Bias("b1qk", torch.bool))], ONE_KERNEL),
    ([Modded(SHORT, Blocks(64, 64), Listed(24, 50))], ON_GPU_OR_TORCH),
    ([Modded(PACKED, Blocks(64, 64))], (*ONE_KERNEL, "flex_eager")),
    ([Modded(MIXED, Blocks(64, 64))], TUNED if ON_GPU else ONE_KERNEL),
    ([Modded(Cached(3, (90, 300), window=(200, 0), leftpad=(7, 70), page_size=None), Blocks(64, 64))], TUNED),
)
def test_blocks_of_queries_match_float64(variant, case):
    check_modded(variant, case)


@each_of(
    ([Modded(SHORT, Blocks(1, 64, KV_HEADS))], (*ON_GPU_OR_TORCH, "flex_eager")),
    ([Modded(SHORT if ON_GPU else Step(2, 140, **GROUPED), Blocks(1, 64))], ["triton"]),
    ([Modded(SHORT, Blocks(1, 64, 1, torch.int64, has_batch=False))], ["torch"]),
    ([Modded(SHORT, Blocks(1, 64)), Modded(PACKED, Blocks(1, 64, KV_HEADS))], ON_GPU_OR_TORCH),
    ([Modded(Cached(2, (90, 300), causal=True), Blocks(1, 64, 1)), Modded(MIXED, Blocks(1, 128))], ON_GPU_OR_TORCH),
)
def test_single_queries_match_float64(variant, case):
    check_modded(variant, case)


@pytest.mark.parametrize(
    "case",
    [
        Modded(Cached(1, (90, 700), leftpad=(70, 0)), Blocks(128, 64, 1)),
        *[Modded(Step(2, 2000, **GROUPED), Blocks(1, 64, KV_HEADS)), Modded(MIXED, Blocks(1, 64))] * ON_GPU,
    ],
    ids=str,
)
def test_single_queries_match_float64_by_default(case):
    check_modded(None, case)


@pytest.mark.parametrize(("variant", "lists"), [("torch", 1), ("torch", None), ("flex_eager", 1)])
def test_packed_single_queries_may_be_listed_by_token(variant, lists):
    call, _ = Modded(Packed((7, 0, 3), (70, 9, 130), outside=(1, 2), **GROUPED), Blocks(1, 64, lists)).call_and_mods()
    indices = call.options["block_indices"]
    by_token = torch.cat([indices[1, :1], indices[0], indices[2, :3], indices[1, :2]])
    assert_identical(train(variant, call.with_options(block_indices=by_token)), train(variant, call))


def test_packed_single_queries_on_a_cache_may_be_listed_by_token():
    call, _ = Modded(Cached((1, 4), (200, 130)), Blocks(1, 64)).call_and_mods()
    by_token = torch.cat([call["block_indices"][0, :1], call["block_indices"][1]])
    assert_identical(serve("torch", call | {"block_indices": by_token}), serve("torch", call))


def _drawn(seed, kind, longest, sizes):
    """The kind of case and the size of its blocks decide what is compiled."""
    draws = random.Random(f"{kind.__name__} {seed}")
    kv_heads, group = 2, draws.choice([1, 2])
    sequences = draws.randint(2, 3) if ON_GPU else draws.randint(1, 2)
    seq_q, seq_k = (tuple(draws.randint(2, longest) for _ in range(sequences)) for _ in range(2))
    lengths = (
        {"seq_q": seq_q[0], "seq_k": seq_k[0], "batch": sequences} if kind is Step else {"seq_q": seq_q, "seq_k": seq_k}
    )
    case = kind(**lengths, heads=kv_heads * group, kv_heads=kv_heads, causal=draws.random() < 0.5, seed=seed)
    return Modded(case, Blocks(*draws.choice(sizes), draws.choice([kv_heads, None])))


EVERY_SIZE = [(rows, keys) for rows in (1, 64, 128, 192) for keys in (64, 128, 192)]


@each_of(
    ([_drawn(seed, Step, 1500, [(128, 128), (64, 64)]) for seed in range(12 * ON_GPU)], MAIN_KERNELS),
    ([_drawn(seed, Packed, 700, [(64, 64)]) for seed in range(4 * ON_GPU)], ["hopper"]),
    ([_drawn(0, Step, 90, [(64, 64)])] * (not ON_GPU), ["triton"]),
    ([_drawn(seed, kind, 300, EVERY_SIZE) for seed in range(3) for kind in (Step, Packed, Cached)], ["torch"]),
)
def test_drawn_cases_match_float64(variant, case):
    check_modded(variant, case)
