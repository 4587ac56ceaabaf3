"""A BlockMask means what it means to compiled FlexAttention: its lists decide, and its function only within them."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import attnkern
from tests.support.cases import each_variant
from tests.support.formats import TUNED
from tests.support.machine import DEVICE, ON_GPU
from tests.support.mods import MAIN_AND_EAGER, ONE_KERNEL, Bias, Modded, Mods, check_modded, curved, documents
from tests.support.serving import Cached
from tests.support.training import GROUPED, MAIN, Packed, Step, each_of, forward


def _alternate(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % 2 == 0


def created(extent):
    mods = documents(extent)
    block_mask = create_block_mask(mods.options["mask_mod"], extent.sequences, None, *extent[2:5])
    return Mods({"block_mask": block_mask}, mods.tensors)


@dataclass(frozen=True)
class Listed:
    """Random lists in random order, which the function does not explain."""

    rows: int
    keys: int
    has_full_blocks: bool = True
    by_position: bool = False  # as a cache needs it

    @property
    def __name__(self):
        return f"listed{self.rows}x{self.keys}{'' if self.has_full_blocks else 'partial'}"

    def __call__(self, extent):
        lengths = (extent.seq_k if self.by_position else extent.seq_q, extent.seq_k)
        kinds = extent.integers(0, 3, *extent[:2], -(-lengths[0] // self.rows), -(-lengths[1] // self.keys))

        def lists(is_listed):
            order = (100 * is_listed + extent.normal(*kinds.shape)).argsort(descending=True)
            return is_listed.sum(3, dtype=torch.int32), order.int()

        full = lists(kinds == 2) if self.has_full_blocks else (None, None)
        block_mask = BlockMask.from_kv_blocks(*lists(kinds == 1), *full, (self.rows, self.keys), _alternate, lengths)
        return Mods({"block_mask": block_mask}, {})


LONG = Step(700, 1000, batch=2, **GROUPED, inductor=True) if ON_GPU else Step(140, 260, heads=1)
SHORT = Step(300, 410, batch=2, **GROUPED) if ON_GPU else Step(40, 70, batch=2, **GROUPED)


@each_of(
    ([Modded(SHORT, created)], (*ONE_KERNEL, "flex_eager")),
    ([Modded(LONG, Listed(128, 128))], (*MAIN_AND_EAGER, *(["flex_inductor"] * ON_GPU))),
    ([Modded(SHORT, Listed(24, 50))], MAIN_AND_EAGER),
    ([Modded(Step(40, 70), Listed(1, 1)), Modded(SHORT, Listed(16, 16, has_full_blocks=False))], ["torch"]),
    ([Modded(LONG, Listed(256, 512))] * ON_GPU, ONE_KERNEL),
    ([Modded(Step(40, 70, causal=True), Listed(24, 50), curved, Bias("qk", torch.bool))], ONE_KERNEL),
    ([Modded(Packed((40, 9), (33, 70), **GROUPED), Listed(24, 50))], ONE_KERNEL),
    ([Modded(Cached(3, (20, 150)), Listed(24, 50, by_position=True))], TUNED),
)
def test_matches_float64(variant, case):
    check_modded(variant, case)


@each_variant([Modded(SHORT, Listed(24, 50))], MAIN)
def test_lists_that_change_in_place_are_followed(variant, case):
    call, mods = case.call_and_mods()
    block_mask = mods.options["block_mask"]
    assert forward(variant, call).out.any()
    for counts in (block_mask.kv_num_blocks, block_mask.full_kv_num_blocks):
        counts.data.zero_()
    assert not forward(variant, call).out.any()


@pytest.mark.parametrize("variant", [None, *attnkern.variants()])
@pytest.mark.parametrize(("batch", "length"), [(None, 1024), (None, 256), (3, 512)])
def test_a_block_mask_for_another_shape_is_an_error(variant, batch, length):
    q = torch.zeros(2, 512, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    blocks = torch.zeros(batch or 1, 1, length // 128, length // 128, dtype=torch.int32, device=DEVICE)
    with pytest.raises(ValueError, match="block_mask"):
        attnkern.attention(q, q, q, block_mask=BlockMask.from_kv_blocks(blocks[..., 0], blocks), variant=variant)
