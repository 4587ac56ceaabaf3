"""Inductor's handling of a cache that is a view of a larger pool."""

import torch

import attnkern
from tests.support.cases import assert_identical


def _step(q, pool, lengths, table, new):
    k_cache, v_cache = pool[1]
    return attnkern.kvcache_attention(q, k_cache, v_cache, lengths, page_table=table, k_new=new, v_new=-new)


def test_dynamic_shapes_append_to_the_right_layer():
    torch.manual_seed(0)
    pool = torch.randn(3, 2, 20, 4, 2, 8)
    q, new = torch.randn(3, 1, 6, 8), torch.randn(3, 1, 2, 8)
    lengths, table = torch.tensor([0, 5, 11]), torch.arange(15).view(3, 5)
    expected_pool = pool.clone()
    expected = _step(q, expected_pool, lengths, table, new)
    out = torch.compile(_step, fullgraph=True, dynamic=True)(q, pool, lengths, table, new)
    assert_identical((out, pool), (expected, expected_pool))
