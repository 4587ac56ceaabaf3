"""`return_max_scores`: each row's largest logit among the keys that it sees."""

import math
from dataclasses import replace

import pytest
import torch

import attnkern
from benchmarks.harness.oracles.oracle import hidden_keys
from tests.support import grading
from tests.support.cases import EVERY_OPTION, Case, assert_identical, each_variant, require
from tests.support.formats import E4M3, PREFILLING, SERVING, SPLITTING, TWO_GROUPS, Mixed, through_bits
from tests.support.machine import DEVICE, HALF, ON_GPU
from tests.support.replays import TUNED, only_replays, until_recorded
from tests.support.serving import Cached, require_call
from tests.support.training import Packed, Result, Step, backward, each_of

VARIANTS = (PREFILLING[0], *SPLITTING)
SMALL = Case(70 if ON_GPU else 5, 90 if ON_GPU else 7, batch=2, dim=64 if ON_GPU else 16, causal=True)


def _expected(q, k, options, index=slice(None), change=lambda logits: logits):
    """In float64. `index` picks the rows of the options that have one for each sequence."""
    q, k = (x.double() for x in (q, k))
    q = q * _by_head(options.get("q_descale"), index, q)
    k = (k * _by_head(options.get("k_descale"), index, k)).repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * (options["scale"] or q.shape[3] ** -0.5)
    ahead = torch.arange(-k.shape[1], 0, device=DEVICE) - torch.arange(-q.shape[1], 0, device=DEVICE)[:, None]
    if cap := options["softcap"]:
        logits = cap * (logits / cap).tanh()
    if (slopes := options.get("alibi_slopes")) is not None:
        logits = logits - slopes[index, :, None, None] * ahead.abs()
    logits = change(logits).masked_fill(hidden_keys(ahead, options["causal"], options["window"]), -math.inf)
    return torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(3)


def _by_head(descale, index, x):
    if descale is None:
        return 1
    return descale[index].repeat_interleave(x.shape[2] // descale.shape[1], 1)[:, None, :, None]


def _assert_near(found, expected, q, options):
    """The products are summed in float32, but fp8 MMAs keep about 13 bits and the fast tanh 11."""
    assert found.dtype == torch.float32 and found.is_contiguous() and not found.requires_grad
    rough = (options["softcap"] or 0) * 2**-10 + (q.itemsize == 1) * 2**-7
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5 + rough, equal_nan=True)


@each_of(
    ([replace(SMALL, seq_q=150, seq_k=140)], SERVING),
    ([Case(40, 200, batch=2, **TWO_GROUPS, **EVERY_OPTION), replace(SMALL, seq_k=0)], VARIANTS),
    ([Mixed(20, 150, batch=2, dtype=E4M3, **TWO_GROUPS), replace(SMALL, scale=-0.2)], VARIANTS),
    # Long rows take three consumers, and few queries on many keys take Stream-K.
    ([Case(4100, 4100, interpreter=False), Case(200, 9000, interpreter=False)], ("hopper",)),
    ([Mixed(300, 1500, dim=128, dtype=E4M3, interpreter=False)], ("hopper",)),
)
def test_a_batch(variant, case):
    q, k, v, options = case.inputs()
    require(variant, q, k, v, **options)
    out, found = attnkern.attention(q, k, v, return_max_scores=True, variant=variant, **options)
    _assert_near(found, _expected(q, k, options), q, options)
    assert_identical(out, attnkern.attention(q, k, v, variant=variant, **options))


@each_variant([SMALL], VARIANTS)
def test_huge_logits_and_rows_that_are_not_finite(variant, case):
    q, k, v, options = case.inputs()
    require(variant, q, k, v, **options)
    q, k = 300 * q, 300 * k.abs()
    q[0, 0, 0, 0], q[0, 1, 0, 0], q[0, 2, 0, 0] = math.nan, math.inf, -math.inf
    _, found = attnkern.attention(q, k, v, return_max_scores=True, variant=variant, **options)
    torch.testing.assert_close(found.double(), _expected(q, k, options), rtol=1e-5, atol=0.5, equal_nan=True)


@each_variant([SMALL], VARIANTS)
def test_mods_count(variant, case):
    q, k, v, options = case.inputs()
    require(variant, q, k, v, **options)
    bias = torch.linspace(-3, 3, case.seq_k, device=DEVICE)
    mods = {"bias": bias, "score_mod": lambda s, b, h, i, j: s / 4 - h, "mask_mod": lambda b, h, i, j: i != 1}

    def change(logits):
        logits = (logits + bias) / 4 - torch.arange(case.heads, device=DEVICE)[:, None, None]
        return logits.index_fill(2, torch.tensor([1], device=DEVICE), -math.inf)

    _, found = attnkern.attention(q, k, v, return_max_scores=True, variant=variant, **mods, **options)
    _assert_near(found, _expected(q, k, options, change=change), q, options)


@each_variant([Step(SMALL.seq_q, SMALL.seq_k, dim=SMALL.dim, sinks=True, d_lse=True, dropout_p=0.25)], PREFILLING)
def test_the_gradients_stay_and_it_may_be_changed_in_place(variant, case):
    call = case.call().with_leaves()
    require(variant, *call[:3], **call.options)
    torch.manual_seed(call.seed)
    out, lse, found = attnkern.attention(
        *call[:3], return_lse=True, return_max_scores=True, variant=variant, **call.options
    )
    _assert_near(found, _expected(call.q, call.k, call.options).detach(), call.q, call.options)
    found.zero_()
    grading.check(backward(Result(out, lse), call), call)


@each_variant([Packed((3, 0, 70, 4), (9, 2, 66, 0), outside=(1, 2), dim=SMALL.dim, causal=True)], PREFILLING)
def test_packed_sequences(variant, case):
    call = case.call()
    _, found = attnkern.varlen_attention(*call[:3], return_max_scores=True, variant=variant, **call.options)
    expected = torch.zeros_like(found, dtype=torch.float64)
    for _, rows, keys in grading.spans(call):
        expected[:, rows] = _expected(call.q[None, rows], call.k[None, keys], call.options)[0]
    _assert_near(found, expected, call.q, call.options)


@each_variant(
    [
        Cached(2, (300, 1), append=False, num_splits=3, sinks=True, causal=True, kv_dtype=E4M3, **TWO_GROUPS),
        Cached((1, 70), (2100 if ON_GPU else 200, 80), append=True, causal=True),
        Cached((1, 70), (2100 if ON_GPU else 200, 80), deterministic=True),
    ],
    VARIANTS,
)
def test_a_cache(variant, case):
    call = case.call()
    require_call(variant, call)
    _, found = attnkern.kvcache_attention(**call, return_max_scores=True, variant=variant)
    queries = call["q"].split(case.seq_q) if case.is_packed else call["q"]
    expected = []
    for index, (q, length) in enumerate(zip(queries, case.seq_k, strict=True)):
        k = through_bits(lambda pool, index=index: pool[call["page_table"][index]], call["k_cache"]).flatten(0, 1)
        expected.append(_expected(q[None], k[None, :length], call, slice(index, index + 1)))
    _assert_near(found, torch.cat(expected, 2)[0] if case.is_packed else torch.cat(expected), q, call)


@pytest.mark.usefixtures("replays_on_this_device")
@each_variant([Cached(1, (20, 40))], VARIANTS)
def test_an_invalid_request_gives_nan(variant, case):
    call = case.call()
    require_call(variant, call)
    call["cache_seqlens"][0] = case.slots + 1
    _, found = attnkern.kvcache_attention(**call, return_max_scores=True, variant=variant)
    assert found[0].isnan().all() and found[1].isfinite().all()


@pytest.mark.usefixtures("replays_on_this_device")
@pytest.mark.parametrize("kind", ["plain", "out", "gradients"])
def test_a_replay(kind):
    def attend(q):
        q, out = q.detach().requires_grad_(kind == "gradients"), torch.empty_like(q) if kind == "out" else None
        return attnkern.attention(q, k, v, out=out, return_max_scores=True, variant=TUNED, **options)[1]

    q, k, v, options = SMALL.inputs()
    until_recorded(lambda: attend(q))
    with only_replays():
        _assert_near(attend(-q), _expected(-q, k, options), q, options)


def _sees_all(b, h, q_idx, kv_idx):
    return kv_idx >= 0


@pytest.mark.parametrize("kind", ["plain", "out", "gradients"])
@pytest.mark.parametrize(("variant", "mask_mod"), [(TUNED, None), ("torch", None), ("torch", _sees_all)])
def test_a_compiled_call(variant, mask_mod, kind):
    def attend(q, k, v, out):
        results = attnkern.attention(
            q, k, v, out=out, mask_mod=mask_mod, return_max_scores=True, variant=variant, **options
        )
        return results[0], results[1] * 2

    torch._dynamo.reset_code(attend.__code__)
    q, k, v, options = SMALL.inputs()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    out, twice = compiled(q.requires_grad_(kind == "gradients"), k, v, torch.empty_like(q) if kind == "out" else None)
    assert out.requires_grad == q.requires_grad
    _assert_near(twice / 2, _expected(q.detach(), k, options), q, options)


@pytest.mark.parametrize("variant", [TUNED, "torch"])
def test_it_is_mapped_beside_per_sample_gradients(variant):
    def loss(q):
        out, found = attnkern.attention(q, k, v, return_max_scores=True, variant=variant, **options)
        return out.sum(), found

    q, k, v, options = SMALL.inputs()
    _, found = torch.vmap(torch.func.grad(loss, has_aux=True))(torch.stack((q, -q)))
    _assert_near(found, torch.stack([_expected(x, k, options) for x in (q, -q)]), q, options)


def test_flex_refuses_by_name_and_the_flag_is_checked():
    q = torch.zeros(1, 4, 1, 16, dtype=HALF, device=DEVICE)
    for name, reasons in attnkern.explain(q, q, q, return_max_scores=True).items():
        assert ("has no return_max_scores" in reasons) == name.startswith("flex")
    with pytest.raises(TypeError, match="return_max_scores is 1"):
        attnkern.attention(q, q, q, return_max_scores=1)
