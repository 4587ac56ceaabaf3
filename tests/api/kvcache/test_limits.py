"""Caches past 32-bit offsets and 16-bit grids. A kernel that gets them wrong faults, so they run in a child."""

import torch

from benchmarks.harness.oracles import cache_oracle, oracle
from tests.support.cases import Case, assert_identical, each_variant
from tests.support.formats import TUNED
from tests.support.serving import CACHES, Cached, serve, serve_and_check


def _serve_far_away(variant, case):
    call = case.call()
    expected = serve_and_check(variant, case.call())
    near = call["k_cache"]
    if case.page_size is None:
        # Each stride fits 32 bits, or Triton would type it as 64 and hide the fault. The last offset does not fit.
        shape, strides = near.shape, ((1 << 30) + 1024, *near.stride()[1:])
        used = far = slice(None)
    else:
        shape, strides = ((1 << 31) // near[0].numel() + 1, *near.shape[1:]), near.stride()
        used, far = int(call["page_table"][0, 0]), shape[0] - 1
        call["page_table"][0, 0] = far
    # 4 GiB, of which a CPU commits only the pages that are touched. V lies just after K.
    storage = near.new_empty((shape[0] - 1) * strides[0] + 2 * near[0].numel())
    for index, name in enumerate(CACHES):
        cache = storage.as_strided(shape, strides, index * near[0].numel())
        cache[far] = call[name][used]
        call[name] = cache
    result = serve(variant, call)
    cache_oracle.check(*result, **call)
    assert_identical(result, expected)
    del storage, cache, call
    torch.cuda.empty_cache()


# The first is page 131072 of a pool of [131073, 16, 8, 128].
@each_variant(
    [
        Cached(1, (16,), heads=8, kv_heads=8, dim=128, capacity=16, append=True),
        Cached(1, (5, 9, 16), append=True, page_size=None),
    ],
    TUNED,
)
def test_offsets_past_32_bits(in_child, variant, case):
    in_child(_serve_far_away, variant, case)


def _decode_many(variant, case):
    q, k, v, _ = case.inputs()
    # Each request has a page of its own, in reverse order, which holds one token and gets another.
    pools = [tensor.new_zeros(case.batch, 16, *tensor.shape[2:]) for tensor in (k, v)]
    for pool, tensor in zip(pools, (k, v), strict=True):
        pool[:, 0] = tensor[:, 0].flip(0)
    table = torch.arange(case.batch, dtype=torch.int32, device=q.device).flip(0)[:, None]
    call = {"q": q, "cache_seqlens": torch.ones_like(table[:, 0]), "page_table": table}
    call |= {"k_new": k[:, 1:], "v_new": v[:, 1:], **dict(zip(CACHES, pools, strict=True))}
    oracle.check(*serve(variant, call), q, k, v)
    assert_identical([pool[:, :2].flip(0) for pool in pools], [k, v])


GRIDS = [
    Case(1, 2, batch=batch, heads=heads, dim=16, interpreter=False)
    for batch, heads in [(65536, 1), (1, 65536), (10923, 6)]
]


@each_variant(GRIDS, TUNED)
def test_decode_of_more_than_65535_requests_or_heads(in_child, variant, case):
    in_child(_decode_many, variant, case)
