"""The oracles on mods: they agree with a loop over pairs, and reject what a kernel might get wrong."""

import itertools
import math

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from benchmarks.harness.oracles import gradient_oracle, oracle
from benchmarks.harness.oracles.mod_oracle import Origin
from tests.support.grading import check_learned
from tests.support.mods import EVERY_MOD, Bias, Modded, curved, documents, learned, masking_score
from tests.support.training import Step


def _by_loops(q, k, v, *, mask_mod=None, score_mod=None, bias=None, **_):
    """Each mod gets one pair at a time, as FlexAttention defines it."""
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5 + (0 if bias is None else bias)
    pairs = []
    for pair in itertools.product(*map(range, logits.shape)):
        indices = torch.tensor(pair, dtype=torch.int32)
        logit = logits[pair] if score_mod is None else score_mod(logits[pair], *indices)
        pairs.append(logit if mask_mod is None or mask_mod(*indices) else logit.new_tensor(-1e300))
    logits = torch.stack(pairs).view_as(logits).clamp(min=-1e300)
    return torch.einsum("bhij,bjhd->bihd", logits.softmax(3) * (logits > -1e300), v)


@pytest.mark.parametrize("recipes", [EVERY_MOD, (documents, curved), (masking_score, Bias("hq1"))])
def test_both_passes_agree_with_a_loop_over_pairs(recipes, monkeypatch):
    # Every row is a part of its own.
    monkeypatch.setattr(gradient_oracle, "_BUDGET", 1)
    call, mods = Modded(Step(8, 5, batch=2, dim=4, dtype=torch.float64), *recipes).call_and_mods("cpu")
    call, tensors = call.with_leaves(), list(mods.learned.values())
    out = _by_loops(*call[:3], **mods.options)
    expected = torch.autograd.grad(out, [*call.inputs, *tensors], call.d_out)

    torch.testing.assert_close(oracle.attention(*call[:3], **mods.options)[0], out)
    torch.testing.assert_close(gradient_oracle.gradients(*call[:4], **mods.options)[:3], expected[:3])
    shares = gradient_oracle.captured_shares(tensors, *call[:4], **mods.options)
    torch.testing.assert_close([share.exact.float() for share in shares], expected[3:])
    assert all(tensor.grad is None for tensor in tensors)


def test_a_part_with_its_origin_is_that_part_of_the_whole():
    call, mods = Modded(Step(9, 9, batch=2, dtype=torch.float64), documents, curved).call_and_mods("cpu")
    whole, _ = oracle.attention(*call[:3], bias=torch.arange(9) >= 2, **mods.options)
    q, k, v = call.q[1:, 4:, 1:], call.k[1:, 2:, 1:], call.v[1:, 2:, 1:]
    part, _ = oracle.attention(q, k, v, origin=Origin(batch=1, head=1, query=4, key=2), **mods.options)
    torch.testing.assert_close(part, whole[1:, 4:, 1:])


def test_the_lists_of_a_block_mask_overrule_its_function():
    def lists(*rows):
        return torch.tensor([[[1, 1]]], dtype=torch.int32), torch.tensor([[rows]], dtype=torch.int32)

    partial, full = lists([1, 2, 0], [2, 0, 1]), lists([0, 2, 1], [1, 0, 2])
    block_mask = BlockMask.from_kv_blocks(*partial, *full, (1, 2), lambda b, h, q_idx, kv_idx: kv_idx % 2 == 1)
    q, k, v = torch.zeros(1, 2, 1, 6), torch.zeros(1, 6, 1, 6), torch.eye(6)[None, :, None]
    weights, _ = oracle.attention(q, k, v, block_mask=block_mask)
    assert (weights[0, :, 0] > 0).int().tolist() == [[1, 1, 0, 1, 0, 0], [0, 0, 1, 1, 0, 1]]


def _shifted(mod):
    return lambda *arguments: mod(*arguments[:-1], (arguments[-1] - 1).clamp(min=0))


def _with_slope_of_one(mod):
    return lambda score, *indices: mod(score, *indices).detach() + score - score.detach()


@pytest.mark.parametrize(
    ("option", "corrupt", "match"),
    [
        ("mask_mod", _shifted, "out"),
        ("score_mod", _shifted, "out"),
        ("score_mod", _with_slope_of_one, "dq"),
        ("bias", lambda bias: bias.flip(0), "out"),
    ],
)
def test_a_wrong_mod_is_rejected(option, corrupt, match):
    call, mods = Modded(Step(70, 70, batch=2, dtype=torch.bfloat16), *EVERY_MOD).call_and_mods("cpu")
    wrong = mods.options | {option: corrupt(mods.options[option])}
    out = oracle.attention(*call[:3], **wrong)[0].bfloat16()
    gradients = [gradient.bfloat16() for gradient in gradient_oracle.gradients(*call[:4], **wrong)[:3]]
    with pytest.raises(AssertionError, match=rf"{match}\["):
        oracle.check(out, None, *call[:3], **mods.options)
        gradient_oracle.check(gradients, *call[:4], **mods.options)


def test_huge_added_terms_excuse_no_error():
    q, k, v, _ = Step(70, 70, dtype=torch.bfloat16).inputs("cpu")
    options = {"score_mod": lambda score, b, h, q_idx, kv_idx: score + (q_idx - kv_idx), "origin": Origin(query=16000)}
    oracle.check(oracle.attention(q, k, v, **options)[0].bfloat16(), None, q, k, v, **options)
    with pytest.raises(AssertionError, match=r"out\["):
        oracle.check(oracle.attention(q, k, v, scale=0.1, **options)[0].bfloat16(), None, q, k, v, **options)


@pytest.mark.parametrize("name", ["gain", "table", "bias"])
def test_a_learned_gradient_that_is_a_quarter_too_large_is_rejected(name):
    call, mods = Modded(Step(70, 70, heads=4, dtype=torch.bfloat16), learned, Bias("qk")).call_and_mods("cpu")
    tensor = mods.learned[name]
    (share,) = gradient_oracle.captured_shares([tensor], *call[:4], **mods.options)
    check_learned([share.exact.float()], {name: tensor}, call)
    for wrong in (1.25 * share.exact, share.exact.roll(1, -1), share.exact * math.nan):
        with pytest.raises(AssertionError, match=f"d_{name}"):
            check_learned([wrong.float()], {name: tensor}, call)
