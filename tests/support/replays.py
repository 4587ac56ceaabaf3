"""Replays, for tests that patch what a call plans and for those of the replays themselves."""

from unittest import mock

from attnkern.replay import signature


def unreplayed():
    return mock.patch.object(signature, "DEVICE_TYPE", None)
