"""Which variant runs what. Other tests skip whatever `explain` refuses, so lost support has to fail here."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.nn.attention.flex_attention import BlockMask

import attnkern
from attnkern import dispatch
from attnkern.api.attention import problem_of
from tests.support.cases import EVERY_OPTION, QUICK_VARIANTS, Case, attend_and_check
from tests.support.formats import E4M3, E5M2
from tests.support.machine import DEVICE, INTERPRETED, ON_GPU
from tests.support.mods import Bias, Extent, documents, learned
from tests.support.serving import Cached, attend, for_explain
from tests.support.settings import preferred
from tests.support.training import PACKING

HOPPER = {"hopper"}
TRITON = {"triton", "triton_tma", "triton_persistent", "triton_persistent_tma"}
SPLIT_KV = {"split_kv"}
FLEX = {"flex_eager", "flex_inductor"}
TORCH = {"torch"}
EVERY_VARIANT = HOPPER | TRITON | SPLIT_KV | FLEX | TORCH

# What runs on sm_90. No option and no layout may narrow it.
ON_SM90 = {
    Case(dtype=torch.bfloat16): EVERY_VARIANT,
    Case(dtype=torch.float16): EVERY_VARIANT,
    Case(dtype=torch.float32): EVERY_VARIANT - HOPPER,
    Case(dtype=torch.float64): TORCH,
    Case(causal=True, scale=0.0): EVERY_VARIANT,
    Case(1, 7, scale=-1.0): EVERY_VARIANT,
    Case(batch=2, heads=6, kv_heads=2, **EVERY_OPTION): EVERY_VARIANT,
    Case(5, 0): EVERY_VARIANT,
    Case(dim=1): EVERY_VARIANT,
    Case(dim=31, dim_v=59): EVERY_VARIANT,
    Case(dim=192, dim_v=128): EVERY_VARIANT,
    Case(dim=256, **EVERY_OPTION): EVERY_VARIANT,
    Case(dim=256, dtype=torch.float32): EVERY_VARIANT - HOPPER,
    Case(dim=257): EVERY_VARIANT - {"flex_inductor"},
    Case(dim_v=512): EVERY_VARIANT - {"flex_inductor"},
    Case(dim=576, dim_v=512): EVERY_VARIANT - {"flex_inductor"},
    Case(dim=577, dim_v=64): TORCH | {"flex_eager"},
    Case(dim_v=513): TORCH | {"flex_eager"},
}
EACH_CASE = pytest.mark.parametrize("case", ON_SM90, ids=str)
INTERPRETER_WORKS = Version(version("triton")) >= Version("3.7") or Version(version("numpy")) < Version("2.4")
INDUCTOR_BUILDS_FOR_THIS_CPU = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and shutil.which(
    os.environ.get("CXX", "g++")
)


def _able(case, device):
    q, k, v, options = case.inputs(device)
    able = _without_reasons(attnkern.explain(q, k, v, **options))
    strided = (torch.stack([tensor, tensor], 4)[..., 1] for tensor in (q, k, v))
    assert _without_reasons(attnkern.explain(*strided, **options)) == able
    return able


def _expected_on_a_cpu(case, interpreted):
    expected = ON_SM90[case] - HOPPER - {"flex_inductor"} - (set() if interpreted else TRITON | SPLIT_KV)
    # Inductor's CPU kernel takes any head dim, but has no lse to merge the sinks with.
    if INDUCTOR_BUILDS_FOR_THIS_CPU and "flex_eager" in expected and not case.sinks:
        expected.add("flex_inductor")
    return expected


def _without_reasons(explanation):
    return {name for name, reasons in explanation.items() if not reasons}


def test_names():
    assert sorted(attnkern.variants()) == sorted(EVERY_VARIANT | {"ampere"})


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs an sm_90 GPU")
@EACH_CASE
def test_support_on_sm90(case):
    assert _able(case, "cuda") == ON_SM90[case]


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@EACH_CASE
def test_support_in_the_interpreter(case):
    assert _able(case, "cpu") == _expected_on_a_cpu(case, INTERPRETER_WORKS)


def test_support_on_a_cpu_without_the_interpreter(without_interpreter):
    for case in ON_SM90:
        assert without_interpreter(_able, case, "cpu") == _expected_on_a_cpu(case, interpreted=False), case


def test_package_works_where_triton_is_not_installed():
    script = (
        "import sys; sys.modules['triton'] = None; import attnkern, torch; q = torch.ones(1, 2, 1, 8);"
        "print(attnkern.attention(q, q, q).sum().item(), attnkern.explain(q, q, q)['triton'])"
    )
    root = Path(attnkern.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120)
    assert result.stdout == "16.0 ('Triton is not installed',)\n", result.stderr


@pytest.fixture
def launches(monkeypatch):
    """The names of the variants whose forward pass is called."""
    names = []

    def watched(problem, backend, is_named):
        names.append(backend.name)
        return run(problem, backend, is_named=is_named)

    run = dispatch.attend
    monkeypatch.setattr(dispatch, "attend", watched)
    return names


@pytest.mark.parametrize("variant", QUICK_VARIANTS)
@pytest.mark.parametrize("case", [Case(9, 9), Case(9, 9, dtype=torch.float64), Case(9, 9, dim=577)], ids=str)
def test_named_variant_runs_or_says_why_not(variant, case, launches):
    q, k, v, _ = case.inputs()
    reasons = attnkern.explain(q, k, v)[variant]
    if not reasons:
        attnkern.attention(q, k, v, variant=variant)
        assert launches == [variant]
        return
    with pytest.raises(attnkern.Unsupported, match=variant) as raised:
        attnkern.attention(q, k, v, variant=variant)
    assert all(reason in str(raised.value) for reason in reasons)
    assert launches == []


def _default(able, leader):
    """On a GPU the leader if it fits, and otherwise the first kernel that does. On a CPU, `torch`."""
    kernels = [name for name in (leader, *attnkern.variants()) if name in able - FLEX]
    return kernels[0] if ON_GPU else "torch"


# `split_kv` leads while a KV head has at most 64 rows of queries in a request, and there is something to split or pack.
LEADS = {
    Case(64, 600): "split_kv",
    Case(65, 600): "hopper",
    Case(49, 49): "hopper",
    Case(1, 49): "split_kv",
    Case(49, 600, batch=32, heads=4): "hopper",
    Case(9, 600, batch=32, heads=4, kv_heads=2): "split_kv",
    Case(49, 49, dim=160): "split_kv",
    Case(16, 9, heads=4, kv_heads=1): "split_kv",
    Case(17, 9, heads=4, kv_heads=1): "hopper",
    Case(16, 9, dtype=torch.float32): "split_kv",
    Case(17, 9, dtype=torch.float32): "triton_tma",
    Case(17, 9, dim=512, dtype=torch.float32): "triton_tma",
    Case(65, 9, dtype=torch.float32): "hopper",
    Case(1, 9, dim=512): "hopper",
    Case(9, 600, dtype=torch.float64): "split_kv",
}
LEADS_ON_A_CACHE = {
    Cached(1, (9, 20)): True,
    Cached(33, (40,)): False,
    Cached((32, 1, 32), (40, 1, 32), dim=256): True,
    Cached((32, 1, 32), (40, 1, 32), dim=128): False,
    Cached((8, 1), (40, 1)): True,
    Cached((9, 1), (40, 1)): False,
    Cached((33, 1), (40, 1)): False,
}


@pytest.mark.parametrize("case", LEADS, ids=str)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_default_variant(case, needs_gradient, launches):
    q, k, v, _ = case.inputs()
    attnkern.attention(q.requires_grad_(needs_gradient), k, v)
    assert launches == [_default(_able(case, DEVICE) - (SPLIT_KV if needs_gradient else set()), LEADS[case])]
    assert preferred(problem_of(q, k, v)) == LEADS[case]


@pytest.mark.parametrize("case", LEADS_ON_A_CACHE, ids=str)
def test_default_variant_on_a_cache(case, launches):
    call = case.call()
    attend(None, call)
    *tensors, options = for_explain(call)
    leader = "split_kv" if LEADS_ON_A_CACHE[case] else "hopper"
    assert launches == [_default(_without_reasons(attnkern.explain(*tensors, **options)), leader)]
    assert preferred(problem_of(*tensors, **options)) == leader


@pytest.mark.parametrize(("batch", "expected"), [(1, "split_kv"), (32, "hopper")])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_large_decode_with_a_dense_mask_is_not_split(batch, expected, dtype, launches):
    q, k, v, _ = Case(1, 70, batch=batch, heads=4, kv_heads=2).inputs()
    bias = (torch.arange(70, device=DEVICE) % 3).to(dtype).expand(batch, 1, 1, 70)
    attend_and_check(None, q, k, v, bias=bias)
    assert launches == [expected if ON_GPU else "torch"]
    assert preferred(problem_of(q, k, v, bias=bias)) == expected


def test_that_choice_does_not_bound_an_exported_number_of_heads(monkeypatch):
    class Decode(torch.nn.Module):
        def forward(self, q, k, v, bias):
            return attnkern.attention(q, k, v, bias=bias)

    monkeypatch.setattr("attnkern.dispatch.backends.KERNEL_DEVICE", DEVICE)
    inputs = (*Case(1, 9, batch=64, heads=4, kv_heads=1).inputs()[:3], torch.zeros(64, 1, 1, 9, device=DEVICE))
    heads = torch.export.Dim("heads", min=2, max=8)
    exported = torch.export.export(Decode(), inputs, dynamic_shapes=({2: heads}, None, None, None))
    assert [(each.lower, each.upper) for each in exported.range_constraints.values()] == [(2, 8)]


def test_explain_answers_for_every_variant_in_order():
    q, k, v, _ = Case(dtype=torch.float64, dim=600).inputs()
    explanation = attnkern.explain(q, k, v, variant="torch")
    assert tuple(explanation) == attnkern.variants()
    assert explanation["torch"] == ()
    # Every reason, so that mending one does not just reveal the next.
    assert any("float64" in reason for reason in explanation["triton"])
    assert any("600" in reason for reason in explanation["triton"])


def test_unsupported_is_no_error_that_callers_already_catch():
    assert not issubclass(attnkern.Unsupported, NotImplementedError | ValueError | TypeError)


def _packed(q, k, v, options):
    """Each entry of the batch as a sequence."""
    offsets = [torch.arange(len(q) + 1, device=q.device) * tensor.shape[1] for tensor in (q, k)]
    packing = dict(zip(PACKING, (*offsets, q.shape[1], k.shape[1]), strict=True))
    return *(tensor.flatten(0, 1) for tensor in (q, k, v)), options | packing


def _with_gradients(q, k, v, options):
    if "sinks" in options:
        options["sinks"].requires_grad_()
    return *(tensor.detach().requires_grad_() for tensor in (q, k, v)), options


def _with(**changes):
    return lambda q, k, v, options: (q, k, v, options | changes)


def _cached(q, k, v, options):
    return q, k, v, options | {"cache_seqlens": torch.zeros(len(q), dtype=torch.int32, device=q.device)}


def _paged(q, k, v, options):
    """Each token as a page."""
    table = torch.arange(k.shape[0] * k.shape[1], device=q.device).view(k.shape[:2])
    return q, k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], options | {"page_table": table}


def _with_packed_queries(q, k, v, options):
    return q.flatten(0, 1), k, v, options | {"cu_seqlens_q": torch.arange(len(q) + 1, device=q.device) * q.shape[1]}


def _with_fp8_keys(dtype):
    return lambda q, k, v, options: (q, k.to(dtype), v.to(dtype), options | {"k_descale": 0.5, "v_descale": 2.0})


def _with_fp8_queries(q, k, v, options):
    """Only 16 bits give way, since other dtypes narrow support of their own."""
    return (q.to(k.dtype), k, v, options | {"q_descale": 0.5}) if q.itemsize == 2 else (q, k, v, options)


def _with_mods(*recipes):
    def change(q, k, v, options):
        extent = Extent(len(q), q.shape[2], q.shape[1], k.shape[1], q.device, torch.Generator())
        for recipe in recipes:
            mods = recipe(extent)
            options = options | mods.options
            for tensor in mods.tensors.values():
                tensor.requires_grad_(False)
        return q, k, v, options

    return change


def _with_block_mask(q, k, v, options):
    blocks = torch.zeros(1, 1, -(-q.shape[1] // 128), max(1, -(-k.shape[1] // 128)), dtype=torch.int32, device=q.device)
    block_mask = BlockMask.from_kv_blocks(blocks[..., 0], blocks, seq_lengths=(q.shape[1], k.shape[1]))
    return q, k, v, options | {"block_mask": block_mask}


def _with_learned_bias(q, k, v, options):
    return q, k, v, options | {"bias": torch.zeros(q.shape[2], 1, 1, device=q.device, requires_grad=True)}


# How each feature changes a call, and the variants that lack it.
FEATURES = {
    "packed": (_packed, SPLIT_KV),
    "gradients": (_with_gradients, SPLIT_KV | (set() if ON_GPU else {"flex_inductor"})),
    "dropout": (_with(dropout_p=0.1), SPLIT_KV | FLEX),
    "deterministic": (_with(deterministic=True), set()),
    "cached": (_cached, FLEX),
    "paged": (_paged, set()),
    "packed_queries": (_with_packed_queries, set()),
    "e4m3_keys": (_with_fp8_keys(E4M3), set()),
    "e5m2_keys": (_with_fp8_keys(E5M2), set()),
    "fp8_queries": (_with_fp8_queries, set()),
    "fp32_out": (_with(out_dtype=torch.float32), set()),
    "fp8_out": (_with(out_dtype=E4M3), set()),
    "mods": (_with_mods(documents, learned, Bias("b11k")), set()),
    "boolean_bias": (_with_mods(Bias("qk", torch.bool)), set()),
    "block_mask": (_with_block_mask, set()),
    "learned_bias": (_with_learned_bias, SPLIT_KV | (set() if ON_GPU else {"flex_inductor"})),
}
COMBINATIONS = [
    *("packed", "gradients", "dropout", "deterministic", "cached", "e4m3_keys", "fp8_out"),
    "packed gradients deterministic",
    "packed gradients deterministic dropout",
    "e5m2_keys fp8_queries fp32_out",
    "packed e4m3_keys fp8_queries",
    "cached paged deterministic",
    "cached paged packed_queries e4m3_keys fp8_queries fp8_out",
    *("mods", "boolean_bias", "block_mask", "learned_bias"),
    "mods packed gradients deterministic dropout",
    "mods cached paged packed_queries e4m3_keys fp8_queries",
]


@pytest.mark.parametrize("features", COMBINATIONS)
def test_features_narrow_support_only_where_pinned(features):
    for case in ON_SM90:
        arguments, expected = case.inputs(), _able(case, DEVICE)
        for change, lacking in map(FEATURES.get, features.split()):
            arguments, expected = change(*arguments), expected - lacking
        explanation = attnkern.explain(*arguments[:3], **arguments[3])
        assert _without_reasons(explanation) == expected, (case, explanation)


def test_slopes_that_need_a_gradient_are_refused_on_a_cache():
    call = Cached(1, (9,), alibi="heads").call()
    call["alibi_slopes"].requires_grad_()
    with pytest.raises(attnkern.Unsupported, match="attention to a cache has no gradient"):
        attend(None, call)


@pytest.mark.parametrize("variant", QUICK_VARIANTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_input_that_needs_a_gradient_runs_where_none_is_recorded(variant, mode):
    *tensors, _ = Case(9, 9).inputs()
    without_gradients = attnkern.explain(*tensors)
    q, k, v = (tensor.requires_grad_() for tensor in tensors)
    with mode():
        assert attnkern.explain(q, k, v) == without_gradients
        out, lse = attend_and_check(variant, q, k, v)
    assert not out.requires_grad
    assert not lse.requires_grad


NEW_FOLDER = """
from functools import partial
from attnkern.triton import portable
plan_forward = partial(portable.plan_forward, use_tma=False, persistent=False)
"""
USE_OF_THE_NEW_BACKEND = f"""
import torch, attnkern
from benchmarks.harness.oracles import oracle
q = torch.randn(1, 40, 2, 16, dtype=torch.float16, device="{DEVICE}")
oracle.check(attnkern.attention(q, q, q, causal=True, variant="blackwell"), None, q, q, q, causal=True)
assert torch.ops.attnkern.blackwell_forward
print(attnkern.explain(q.requires_grad_(), q, q))
"""


def test_a_new_kernel_needs_one_folder_and_the_row_that_the_docs_show(tmp_path):
    root = Path(attnkern.__file__).parents[1]
    package = shutil.copytree(root / "attnkern", tmp_path / "attnkern")
    (package / "triton/blackwell").mkdir()
    (package / "triton/blackwell/__init__.py").write_text(NEW_FOLDER)
    row = (root / "docs/architecture.md").read_text().split("```python")[1].split("```")[0]
    table, last = package / "dispatch/backends.py", 'ReferenceBackend("torch"'
    table.write_text(table.read_text().replace(last, f"{row.replace('(10, 0), (10, 3)', '(8, 0)')}, {last}"))
    command, environment = [sys.executable, "-c", USE_OF_THE_NEW_BACKEND], os.environ | {"PYTHONPATH": str(root)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert any("blackwell" in line and "no backward pass" in line for line in output.splitlines())
