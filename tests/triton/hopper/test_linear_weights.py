"""Where an fp8 call needs no exact row sum, `hopper` takes its weights without exponentials."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import attnkern
from benchmarks.harness.oracles import oracle
from tests.support.cases import EVERY_OPTION, each_variant, require
from tests.support.formats import E4M3, E5M2, FP32, TWO_GROUPS, Mixed, assert_same_bits, filled

pytestmark = pytest.mark.gpu

PLAIN = Mixed(140, 700, batch=2, **TWO_GROUPS, dtype=E4M3, causal=True)
# In float32, so that no rounding of the output hides a fault.
BARE = Mixed(64, 1024, heads=1, dtype=E4M3, out_dtype=FP32, descales=False)
# More tiles than the GPU has programs.
MANY = replace(PLAIN, seq_q=900, seq_k=1301, heads=32)
CASES = [
    *(replace(MANY, dim=dim) for dim in (64, 128, 256)),
    # Long rows, which have three consumers.
    *(replace(MANY, seq_q=1000, seq_k=2701, dim=dim) for dim in (64, 96, 128)),
    replace(MANY, seq_q=3000, seq_k=2701, heads=6, dim=128),
    replace(PLAIN, seq_q=2100, seq_k=2701, dim=128, causal=False, window=(1500, 200)),
    replace(PLAIN, dim=31, dim_v=59),
    replace(PLAIN, dim=192, dim_v=128),
    replace(PLAIN, dtype=E5M2),
    replace(PLAIN, dim=256, out_dtype=FP32, softcap=4.0),
    replace(PLAIN, seq_q=700, seq_k=140),
    *(replace(PLAIN, **EVERY_OPTION | {"sinks": False}, dim=dim, causal=False) for dim in (64, 128)),
]


def _output(variant, q, k, v, **options):
    require(variant, q, k, v, **options)
    return attnkern.attention(q, k, v, variant=variant, **options)


@each_variant(CASES, ["hopper"])
def test_the_error_is_near_that_with_exponentials(variant, case):
    q, k, v, options = case.inputs()
    out, exact = _output(variant, q, k, v, **options), _output(variant, q, k, v, return_lse=True, **options)[0]
    assert oracle.check(out, None, q, k, v, **options) < 1.25 * oracle.check(exact, None, q, k, v, **options)
    assert_same_bits([_output(variant, q, k, v, **options)], [out])


@each_variant([replace(PLAIN, seq_q=9000, seq_k=9000, batch=1, dim=128, descales=False)], ["hopper"])
def test_long_packed_sequences_match_float64(variant, case):
    q, k, v, _ = case.inputs()
    ends = [0, 6100, 6101, 9000]
    offsets = torch.tensor(ends, dtype=torch.int32, device=q.device)
    out = attnkern.varlen_attention(q[0], k[0], v[0], offsets, offsets, 6100, 6100, causal=True, variant=variant)
    for rows in itertools.starmap(slice, itertools.pairwise(ends)):
        assert oracle.check(out[None, rows], None, q[:, rows], k[:, rows], v[:, rows], causal=True) < 0.04


@each_variant([MANY, replace(MANY, dim=96), replace(MANY, dim=128), replace(PLAIN, dim=256)], ["hopper"])
def test_blocks_that_a_mask_hides_from_some_rows_add_nothing(variant, case):
    q, k, v, options = case.inputs()
    options["mask_mod"] = lambda b, h, q_idx, kv_idx: (q_idx % 7 > 0) & ((kv_idx // 128 + q_idx) % 3 == 0)
    assert oracle.check(_output(variant, q, k, v, **options), None, q, k, v, **options) < 0.04


@pytest.mark.parametrize("key", [0, -1])
@each_variant([replace(BARE, seq_k=1 << 16)], ["hopper"])
def test_many_weights_far_below_the_largest_still_count(variant, case, key):
    q, k, v, options = case.inputs()
    options["deterministic"] = True  # Split keys would take exponentials.
    peak = torch.zeros(case.seq_k, 1, 1)
    peak[key] = 1
    # Against the peak, the byte of each other weight would be 0. Together they have three fifths of the row.
    options["scale"] = 10.7 / case.dim
    out = _output(variant, filled(q, 1), filled(k, peak), filled(v, 1 - peak), **options)
    others = (case.seq_k - 1) * math.exp(-10.7)
    torch.testing.assert_close(out, torch.full_like(out, others / (1 + others)), rtol=0.01, atol=0)


@pytest.mark.parametrize("scale", [30.0, 1e4, 1e8, 1e29, 1e-29])
@each_variant([BARE], ["hopper"])
def test_logits_of_any_size(variant, case, scale):
    q, k, v, options = case.inputs()
    # Small whole numbers, whose products the tensor cores add exactly. Every other row has logits of 0.
    generator = torch.Generator().manual_seed(0)
    q, k = (filled(each, torch.randint(-2, 3, each.shape, generator=generator)) for each in (q, k))
    q = filled(q, q.float().cpu() * (torch.arange(case.seq_q) % 2)[:, None, None])
    weights = (q.double()[0, :, 0] @ k.double()[0, :, 0].T * scale).softmax(1)
    out = _output(variant, q, k, v, **options | {"scale": scale})[0, :, 0]
    torch.testing.assert_close(
        out.double(), weights @ v.double()[0, :, 0], rtol=0, atol=2**-10 * float(v.float().abs().max())
    )


@each_variant([PLAIN], ["hopper"])
def test_nan_in_one_head_stays_there(variant, case):
    q, k, v, options = case.inputs()
    corrupted = k.float()
    corrupted[:, 5, 1, 3] = math.nan
    clean, out = (_output(variant, q, keys, v, **options) for keys in (k, filled(k, corrupted)))
    assert out[:, :, 2:].isnan().all()
    assert_same_bits([out[:, :, :2]], [clean[:, :, :2]])
