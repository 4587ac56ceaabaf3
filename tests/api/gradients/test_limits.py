"""Backward passes past 32-bit offsets and 16-bit grids. A wrong kernel faults on them, so they run in a child."""

import pytest
import torch

from tests.support.cases import each_variant
from tests.support.grading import check, check_step, train_and_check
from tests.support.training import MAIN, MAIN_KERNELS, Packed, Result, Step, train


def _train_far_apart(variant, case, axis):
    call = case.call()
    # Each stride fits 32 bits, or Triton would type it as 64 and hide the fault. The last offset does not fit.
    steps = call.q.shape[axis] - 1
    stride = 1 << 24 if steps > 100 else (1 << 31) // steps + 1024
    dense = call.q.numel()
    # 4 GiB, of which a CPU commits only the pages that are touched.
    storage = call.q.new_empty(steps * stride + 4 * dense)
    strides = [stride if index == axis else value for index, value in enumerate(call.q.stride())]
    views = [storage.as_strided(t.shape, strides, index * dense).copy_(t) for index, t in enumerate(call[:4])]
    train_and_check(variant, call.with_inputs(*views[:3])._replace(d_out=views[3]))
    del storage, views
    torch.cuda.empty_cache()


@pytest.mark.parametrize("variant", MAIN)
@pytest.mark.parametrize(
    ("axis", "case"),
    [
        pytest.param(0, Step(20, 20, batch=3, heads=1), id="batch"),
        pytest.param(1, Step(heads=1), id="row"),
        pytest.param(2, Step(20, 20, heads=3), id="head"),
        pytest.param(0, Packed((100, 28, 3), heads=1), id="token"),
    ],
)
def test_gradients_at_offsets_past_32_bits(in_child, variant, case, axis):
    in_child(_train_far_apart, variant, case, axis)


def _check_step(variant, case):
    check_step(variant, case)
    torch.cuda.empty_cache()


GRIDS = [
    Step(2, 2, batch=batch, heads=heads, dim=16, interpreter=False)
    for batch, heads in [(65536, 1), (1, 65536), (10923, 6)]
]


@each_variant(GRIDS, MAIN)
def test_gradients_of_more_than_65535_batches_or_heads(in_child, variant, case):
    in_child(_check_step, variant, case)


def _check_as_a_batch(variant, case):
    call, sequences = case.call(), len(case.seq_q)
    out, lse, *gradients, _ = train(variant, call)

    def as_batch(tensor):
        return tensor.unflatten(0, (sequences, -1))

    result = Result(as_batch(out), as_batch(lse.mT).mT, *map(as_batch, gradients))
    check(result, call.with_each(as_batch)._replace(options={}))


@pytest.mark.gpu
@each_variant([Packed((2,) * 65537, heads=1)], MAIN)
def test_more_than_65535_packed_sequences(in_child, variant, case):
    in_child(_check_as_a_batch, variant, case)


def _write_far(variant):
    call = Step(128, 3).call()
    batch = (1 << 31) // call.q.numel() + 2
    result = train(variant, call.with_each(lambda tensor: tensor.expand(batch, -1, -1, -1)))
    for index in (0, batch // 2, batch - 1):
        check(Result(*(tensor[index, None] for tensor in result[:5])), call)
    del result
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_gradient_of_more_than_2_to_the_31_elements(in_child):
    if torch.cuda.get_device_properties().total_memory < 64 << 30:
        pytest.skip("needs 64 GiB of GPU memory")
    # In turn, since each takes up to 25 GiB. The last is the one that a card may lack.
    for variant in reversed(MAIN_KERNELS):
        in_child(_write_far, variant)
