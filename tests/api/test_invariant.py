"""What `invariant=True` refuses, and the ways to switch it on. `test_invariant_bits.py` tests its promise."""

import pytest
import torch
from torch.nn import functional

import attnkern
from attnkern.api.attention import problem_of
from attnkern.compat import flash_attn, flash_attn_3, sdpa, vllm_flash_attn
from attnkern.dispatch import backends
from attnkern.triton.backend import TritonBackend
from tests.support.machine import DEVICE, HALF

pytest.importorskip("triton")


def _normal(*shape, dtype=HALF):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def _indices(*shape):
    return torch.zeros(shape, dtype=torch.int32, device=DEVICE)


@pytest.fixture
def modes(monkeypatch):
    """For each forward pass on a kernel, whether it was invariant. Kernels are the default on this device."""
    seen = []

    def forward(self, problem):
        seen.append(problem.invariant)
        return problem.new_result()

    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    monkeypatch.setattr(TritonBackend, "forward", forward)
    torch.compiler.reset()
    return seen


_REFUSED = {
    "torch.float32": lambda: {"q": _normal(1, 8, 2, 16, dtype=torch.float32)},
    "torch.float8_e4m3fn": lambda: {"q": _normal(1, 8, 2, 16, dtype=torch.float8_e4m3fn)},
    "head dims up to 256": lambda: {"q": _normal(1, 8, 2, 264)},
    "dropout_p": lambda: {"dropout_p": 0.1},
    "alibi_slopes": lambda: {"alibi_slopes": torch.ones(2, device=DEVICE)},
    "bias": lambda: {"bias": _normal(8, 8)},
    "mask_mod": lambda: {"mask_mod": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx},
    "score_mod": lambda: {"score_mod": lambda score, *place: 2 * score},
    "key_indices": lambda: {"key_indices": _indices(1, 8, 1, 1)},
    "block_indices": lambda: {"block_indices": _indices(1, 1, 1, 1)},
}


@pytest.mark.parametrize("name", _REFUSED)
def test_what_cannot_keep_the_promise_is_refused_by_name(name, modes):
    options = _REFUSED[name]()
    q = options.pop("q", _normal(1, 8, 2, 16))
    with pytest.raises(attnkern.Unsupported, match=f"invariant=True takes [^;]*{name}"):
        attnkern.attention(q, q, q, invariant=True, **options)
    assert all(attnkern.explain(q, q, q, invariant=True, **options).values())
    assert not modes


@pytest.mark.parametrize("name", ["qv", "torch.float8_e4m3fn"])
def test_a_refused_call_leaves_the_cache_alone(name, modes):
    q = _normal(1, 1, 2, 16)
    cache = torch.zeros(1, 8, 2, 16, device=DEVICE).to(HALF if name == "qv" else torch.float8_e4m3fn)
    options = {"k_new": q, "v_new": q, "qv": q if name == "qv" else None}
    with pytest.raises(attnkern.Unsupported, match=f"invariant=True takes [^;]*{name}"):
        attnkern.kvcache_attention(q, cache, cache.clone(), _indices(1), invariant=True, **options)
    assert not cache.float().any()


def test_only_our_kernels_take_it():
    q = _normal(1, 8, 2, 16)
    reasons = attnkern.explain(q, q, q, invariant=True)
    refusing = [name for name, found in reasons.items() if "has no invariant=True" in found]
    assert {"torch", "flex_inductor", "flex_eager"} <= set(refusing)
    assert not reasons["triton"] + reasons["split_kv"]


def test_it_implies_deterministic_and_is_a_flag():
    q = _normal(1, 8, 2, 16)
    assert problem_of(q, q, q, invariant=True).deterministic
    for call in (lambda: attnkern.attention(q, q, q, invariant=1), lambda: attnkern.set_invariant(1)):
        with pytest.raises(TypeError, match="expected True or False"):
            call()


def _packed(function):
    def call(q):
        offsets = torch.tensor([0, 8], dtype=torch.int32, device=DEVICE)
        lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": 8, "max_seqlen_k": 8}
        return function(q[0], q[0], q[0], **lengths)

    return call


_CALLS = {
    "attention": lambda q: attnkern.attention(q, q, q),
    "sdpa": lambda q: sdpa.scaled_dot_product_attention(q, q, q),
    "flash_attn": lambda q: flash_attn.flash_attn_func(q, q, q),
    "flash_attn_3": lambda q: flash_attn_3.flash_attn_with_kvcache(q, q, q, cache_seqlens=_indices(1) + 8),
    "vllm": _packed(vllm_flash_attn.flash_attn_varlen_func),
}


@pytest.mark.parametrize("name", _CALLS)
def test_set_invariant_reaches_every_adapter_and_ends_with_its_block(name, modes):
    q = _normal(1, 8, 2, 16)
    _CALLS[name](q)
    with attnkern.set_invariant(True):
        _CALLS[name](q)
    _CALLS[name](q)
    assert modes == [False, True, False]


@pytest.mark.parametrize("kind", ["function", "module"])
def test_compiled_code_follows_it(kind, modes):
    x, module = _normal(8, 1, 32), torch.nn.MultiheadAttention(32, 2, device=DEVICE, dtype=HALF)
    calls = {"function": lambda x: attnkern.attention(*[x[None]] * 3), "module": lambda x: module(x, x, x, None, False)}
    with attnkern.compat.activate(always=True), torch.no_grad():
        compiled = torch.compile(calls[kind], backend="aot_eager", fullgraph=True)
        for mode in (False, True, False):
            with attnkern.set_invariant(mode):
                compiled(x)
    assert modes == [False, True, False]


def test_the_switch_leaves_no_call_to_the_original(modes):
    q = _normal(1, 2, 8, 16)
    with attnkern.compat.activate(invariant=True):
        functional.scaled_dot_product_attention(q, q, q)
        with pytest.raises(attnkern.Unsupported, match="invariant=True"):
            functional.scaled_dot_product_attention(q, q, q, _normal(8, 8))
        with pytest.raises(attnkern.Unsupported, match="cannot leave scaled_dot_product_attention to the original"):
            functional.scaled_dot_product_attention(*[q.double()] * 3)
        with pytest.raises(attnkern.Unsupported, match="need_weights"):
            torch.nn.MultiheadAttention(16, 2, device=DEVICE, dtype=HALF)(q[0], q[0], q[0])
    attnkern.attention(q, q, q)
    assert modes == [True, False]


def test_blocks_that_overlap_keep_it_on_until_the_last_has_ended(modes):
    q = _normal(1, 8, 2, 16)
    for block in [attnkern.set_invariant(True), attnkern.set_invariant(True)]:
        block.__exit__()
        attnkern.attention(q, q, q)
    assert modes == [True, False]
