"""What `key_indices` refuses, and that nothing on the way to a backend loses it."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.distributed import ring_attention
from tests.support.cases import assert_identical
from tests.support.key_indices import Chosen, with_nan_in_unchosen_keys
from tests.support.machine import DEVICE
from tests.support.serving import Cached
from tests.support.training import Packed, Step, attend, train

SHAPE = {"heads": 4, "kv_heads": 2, "dim": 8, "dtype": torch.float64}
DENSE = Chosen(Step(4, 9, batch=2, causal=True, **SHAPE), 5, by_head=False)
PACKED = Chosen(Packed((3, 2), (7, 9), outside=(1, 1), window=(5, 1), alibi="batch", sinks=True, **SHAPE), 6)
each_layout = pytest.mark.parametrize("case", [DENSE, PACKED], ids=["dense", "packed"])


def _call(case):
    return case.call_and_mods()[0]


def _as_a_bias(call):
    indices, keys = call.options["key_indices"], call.options.get("max_seqlen_k", call.k.shape[-3])
    seen = (indices[..., None] == torch.arange(keys, device=DEVICE)).any(-2).transpose(-2, -3)
    if call.is_packed:
        starts, rows = call.options["cu_seqlens_q"][:-1], torch.arange(call.options["max_seqlen_q"], device=DEVICE)
        seen = seen[:, starts[:, None] + rows].transpose(0, 1)
    return call.with_options(key_indices=None, bias=seen.repeat_interleave(4 // seen.shape[1], 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: x.tolist(), TypeError, "key_indices is a list"),
        (lambda x: x.float(), TypeError, "key_indices has dtype torch.float32"),
        (lambda x: x.to("meta"), ValueError, "key_indices is on device meta"),
        (lambda x: x[:, :, 0], ValueError, r"expected \(2, 4, 2 or 1, n\)"),
        (lambda x: x[:1], ValueError, r"key_indices has shape \(1, 4, 1, 5\)"),
        (lambda x: x.expand(-1, -1, 4, -1), ValueError, r"key_indices has shape \(2, 4, 4, 5\)"),
    ],
)
def test_malformed_indices_are_named(change, error, message):
    call = _call(DENSE)
    with pytest.raises(error, match=message):
        attend(None, call.with_options(key_indices=change(call.options["key_indices"])))


def test_a_repeated_key_raises_and_repeated_padding_does_not(monkeypatch):
    monkeypatch.setenv("ATTNKERN_CHECK", "1")
    packed, cached = _call(PACKED), _call(Chosen(Cached(1, (7, 20), dtype=torch.float64), 4))
    for indices, row, run in (
        (packed.options["key_indices"][1, 1], r"\(1, 1\)", lambda: attend(None, packed)),
        (cached["key_indices"][0, 0, 0], r"\(0, 0, 0\)", lambda: attnkern.kvcache_attention(**cached)),
    ):
        indices.fill_(7)
        run()
        indices[::3] = 6
        with pytest.raises(ValueError, match=f"key_indices repeats 6 in row {row}"):
            run()


def test_those_that_cannot_choose_keys_say_so():
    q, k, v, _, _, options, _ = _call(DENSE)
    reasons = attnkern.explain(q, k, v, **options)
    assert all("takes no key_indices" in reasons[name] for name in ("split_kv", "flex_eager", "flex_inductor"))
    with pytest.raises(attnkern.Unsupported, match="ring_attention does not take key_indices"):
        ring_attention(q, k, v, key_indices=options["key_indices"])


@each_layout
def test_lists_without_entries_give_zeros(case):
    call = _call(case)
    result = train(None, call.with_options(key_indices=call.options["key_indices"][..., :0]))
    assert not any(tensor.any() for tensor in (result.out, result.dq, result.dk, result.dv))


@each_layout
def test_tangents_and_second_derivatives_are_those_of_a_mask(case):
    def derivatives(call):
        def out(*inputs):
            return attend("torch", call._replace(**dict(zip("qkv", inputs, strict=True))))[0]

        def norm_of_gradients(*inputs):
            return sum(x.square().sum() for x in torch.func.vjp(out, *inputs)[1](call.d_out))

        return torch.func.jvp(out, call[:3], clean[:3]), torch.func.grad(norm_of_gradients, (0, 1, 2))(*call[:3])

    clean = _call(case)
    torch.testing.assert_close(derivatives(with_nan_in_unchosen_keys(case, clean)), derivatives(_as_a_bias(clean)))


@each_layout
def test_vmap_gives_each_sample_its_own_keys(case):
    call = _call(case)

    def gradient(indices):
        return torch.func.grad(
            lambda k: attend("torch", call._replace(k=k).with_options(key_indices=indices))[0].sum()
        )(call.k)

    samples = torch.stack([call.options["key_indices"], call.options["key_indices"].flip(-3)])
    torch.testing.assert_close(torch.vmap(gradient)(samples), torch.stack(list(map(gradient, samples))))


def test_a_compiled_call_follows_new_indices():
    call = _call(DENSE).with_leaves()

    def out(indices):
        return attend("torch", call.with_options(key_indices=indices))[0]

    compiled = torch.compile(out, backend="aot_eager", fullgraph=True)
    for indices in (call.options["key_indices"], call.options["key_indices"].flip(1)):
        assert_identical(*(torch.autograd.grad(f(indices), call.inputs, call.d_out) for f in (compiled, out)))


def test_the_flop_counter_counts_the_chosen_keys():
    with FlopCounterMode(display=False) as counter:
        train("torch", _call(DENSE))
    assert counter.get_total_flops() == 2 * (2 * 4 * 4) * 5 * 7 * 8


def test_the_torch_variant_never_touches_all_the_keys():
    """No machine holds a row of scores, or a copy of the keys, of this length."""
    q = torch.randn(1, 3, 2, 8, device=DEVICE)
    k = q[:, :1, :1].expand(1, 1 << 40, 1, 8)
    indices = torch.tensor([5, 1 << 39, -1], device=DEVICE).expand(1, 3, 1, 3)
    torch.testing.assert_close(attnkern.attention(q, k, k, key_indices=indices, variant="torch"), k[:, :3].expand_as(q))
