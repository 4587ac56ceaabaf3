"""The default of `invariant`, for models whose attention calls cannot be edited."""

from typing import Self

from attnkern import replay

is_on = False


class set_invariant:
    """With True, every call has `invariant=True`: in every thread, through every adapter, and under the switch.

    It takes effect at once. As a context manager, it restores the earlier setting at the end of the block.

    Raises:
        TypeError: `mode` is not True or False.
    """

    def __init__(self, mode: bool) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"mode is {mode!r}; expected True or False")
        self._before = is_on
        _set(mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _set(self._before)


def _set(mode: bool) -> None:
    global is_on
    if mode != is_on:
        is_on = mode
        # Dynamo guards on the value, but no signature holds it.
        replay.forget()
