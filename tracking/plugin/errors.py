"""Errors that asv prints without a traceback."""

import contextlib
from collections.abc import Iterator

from asv import util

from tracking.interpreter import SetupError


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise util.UserError(str(error)) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The same command goes on from here.") from None
