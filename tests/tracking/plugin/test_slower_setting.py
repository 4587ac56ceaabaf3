"""From commits to the page, on a card that is faked: Triton compiles and launches a kernel, whose time is a sleep."""

import json
import re
import shutil

import pytest

pytest.importorskip("asv")

from tests.tracking import fake_card
from tracking.results import result_file

POINTS = ("--bench", "forward.Cpu.*256', '(torch|sdpa)'")
OURS, PEER = ("small-causal-256", "torch"), ("small-causal-256", "sdpa")
RATIO = "forward.Cpu.track_ratio"
PACKAGE = """
import time

import torch
import triton
import triton.language as tl

from attnkern import fake_card

triton.runtime.driver.set_active(fake_card.driver(lambda kernel: time.sleep(0.08 / kernel.num_warps)))


class Unsupported(Exception):
    pass


def variants():
    return ("torch",)


@triton.jit
def forward(q, call):
    tl.store(q + tl.arange(0, 256), call, call < 0)


def attention(q, k, v, *, causal=False, variant=None):
    forward[2,](q, time.time(), num_warps=8)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)
"""


def counted(scratch):
    """The changes that the published page lists, each as its suspects and its first difference."""
    scratch.asv("publish")
    page = (scratch.path / "html/dashboard.html").read_text()
    data = json.loads(re.search(r'<script[^>]*type="application/json"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    (machine,) = data["machines"]
    return [
        ([data["commits"][at][0] for at in change["suspects"]], change["differences"][:1])
        for change in machine["changes"]
        if change["kind"] != "status"
    ]


@pytest.mark.slow
def test_a_slower_setting_among_harmless_commits_is_named_before_and_after_a_squash(scratch):
    worker, package = scratch.path / "tracking/runner/worker.py", scratch.path / "attnkern/__init__.py"
    worker.write_text(worker.read_text().replace('_TRACED_DEVICE = "cuda"', '_TRACED_DEVICE = "cpu"'))
    package.parent.mkdir()
    shutil.copy(fake_card.__file__, package.parent)

    def commit(old, new):
        package.write_text(package.read_text().replace(old, new))
        return scratch.commit()

    # The launches of the commits after it, on the same layouts, and with the wrong tensors.
    package.write_text(PACKAGE.replace("(q, k, v, is_causal", "(q, v, k, is_causal"))
    wrong, base = scratch.commit(), commit("(q, v, k, is_causal", "(q, k, v, is_causal")
    harmless = [scratch.commit() for _ in range(9)]
    harmless.append(commit("@triton.jit", "# A comment moves the kernel's lines.\n@triton.jit"))
    slow, last = commit("num_warps=8", "num_warps=2"), scratch.commit()
    output = scratch.asv("run", f"{wrong}~..HEAD", *POINTS, status=2, ATTNKERN_BENCH_WORKERS="1")

    results = {each: result_file.read(scratch.result_file(each)) for each in (base, *harmless, slow, last, wrong)}
    assert results[wrong].readings[RATIO][OURS].value is None
    # asv goes from the newest commit to the oldest.
    for point in (OURS, PEER):
        origins = {each: result.readings[RATIO][point].carried_from for each, result in results.items()}
        measured = harmless[-1]
        assert origins == dict.fromkeys(results, measured) | {wrong: None, last: None, slow: last, measured: None}
    assert results[base].readings[RATIO][OURS] == results[measured].readings[RATIO][OURS].carried(measured)
    assert results[base].readings[RATIO][OURS].samples is None and not results[base].launches
    # Only a commit with a package of its own starts a worker, and only one with other launches is checked and timed.
    assert (output.count("Fingerprinting"), output.count("Preparing")) == (3, 3), output

    setting = [["forward", "num_warps", 8, 2]]
    assert counted(scratch) == [([slow], setting)]
    scratch.git("reset", "--quiet", "--soft", harmless[3])
    squashed = scratch.commit()
    assert counted(scratch) == [([squashed], setting)]
