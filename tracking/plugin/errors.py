"""Errors that asv prints in one line, without a traceback."""

import contextlib
from collections.abc import Iterator

from asv import util

from tracking.interpreter import SetupError
from tracking.text import terminal_text


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """Around a whole command. Further in, asv would take a UserError for a commit that does not build."""
    try:
        yield
    except (SetupError, OSError) as error:
        raise util.UserError("\n".join(map(terminal_text, str(error).splitlines()))) from None
    except util.ProcessError as error:
        raise util.UserError(terminal_text(f"{error}: {error.stderr}")) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The same command goes on from here.") from None
