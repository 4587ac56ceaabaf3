"""Whatever a candidate does to its process, the others get their answers."""

import math
import os
import time
from functools import partial

from tracking.tune.workers import Failure, Workers, ending_if_hung


def _hang():
    with ending_if_hung(0.01):
        time.sleep(600)


def test_a_worker_is_kept_until_it_hangs_crashes_or_raises():
    jobs = [os.getpid, os.getpid, partial(math.sqrt, -1), os.getpid, partial(os._exit, 3), _hang, partial(abs, -2)]
    with Workers(1, timeout=600) as workers:
        first, second, raised, third, *others = workers.run(jobs)
    assert first == second != third
    assert "ValueError" in raised.reason
    assert others == [Failure("the worker died: exit status 3"), Failure("hung"), 2]


def test_a_job_has_a_time_limit():
    with Workers(2, timeout=0.1) as workers:
        assert workers.run([partial(time.sleep, 600)] * 2) == [Failure("timed out after 0.1 s")] * 2
