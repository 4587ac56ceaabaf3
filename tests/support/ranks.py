"""Four processes joined by gloo or NCCL on the loopback interface. They are reused until a call fails."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.support.machine import HANG_SECONDS, ON_GPU

# By size. The global ranks of the smaller groups differ from their ranks within the group.
MEMBERS = {1: (2,), 2: (1, 3), 3: (0, 2, 3), 4: (0, 1, 2, 3)}
# On a GPU the ranks wait for each other's compilations.
SECONDS = 3 * HANG_SECONDS if ON_GPU else HANG_SECONDS


class Ranks:
    def __init__(self, backend="gloo"):
        self._backend, self._processes, self._pipes = backend, [], []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stop()

    def call(self, size, function, *args):
        """What `function(group, *args)` returns on each rank of the group of that size. The whole world is None."""
        if not self._processes:
            self._start()
        pipes = [self._pipes[member] for member in MEMBERS[size]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((size, function, args)))
        results = {}
        # In any order, since a rank that fails leaves the others waiting.
        while pending := [pipe for pipe in pipes if pipe not in results]:
            if not (ready := wait(pending, SECONDS)):
                self._fail(f"{len(pending)} of {size} ranks gave no answer in {SECONDS} s")
            results[ready[0]] = self._receive(ready[0])
        return [results[pipe] for pipe in pipes]

    def _receive(self, pipe):
        try:
            error, result = pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionResetError):
            error, result = "its process died", None
        if error is not None:
            self._fail(f"global rank {self._pipes.index(pipe)}: {error}")
        return result

    def _fail(self, message):
        self._stop()
        pytest.fail(message, pytrace=False)

    def _start(self):
        # A fork server imports torch once for all four, but CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["tests.conftest", "tests.support.grading", "torch._dynamo"])
        self._directory = tempfile.TemporaryDirectory()
        for rank in MEMBERS[4]:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, rank, self._directory.name, self._backend), daemon=True
            )
            with theirs:
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)

    def _stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._directory.cleanup()
        self._processes, self._pipes = [], []


def _serve(pipe, rank, directory, backend):
    torch.set_num_threads(1)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if backend == "nccl":
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group(backend, f"file://{directory}/store", timeout, world_size=4, rank=rank)
    groups = {size: None if size == 4 else dist.new_group(list(MEMBERS[size]), timeout) for size in MEMBERS}
    while True:
        size, function, args = pickle.loads(pipe.recv_bytes())
        try:
            # Plain pickle copies a tensor, where a pipe's own would share its memory.
            answer = pickle.dumps((None, function(groups[size], *args)))
        except (Exception, pytest.fail.Exception):
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)
