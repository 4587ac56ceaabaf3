"""The layouts of a ring, and the blocks that its ranks compute. Neither needs a process group."""

import itertools

import pytest
import torch

from attnkern.distributed import shard, unshard
from attnkern.distributed.schedule import Sharding, steps_of
from benchmarks.harness.oracles import oracle

LAYOUTS = ("zigzag", "contiguous")


def test_zigzag_takes_a_chunk_from_each_end():
    shards = [shard(torch.arange(12), rank, 3, dim=0).tolist() for rank in range(3)]
    assert shards == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert shard(torch.arange(12), 1, 3, dim=-1, layout="contiguous").tolist() == [4, 5, 6, 7]


def _there_and_back(tensor, size, layout):
    return unshard([shard(tensor, rank, size, layout=layout) for rank in range(size)], layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "length"), [(1, 2), (3, 18), (4, 0)])
def test_unshard_undoes_shard_in_both_passes(size, length, layout):
    tensor, gradient = torch.randn(2, length, 3, requires_grad=True), torch.randn(2, length, 3)
    result = _there_and_back(tensor, size, layout)
    assert torch.equal(result, tensor)
    assert torch.equal(*torch.autograd.grad(result, tensor, gradient), gradient)


def test_both_compile_to_one_graph_for_any_length():
    compiled = torch.compile(lambda x: _there_and_back(x, 2, "zigzag"), fullgraph=True, dynamic=True, backend="eager")
    for length, stance in ((12, "default"), (20, "fail_on_recompile")):
        tensor = torch.randn(2, length)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(tensor), tensor)


def _seen(queries, keys, left, right):
    return ~oracle.hidden_keys(keys - queries[:, None], False, (left, right))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [2, 4])
def test_blocks_hold_each_pair_in_the_window_once_and_no_idle_token(size, layout):
    local, everything = 6, torch.arange(6 * size)
    positions = [shard(everything, rank, size, dim=0, layout=layout) for rank in range(size)]
    for left, right in itertools.product((None, 0, 1, 3, 4, 6, 7, 13, local * size), repeat=2):
        counts = torch.zeros(local * size, local * size, dtype=torch.int64)
        schedules = [steps_of(Sharding(size, layout, local, local, left, right), rank) for rank in range(size)]
        for rank, steps in enumerate(schedules):
            for step, blocks in enumerate(steps):
                for block in blocks:
                    queries, keys = positions[rank][block.rows], positions[rank - step][block.keys]
                    assert 0 <= (block.left or 0) <= len(keys) and 0 <= (block.right or 0) <= len(queries)
                    seen = _seen(torch.arange(-len(queries), 0), torch.arange(-len(keys), 0), block.left, block.right)
                    assert seen.any(0).all() and seen.any(1).all()
                    counts[queries[:, None], keys] += seen
        assert torch.equal(counts, _seen(everything, everything, left, right).long()), (left, right)
        assert len({len(steps) for steps in schedules}) == 1
        assert any(steps[-1] for steps in schedules)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_causal_zigzag_is_balanced_at_every_step(size):
    for rank in range(size):
        own, *others = steps_of(Sharding(size, "zigzag", 10, 10, None, 0), rank)
        assert own == ((slice(0, 10), slice(0, 10), None, 0),)
        areas = [(rows.stop - rows.start) * (keys.stop - keys.start) for ((rows, keys, _, _),) in others]
        assert areas == [50] * (size - 1)
