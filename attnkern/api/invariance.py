"""The default of `invariant`, for models whose attention calls cannot be edited."""

import threading
from typing import Self

from attnkern import replay

is_on = False
# The last one holds. Blocks in several threads need not end in the reverse of their order.
_settings: dict["set_invariant", bool] = {}
_lock = threading.Lock()


class set_invariant:
    """With True, every call has `invariant=True`: in every thread, through every adapter, and under the switch.

    It takes effect at once. As a context manager, it is withdrawn at the end of the block.

    Raises:
        TypeError: `mode` is not True or False.
    """

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"mode is {mode!r}; expected True or False")
        with _lock:
            _settings[self] = mode
            _apply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _settings.pop(self, None)
            _apply()


def _apply() -> None:
    global is_on
    if (mode := next(reversed(_settings.values()), False)) != is_on:
        is_on = mode
        # Dynamo guards on the value, but no signature holds it.
        replay.forget()
