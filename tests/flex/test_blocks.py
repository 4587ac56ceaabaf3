"""The block lists of the Flex variants, and the cache that holds them."""

import itertools

import pytest
import torch

from attnkern.api.attention import problem_of
from attnkern.flex.backend import blocks
from attnkern.flex.backend.blocks import BLOCK, Band, block_lists

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


LENGTHS = [(1, 1), (1, 700), (130, 1), (128, 128), (129, 127), (384, 384), (257, 640), (700, 300), (513, 513)]
SIDES = [None, 0, 1, 126, 127, 128, 255, 300]


def band_of(seq_q, seq_k, window):
    q, k = torch.empty(1, seq_q, 1, 1), torch.empty(1, seq_k, 1, 1)
    return Band.of(problem_of(q, k, k, window=window))


def listed(counts, indices):
    return [row[:count] for count, row in zip(counts[0, 0].tolist(), indices[0, 0].tolist(), strict=True)]


def brute_force(seq_q, seq_k, left, right, transposed=False):
    ahead = torch.arange(seq_k) - (torch.arange(seq_q)[:, None] + seq_k - seq_q)
    visible = (ahead >= (-torch.inf if left is None else -left)) & (ahead <= (torch.inf if right is None else right))
    rows = [row.split(BLOCK, dim=1) for row in (visible.T if transposed else visible).split(BLOCK)]
    partial = [[index for index, block in enumerate(row) if block.any() and not block.all()] for row in rows]
    full = [[index for index, block in enumerate(row) if block.all()] for row in rows]
    padding = [[]] if len(rows) == 1 else []
    return partial + padding, full + padding


@pytest.mark.parametrize(("seq_q", "seq_k"), LENGTHS)
def test_lists_match_brute_force(seq_q, seq_k):
    for window in itertools.product(SIDES, SIDES):
        lists = block_lists(band_of(seq_q, seq_k, window), DEVICE)
        assert (listed(*lists[:2]), listed(*lists[2:])) == brute_force(seq_q, seq_k, *window), window
        assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in lists)
        for indices in (lists.partial_indices, lists.full_indices):
            assert indices.min() >= 0 and indices.max() * BLOCK < seq_k


@pytest.mark.parametrize(("seq_q", "seq_k"), LENGTHS)
def test_transposed_lists_match_brute_force(seq_q, seq_k):
    for window in itertools.product(SIDES, SIDES):
        lists = block_lists(band_of(seq_q, seq_k, window).transposed, DEVICE)
        assert (listed(*lists[:2]), listed(*lists[2:])) == brute_force(seq_q, seq_k, *window, transposed=True), window


def test_a_long_causal_mask_takes_a_few_megabytes():
    lists = block_lists(band_of(93600, 93600, (None, 0)), DEVICE)
    assert sum(tensor.untyped_storage().nbytes() for tensor in lists) < 5 << 20
    assert lists.full_counts.flatten().tolist() == list(range(732))
    assert lists.partial_counts.flatten().tolist() == [1] * 732


def test_only_the_same_band_shares_an_entry():
    first = blocks.kept_block_lists(band_of(1024, 1024, (None, 0)), DEVICE)
    assert blocks.kept_block_lists(band_of(1024, 1024, (None, 0)), DEVICE) is first
    for band in (band_of(512, 512, (None, 0)), band_of(512, 1024, (None, 0)), band_of(1024, 1024, (200, 0))):
        assert all(map(torch.equal, blocks.kept_block_lists(band, DEVICE), block_lists(band, DEVICE)))


def test_equal_numbers_of_different_types_do_not_share_an_entry():
    assert (blocks.integer(2, DEVICE).dtype, blocks.real(2.0, DEVICE).dtype) == (torch.int32, torch.float32)


def test_old_entries_are_dropped():
    band = band_of(300, 300, (7, 0))
    first = blocks.kept_block_lists(band, DEVICE)
    for value in range(blocks.MAX_ENTRIES):
        blocks.integer(value, DEVICE)
    assert blocks.kept_block_lists(band, DEVICE) is not first


def test_large_lists_are_not_kept():
    band = band_of(93600, 93600, (None, 0))
    assert blocks.kept_block_lists(band, DEVICE) is not blocks.kept_block_lists(band, DEVICE)


def test_an_entry_made_in_inference_mode_is_an_ordinary_tensor():
    with torch.inference_mode():
        assert not blocks.real(0.8125, DEVICE).is_inference()


@pytest.mark.gpu
def test_streams_do_not_share_entries():
    first = blocks.integer(5, DEVICE)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert blocks.integer(5, DEVICE) is not first


@pytest.mark.gpu
def test_graph_capture_neither_reads_nor_fills_the_cache():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        before = blocks.integer(-11, DEVICE)
    with torch.cuda.graph(graph, stream=stream):
        captured = blocks.integer(-11, DEVICE), blocks.integer(-12, DEVICE)
    assert captured[0] is not before
    with torch.cuda.stream(stream):
        assert blocks.integer(-12, DEVICE).item() == -12
