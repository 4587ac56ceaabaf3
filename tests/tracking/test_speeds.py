"""`python -m tracking.speeds`, on made-up results."""

import itertools
import os
import re
import subprocess
import sys
from ast import literal_eval
from pathlib import Path

import pytest

from benchmarks.harness.cases import CASES
from tests.tracking.synthetic import ROOT, Synthetic
from tracking.results.result_file import Reading, ResultFile, Row
from tracking.speeds import against_the_best, overall, table, tables


def stored(results):
    """From each benchmark's values and axes, as asv lists them."""
    rows = {}
    for name, (values, params) in results.items():
        points = itertools.product(*(map(literal_eval, axis) for axis in params))
        pairs = zip(points, values, strict=True)
        rows[name] = Row("1", readings={point: Reading(value) for point, value in pairs if value == value})
    return ResultFile(Path(), {}, rows)


def test_a_speed_against_a_plainer_call_is_marked():
    result = stored({"forward.Gpu.track_ratio": ([0.5, 0.25], [["'headline-4096'", "'window-4096'"], ["'hopper'"]])})
    ((_, text),) = tables(result, "forward.Gpu", re.compile(""), everything=False)
    assert [line.split() for line in text.splitlines()[2:4]] == [["headline-4096", "2.000"], ["window-4096†", "4.000"]]


def test_speeds_are_summarised_unless_a_point_failed():
    lines = table({("a", "ours"): 0.25, ("a", "broken"): None, ("b", "ours"): 1.0}).splitlines()
    assert [line.split() for line in lines[2:]] == [
        ["a", "4.000", "failed"],
        ["b", "1.000"],
        ["geometric", "mean", "2.000", "failed"],
        ["worst", "1.000", "failed"],
    ]


def test_a_backward_suite_prints_its_speeds_and_the_rate_of_its_own_flops():
    params = [["'packed-cv1'"], ["'hopper'"]]
    values = {"ratio": 0.5, "ratio_to_dense": 1.25, "seconds": CASES["packed-cv1"].flops / 100e12}
    results = {f"packed.BackwardGpu.track_{name}": [[value], params] for name, value in values.items()}
    result = stored(results)

    printed = tables(result, "packed.BackwardGpu", re.compile("cv1"), everything=True)
    assert {title: text.split()[-1] for title, text in printed} == {
        "speed against the reference": "2.000",
        "FLOP rate against a dense batch of the mean length": "0.800",
        "TFLOP/s": "250.0",
    }


def test_speeds_against_one_peer_and_amounts_are_printed():
    params = [["'mod-document-16384'"], ["'default'", "'flex_eager'"]]
    values = {"ratio": [0.5, 4.0], "build_seconds": [1e-5, 2e-5], "forward_memory": [1e6, 3e6]}
    results = {f"mods.ForwardGpu.track_{name}": [value, params] for name, value in values.items()}
    result = stored(results)

    printed = tables(result, "mods.ForwardGpu", re.compile(""), everything=False, against="flex_eager")
    assert {title: text.split()[-1] for title, text in printed} == {
        "speed against the reference": "0.250",
        "speed against flex_eager": "8.000",
        "microseconds to build the block lists": "20.0",
        "MB beyond inputs and results, forward": "3.0",
    }


def test_speeds_are_set_against_the_best_peer_that_was_measured():
    ratios = {("a", "default"): 0.25, ("a", "fa2"): 0.8, ("a", "fa4"): 0.5, ("b", "default"): 2.0, ("b", "fa2"): 1.5}
    title, text = against_the_best(ratios | {("b", "fa4"): None}, ["fa2", "fa4"])
    assert title.endswith("the reference, fa2 (on 2 of 2 cases), fa4 (on 1 of 2 cases)")
    assert [line.split() for line in text.splitlines()[2:]] == [
        ["a", "(fa4)", "2.000"],
        ["b", "(reference)", "0.500"],
        ["geometric", "mean", "1.000"],
        ["worst", "0.500"],
    ]


def test_the_overall_standing_pools_the_cases_that_have_every_peer():
    def row(kernel, ratios):
        return [ratios, [["'a'", "'b'"], [repr(kernel), "'fa4'"]]]

    results = {
        "forward.Gpu.track_ratio": row("hopper", [0.25, 0.5, 0.1, float("nan")]),
        "prefill.ModelsForwardGpu.track_ratio": row("default", [2.0, 1.5, 0.125, 1.0]),
    }
    result = stored(results)
    suites = [name.removesuffix(".track_ratio") for name in results]
    title, *_, mean, worst = overall(result, suites, re.compile(""), ["fa4"]).splitlines()
    assert (title.split()[0], mean.split()[-1], worst.split()[-1]) == ("3", "2.000", "0.500")
    assert overall(result, suites, re.compile("c"), ["fa4"]) is None


def test_a_decode_prints_bytes_a_second_and_a_prefill_flops():
    names = ["page16-uneven-32on8", "page16-prefill-32on8"]
    params = [list(map(repr, names)), ["'default'"]]
    seconds = [CASES[names[0]].bytes_moved / 2000e9, CASES[names[1]].flops / 500e12]
    values = {"seconds": seconds, "ratio_to_contiguous": [1.0, 1.25]}
    results = {f"paged.Gpu.track_{name}": [value, params] for name, value in values.items()}
    result = stored(results)

    printed = tables(result, "paged.Gpu", re.compile(""), everything=False)
    assert {title: text.split()[-1] for title, text in printed} == {
        "speed against a contiguous cache": "0.800",
        "TFLOP/s": "500.0",
        "GB/s": "2000.0",
    }


@pytest.mark.parametrize("command", ["tracking.speeds", "tracking.tune --list", "asv show", "tracking.bench --help"])
def test_a_command_ends_quietly_when_nobody_reads_its_output(command, tmp_path):
    module, *arguments = command.split()
    pytest.importorskip(module)
    if module == "tracking.speeds":
        arguments += Synthetic(tmp_path, 1).measure(suites=["forward.Gpu"])
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as closed:
        options = {"stdout": closed, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONUNBUFFERED": ""}}
        done = subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, **options)
    assert (done.returncode, done.stderr) == (141, b"")
