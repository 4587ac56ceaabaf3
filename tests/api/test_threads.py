"""Any thread can make any call first, whether the process has made it before or not."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from attnkern import replay
from tests.support.cases import assert_identical, each_variant
from tests.support.child import Child
from tests.support.grading import check
from tests.support.serving import Cached, attend
from tests.support.training import Step, forward, train

pytestmark = pytest.mark.gpu
STEP = Step(1025, 1025, dim=128, dtype=torch.bfloat16, deterministic=True)
WITH_TMA = (None, "hopper", "triton_tma")


def _in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("earlier_calls", [1, replay.CALLS_BEFORE_RECORDING + 2], ids=["planned", "replayed"])
@pytest.mark.parametrize("run", [forward, train])
@pytest.mark.parametrize("variant", WITH_TMA)
def test_a_new_thread_repeats_a_call(variant, run, earlier_calls):
    call = STEP.call()
    # Their results are freed, so the thread's allocations come from PyTorch's cache and never reach CUDA.
    expected = [run(variant, call) for _ in range(earlier_calls + 1)].pop()
    assert_identical(_in_a_new_thread(run, variant, call), expected)


@each_variant([Cached(200, (700, 300), dim=128), Cached(1, (700, 300), dim=128)], ["hopper", "split_kv"])
def test_a_new_thread_serves_from_a_cache(variant, case):
    call = case.call()
    expected = [attend(variant, call) for _ in range(2)].pop()
    assert_identical(_in_a_new_thread(attend, variant, call), expected)


def _train_in_threads_at_once():
    call, start = STEP.call(), Barrier(4)

    def work(_):
        start.wait()
        return [train(None, call) for _ in range(replay.CALLS_BEFORE_RECORDING + 2)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = (result for results in pool.map(work, range(4)) for result in results)
    check(first, call)
    assert_identical(others, [first] * len(others))


def test_threads_make_the_first_calls_of_a_process_at_once():
    with Child() as child:
        child.call(_train_in_threads_at_once)
