"""What is seen of a call. Kernels are compiled for sm_90 by Triton itself, and launched on a fake card."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("triton")

from tests.tracking import fake_card
from tracking.results.fingerprint import differences, fingerprint
from tracking.runner import capture

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def scale(x, sizes, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < sizes.length) * sizes.factor, at < sizes.length)
"""


class Sizes(NamedTuple):
    length: int
    factor: float
    unused: None = None


def kernel_from(path, source=SOURCE, name="scale"):
    path.write_text(source)
    return runpy.run_path(str(path))[name]


def launch_in_several_ways(directory):
    x, sizes = torch.zeros(10, 100), Sizes(1000, 0.5)
    scale = kernel_from(directory / "a.py")
    moved = kernel_from(
        directory / "b.py", "# A comment.\n" + SOURCE.replace("scale", "times").replace("BLOCK", "N"), "times"
    )
    edited = kernel_from(directory / "c.py", SOURCE.replace("* sizes.factor", "+ sizes.factor"))
    with fake_card.active():
        kernel = scale[8,](x, sizes)
        # As a replay does: the launcher is kept, and Triton's hooks are passed by.
        kept = kernel.run
        calls = {
            "plain": lambda: scale[8,](x, sizes),
            "kept": lambda: kept(8, 1, 1, 0, kernel.function, None, None, None, None, x, sizes, 128),
            "moved": lambda: moved[8,](x, sizes),
            "edited": lambda: edited[8,](x, sizes),
            "block": lambda: scale[4,](x, sizes, BLOCK=256),
            "scalar": lambda: scale[8,](x, Sizes(1000, float("inf"))),
            "strides": lambda: scale[8,](x.view(100, 10).T, sizes),
            "twice": lambda: (scale[8,](x, sizes), scale[8,](x, sizes)),
        }
        found = {name: capture.launches(call) for name, call in calls.items()}
        found["again"] = capture.launches(found["plain"][0].again)
        found["compiled"] = capture.compiled(lambda: scale.run(x, sizes=sizes, grid=(8,), warmup=True, num_warps=4))
    assert found["plain"][0].kernel is kernel
    return {name: [each.launch for each in captured] for name, captured in found.items()}


@pytest.fixture(scope="module")
def seen(without_interpreter, tmp_path_factory):
    return without_interpreter(launch_in_several_ways, tmp_path_factory.mktemp("kernels"))


def test_a_launch_has_its_grid_settings_arguments_and_resources(seen):
    ((kernel, grid, arguments),) = seen["plain"]
    assert (kernel.name, grid) == ("scale", (8, 1, 1))
    assert kernel.settings == {"BLOCK": 128, "num_warps": 4, "num_stages": 3, "num_ctas": 1}
    assert arguments == {"x": "float32[10,100]", "sizes.length": 1000, "sizes.factor": 0.5}
    assert 4 <= kernel.registers <= 32 and (kernel.spill_bytes, kernel.shared_bytes) == (0, 0)


@pytest.mark.parametrize("way", ["kept", "again", "compiled"])
def test_every_way_to_the_kernel_shows_the_same_launch(seen, way):
    assert seen[way] == seen["plain"]


def test_comments_paths_and_names_change_nothing(seen):
    assert seen["moved"][0].kernel.name == "times"
    assert fingerprint(seen["moved"]) == fingerprint(seen["plain"])
    assert differences(seen["plain"], seen["moved"]) == []


@pytest.mark.parametrize(
    ("way", "first"),
    [
        ("edited", ("machine code",)),
        ("block", ("BLOCK", 128, 256)),
        ("scalar", ("sizes.factor", 0.5, "inf")),
        ("strides", ("x", "float32[10,100]", "float32[10,100] strides 1,10")),
        ("twice", ("launches", 1, 2)),
    ],
)
def test_any_other_change_is_seen_and_named(seen, way, first):
    assert fingerprint(seen[way]) != fingerprint(seen["plain"])
    assert differences(seen["plain"], seen[way])[0][: 1 + len(first)] == ("scale", *first)


def test_copies_and_fills_count_and_views_and_allocations_do_not():
    x = torch.ones(4, 8, requires_grad=True)
    doubled = x * 2

    def seen(call):
        return {launch.kernel.name: launch.kernel.code for launch in capture.operators(call)}

    assert seen(lambda: (x.view(8, 4).T[1:].to(x.dtype), x.contiguous(), x.new_empty(3))) == {}
    assert "aten::copy_" in seen(lambda: x.T.contiguous())
    assert "aten::mul" in seen(lambda: torch.autograd.grad(doubled, x, x.detach()))
    fills = [seen(lambda: torch.empty(size).fill_(value)) for size, value in ((3, 1), (3, 1), (4, 1), (3, 2))]  # noqa: B023
    assert fills[0] == fills[1] and fills[2] != fills[0] != fills[3]


@pytest.mark.gpu
def test_a_replayed_call_shows_the_launches_of_a_planned_one():
    import attnkern

    q, k, v = torch.randn(3, 2, 256, 4, 64, dtype=torch.bfloat16, device="cuda")
    found = [[each.launch for each in capture.launches(lambda: attnkern.attention(q, k, v))] for _ in range(5)]
    assert found[0] and all(launches == found[0] for launches in found)


def _operators_of_a_backward_pass_on_another_thread():
    x = torch.ones(3, requires_grad=True)
    loss = (x * x).sum()
    with ThreadPoolExecutor(1) as pool:
        found = capture.operators(lambda: pool.submit(torch.autograd.grad, loss, x).result())
    return [launch.kernel.name for launch in found]


def test_a_backward_pass_may_run_on_another_thread_as_on_a_gpu(in_child):
    assert "aten::mul" in in_child(_operators_of_a_backward_pass_on_another_thread)
