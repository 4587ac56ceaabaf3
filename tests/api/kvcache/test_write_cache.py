"""`write_cache`, by its kernel and in plain PyTorch, against a loop over the tokens."""

import random
from unittest import mock

import pytest
import torch

import attnkern
from attnkern.api.validation.cache import checked_write
from attnkern.dispatch import backends
from attnkern.triton.kvcache import slots as kernel
from tests.support.cases import assert_identical
from tests.support.formats import E4M3
from tests.support.machine import DEVICE, HALF, ON_GPU
from tests.support.replays import only_replays, until_recorded


@pytest.fixture(params=["kernel", "torch"])
def way(request, monkeypatch):
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE if request.param == "kernel" else None)
    return request.param


def _call(seed, dtype=HALF, tokens=9):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    pages, page_size, heads = draw.randint(9, 12), draw.choice([1, 3, 16]), draw.randint(1, 3)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    dims = draw.choice([(16, 16), (24, 7), (192, 128)])
    # With heads before tokens, as some engines keep them.
    caches = [normal(pages, heads, page_size, dim).to(dtype).transpose(1, 2) for dim in dims]
    rows = normal(tokens, heads, sum(dims)).to(HALF).split(dims, 2)
    outside = [-1, -page_size - 1, pages * page_size, 2**31 - 1]
    slots = draw.sample([*draw.sample(range(pages * page_size), 9), *outside], tokens)
    slots = torch.tensor(slots, dtype=draw.choice([torch.int32, torch.int64]), device=DEVICE)
    return *caches, *rows, slots.repeat_interleave(2)[::2]


def _expected(cache, rows, slots, descale=1.0):
    expected, rows = cache.float().clone(), rows.float() / torch.as_tensor(descale, device=DEVICE)[..., None]
    largest = torch.finfo(cache.dtype).max
    for row, slot in zip(rows.clamp(-largest, largest).to(cache.dtype).float(), slots.tolist(), strict=True):
        if 0 <= slot < cache.shape[0] * cache.shape[1]:
            expected[divmod(slot, cache.shape[1])] = row
    return expected


def _write_and_check(k_cache, v_cache, k, v, slots, write=attnkern.write_cache, **descales):
    expected_k = _expected(k_cache, k, slots, descales.get("k_descale", 1.0))
    expected_v = _expected(v_cache, v, slots, descales.get("v_descale", 1.0))
    assert write(k_cache, v_cache, k, v, slots, **descales) is None
    assert_identical((k_cache.float(), v_cache.float()), (expected_k, expected_v))


@pytest.mark.parametrize("seed", range(8))
def test_only_the_slots_inside_the_pool_are_written(way, seed):
    _write_and_check(*_call(seed, tokens=seed + 5))


def test_no_slot_may_be_inside(way):
    *tensors, slots = _call(0)
    _write_and_check(*tensors, torch.full_like(slots, -1))
    _write_and_check(*tensors, torch.full((9,), 2**32, device=DEVICE))
    _write_and_check(*_call(0, tokens=0))


@pytest.mark.parametrize("axes", range(3))
def test_wider_tokens_are_divided_and_saturate(way, axes):
    k_cache, v_cache, k, v, slots = _call(1, E4M3)
    descale = 2.0 ** torch.randint(-3, 3, k.shape[2 - axes : 2], generator=torch.Generator().manual_seed(0)).to(DEVICE)
    if ON_GPU or way == "torch":
        k, number = k * 200, 0.3
    else:
        # The interpreter rounds fp8 wrongly, so it gets numbers that need no rounding.
        k, v, number = *((1 + x.abs()).to(E4M3).to(HALF) for x in (k, v)), 0.5
    _write_and_check(k_cache, v_cache, k, v, slots, k_descale=descale, v_descale=number)


def test_fp8_tokens_are_written_as_they_are(way):
    k_cache, v_cache, k, v, slots = _call(2, E4M3)
    expected = _expected(k_cache, k, slots)
    attnkern.write_cache(k_cache, v_cache, k.to(E4M3), v.to(E4M3), slots, k_descale=4.0)
    assert_identical(k_cache.float(), expected)


@pytest.mark.usefixtures("replays_on_this_device")
@mock.patch.object(backends, "KERNEL_DEVICE", DEVICE)
def test_a_replay_follows_the_slots():
    until_recorded(lambda: attnkern.write_cache(*_call(3)))
    call = _call(3)
    call[4].copy_(call[4].flip(0))
    with only_replays():
        _write_and_check(*call)
    assert call[0]._version > 0


def test_a_compiled_call_writes_the_right_layer():
    def write(pool, k, slots):
        attnkern.write_cache(*pool[1], k, -k, slots)

    pool, k, slots = torch.zeros(3, 2, 5, 4, 2, 8), torch.randn(6, 2, 8), torch.tensor([3, -1, 19, 20, 0, 7])
    expected = pool.clone()
    write(expected, k, slots)
    torch.compile(write, fullgraph=True, dynamic=True)(pool, k, slots)
    assert_identical(pool, expected)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_slots():
    call, graph = _call(4, E4M3), torch.cuda.CUDAGraph()
    attnkern.write_cache(*call, k_descale=0.3)
    with torch.cuda.graph(graph):
        attnkern.write_cache(*call, k_descale=0.3)
    call[4].copy_(call[4].flip(0))
    _write_and_check(*call, write=lambda *tensors, k_descale: graph.replay(), k_descale=0.3)


def _compiles_for_hopper():
    from attnkern import offline
    from attnkern.triton.runtime.launch import Card

    call = checked_write(*_call(1, E4M3), torch.ones((), device=DEVICE), 0.3)
    return len(offline._compiled(kernel.plan(call), Card((9, 0), 1)))


def test_it_is_one_kernel_that_compiles(without_interpreter):
    assert without_interpreter(_compiles_for_hopper) == 1


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("k_cache", lambda cache: cache[0], ValueError),
        ("k_cache", lambda cache: cache[:1].expand_as(cache), ValueError),
        ("v_cache", lambda cache: cache[1:], ValueError),
        ("v_cache", lambda cache: cache.float(), TypeError),
        ("k", lambda k: k[1:], ValueError),
        ("k", lambda k: k.detach().requires_grad_(), ValueError),
        ("v", lambda v: v.double(), TypeError),
        ("slots", lambda slots: slots[None], ValueError),
        ("slots", lambda slots: slots.float(), TypeError),
        ("slots", lambda slots: slots.to("meta"), ValueError),
        ("k_descale", lambda _: -1.0, ValueError),
        ("v_descale", lambda _: torch.ones(9, device=DEVICE), ValueError),
    ],
)
def test_a_bad_argument_is_named(name, change, error):
    call = dict(zip(("k_cache", "v_cache", "k", "v", "slots"), _call(0, E4M3), strict=True))
    with pytest.raises(error, match=f"^{name} "):
        attnkern.write_cache(**call | {name: change(call.get(name))})
