"""Replays, for tests that patch what a call plans and for those of the replays themselves."""

import contextlib
from unittest import mock

from attnkern import replay
from attnkern.dispatch import backends
from attnkern.replay import signature
from attnkern.triton.runtime.launch import Launch
from tests.support.machine import ON_GPU, ON_HOPPER

TUNED = "hopper" if ON_HOPPER else "triton" if ON_GPU else "triton_tma"


def unreplayed():
    return mock.patch.object(signature, "DEVICE_TYPE", None)


@contextlib.contextmanager
def only_replays():
    refuse = {"side_effect": AssertionError("the call was planned again")}
    with mock.patch.object(Launch, "run", **refuse), mock.patch.object(backends, "select", **refuse):
        yield


def until_recorded(call):
    for _ in range(replay.CALLS_BEFORE_RECORDING + 1):
        call()
