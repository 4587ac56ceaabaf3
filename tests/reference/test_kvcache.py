"""What is particular to the `torch` variant on caches and fp8: tiles, memory, work, and waiting for no device."""

import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkern
from attnkern.api.validation import validate_cached
from attnkern.dispatch.backends import BACKENDS
from attnkern.reference import paged_kv, passes, tiles, varlen
from benchmarks.harness.oracles import oracle
from tests.support.cases import assert_identical
from tests.support.machine import DEVICE

E4M3 = torch.float8_e4m3fn
HEADS, KV_HEADS, DIM, DIM_V = 4, 2, 3, 5
PAGE, MAX_PAGES = 4, 9
CACHED = [0, 13, 3, 26, 13]
# A request without queries, and tokens before the first request and after the last.
OFFSETS, TOKENS = [1, 9, 10, 10, 20, 21], 23
EVERY_OPTION = {"window": (7, 2), "scale": -0.6, "softcap": 2.0}


@pytest.fixture(params=["lengths read", "lengths unread"])
def either_batching(request, monkeypatch):
    monkeypatch.setattr(varlen, "can_read", lambda tensor: request.param == "lengths read")
    monkeypatch.setattr("attnkern.api.validation.check_values", lambda problem: None)


@pytest.fixture(params=["whole tiles", "small tiles"])
def either_tiling(request, monkeypatch):
    if request.param == "small tiles":
        monkeypatch.setattr(tiles, "TILE_KEYS", 5)
        monkeypatch.setattr(passes, "TILE_ROWS", 6)
        for budget in ("_CPU_BUDGET", "_DEVICE_BUDGET"):
            monkeypatch.setattr(tiles, budget, 1)


def _ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype).to(DEVICE)


def _bytes(tensor):
    return tensor.view(torch.uint8)


def _arguments(packed, cache_dtype=torch.float64, dtype=torch.float64):
    """Of a call that appends to shuffled pages of one pool, and that pool. Every unused slot holds NaN."""
    torch.manual_seed(0)
    requests = len(CACHED)
    table = torch.randperm(requests * MAX_PAGES).view(requests, MAX_PAGES)
    pool = torch.full((requests * MAX_PAGES, PAGE, KV_HEADS, DIM + DIM_V), math.nan)
    for pages, length in zip(table, CACHED, strict=True):
        position = torch.arange(length)
        pool[pages[position // PAGE], position % PAGE] = torch.randn(length, *pool.shape[2:])
    pool, rows = pool.to(cache_dtype).to(DEVICE), (TOKENS,) if packed else (requests, 7)
    return pool, {
        "q": _randn(*rows, HEADS, DIM, dtype=dtype),
        "k_cache": pool[..., :DIM],
        "v_cache": pool[..., DIM:],
        "cache_seqlens": _ints(CACHED),
        "page_table": table.to(DEVICE),
        "k_new": _randn(*rows, KV_HEADS, DIM, dtype=cache_dtype),
        "v_new": _randn(*rows, KV_HEADS, DIM_V, dtype=cache_dtype),
        "cu_seqlens_q": _ints(OFFSETS) if packed else None,
    }


def _attend(**arguments):
    return attnkern.kvcache_attention(**arguments, return_lse=True, variant="torch")


def _rows(arguments, request):
    """Indexes one request's tokens as a batch of one."""
    if arguments["cu_seqlens_q"] is None:
        return slice(request, request + 1), slice(None)
    return None, slice(OFFSETS[request], OFFSETS[request + 1])


def _of_request(arguments, results, request):
    batch, rows = _rows(arguments, request)
    return results[0][batch, rows], results[1][batch, :, rows]


def _exact(arguments, request, descales=(1, 1), **options):
    """From the cached tokens and from k_new, so that a wrong append shows."""
    rows, pages = _rows(arguments, request), arguments["page_table"][request]
    cached = (arguments[name].double()[pages].flatten(0, 1)[None, : CACHED[request]] for name in ("k_cache", "v_cache"))
    new = (arguments[name].double()[rows] for name in ("k_new", "v_new"))
    k, v = (torch.cat(pair, 1) * descale for *pair, descale in zip(cached, new, descales, strict=True))
    out, lse = oracle.attention(arguments["q"].double()[rows], k, v, **options)
    return out, lse.float()


@pytest.mark.parametrize("options", [{}, {"causal": True}, EVERY_OPTION], ids=["plain", "causal", "every option"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("cache_dtype", [torch.float64, E4M3], ids=str)
def test_tiles_of_pages_add_up_to_the_whole(either_batching, either_tiling, cache_dtype, packed, options):
    _, arguments = _arguments(packed, cache_dtype)
    slopes, sinks, descales = _randn(len(CACHED), HEADS), _randn(HEADS), torch.ones(2, len(CACHED), KV_HEADS).to(DEVICE)
    if cache_dtype == E4M3:
        arguments["k_descale"], arguments["v_descale"] = descales.uniform_(0.5, 2)
    results = _attend(**arguments, alibi_slopes=slopes, sinks=sinks, **options)
    for request in (0, 1, 3, 4) if packed else range(len(CACHED)):
        its_options = {"descales": descales[:, request, :, None], "alibi_slopes": slopes[request], "sinks": sinks}
        actual, expected = _of_request(arguments, results, request), _exact(arguments, request, **its_options | options)
        torch.testing.assert_close(actual[0], expected[0], rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(actual[1], expected[1])


def test_descales_follow_their_sequences_and_heads(either_batching, either_tiling):
    torch.manual_seed(0)
    q, k, v = (_randn(TOKENS, heads, 8, dtype=E4M3) for heads in (HEADS, KV_HEADS, KV_HEADS))
    offsets, descales = _ints(OFFSETS), torch.rand(3, len(CACHED), KV_HEADS).to(DEVICE)
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    out = attnkern.varlen_attention(
        q, k, v, offsets, offsets, 10, 10, out_dtype=torch.float32, variant="torch", **options
    )
    for sequence, (start, end) in enumerate(itertools.pairwise(OFFSETS)):
        real = (
            x[None, start:end].float() * descale.repeat_interleave(x.shape[1] // KV_HEADS)[:, None]
            for x, descale in zip((q, k, v), descales[:, sequence], strict=True)
        )
        oracle.check(out[None, start:end], None, *real)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("invalid", [[0], [4], [0, 1, 2, 3, 4]], ids=["first", "last", "all"])
@pytest.mark.parametrize("fault", ["cache_seqlens", "page_table"])
def test_a_token_that_is_skipped_disturbs_no_slot(either_batching, fault, invalid, packed):
    expected, arguments = _arguments(packed)
    clean = _attend(**arguments)
    pool, arguments = _arguments(packed)
    pages = arguments["page_table"][invalid]
    expected[pages] = pool[pages]
    arguments[fault][invalid] = -1
    results = _attend(**arguments)
    assert torch.equal(_bytes(pool), _bytes(expected))
    for request in range(len(CACHED)):
        actual = _of_request(arguments, results, request)
        if request in invalid:
            assert all(x.isnan().all() for x in actual)
        else:
            torch.testing.assert_close(actual, _of_request(arguments, clean, request))


@pytest.mark.parametrize("either_batching", ["lengths unread"], indirect=True)
def test_a_request_with_more_queries_than_promised_gives_nan(either_batching):
    _, arguments = _arguments(packed=True)
    expected, actual = (_attend(**arguments, max_seqlen_q=longest)[0] for longest in (10, 9))
    expected[10:20] = math.nan
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("out_dtype", [torch.float32, E4M3], ids=str)
@pytest.mark.parametrize(("shape", "max_pages"), [((2, 0), None), ((0, 4), 3), ((3, 4), 0)], ids=str)
def test_a_cache_without_room_breaks_only_requests_with_keys(either_batching, shape, max_pages, out_dtype):
    q, cache = _randn(2, 1, HEADS, DIM), _randn(*shape, KV_HEADS, DIM)
    table = None if max_pages is None else _ints([[0] * max_pages] * 2)
    arguments = {"q": q, "k_cache": cache, "v_cache": cache, "cache_seqlens": _ints([0, 1]), "page_table": table}
    out, lse = _attend(**arguments, out_dtype=out_dtype)
    assert out.dtype == out_dtype and not out[0].float().any() and (lse[0] == -math.inf).all()
    assert out[1].float().isnan().all() and lse[1].isnan().all()
    assert _attend(**arguments, k_new=q[:, :, :KV_HEADS], v_new=q[:, :, :KV_HEADS])[1].isnan().all()


def test_a_deterministic_request_does_not_depend_on_the_others(either_batching):
    _, arguments = _arguments(packed=False, cache_dtype=torch.float32, dtype=torch.float32)
    together = _attend(**arguments, deterministic=True)
    for request in range(len(CACHED)):
        its = {name: arguments[name][request, None] for name in ("q", "cache_seqlens", "page_table", "k_new", "v_new")}
        assert_identical(_attend(**arguments | its, deterministic=True), _of_request(arguments, together, request))


class _Meter(TorchDispatchMode):
    """Counts the elements of the largest new tensor, and of all of them."""

    largest = total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns) and op is not torch.ops.aten.view.dtype:
            sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)]
            self.largest, self.total = max([self.largest, *sizes]), self.total + sum(sizes)
        return result


def _measure(*tensors, **options):
    problem, _, new, _ = validate_cached(*tensors, **options)
    with _Meter() as meter:
        paged_kv.append(problem, new)
        BACKENDS["torch"].forward(problem)
    return meter


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_a_large_cache_is_neither_read_on_the_host_nor_copied(paged, packed):
    """Meta tensors have no values, so whatever would wait for a GPU raises on them."""
    with torch.device("meta"):
        cache = torch.empty((8192, 16, 8, 256) if paged else (32, 4096, 8, 256), dtype=E4M3)
        q, lengths = torch.empty((32, 8, 256) if packed else (32, 1, 8, 256)), torch.empty(32, dtype=torch.int32)
        options = {"k_new": q, "v_new": q, "k_descale": 0.5, "out_dtype": E4M3}
        if paged:
            options["page_table"] = torch.empty(32, 256, dtype=torch.int32)
        if packed:
            options |= {"cu_seqlens_q": torch.empty(33, dtype=torch.int32), "max_seqlen_q": 1}
    assert _measure(q, cache, cache, lengths, **options).largest == tiles._DEVICE_BUDGET == cache.numel() // 16


def test_the_work_on_a_cpu_follows_the_keys_that_are_seen():
    def work(capacity, lengths, **options):
        q, cache = torch.zeros(2, 1, 1, 64), torch.zeros(2, capacity, 1, 64)
        return _measure(q, cache, cache, torch.tensor(lengths), k_new=q, v_new=q, **options).total

    assert work(5000, [40, 40]) == work(50, [40, 40])
    assert work(5000, [4000, 40], window=(40, 0)) < 1.1 * work(50, [40, 40])
    assert work(5000, [4000, 40]) < 0.6 * work(5000, [4000, 4000])


@pytest.mark.parametrize("packed", [False, True])
def test_a_compiled_call_writes_the_pool_and_follows_the_lengths(packed):
    def attend(pool, arguments):
        return _attend(**arguments | {"k_cache": pool[..., :DIM], "v_cache": pool[..., DIM:]}, k_descale=0.5)

    (pool, arguments), (eager_pool, _) = (_arguments(packed, E4M3, torch.float32) for _ in range(2))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_identical(compiled(pool, arguments), attend(eager_pool, arguments))
        assert torch.equal(_bytes(pool), _bytes(eager_pool))
        arguments["cache_seqlens"] //= 2


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_graph_follows_lengths_and_pages_changed_in_place(packed):
    pool, arguments = _arguments(packed, E4M3, torch.float32)
    arguments |= {"k_new": arguments["k_new"].float(), "k_descale": 0.5, "causal": True}
    _attend(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = _attend(**arguments)
    arguments["cache_seqlens"].copy_(_ints(CACHED).flip(0) // 2)
    arguments["page_table"].copy_(arguments["page_table"].flip(0))
    before = pool.clone()
    graph.replay()
    replayed = pool.clone()
    pool.copy_(before)
    torch.testing.assert_close(captured, _attend(**arguments))
    assert torch.equal(_bytes(replayed), _bytes(pool))
