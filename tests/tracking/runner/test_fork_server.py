"""Forked workers behave as started ones do. The plugin's tests run whole commits on them."""

import os
import sys

import pytest

from tracking.files import ROOT
from tracking.runner.fork_server import Command, ForkServer
from tracking.runner.supervised import Lost, Supervised, wait_for_any

WORKER = """
import os, sys, time
from tracking.runner.supervised import connect

connection, arguments = connect()
while True:
    request = connection.recv()
    connection.send(None)
    print("took", request)
    connection.send(eval(request))
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    # It notes each import.
    (tmp_path / "torch.py").write_text("print(end='.', file=open(__file__ + '.imports', 'a'), flush=True)")
    environment, workers = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}, []

    server = ForkServer(sys.executable, environment)

    def start(**variables):
        workers.append(Supervised(server, Command(["-m", "worker", "a b", ""], environment | variables)))
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop()


def ask(worker, request, timeout=30):
    worker.send(request)
    while (answer := worker.receive(timeout)) is None:
        wait_for_any([worker])
    return answer


def test_workers_share_one_import_of_torch_and_nothing_else(start, tmp_path):
    first, second = start(KNOB="1"), start()
    assert [ask(worker, "os.environ.get('KNOB', 'unset')") for worker in (first, second)] == ["1", "unset"]
    assert ask(first, "__import__('torch').__dict__.setdefault('mark', 1), arguments") == (1, ["a b", ""])
    assert ask(second, "__import__('torch').__dict__.setdefault('mark', 2)") == 2
    assert (tmp_path / "torch.py.imports").read_text() == "."
    assert ask(first, "os.getcwd()") != ask(second, "os.getcwd()")
    assert first.output() == "took os.getcwd()\n"


@pytest.mark.parametrize(
    ("asked", "reason"),
    [("os._exit(3)", "exit status 3"), ("os.abort()", "Aborted"), ("1 / 0", "exit status 1")],
)
def test_a_death_is_named_and_the_worker_replaced(start, asked, reason):
    worker = start()
    assert ask(worker, asked).reason == f"the worker died: {reason}"
    assert ask(worker, "1 + 1") == 2


def test_a_hung_worker_is_stopped(start):
    worker = start()
    pid = ask(worker, "os.getpid()")
    assert ask(worker, "time.sleep(60)", timeout=0.01) == Lost("timed out after 0.01 s")
    worker.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_server_that_dies_says_why(start, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no libcudart')")
    with pytest.raises(ChildProcessError, match="no libcudart"):
        start().send("1")
