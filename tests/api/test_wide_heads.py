"""Head dims above 256, in both passes and on a cache, on every variant that takes the call.

The interpreter takes seconds over one such call, so it gets few of them, in small blocks.
"""

import contextlib
from dataclasses import asdict, replace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnkern import replay
from attnkern.api.attention import problem_of
from attnkern.triton.config import tables
from attnkern.triton.portable.wide import launch, workspace
from tests.support.block_indices import Blocks
from tests.support.cases import assert_identical, check_case, each_variant
from tests.support.draws import QUICK, cases
from tests.support.formats import E4M3, Mixed
from tests.support.grading import check, check_step, cut, spans, train_and_check
from tests.support.machine import ON_GPU, OTHER_HALF
from tests.support.mods import Bias, Modded, check_modded, check_with, checkers, curved, documents, learned, train_with
from tests.support.serving import Cached, check_cached
from tests.support.training import EVERY_SWITCH, MAIN_KERNELS, Packed, Step, each_of, forward, train

WIDE = {"dim": 512} if ON_GPU else {"dim": 264, "dim_v": 40}
GROUPED = {"heads": 6, "kv_heads": 2} if ON_GPU else {"heads": 2, "kv_heads": 1}
# With this a length spans about as many blocks in the interpreter as on a GPU.
UNIT = 4 if ON_GPU else 1
DRAWS = settings(QUICK, max_examples=15 if ON_GPU else 2)
ROUNDS = st.sampled_from([3, None, 1, 7])


@pytest.fixture(autouse=True)
def _small_blocks_in_the_interpreter(monkeypatch):
    if not ON_GPU:
        small = tables.WideBackwardSettings(
            tables.ScoreSettings(32, 32, step=256, warps=4, stages=1, resident=1),
            tables.GradientSettings(width=256, step=32, warps=4, stages=1),
        )
        monkeypatch.setattr(tables, "wide_backward_settings", lambda *_: small)
        monkeypatch.setattr(launch, "_TOO_LONG_STEP", 256)


@contextlib.contextmanager
def _rounds_of(tiles):
    """Backward passes get rounds of at most that many tiles, or with None the usual ones."""
    replay.forget()
    usual = workspace.tiles_in_a_round
    with mock.patch.object(workspace, "tiles_in_a_round", lambda *arguments: min(tiles or 1 << 30, usual(*arguments))):
        yield


def _lengths(*lengths):
    return tuple(UNIT * length for length in lengths)


@pytest.mark.parametrize("variant", MAIN_KERNELS)
@DRAWS
@given(case=cases(), tiles=ROUNDS)
def test_both_passes_match_float64(variant, case, tiles):
    if not ON_GPU:
        case = replace(case, seq_q=case.seq_q % 70 + 1, seq_k=case.seq_k % 70 + 1)
    with _rounds_of(tiles):
        check_step(variant, Step(**asdict(case) | WIDE))


@st.composite
def _packed_cases(draw):
    lengths = st.integers(0, 300 if ON_GPU else 40) | st.sampled_from([0, 1, 32 * UNIT])
    pairs = draw(st.lists(st.tuples(lengths, lengths), min_size=1, max_size=6 if ON_GPU else 2))
    shape = {"causal": draw(st.booleans()), "outside": draw(st.tuples(lengths, lengths)), **GROUPED, **WIDE}
    return Packed(*zip(*pairs, strict=True), **shape, seed=draw(st.integers(0, 1 << 30)))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", MAIN_KERNELS)
@DRAWS
@given(case=_packed_cases(), tiles=ROUNDS)
def test_packed_sequences_match_float64(variant, case, tiles):
    with _rounds_of(tiles):
        check_step(variant, case)


def _at(dim, dim_v, **others):
    return Step(*_lengths(70, 90), **GROUPED, causal=True, dim=dim, dim_v=dim_v, interpreter=False, **others)


@each_of(
    ([_at(576, 512), _at(320, 320, dtype=OTHER_HALF), _at(64, 384), _at(259, 33)], ("hopper", "triton_tma")),
    ([_at(576, 512, dtype=torch.float32), _at(520, 300, **EVERY_SWITCH)], ["triton"]),
    ([_at(512, 512, **EVERY_SWITCH)], ["hopper"]),
    ([_at(576, 512)], ("triton_persistent", "triton_persistent_tma")),
)
def test_other_dims_dtypes_and_options(variant, case):
    check_step(variant, case)


IN_FLOAT32 = {"heads": 2, "dim": 72, "dim_v": 264, "dtype": torch.float32, "causal": True}


@each_variant([Packed(_lengths(70, 0, 9), **IN_FLOAT32)], ("triton_tma", "triton_persistent"))
def test_every_pass_over_float32_values_reaches_every_tile(variant, case):
    call = case.call()
    check(forward(variant, call), call)


@each_variant([Step(40 * UNIT, 9, batch=2, heads=1, **WIDE)], MAIN_KERNELS)
def test_a_round_may_end_inside_a_later_head(variant, case):
    with _rounds_of(3):
        check_step(variant, case)


MASKED = Modded(Step(*_lengths(40, 170), **GROUPED, **WIDE, window=_lengths(150, 0)), checkers, learned)
PACKED_MODS = Modded(Packed(_lengths(90, 0, 40), **GROUPED, **WIDE, interpreter=False), documents, curved, Bias("1hqk"))
CHOSEN_BLOCKS = Modded(Step(*_lengths(70, 140), **GROUPED, **WIDE, interpreter=False), Blocks(64, 64))


@each_variant([MASKED, PACKED_MODS, CHOSEN_BLOCKS], MAIN_KERNELS)
def test_mods_and_their_gradients(variant, case):
    # In the second round the workspace still holds the first one's blocks, which a mask must not let back in.
    with _rounds_of(3):
        check_modded(variant, case)


@pytest.mark.gpu
@each_variant([Modded(Step(4500, 4500, heads=2, kv_heads=1, **WIDE, causal=True), documents)], MAIN_KERNELS)
def test_a_mask_over_more_blocks_than_one_load_of_marks(variant, case):
    check_modded(variant, case)


@each_variant([Packed(_lengths(34, 9, 0), _lengths(40, 20, 3), **GROUPED, **WIDE, **EVERY_SWITCH)], MAIN_KERNELS)
def test_a_sequence_beyond_max_seqlen_is_right_and_nan_stays_in_its_sequence(variant, case, monkeypatch):
    monkeypatch.setattr("attnkern.api.validation.check_values", lambda problem: None)
    call = replace(case, outside=(1, 2)).call()
    for tensor in (call.q, call.k, call.v, call.d_out):
        tensor[0] = tensor[-1] = torch.nan
    check(train(variant, call.with_options(max_seqlen_q=1, max_seqlen_k=20 * UNIT)), call)


@pytest.mark.gpu
@each_variant([Modded(PACKED_MODS.case, documents, curved)], MAIN_KERNELS)
def test_mods_of_a_sequence_beyond_max_seqlen(variant, case):
    call, mods = case.call_and_mods()
    check_with(train_with(variant, call.with_options(max_seqlen_q=50, max_seqlen_k=50), mods), call, mods)


@pytest.mark.gpu
@pytest.mark.parametrize("tiles", [None, 1])
@each_variant([Packed((200, 130, 70), **GROUPED, **WIDE)], MAIN_KERNELS)
def test_a_bad_offset_gives_nan_in_its_sequence_alone(variant, case, tiles):
    call = case.call()
    offsets = call.options["cu_seqlens_q"].clone()
    offsets[-1] += 5
    with _rounds_of(tiles):
        result = train(variant, call.with_options(cu_seqlens_q=offsets))
    check(result, call, ignored=[2])
    assert all(gradient.isnan().all() for gradient in cut(result, *list(spans(call))[2][1:])[2:5])


@each_of(([Step(20, 40, heads=1, **WIDE)], MAIN_KERNELS), ([_at(576, 512)], MAIN_KERNELS))
def test_huge_logits(variant, case):
    # A weight is right only if the backward pass, which streams the head dim, gives its score the forward pass's bits.
    call = case.call()
    train_and_check(variant, call._replace(q=call.q * 1000, k=call.k * 1000, d_out=call.d_out / 64))


@pytest.mark.gpu
@each_variant([Step(1500, 1500, **GROUPED, **WIDE, causal=True)], MAIN_KERNELS)
def test_sums_over_rounds_are_the_same_in_every_run(variant, case):
    call = replace(case, deterministic=True).call()
    with _rounds_of(20):
        assert_identical(train(variant, call), train(variant, call))


@pytest.mark.parametrize("seq", [1 << 12, 1 << 15, 1 << 18])
@pytest.mark.parametrize("window", [None, (128, 0)])
def test_the_workspace_is_linear_in_the_length(seq, window):
    q = torch.empty(1, seq, 16, 512, dtype=torch.bfloat16, device="meta")
    problem = problem_of(q, q[:, :, :2], q[:, :, :2], window=window)
    slots, _ = workspace.slots_for(problem, 128, 128)
    tile_bytes = 2 * slots * 128 * 128 * q.itemsize
    tiles = workspace.tiles_in_a_round(problem, 8 * seq // 128, tile_bytes, 132)
    assert 0 < tiles * tile_bytes <= max(workspace.MOST_BYTES, 2 * q.nbytes)
    assert window is None or slots == 3


@st.composite
def _latent_cases(draw):
    requests = draw(st.integers(1, 5 if ON_GPU else 1))
    queries = draw(st.tuples(*[st.integers(1, 4) | st.integers(0, 70 if ON_GPU else 5)] * requests))
    keys = tuple(count + draw(st.integers(0, 700 if ON_GPU else 40)) for count in queries)
    shape = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "pool": "latent", "page_size": 16}
    return Cached(queries, keys, **shape, causal=draw(st.booleans()), seed=draw(st.integers(0, 1 << 30)))


@pytest.mark.parametrize("variant", ["split_kv", *MAIN_KERNELS] if ON_GPU else ["split_kv"])
@DRAWS
@given(case=_latent_cases())
def test_mla_on_a_cache_matches_float64(variant, case):
    check_cached(variant, case)


@each_variant([Cached(40, (70,), heads=2, kv_heads=1, dim=576, dim_v=512, pool="latent", causal=True)], ["triton"])
def test_an_mla_prefill(variant, case):
    check_cached(variant, case)


@each_variant([Mixed(70, 200, dim=576, dim_v=512, dtype=E4M3, interpreter=False)], (*MAIN_KERNELS, "triton_tma"))
def test_fp8(variant, case):
    check_case(variant, case)
