"""The `full` set holds every published grid. The grids are stated here a second time, in numbers and not by name."""

import collections
import itertools
import json
import statistics
import zlib
from pathlib import Path

import pytest

from benchmarks.harness.cases import CASES, Pass
from benchmarks.harness.cases import prefill as prefill_cases
from benchmarks.harness.sets import GRIDS
from tracking.analysis import rates
from tracking.runner import estimates
from tracking.runner.points import Point, benchmarks_of

BF16, FP16, FP32, E4M3, E5M2 = "bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"
FORWARD, BOTH_PASSES = [Pass.FORWARD], [Pass.FORWARD, Pass.BACKWARD]
OURS, WITH_CUDNN = {"default"}, {"default", "cudnn"}
KERNELS = {"triton", "triton_tma", "triton_persistent", "triton_persistent_tma"}
EVERY_VARIANT = WITH_CUDNN | KERNELS | {"torch", "flex_eager", "flex_inductor"}
EITHER = (False, True)
DOUBLING = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)


def dense(batch, heads, seq, dim, dtype, causal=True, **others):
    sizes = {"batch": batch, "heads": heads, "kv_heads": heads, "seq_q": seq, "seq_k": seq, "dim": dim, "dim_v": dim}
    return sizes | {"dtype": dtype, "causal": causal} | others


def cached(batch, heads, kv_heads, queries, keys, dtype, dim=128, **others):
    latent = {"dim_v": 512, "latent": True} if dim == 576 else {}
    return dense(batch, heads, queries, dim, dtype, kv_heads=kv_heads, seq_k=keys, cache_dtype=dtype) | latent | others


def crossed(case):
    varying = [{}, {"variation": 0.5, "normal_lengths": True}][: case["batch"]]
    return [case | {"causal": causal} | lengths for causal in EITHER for lengths in varying]


NINE_MODS = [
    {"score_mod": "noop"},
    {"mask_mod": "causal"},
    {"score_mod": "rel"},
    {"score_mod": "head_bias"},
    {"mask_mod": "causal", "score_mod": "alibi"},
    {"mask_mod": "window", "mod_size": 128},
    {"mask_mod": "window", "mod_size": 4096},
    {"mask_mod": "document"},
    {"mask_mod": "prefix", "mod_size": 128},
    {"mask_mod": "causal", "score_mod": "softcap", "mod_size": 20},
]
CUSTOM_MASKS = [
    {"mask_mod": "natten", "mod_size": 13},
    {"score_mod": "alibi"},
    {"score_mod": "softcap", "mod_size": 50},
]
CONSTANT_TOKENS = [(4, 48, 1024, 64)] + [
    (batch, heads, 16384 // batch, dim) for batch in (1, 2, 4, 8, 16, 32) for heads, dim in ((16, 128), (32, 64))
]
FIVE_MODELS = [(32, 32, 96), (32, 8, 128), (24, 8, 128), (40, 8, 128), (128, 1, 576)]
UNEVEN = 1513 + 4100 + 530 + 123 + 4803 + 434 + 3015 + 34
SERVING = [
    (8, 1, 4803, {"total_q": 8, "total_k": UNEVEN}),
    (1, 4096, 4096, {}),
    (256, 256, 4803, {"total_q": 248 + 8 * 256, "total_k": 31 * UNEVEN + 8 * 256}),
]
DTYPE_PAIRS = [
    *({"dtype": dtype} | out for dtype in (BF16, FP16) for out in ({}, {"out_dtype": FP32})),
    *({"dtype": dtype, "out_dtype": out} for dtype in (E4M3, E5M2) for out in (dtype, FP32)),
]
BY_HEAD_DIM = {
    64: [(32, 512, 32), (4, 1024, 48), (32, 2048, 8)],
    96: [(8, 1024, 32)],
    128: [(32, 512, 16), (16, 2048, 8), (16, 8192, 2)],
    192: [(16, 1024, 128)],
}
HEADLINE = [dense(8, 16, seq, 128, BF16) for seq in DOUBLING]
FLASH = [dense(4, 48, seq, 64, BF16, causal) for seq in DOUBLING for causal in EITHER]

# The cases, the passes, and the variants that each case must have in each pass.
WORKLOADS = {
    "headline and flash": (HEADLINE + FLASH, BOTH_PASSES, EVERY_VARIANT),
    "headline and flash by split_kv, which has no gradients": (HEADLINE + FLASH, FORWARD, {"split_kv"}),
    "flex mods": (
        [case | {"causal": False} | mod for case in HEADLINE for mod in NINE_MODS],
        BOTH_PASSES,
        {"default", "flex_eager", "flex_inductor"},
    ),
    "flash in fp8": ([case | {"dtype": E4M3} for case in FLASH], FORWARD, OURS | KERNELS),
    "odd lengths": ([dense(4, 32, seq, 128, BF16, c) for seq in (1, 19, 511) for c in EITHER], FORWARD, WITH_CUDNN),
    **{
        f"decode on {cache_dtype}": (
            [
                cached(batch, 5, 1, queries, keys, BF16, cache_dtype=cache_dtype, causal=queries == 1)
                for queries in (1, 4)
                for batch in (16, 32, 64, 128)
                for keys in (1024, 2048, 4096, 8190, 32760)
            ],
            FORWARD,
            variants,
        )
        for cache_dtype, variants in ((BF16, WITH_CUDNN), (E4M3, OURS))
    },
    "constant tokens": (
        [dense(*sizes, FP16, causal) for sizes in CONSTANT_TOKENS for causal in EITHER],
        BOTH_PASSES,
        WITH_CUDNN | {"fa4"},
    ),
    "LLM prefill": (
        [
            dense(batch, heads, seq, dim, FP16)
            for batch, seq in [*itertools.product((1, 2, 4, 8, 16, 32), (1024, 1088, 1664)), (64, 1024)]
            for heads, dim in ((8, 128), (32, 96), (4, 128))
        ],
        BOTH_PASSES,
        WITH_CUDNN,
    ),
    "models, prefill": (
        [
            dense(batch, heads, 1024, dim, FP16, kv_heads=kv_heads, dim_v=min(dim, 128))
            for heads, kv_heads, dim in [*FIVE_MODELS[:4], (32, 32, 128), (128, 128, 192)]
            for batch in (1, 16)
        ],
        BOTH_PASSES,
        WITH_CUDNN | {"fa4"},
    ),
    "models, append": (
        [cached(batch, heads, kv, 512, 1664, FP16, dim) for heads, kv, dim in FIVE_MODELS for batch in (1, 16)],
        FORWARD,
        WITH_CUDNN,
    ),
    "models, decode": (
        [
            cached(batch, heads, kv_heads, 1, keys, FP16, dim)
            for models, keys in ((FIVE_MODELS, 1088), ([(16, 16, 128), (16, 2, 128)], 1024))
            for heads, kv_heads, dim in models
            for batch in (1, 16, 64)
        ],
        FORWARD,
        WITH_CUDNN,
    ),
    "custom masks": (
        [dense(*sizes, FP16, False, **mod) for sizes in CONSTANT_TOKENS for mod in CUSTOM_MASKS],
        BOTH_PASSES,
        OURS,
    ),
    "a paged cache": (
        [dense(*sizes, FP16, False, cache_dtype=FP16, page_size=64) for sizes in CONSTANT_TOKENS],
        FORWARD,
        OURS,
    ),
    "a paged cache, whose gradients need a mask": (
        [dense(*sizes, FP16, False, mask_mod="pages", mod_size=64) for sizes in CONSTANT_TOKENS],
        [Pass.BACKWARD],
        OURS,
    ),
    "paged serving": (
        [
            cached(batch, heads, kv_heads, queries, keys, dtype, page_size=page_size, **totals)
            for heads, kv_heads in ((32, 8), (64, 8), (28, 4))
            for batch, queries, keys, totals in SERVING
            for page_size in (16, 64)
            for dtype in (BF16, E4M3)
        ],
        FORWARD,
        OURS,
    ),
    "packed documents": (
        [dense(256, 8, 1129, 64, FP16, variation=variation) for variation in (0.5, 1, 2, 5)],
        BOTH_PASSES,
        WITH_CUDNN,
    ),
    "dtypes by head dim": (
        [
            case
            for dim, sizes in BY_HEAD_DIM.items()
            for (batch, seq, heads), pair in itertools.product(sizes, DTYPE_PAIRS)
            for case in crossed(dense(batch, heads, seq, dim, **pair))
        ],
        FORWARD,
        WITH_CUDNN,
    ),
    "1024 queries on 2048 keys": (
        [
            case
            for dim, pair in [*((dim, {"dtype": BF16}) for dim in BY_HEAD_DIM), *((128, pair) for pair in DTYPE_PAIRS)]
            for case in crossed(dense(8, 32, 1024, dim, kv_heads=8, seq_k=2048, **pair))
        ],
        FORWARD,
        WITH_CUDNN,
    ),
    "diffusion": (
        [
            case
            for seq, dim in ((4096, 40), (1024, 80), (256, 160), (64, 160))
            for batch in (1, 2, 4, 8, 16, 32, 64)
            for case in crossed(dense(batch, 8, seq, dim, BF16))
        ],
        FORWARD,
        WITH_CUDNN,
    ),
}


@pytest.fixture(scope="module")
def in_the_full_set():
    """The variants, by pass and parameters."""
    found = collections.defaultdict(set)
    for suite, grid in GRIDS.items():
        for case, variant in grid.points("full", "cuda"):
            name = "default" if variant == "hopper" and "default" not in grid.variants else variant
            found[grid.pass_, frozenset(rates.params(suite, case).items())].add(name)
    return found


@pytest.mark.parametrize(("cases", "passes", "variants"), WORKLOADS.values(), ids=WORKLOADS)
def test_the_full_set_holds_the_grid(in_the_full_set, cases, passes, variants):
    for case, pass_ in itertools.product(cases, passes):
        assert variants <= in_the_full_set[pass_, frozenset(case.items())], (case, pass_)


def test_the_large_set_keeps_its_points():
    points = sorted((suite, *point) for suite, grid in GRIDS.items() for point in grid.points("large", grid.device))
    assert len([point for point in points if not point[0].startswith("limits")]) == 4681


def test_variable_lengths_deviate_by_half_their_mean_and_never_change():
    varying = [case for case in (prefill_cases.TABLE | prefill_cases.DIFFUSION).values() if case.is_packed]
    for case in varying:
        for lengths, mean in ((case.lengths, case.seq), (case.key_lengths, case.seq_k or case.seq)):
            assert sum(lengths) == case.batch * mean and min(lengths) >= 1
            assert statistics.pstdev(lengths) == pytest.approx(mean / 2, rel=0.02)
            # A log-normal's median would be a tenth lower.
            assert statistics.median(lengths) == pytest.approx(mean, rel=0.02)
        assert all(queries <= keys for queries, keys in zip(case.lengths, case.key_lengths, strict=True))
    assert zlib.crc32(repr(sorted({case.lengths for case in varying})).encode()) == 3441439106


def test_the_committed_list_of_benchmarks_has_the_axes_of_every_suite():
    discovered = json.loads((Path(__file__).parents[2] / "results/benchmarks.json").read_bytes())
    del discovered["version"]
    assert {name.rpartition(".")[0] for name in discovered} == GRIDS.keys()
    for name, benchmark in discovered.items():
        assert benchmark["params"] == [list(map(repr, axis)) for axis in GRIDS[name.rpartition(".")[0]].axes], name


def test_a_baseline_is_timed_only_where_its_ratio_is_stored():
    for suite, grid in GRIDS.items():
        if grid.device == "cuda" and any(name in CASES and CASES[name].baseline for name in grid.cases):
            assert any(".track_ratio_to_" in name for name in benchmarks_of(suite)), suite


def test_a_group_builds_few_plans_and_cudnn_builds_none_of_its_own():
    shapes = collections.defaultdict(set)
    for suite, grid in GRIDS.items():
        if grid.device == "cuda" and "cudnn" in grid.variants:
            ours = "default" if "default" in grid.variants else "hopper"
            for case in grid.cases:
                group, cudnn_group = (estimates.group(Point(suite, 0, case, name, (), 1.0)) for name in (ours, "cudnn"))
                assert group == cudnn_group
                shapes[group].add(CASES[case].for_reference)
    assert max(map(len, shapes.values())) <= len(GRIDS["forward.Gpu"].cases)


@pytest.mark.parametrize("suite", [name for name in GRIDS if name.startswith(("dtypes", "deterministic", "invariant"))])
def test_a_suite_that_compares_with_a_baseline_has_one_for_each_case(suite):
    assert [name for name in GRIDS[suite].cases if CASES[name].baseline is None] == []
