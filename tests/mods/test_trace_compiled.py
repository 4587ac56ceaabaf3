"""Mods under torch.compile and torch.export, against eager calls."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks, create_block_mask
from torch.utils.checkpoint import checkpoint

from attnkern import attention, kvcache_attention, varlen_attention


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def _leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def _compiled(function, backend="aot_eager", **settings):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **settings), counter


def _assert_same(compiled, eager, *arguments, leaves=()):
    leaves = [*leaves, *(x for x in arguments if isinstance(x, torch.Tensor) and x.requires_grad)]
    outs = compiled(*arguments), eager(*arguments)
    torch.testing.assert_close(*outs)
    if leaves:
        d_out = torch.randn_like(outs[0])
        torch.testing.assert_close(*(torch.autograd.grad(out, leaves, d_out) for out in outs))


class _Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 64))

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return torch.tanh(score) * torch.tensor(2.0) + (self.table * 2)[h][q_idx - kv_idx]

    def forward(self, q, k, bias, documents):
        shift = k.shape[1] - q.shape[1]
        mask_mod = and_masks(
            lambda b, h, q_idx, kv_idx: q_idx + shift >= kv_idx,
            lambda b, h, q_idx, kv_idx: documents[q_idx + shift] == documents[kv_idx],
        )
        return attention(q, k, k, bias=bias, mask_mod=mask_mod, score_mod=self.score_mod) * 2


def _inputs(seq_q, seq_k):
    return *_leaves((3, seq_q, 2, 8), (3, seq_k, 2, 8), (seq_q, seq_k)), torch.arange(seq_k) // 4


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_one_graph_serves_every_length_and_value(backend):
    layer = _Layer()
    compiled, counter = _compiled(layer, backend, dynamic=True)
    for lengths in ((5, 9), (7, 13)):
        _assert_same(compiled, layer, *_inputs(*lengths), leaves=[layer.table])
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_with_the_default_variant():
    layer = _Layer().cuda()
    inputs = [x.cuda() for x in _inputs(70, 90)]
    _assert_same(torch.compile(layer, fullgraph=True), layer, *inputs)


def test_a_changed_number_is_never_missed():
    settings = {}

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where(q_idx - kv_idx < settings["reach"], score * settings["gain"], -torch.inf)

    def attend(q):
        return attention(q, q, q, score_mod=score_mod, scale=settings["gain"] / 4)

    compiled, _ = _compiled(attend)
    for settings["reach"], settings["gain"] in ((2, 0.5), (3, 1.5), (4, 2.5)):
        _assert_same(compiled, attend, torch.randn(1, 6, 2, 8))


def test_augmented_assignments_are_lowered(monkeypatch):
    def mask_mod(b, h, q_idx, kv_idx):
        step = q_idx - kv_idx
        step <<= 2
        step //= 3
        step %= 5
        step **= 2
        step ^= 1
        seen = step > 0
        seen &= q_idx >= kv_idx
        seen |= kv_idx == 0
        return seen

    def attend(q):
        return attention(q, q, q, mask_mod=mask_mod)

    monkeypatch.setattr("attnkern.mods.trace._probe", lambda *arguments: pytest.fail("it was not lowered"))
    _assert_same(_compiled(attend)[0], attend, *_leaves((1, 9, 2, 8)))


def test_packed_with_a_block_mask():
    def attend(q, offsets, block_mask):
        return varlen_attention(q, q, q, offsets, offsets, 6, 6, block_mask=block_mask, return_lse=True)[1]

    block_mask = create_block_mask(lambda b, h, i, j: i + b >= j, 2, None, 6, 6, "cpu", BLOCK_SIZE=2)
    _assert_same(_compiled(attend)[0], attend, *_leaves((10, 2, 8)), torch.tensor([0, 4, 10]), block_mask)


def test_a_cache_is_written_and_then_read():
    def attend(q, cache, lengths):
        return kvcache_attention(
            q, cache[0], cache[1], lengths, k_new=q, v_new=q, mask_mod=lambda b, h, p, j: p - j < 3
        )

    q, cache, lengths = torch.randn(2, 1, 2, 8), torch.randn(2, 2, 9, 2, 8), torch.tensor([4, 7])
    other = cache.clone()
    torch.testing.assert_close(_compiled(attend)[0](q, cache, lengths), attend(q, other, lengths))
    assert torch.equal(cache, other)


def test_a_mod_that_cannot_be_lowered():
    def attend(q, slopes):
        return attention(q, q, q, score_mod=lambda s, b, h, i, j: torch.special.i0(s.sin() * slopes[h]))

    _assert_same(_compiled(attend, dynamic=True)[0], attend, *_leaves((1, 5, 2, 8), (2,)))


def test_inside_a_checkpoint():
    layer = _Layer()
    compiled, _ = _compiled(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
    _assert_same(compiled, layer, *_inputs(5, 9), leaves=[layer.table])


def test_a_graph_break_inside_a_mod_leaves_the_call_eager():
    def score_mod(score, b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        return score * h

    def attend(q):
        return attention(q * 2, q, q, score_mod=score_mod) + 1

    _assert_same(torch.compile(attend, backend="aot_eager"), attend, *_leaves((1, 5, 2, 8)))


def test_control_flow_in_a_mod_is_the_error_that_it_is_in_an_eager_call():
    def attend(q):
        return attention(q, q, q, mask_mod=lambda b, h, q_idx, kv_idx: q_idx >= kv_idx and kv_idx > 0)

    with pytest.raises(ValueError, match=r"mask_mod raised .*torch\.where"):
        torch.compile(attend, backend="aot_eager")(torch.randn(1, 5, 2, 8))


def test_export():
    layer, inputs = _Layer(), _inputs(5, 9)
    _assert_same(torch.export.export(layer, inputs).module(), layer, *inputs)
