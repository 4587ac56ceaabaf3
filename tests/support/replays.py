"""Replays, for tests that patch what a call plans and for those of the replays themselves."""

from unittest import mock

from attnkern import replay
from attnkern.replay import signature


def unreplayed():
    return mock.patch.object(signature, "DEVICE_TYPE", None)


def until_recorded(call):
    for _ in range(replay.CALLS_BEFORE_RECORDING + 1):
        call()
