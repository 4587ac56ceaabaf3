"""Every row of launch settings, with more tiles than the GPU has programs.

A persistent program then carries its barriers and buffers from one tile to the next, which one tile never shows.
"""

import itertools

import pytest
import torch

from attnkern.api.attention import problem_of
from attnkern.triton.config import tables
from benchmarks.harness.oracles import oracle
from tests.support.cases import EVERY_OPTION, KERNELS, Case, attend, check_case, each_variant
from tests.support.grading import check_step
from tests.support.machine import CARD_KERNEL, HALF, ON_GPU, OTHER_HALF
from tests.support.settings import backward_rows_for, rows_for
from tests.support.training import MAIN_KERNELS, Packed, Step

MASKS = [
    # Counts of tiles per head that are odd and even at 64, 128 and 192 rows a tile.
    {"seq_q": 1100, "seq_k": 1100, "causal": True},
    {"seq_q": 900, "seq_k": 900, "causal": True},
    {"seq_q": 700, "seq_k": 450},
    {"seq_q": 600, "seq_k": 1301, "causal": True},
    # Whole tiles that see no key, between tiles that do.
    {"seq_q": 1100, "seq_k": 333, "causal": True},
    # One block of keys in every tile: no pipeline ever fills.
    {"seq_q": 1000, "seq_k": 9},
    {"seq_q": 1000, "seq_k": 1000, "window": (20, 0)},
    {"seq_q": 900, "seq_k": 1200, "window": (300, 170)},
    {"seq_q": 1100, "seq_k": 600, "window": (100, None)},
]
# 99 heads of 4 tiles or more: an odd count, and at least three tiles for each of an H100's 132 SMs.
GPU_HEADS = {"batch": 3, "heads": 33, "kv_heads": 11}

# The interpreter's card has two SMs.
SMALL = [
    Case(190, 190, heads=3, causal=True),
    Case(250, 250, heads=3, kv_heads=1, causal=True),
    Case(320, 70, heads=3, causal=True),
    Case(190, 100, batch=3, heads=1),
    Case(300, 300, heads=3, window=(20, 0)),
    Case(200, 260, heads=3, window=(100, None)),
]


def _row_cases(variant):
    return [row.lengthen(case) for row in rows_for(variant) for case in _cases_at_head_dims(row)]


def _cases_at_head_dims(row):
    shape = {"dim": row.dim, "dim_v": row.dim_v, "dtype": torch.float32 if row.float32 else HALF}
    if row.dim > 256:
        # api/test_wide_heads.py has more, and all that the interpreter has time for.
        yield from [Case(**MASKS[0], heads=12, kv_heads=4, **shape)] * ON_GPU
    elif not ON_GPU:
        yield Case(140, 150, heads=3, causal=True, **shape)
    elif row.float32:
        yield from (Case(**mask, **GPU_HEADS, **shape) for mask in MASKS if "window" not in mask)
    else:
        yield from (Case(**mask, **GPU_HEADS, **shape) for mask in MASKS)
        yield Case(900, 1100, **GPU_HEADS, **shape, **EVERY_OPTION)
        yield Case(**MASKS[0], **GPU_HEADS, dim=row.dim, dim_v=row.dim_v, dtype=OTHER_HALF)


@pytest.mark.parametrize("variant", KERNELS)
@pytest.mark.parametrize("rows_of", [rows_for, backward_rows_for])
def test_no_row_is_hidden_by_an_earlier_one(variant, rows_of):
    for earlier, later in itertools.combinations(rows_of(variant), 2):
        assert earlier.float32 != later.float32 or later.dim > earlier.dim or later.dim_v > earlier.dim_v


@pytest.mark.parametrize(("variant", "case"), [(name, case) for name in KERNELS for case in _row_cases(name)], ids=str)
def test_each_row_of_settings(variant, case, monkeypatch):
    # These rows also serve few keys, where they are packed or have ALiBi.
    monkeypatch.setattr(tables, "SHORT_KEYS", 0)
    check_case(variant, case)


@pytest.mark.gpu
@each_variant(
    [Case(**mask, **GPU_HEADS, dim=dim, dim_v=dim_v) for dim, dim_v in tables.HOPPER_SHORT for mask in MASKS],
    ["hopper"],
)
def test_each_row_for_few_keys(variant, case, monkeypatch):
    monkeypatch.setattr(tables, "SHORT_KEYS", case.seq_k)
    check_case(variant, case)


@pytest.mark.parametrize(
    ("shape", "consumers"),
    [
        ({"seq_q": 4096, "seq_k": 256, "dim": 128}, 1),
        ({"seq_q": 512, "seq_k": 512, "causal": True}, 1),
        ({"seq_q": 512, "seq_k": 512, "causal": True, "dim": 128}, 2),
        ({"seq_q": 513, "seq_k": 513, "causal": True}, 2),
        ({"seq_q": 1024, "seq_k": 1024}, 2),
        ({"seq_q": 1152, "seq_k": 1152}, 3),
        ({"seq_q": 1152, "seq_k": 1152, "causal": True}, 2),
        ({"seq_q": 2048, "seq_k": 2048, "causal": True}, 2),
        ({"seq_q": 2600, "seq_k": 2600, "causal": True}, 3),
        ({"seq_q": 4096, "seq_k": 4096, "causal": True}, 3),
    ],
    ids=str,
)
def test_the_lengths_and_not_the_batch_choose_hoppers_row(shape, consumers):
    for batch in (1, 3):
        q, k, v, options = Case(**shape, batch=batch, heads=1).inputs("cpu")
        assert tables.hopper_settings(problem_of(q, k, v, **options)).consumers == consumers


_IDS = torch.zeros(4096, dtype=torch.int32)


@pytest.mark.parametrize(
    ("tokens", "mod", "resident"),
    [
        (256, {"score_mod": lambda score, b, h, q_idx, kv_idx: score + h}, 2),
        (4096, {"score_mod": lambda score, b, h, q_idx, kv_idx: score + h}, 2),
        (4096, {"score_mod": lambda score, b, h, q_idx, kv_idx: score.tanh()}, 1),
        (1024, {"mask_mod": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx}, 1),
        (2048, {"mask_mod": lambda b, h, q_idx, kv_idx: _IDS[q_idx] == _IDS[kv_idx]}, 2),
        (4096, {"mask_mod": lambda b, h, q_idx, kv_idx: _IDS[q_idx] == _IDS[kv_idx]}, 1),
        (256, {"score_mod": lambda score, b, h, q_idx, kv_idx: score + _IDS[kv_idx]}, 1),
    ],
)
def test_which_mods_get_two_programs_on_an_sm(tokens, mod, resident):
    q, k, v, _ = Case(tokens, tokens, heads=1, dim=64).inputs("cpu")
    assert tables.hopper_settings(problem_of(q, k, v, **mod)).resident == resident


def _backward_row_cases(variant):
    for row in backward_rows_for(variant):
        shape = {"dim": row.dim, "dim_v": row.dim_v, "dtype": torch.float32 if row.float32 else HALF}
        if not ON_GPU and row.dim > 256:
            continue
        if not ON_GPU:
            yield Step(70, 140, heads=1, causal=True, **shape)
        elif row.float32 or variant != CARD_KERNEL:
            yield Step(**MASKS[0], heads=6, kv_heads=2, **shape)
        else:
            yield from (Step(**mask, **GPU_HEADS, **shape) for mask in MASKS if "window" not in mask)
            if variant == "hopper" and row.dim == 96:
                # Its keys are in registers, which every option competes for.
                yield Step(700, 900, heads=22, kv_heads=11, **shape, **EVERY_OPTION, dropout_p=0.25)
            # Tiles of keys that no query sees and sequences without queries, between tiles that have work.
            lengths = (700, 0, 65, 300, 1, 500), (700, 300, 900, 0, 130, 200)
            yield Packed(*lengths, heads=22, kv_heads=11, window=(200, 30), deterministic=variant == "hopper", **shape)


@pytest.mark.parametrize(
    ("variant", "case"), [(name, case) for name in MAIN_KERNELS for case in _backward_row_cases(name)], ids=str
)
def test_each_row_of_backward_settings(variant, case):
    check_step(variant, case)


@each_variant(SMALL, [name for name in KERNELS if ON_GPU or "persistent" in name])
def test_a_few_tiles_per_head(variant, case):
    check_case(variant, case)


@pytest.mark.gpu
@each_variant(
    [Case(16384, 16384, heads=3, dim=dim, causal=causal) for dim in (64, 128) for causal in (False, True)], KERNELS
)
def test_long_sequences(variant, case):
    q, k, v, options = case.inputs()
    # The step is prime, so the sample meets every position within a tile.
    oracle.check(*attend(variant, q, k, v, **options), q, k, v, rows=torch.arange(16383, 0, -61), **options)


@pytest.mark.parametrize("rows", [(16, 64), (64, 16)])
@each_variant([Step(70, 40, batch=2, heads=4, kv_heads=2, causal=True), Packed((70, 0, 3, 17))], ["triton"])
def test_the_two_portable_backward_kernels_may_have_any_rows(monkeypatch, variant, case, rows):
    settings = (tables.PortableSettings(rows=own, keys=32, warps=4, stages=2, resident=1) for own in rows)
    both = tables.BackwardSettings(*settings)
    monkeypatch.setattr(tables, "portable_backward_settings", lambda problem, card: both)
    # With this switch, PyTorch fills new tensors with NaN or the largest integer.
    torch.use_deterministic_algorithms(True)
    try:
        check_step(variant, case)
    finally:
        torch.use_deterministic_algorithms(False)
