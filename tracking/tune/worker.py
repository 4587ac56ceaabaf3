"""A process that runs the sweep's jobs on request."""

import os
import traceback

from tracking.runner.supervised import connect
from tracking.tune.workers import Failure


def serve() -> None:
    connection, _ = connect()
    while True:
        try:
            job = connection.recv()
            connection.send(None)  # The job's time starts now.
            connection.send((job(),))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
            connection.send((Failure(f"failed in {place}: {type(error).__name__}: {error}".splitlines()[0]),))


if __name__ == "__main__":
    serve()
