"""Packed sequences on the Flex variants: their block lists, their values, and that each keeps to itself."""

import itertools
import math

import pytest
import torch

import attnkern
from attnkern.api import validation
from attnkern.api.validation import validate_packed
from attnkern.flex.backend.blocks import BLOCK, Documents, block_lists_of_ranges
from benchmarks.harness.oracles import gradient_oracle, oracle
from tests.flex.test_backend import DEVICE, compilations, inputs
from tests.flex.test_blocks import listed
from tests.flex.test_gradients import BOTH

# Tokens before the first sequence and after the last, and sequences without queries, keys or either.
OFFSETS = [3, 3, 40, 45, 45, 330, 337], [2, 9, 150, 150, 150, 420, 422]
TOKENS = 350, 440


def on_device(offsets):
    return [torch.tensor(side, dtype=torch.int32, device=DEVICE) for side in offsets]


def sequences(offsets):
    rows, keys = ([slice(*ends) for ends in itertools.pairwise(side)] for side in offsets)
    return list(zip(rows, keys, strict=True))


def tensors(tokens=TOKENS, **keywords):
    """q, k, v, d_out and d_lse."""
    q, k, v = (tensor[0] for tensor in inputs(1, *tokens, **keywords))
    return [q, k, v, torch.randn_like(q), torch.randn(q.shape[1], q.shape[0], device=DEVICE)]


def train(variant, offsets, q, k, v, d_out, d_lse, **options):
    """The output, the lse with its tokens first, and the gradients."""
    wanted = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = attnkern.varlen_attention(
        *wanted, *offsets, len(q), len(k), variant=variant, return_lse=True, causal=True, **options
    )
    wanted += [options["sinks"]] if "sinks" in options else []
    return [out.detach(), lse.detach().T, *torch.autograd.grad((out, lse), wanted, (d_out, d_lse))]


def check(variant, offsets, tokens, **options):
    q, k, v, d_out, d_lse = given = tensors(tokens)
    out, lse, d_q, d_k, d_v, *d_sinks = train(variant, on_device(offsets), *given, **options)
    for index, (rows, keys) in enumerate(sequences(offsets)):
        own = {"causal": True, **options}
        if "alibi_slopes" in options:
            own["alibi_slopes"] = options["alibi_slopes"][index]
        alone = q[None, rows], k[None, keys], v[None, keys]
        with torch.no_grad():
            oracle.check(out[None, rows], lse.T[None, :, rows], *alone, **own)
        gradients = d_q[None, rows], d_k[None, keys], d_v[None, keys]
        gradient_oracle.check(gradients, *alone, d_out[None, rows], d_lse[None, :, rows], **own)
    for tensor, side in [(out, 0), (d_q, 0), (d_k, 1), (d_v, 1)]:
        assert not tensor[: offsets[side][0]].any() and not tensor[offsets[side][-1] :].any()
    sinks = options.get("sinks", lse.new_tensor(-math.inf))
    assert (lse[: offsets[0][0]] == sinks).all() and (lse[offsets[0][-1] :] == sinks).all()
    return d_sinks


def visible_pairs(offsets, tokens, left, right):
    visible = torch.zeros(tokens, dtype=torch.bool)
    for rows, keys in sequences(offsets):
        ahead = torch.arange(keys.start, keys.stop) - keys.stop - torch.arange(rows.start - rows.stop, 0)[:, None]
        visible[rows, keys] = ~oracle.hidden_keys(ahead, False, (left, right))
    return visible


def documents_of(offsets, tokens, window):
    q, k = (torch.empty(length, 1, 1, device=DEVICE) for length in tokens)
    return Documents.of(validate_packed(q, k, k, *on_device(offsets), *tokens, window=window).problem)


@pytest.mark.parametrize(
    ("offsets", "tokens"),
    [(OFFSETS, TOKENS), (([0, 256, 640], [0, 256, 640]), (640, 640)), (([0, 500, 501], [0, 1, 700]), (900, 1000))],
)
def test_ranges_and_lists_match_brute_force(offsets, tokens):
    for window in itertools.product([None, 0, 127, 200], repeat=2):
        pairs, forward = visible_pairs(offsets, tokens, *window), documents_of(offsets, tokens, window).ranges
        for visible, ranges in [(pairs, forward), (pairs.T, forward.transposed())]:
            keys = torch.arange(ranges.seq_k, device=DEVICE)
            assert torch.equal(((ranges.start[:, None] <= keys) & (keys < ranges.stop[:, None])).cpu(), visible)
            lists = block_lists_of_ranges(ranges)
            for row, partial, full in zip(visible.split(BLOCK), listed(*lists[:2]), listed(*lists[2:]), strict=True):
                blocks = list(enumerate(row.split(BLOCK, dim=1)))
                assert full == [index for index, block in blocks if block.all()]
                assert {index for index, block in blocks if block.any()} <= {*partial, *full}
                assert len({*partial, *full}) == len(partial) + len(full)


def test_lists_leave_out_other_sequences_and_padding():
    offsets = list(range(0, 131073, 1024))
    lists = block_lists_of_ranges(documents_of((offsets, offsets), (140000, 140000), (None, 0)).ranges)
    assert (lists.partial_counts.sum(), lists.full_counts.sum()) == (128 * 8, 128 * 28)


@pytest.mark.parametrize("variant", BOTH)
def test_each_sequence_is_as_if_alone_and_offsets_compile_nothing(variant):
    check(variant, OFFSETS, TOKENS)
    before = compilations()
    check(variant, ([0, 257], [0, 130]), (257, 130), window=(20, 0))
    check(variant, ([0, 1, 128, 300], [0, 1, 128, 300]), (300, 300))
    assert variant == "flex_eager" or compilations() == before


@pytest.mark.parametrize("variant", BOTH)
def test_every_option(variant):
    sinks = torch.randn(6, device=DEVICE, requires_grad=True)
    options = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": torch.rand(6, 6, device=DEVICE), "window": (150, 0)}
    (d_sinks,) = check(variant, OFFSETS, TOKENS, sinks=sinks, **options)
    given = tensors()
    out, lse, *_ = train(variant, on_device(OFFSETS), *given, sinks=sinks, **options)
    d_weights = given[4].T.double() - (out.double() * given[3].double()).sum(-1)
    torch.testing.assert_close(d_sinks, ((sinks.double() - lse).exp() * d_weights).sum(0).float(), rtol=1e-4, atol=1e-4)


def test_the_compiled_forward_pass_keeps_garbage_out_and_compiles_once():
    def run(offsets, tokens):
        q, k, v, *_ = tensors(tokens)
        for tensor, side in [(q, 0), (k, 1), (v, 1)]:
            tensor[offsets[side][-1] :] = math.nan
        slopes = torch.rand(len(offsets[0]) - 1, 6, device=DEVICE)
        arguments = q, k, v, *on_device(offsets), *tokens
        out = attnkern.varlen_attention(*arguments, alibi_slopes=slopes, variant="flex_inductor")
        for own, (rows, keys) in zip(slopes, sequences(offsets), strict=True):
            oracle.check(out[None, rows], None, q[None, rows], k[None, keys], v[None, keys], alibi_slopes=own)
        assert not out[offsets[0][-1] :].any()

    if reasons := attnkern.explain(*inputs())["flex_inductor"]:
        pytest.skip(reasons[0])
    run(OFFSETS, TOKENS)
    before = compilations()
    run(([0, 257], [0, 130]), (600, 131))
    assert compilations() == before


def assert_same_outside(results, expected, rows, keys):
    for found, clean, corrupted in zip(results, expected, (rows, rows, rows, keys, keys), strict=True):
        assert torch.equal(found[: corrupted.start], clean[: corrupted.start])
        assert torch.equal(found[corrupted.stop :], clean[corrupted.stop :])


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("variant", BOTH)
def test_garbage_shows_in_its_own_sequence_only(variant, garbage):
    offsets, (rows, keys) = on_device(OFFSETS), sequences(OFFSETS)[1]
    expected = train(variant, offsets, *tensors())
    for which in range(5):
        given = tensors()
        (given[4].T if which == 4 else given[which])[20, 0] = garbage
        results = train(variant, offsets, *given)
        assert_same_outside(results, expected, rows, keys)
        assert not results[2][20].isfinite().all() and not results[3][20].isfinite().all()


@pytest.mark.parametrize("variant", BOTH)
def test_garbage_outside_every_sequence_changes_nothing(variant):
    q, k, v, d_out, d_lse = given = tensors()
    expected = train(variant, on_device(OFFSETS), *given)
    for tensor, side in [(q, 0), (k, 1), (v, 1), (d_out, 0), (d_lse.T, 0)]:
        tensor[: OFFSETS[side][0]], tensor[OFFSETS[side][-1] :] = math.nan, math.inf
    assert all(map(torch.equal, train(variant, on_device(OFFSETS), *given), expected))


@pytest.mark.parametrize("variant", BOTH)
def test_an_invalid_sequence_gives_nan_in_its_own_rows(variant, monkeypatch):
    monkeypatch.setattr(validation, "check_values", lambda problem: None)
    expected = train(variant, on_device(OFFSETS), *tensors())
    results = train(variant, on_device((OFFSETS[0], [*OFFSETS[1][:-1], 2**31 - 1])), *tensors())
    rows, keys = slice(330, 337), slice(420, 440)
    assert_same_outside(results, expected, rows, keys)
    assert all(found[own].isnan().all() for found, own in zip(results, (rows, rows, rows, keys, keys), strict=True))


def test_an_infinite_sink_takes_the_gradient_of_each_sound_lse(monkeypatch):
    monkeypatch.setattr(validation, "check_values", lambda problem: None)
    *_, d_lse = given = tensors()
    rows, keys = slice(330, 337), slice(420, 440)
    d_lse[:, rows] = math.nan
    sinks = torch.full((6,), math.inf, device=DEVICE, requires_grad=True)
    offsets = on_device((OFFSETS[0], [*OFFSETS[1][:-1], 2**31 - 1]))
    _, _, d_q, d_k, d_v, d_sinks = train("flex_eager", offsets, *given, sinks=sinks)
    assert not any(sound.any() for sound in (d_q[: rows.start], d_k[: keys.start], d_v[: keys.start]))
    torch.testing.assert_close(d_sinks, d_lse.nan_to_num(0).sum(1))


@pytest.mark.gpu
def test_never_waits_for_the_gpu():
    offsets, given = on_device(OFFSETS), tensors()
    expected = train("flex_inductor", offsets, *given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = train("flex_inductor", offsets, *given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, expected))
