"""A user's own shapes, and the work that any case is credited with."""

import contextlib
import json
import random
import re
from dataclasses import replace

import pytest
import torch

from benchmarks import decode, forward, limits
from benchmarks import limits as limit_calls
from benchmarks.harness import measure
from benchmarks.harness.cases import CASES, Pass, case_named, grammar
from benchmarks.harness.cases import limits as limit_cases
from benchmarks.harness.cases.dtypes import E4M3
from benchmarks.harness.cases.limits import Matmul, Stream
from benchmarks.harness.inputs import make_inputs, make_output_gradient
from benchmarks.harness.oracles import oracle
from benchmarks.harness.passes import make_call
from benchmarks.harness.sets import GRIDS, suite_for
from tracking.analysis import rates
from tracking.runner import estimates
from tracking.runner.points import Point

pytestmark = pytest.mark.usefixtures("afresh")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("b8-h16-s4096-causal", "headline-4096"),
        ("full-d=64-s=128-k=128-h=48-b=4-bf16", "flash-full-128"),
        ("b8-h32-kv8-s1024-d128-causal-deterministic", "deterministic-gqa-1024"),
        ("b4-h16-s1024-d192-v128-causal", "dim192v128-1024"),
        ("b8-h16-s4096-causal-window1024", "window-4096"),
        ("b8-h16-s4096-causal-softcap20", "softcap-4096"),
        ("b8-h16-s4096-causal-alibi", "alibi-4096"),
        ("b2-h16-s1024-causal-sinks", "bf16-dim128-sinks"),
        ("b256-h8-s1129-d64-causal-cv0.5", "packed-cv0.5"),
        ("b8-h32-kv8-s1024-k2048-e4m3-out=fp32", "e4m3-to-fp32-full-32on8x128-1024on2048"),
        ("b8-h16-s4096-causal-dropout0.125", "dropout-4096"),
        ("h8-kv2-1on530-64on64-1on123-1on34-causal-page16", "small-page16-mixed"),
        ("b8-h16-s512-mod=prefix_lm", "mod-prefix_lm-512"),
        ("b16-h32-kv8-k4096-decode-causal-page16", "page16-decode-32on8-b16-4096"),
        ("b16-h5-kv1-s4-k1024-cache=e4m3", "fp8kv-decode4-5on1-b16-1024"),
        ("b16-h32-kv8-s512-k1664-causal-write", "write-append-32on8-b16"),
        ("h128-kv1-d576-v512-mla-decode-k1088-causal-fp16", "fp16-decode-mla128-b1-1088"),
    ],
)
def test_a_shape_can_say_what_a_named_case_says(words, name):
    assert case_named(words) == replace(CASES[name], with_baseline=False)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("headline-409", "there is no case 'headline-409'; did you mean headline-4096"),
        ("", "there is no case ''. A shape of your own reads like"),
        ("b8-s64", "lacks the number of heads"),
        ("h8", "lacks the number of queries"),
        ("h8-decode", "lacks the number of keys"),
        ("h8-s64-casual", "'casual' is not a word"),
        ("h8-s\x1b[2J", r"'s\x1b[2J' is not a word"),
        ("h8-s0", "s takes a whole number from 1 up"),
        ("h8-s1.5", "s takes a whole number"),
        ("h8-s" + "9" * 5000, "at most nine digits"),
        ("b99999999-h8-s64", "the batch is over 65536"),
        ("h8-s64-softcap0", "softcap takes a number above 0"),
        ("h8-s64-out=int8", "out takes one of bf16"),
        ("h8-s64-causal-full", "'full' says again"),
        ("h8-kv3-s64", "not a multiple of the KV heads"),
        ("b2-h8-s64-cv3", "cannot reach a coefficient of variation of 3 in a batch of 2"),
        ("b200-h8-s1-cv3", "too short to vary"),
        ("h8-s64-causal-mod=rel", "a mod is not measured with causal"),
        ("h8-s64-page16-alibi", "a cache is not measured with alibi"),
        ("h8-s6to2-k64-cache", "N is over M"),
        ("h8-s1to4", "words for a cache"),
        ("h8-9on8-page16", "fewer keys than queries"),
        ("h8-0x1on8-page16", "'0x1on8' is not a word"),
        ("h8-999999999x1on8-page16", "the batch is over 65536"),
        ("h8-b2-1on8-page16", "lacks the number of queries"),
        ("h8-s4-1on8", "QonK replaces"),
        ("h8-s64-dropout1", "below 1"),
        ("h8-s64-bias-causal", "bias is not measured with causal"),
        ("h8-s64-bias-pad=bool", "bias is not measured with pad"),
        ("b4-h8-s64-pad=float-cv0.5", "pad is not measured with cv"),
        ("h8-s64-pad=int", "one of float, bool"),
        ("h8-s64-bias-e4m3", "not measured with fp8"),
        ("h8-k64-decode-bias", "a cache is not measured with bias"),
        ("h8-s64-k9-dropout0.5", "only on a dense batch"),
        ("h8-s64-k32-cache", "fewer keys than queries"),
        ("h8-s64-cache=fp16", "a cache has the dtype of q"),
        ("h8-s64-mla-v512", "v cannot be wider than k"),
        ("h8-s64-cache-qv", "qv takes mla"),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_a_bad_name_says_what_is_wrong(name, reason):
    with pytest.raises(ValueError, match=re.escape(reason)):
        case_named(name)


def test_no_named_case_reads_as_a_shape():
    assert not any(map(grammar.is_meant_as_a_shape, CASES))


def random_shapes(count, options):
    """The names that parse. Any other must raise ValueError."""
    generator, found = random.Random(0), []
    while len(found) < count:
        sizes = [f"b{generator.randint(1, 4)}", f"s{generator.randint(1, 12)}", "h4", "d8"]
        name = "-".join(sizes + generator.sample(options, generator.randint(0, 5)))
        with contextlib.suppress(ValueError):
            case_named(name)
            found.append(name)
    return found


SIZES = ["kv2", "k1", "k7", "k20", "v4", "causal", "window0", "window3", "cv0.5", "fp32", "e4m3", "out=fp32"]
OTHERS = ["alibi", "sinks", "softcap2", "deterministic", "mod=document", "mod=alibi", "fp16", "out=fp16"]
ON_A_CACHE = ["cache", "page4", "write", "mla", "cache=e5m2", "packed", "2x3on9"]


def test_flops_and_bytes_agree_with_brute_force():
    for name in random_shapes(150, SIZES):
        case = case_named(name)
        q, k, v, options = inputs = make_inputs(case, "cpu")
        pairs = keys_seen = 0
        for queries, keys in zip(case.lengths, case.key_lengths, strict=True):
            ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
            seen = ~oracle.hidden_keys(ahead, options.get("causal", False), options.get("window"))
            pairs, keys_seen = pairs + int(seen.sum()), keys_seen + int(seen.any(0).sum())
        out = make_call("torch", inputs, Pass.FORWARD)()
        bytes_moved = q.nbytes + out.nbytes + (k.nbytes + v.nbytes) * keys_seen // k.shape[:-2].numel()
        assert rates.counts("forward.Cpu", name) == (2 * 4 * pairs * (8 + case.dim_v), bytes_moved), name


def test_the_backward_pass_reads_five_tensors_and_writes_three():
    name = "b2-h4-kv2-s5-k9-d8-v4-causal"
    inputs = make_inputs(case_named(name), "cpu")
    tensors = [*inputs[:3], make_call("torch", inputs, Pass.FORWARD)(), make_output_gradient(inputs)]
    tensors += make_call("torch", inputs, Pass.BACKWARD)()
    ahead, back, both = (rates.counts(f"{module}.Cpu", name) for module in ("forward", "backward", "training"))
    assert back == (2.5 * ahead.flops, sum(tensor.nbytes for tensor in tensors))
    assert both == (ahead.flops + back.flops, ahead.bytes_moved + back.bytes_moved)


def test_any_shape_is_checked_in_each_pass_that_has_a_suite():
    for name in random_shapes(60, SIZES + OTHERS + ON_A_CACHE):
        for pass_ in (Pass.FORWARD, Pass.BACKWARD):
            try:
                suite = suite_for(name, pass_, "cpu")
            except ValueError:
                assert pass_ is Pass.BACKWARD
                continue
            assert GRIDS[suite].pass_ is pass_
            measure.checked(case_named(name), "default", "cpu", pass_)
            point = Point(suite, 0, name, "default", (), 1.0)
            assert estimates.group(point) and estimates.gpu_bytes(point) > 0
            assert json.loads(json.dumps(rates.params(suite, name)))["heads"] == 4


def test_a_suite_times_a_shape_and_a_variant_that_are_not_on_its_axes():
    assert suite_for("h2-k40-d16-decode", Pass.FORWARD, "cpu") == "decode.Cpu"
    assert len(decode.Cpu().track_seconds("h2-k40-d16-decode", "torch")["samples"]) == 10
    assert len(forward.Cpu().track_ratio("h2-s9-k40-d16-causal", "default")["samples"]) == 10


@pytest.mark.parametrize(
    ("name", "pass_", "reason"),
    [
        ("small-decode", Pass.BACKWARD, "a cache has no gradients"),
        ("fp8-headline-4096", Pass.BOTH, "fp8 has no gradients"),
        ("h2-s8-out=fp32", Pass.BACKWARD, "only forward"),
        ("h2-s8-dropout0.5-e4m3", Pass.FORWARD, "only without fp8"),
    ],
)
def test_a_pass_that_a_case_lacks_is_refused(name, pass_, reason):
    with pytest.raises(ValueError, match=reason):
        suite_for(name, pass_, "cuda")


def test_every_case_has_parameters_of_its_own_and_limits_in_its_unit():
    for suite, grid in GRIDS.items():
        assert len({json.dumps(rates.params(suite, case)) for case in grid.cases}) == len(grid.cases), suite
        for case in grid.cases:
            units = {rates.work(rates.LIMIT_SUITES[grid.device], name).unit for name in rates.limit_cases(suite, case)}
            assert units == {rates.work(suite, case).unit}


def test_only_fp8_queries_are_held_to_the_fp8_limit():
    assert rates.limit_cases("dtypes.Fp8Gpu", "fp8-headline-4096") == ("matmul-e4m3",)
    assert rates.limit_cases("append.Gpu", "h32-s4096-cache=e4m3") == ("matmul-bf16",)
    assert rates.limit_cases("paged.Gpu", "page16-fp8-uneven-32on8") == ("copy", "read")


@pytest.mark.parametrize(
    ("suite", "case"), [("later.Gpu", "headline-4096"), ("forward.Gpu", "later"), ("limits.Cpu", "x")]
)
def test_what_newer_suites_stored_has_no_rate(suite, case):
    assert [read(suite, case) for read in (rates.work, rates.counts, rates.params)] == [None] * 3
    assert rates.limit_cases(suite, case) == ()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", E4M3])
def test_a_limit_multiplies_what_it_is_credited_with(dtype):
    limit = Matmul(96, dtype)
    product = limit_calls.make_call(limit, "cpu")()
    assert limit.flops == 2 * 96 * product.numel()
    assert limit.bytes_moved == product.nbytes + 2 * 96 * 96 * getattr(torch, dtype).itemsize
    # Sums of 96 products of normal values.
    assert float(product.float().var()) == pytest.approx(96, rel=0.1)


def test_a_limit_moves_what_it_is_credited_with(monkeypatch):
    copy, read = (limit_calls.make_call(Stream(4096, writes), "cpu") for writes in (True, False))
    assert 2 * copy().nbytes == read.__self__.nbytes == 4096
    monkeypatch.setitem(limit_cases.LIMITS["cpu"], "copy", Stream(4096, writes=True))
    assert len(limits.Cpu().track_seconds("copy", "torch")["samples"]) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("case", limits.Gpu.grid.cases)
def test_the_limits_run_on_a_gpu(case):
    assert min(limits.Gpu().track_seconds(case, "torch")["samples"]) > 0
