"""`nox -s cliffs`, and the standing against the best peer, with made-up readings in place of the workers."""

import re

import pytest

pytest.importorskip("rich")

from benchmarks.harness.cases import case_named
from tests.tracking.test_bench import outcomes  # noqa: F401
from tracking.analysis import rates
from tracking.bench import __main__ as bench
from tracking.cliffs import __main__ as cliffs
from tracking.cliffs import draws
from tracking.runner import estimates
from tracking.runner.points import Missing, all_missing


@pytest.fixture
def card(outcomes, monkeypatch):  # noqa: F811
    """It moves 1e12 bytes or does 1e14 FLOPs a second. A point takes as many times longer as a test says."""
    factors = {}

    def measure(points, *_, **__):
        for point in points:
            factor = factors.get((point.case, point.variant), factors.get(point.variant, 1))
            if isinstance(factor, Missing):
                yield point, all_missing(point, factor)
                continue
            work = rates.counts(point.suite, point.case)
            seconds = factor * max(work.flops / 1e14, work.bytes_moved / 1e12)
            yield point, {name: {"samples": [seconds if "seconds" in name else factor]} for name in point.benchmarks}

    monkeypatch.setattr(bench.pool, "measure", measure)
    monkeypatch.setattr(cliffs, "interpreter", bench.interpreter)
    return factors


def test_serving_draws_repeat_and_cover_what_engines_make():
    names = draws.shapes("serving", 3, 200, "cuda")
    assert names[:50] == draws.shapes("serving", 3, 50, "cuda") != draws.shapes("serving", 4, 50, "cuda")
    cases = list(map(case_named, names))
    assert min(case.batch for case in cases) == 1 and 250 < max(case.batch for case in cases) <= 301
    assert {case.queries[0] for case in cases} == {1, 2, 3, 4, 5, 6}
    assert 40 < sum(case.queries[-1] > 6 for case in cases) < 80
    assert 140 < sum(case.page_size == 16 for case in cases) < 200
    assert max(case.bytes_held for case in cases) < 2.5 * 2**30


def test_training_draws_cover_dtypes_head_dims_lengths_masks_bias_and_dropout():
    names = draws.shapes("training", 3, 200, "cuda")
    assert names[:50] == draws.shapes("training", 3, 50, "cuda") != draws.shapes("training", 4, 50, "cuda")
    cases = list(map(case_named, names))
    assert {case.dtype for case in cases} == {"bfloat16", "float16", "float32"}
    assert {case.dim for case in cases} == {16, 32, 64, 96, 128, 192, 256}
    assert min(case.seq for case in cases) < 49 and max(case.seq for case in cases) > 4096
    assert {case.padding for case in cases} == {None, "float", "bool"}
    assert len({(case.bias, case.dropout_p) for case in cases}) == 4
    assert all(any(getattr(case, name) for case in cases) for name in ("causal", "left", "mod", "is_packed"))
    assert max(case.batch * case.heads * case.seq**2 for case in cases if case.bias_bytes) <= 2**28


def test_drawn_calls_compile_apart_and_each_beside_the_peers_that_share_its_reference():
    points = cliffs._points(cliffs._parser().parse_args(["training", "--count=100"]), ["cudnn", "fa2"], "cuda")
    groups = {(point.case, estimates.group(point)) for point in points if point.suite == "training.Gpu"}
    assert len(groups) == len({group for _, group in groups}) == 100


def test_the_worst_calls_and_those_far_from_the_limit_are_printed_as_shapes(card, capsys):
    names = draws.shapes("serving", 0, 4, "cuda")
    card |= {"fa3": 1.5, "fa2": 2, (names[1], "default"): 6, (names[2], "default"): 3, (names[2], "fa3"): 8}
    card[names[2], "fa2"] = 3
    assert cliffs.main(["--count", "4", "--worst", "2", "--peers", "fa3,fa2"]) == 0
    slowest, far = capsys.readouterr().out.split("Under 50%")
    assert re.findall(r"([\d.]+)x (\w+) .* (\S+)$", slowest, re.MULTILINE) == [
        ("0.250", "fa3", names[1]),
        ("1.000", "fa2", names[2]),
    ]
    assert re.findall(r"(\d+)% of the limit +(\S+)$", far, re.MULTILINE) == [("17", names[1]), ("33", names[2])]
    assert f"on 4 of 4 cases: geometric mean {(0.25 * 1.5**2) ** 0.25:.3f}, worst 0.250 ({names[1]}, fa3)" in far


def test_a_failure_is_not_left_out_of_the_summary(card, capsys):
    card[draws.shapes("training", 0, 1, "cuda")[0], "default"] = Missing("failed", "wrong")
    card["fa4"] = Missing("skipped", "absent")
    assert cliffs.main(["training", "--count", "3"]) == 1
    output = capsys.readouterr().out
    assert "default failed: wrong" in output and "fa4 skipped 3: absent" in output
    assert re.search("training, on 2 of 3 cases: .*; it failed on 1", output)


def test_a_named_peer_that_never_ran_fails_the_command(card, capsys):
    card["fa3"] = Missing("skipped", "absent")
    assert [cliffs.main(["--count=2", *peers]) for peers in ([], ["--peers=fa3"])] == [0, 1]
    assert "No peer ran" in capsys.readouterr().out


def test_bench_prints_the_standing_of_each_pass(card, capsys):
    card |= {"cudnn": 2, "fa2": 4, ("h2-s64", "fa2"): 0.5, "triton": 0.1}
    assert bench.main(["h2-s64", "h2-s32", "--variants=default,triton,cudnn,fa2", "--passes=fwd,bwd"]) == 0
    assert capsys.readouterr().out.count("2 of 2 cases: geometric mean 1.000, worst 0.500 (h2-s64, fa2)") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--count=0"], "from 1 to"), (["--peers=fa5"], "there is no peer 'fa5'"), (["decode"], "invalid choice")],
)
def test_a_mistake_is_named_before_the_machine_is_asked(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(cliffs, "interpreter", lambda: pytest.fail("this loads torch"))
    with pytest.raises(SystemExit, match="2"):
        cliffs.main(arguments)
    assert message in capsys.readouterr().err
