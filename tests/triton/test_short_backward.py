"""The backward pass on up to 64 keys, which is one launch."""

import math
import random

import torch

from attnkern.offline import compile_backward
from benchmarks.harness.resources import most_usage
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check_step
from tests.support.machine import ON_GPU
from tests.support.mods import ONE_KERNEL, Bias, Modded, check_modded, checkers, learned, train_with
from tests.support.settings import SHARED_MEMORY, SM86
from tests.support.training import EVERY_SWITCH, Step

KERNEL = ONE_KERNEL[:1]
# So many heads that no program shares one. The interpreter's card has two SMs.
MANY = 200 if ON_GPU else 3


def _drawn(count):
    draw = random.Random(0)
    for seed in range(count):
        seq_q, seq_k = draw.choice([1, 49, 64, 65, draw.randint(1, 200)]), draw.choice([1, 64, draw.randint(1, 64)])
        batch, group = draw.choice([1, 2, MANY]), draw.choice([1, 3])
        window = draw.choice([0, 9, 300]), draw.choice([0, 5, None])
        yield Step(seq_q, seq_k, batch, 2 * group, 2, dim=32, window=window, seed=seed)


@each_variant(
    [
        *_drawn(40 if ON_GPU else 2),
        Step(49, 49, dim=5, dim_v=50),
        Step(130, 40, batch=2, heads=4, kv_heads=2, dim=16, causal=True, **EVERY_SWITCH),
    ],
    KERNEL,
)
def test_gradients_match_float64(variant, case):
    check_step(variant, case)


@each_variant(
    [
        # Programs sum over several sequences, and not all over as many.
        Modded(Step(49, 49, batch=MANY, dim=32, dropout_p=0.25, d_lse=True), Bias("1hqk")),
        Modded(Step(70, 20, kv_heads=1, dim=32), Bias("1hqk")),
        # In a loop over blocks, by a factor that depends on the score, and to a place that depends on the sequence.
        Modded(Step(70, 30, batch=MANY, dim=32, causal=True), checkers, learned),
        Modded(Step(20, 30, batch=MANY, dim=32), Bias("b1qk")),
    ],
    KERNEL,
)
def test_learned_tensors_get_their_gradients(variant, case):
    check_modded(variant, case)


@each_variant([Modded(Step(20, 30, batch=2, heads=1, dim=32), Bias("b11k", torch.bool))], KERNEL)
def test_a_sequence_that_is_hidden_whole_may_hold_anything(variant, case):
    call, mods = case.call_and_mods()
    mods.tensors["bias"][0] = False
    clean, _ = train_with(variant, call, mods)
    for tensor in call[:4]:
        tensor[0] = math.nan
    assert_identical(train_with(variant, call, mods)[0][2:5], clean[2:5])


def _launches_and_usage():
    q = torch.empty(1000, 49, 4, 64, dtype=torch.bfloat16)
    kernels = compile_backward(q, q, q, variant="triton", capability=SM86)
    return len(kernels), most_usage(kernels)


def test_it_is_one_kernel_of_which_two_fit_the_smallest_card(without_interpreter):
    launches, resources = without_interpreter(_launches_and_usage)
    assert launches == 1
    assert 0 < resources.shared_bytes <= SHARED_MEMORY[SM86] // 2
