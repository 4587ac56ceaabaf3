"""Calls functions in another process. It is reused until a call fails, since importing torch takes seconds."""

import multiprocessing
import os
import traceback
from unittest import mock

import pytest

from tests.support.machine import HANG_SECONDS


class Child:
    def __init__(self, **environment):
        self._environment = environment
        self._process = self._pipe = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop()

    def call(self, function, *args):
        """The result of `function(*args)`. A skip there is a skip here; an error, a crash or a hang is a failure."""
        if self._process is None:
            self._start()
        self._pipe.send((function, args))
        outcome, value = self._receive()
        if outcome == "skipped":
            pytest.skip(value)
        if outcome == "failed":
            # A CUDA error is sticky, so the next call gets a new process.
            self._stop()
            pytest.fail(value, pytrace=False)
        return value

    def _receive(self):
        # Sooner than the test's own timeout, which would end this process and leave the child hanging.
        seconds = HANG_SECONDS - 10
        if not self._pipe.poll(seconds):
            return "failed", f"the child process gave no answer in {seconds} s"
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            return "failed", f"the child process died with exit code {self._process.exitcode}"

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs, mock.patch.dict(os.environ, OMP_NUM_THREADS="1", **self._environment):
            self._process.start()

    def _stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = self._pipe = None


def _serve(pipe):
    while True:
        function, args = pipe.recv()
        try:
            pipe.send(("returned", function(*args)))
        except pytest.skip.Exception as skip:
            pipe.send(("skipped", skip.msg))
        except (Exception, pytest.fail.Exception):
            pipe.send(("failed", traceback.format_exc()))
