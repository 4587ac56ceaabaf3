"""A call whose lengths are new is replayed too, and must launch just what a fresh plan would."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

import attnkern
from attnkern import replay
from attnkern.compat.sdpa import scaled_dot_product_attention
from attnkern.replay import layouts
from attnkern.triton.runtime.launch import Launch
from tests.support.absent_card import H100, Log, absent_card
from tests.support.cases import Case, attend_and_check
from tests.support.grading import train_and_check
from tests.support.machine import DEVICE, ON_GPU
from tests.support.replays import TUNED, only_replays, unreplayed
from tests.support.serving import Cached, serve_and_check
from tests.support.training import Packed


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def _integers(*shape):
    return torch.empty(shape, dtype=torch.int32)


def _length(draw, most):
    """Often one at which Triton or a plan changes its mind."""
    near_edge = (1 << draw.randrange(most.bit_length())) + draw.randint(-1, 1)
    return max(1, draw.choice([near_edge, round(most ** draw.random()), draw.randint(1, most)]))


def _generating(draw):
    batch, keys = draw.choice([1, 4]), _length(draw, 5000)
    q, k, v = (_empty(batch, *shape, 128).transpose(1, 2) for shape in ((32, 1), (8, keys), (8, keys)))
    return attnkern.attention, (q, k, v), {"causal": True, "scale": 0.1}


def _generating_padded(draw):
    _, (q, k, v), options = _generating(draw)
    lengths, padding = _integers(q.shape[0]), _integers(q.shape[0])
    return attnkern.kvcache_attention, (q, k, v, lengths), {"cache_leftpad": padding, "window": (999, 0), **options}


def _layer_of_a_model(draw):
    layer = pytest.importorskip("attnkern.compat.huggingface.layer")
    _, tensors, _ = _generating(draw)
    batch, keys = tensors[1].shape[:2]
    filled, spans = draw.choice([None, max(1, keys - 3)]), draw.choice([None, (_integers(batch), _integers(batch))])
    arguments = (*(tensor.transpose(1, 2) for tensor in tensors), filled, spans, True, None, 0.1, None, None)
    return layer._attend_to_band, arguments, {}


def _dense(draw, dim=64):
    batch, seq_q = draw.choice([1, 3]), _length(draw, 5000)
    seq_k = draw.choice([seq_q, _length(draw, 5000)])
    return (
        attnkern.attention,
        (_empty(batch, seq_q, 4, dim), *_empty(batch, seq_k, 2, 2, dim).unbind(2)),
        {"causal": True},
    )


def _sdpa(draw, order=(0, 2, 1, 3)):
    """`order` has the axes as they lie in memory."""
    batch, seq_q = draw.choice([1, 3]), _length(draw, 3000)
    seq_k, back = draw.choice([seq_q, _length(draw, 3000)]), [order.index(axis) for axis in range(4)]
    shapes = [(batch, 4, seq, 64) for seq in (seq_q, seq_k, seq_k)]
    tensors = tuple(_empty(*(shape[axis] for axis in order)).permute(back) for shape in shapes)
    return scaled_dot_product_attention, tensors, {"is_causal": True, "scale": draw.choice([1, 2])}


def _unaligned(draw):
    """Rows that TMA cannot address are copied, and so is the output."""
    function, (q, k, v), options = _dense(draw, 59)
    return function, (q, k, v), {"out": _empty(*q.shape[::-1]).permute(3, 2, 1, 0), **options}


def _packed(draw):
    tokens = _length(draw, 6000)
    offsets, longest = _integers(_length(draw, 40) + 1), _length(draw, tokens)
    q, k, v = _empty(tokens, 8, 64).split([4, 2, 2], 1)
    return attnkern.varlen_attention, (q, k, v, offsets, offsets, longest, longest), {"causal": True}


def _packed_with_options(draw):
    function, (q, k, v, offsets, _, longest, _), options = _packed(draw)
    slopes, sinks = (_empty(4, dtype=torch.float32) for _ in range(2))
    options |= {"alibi_slopes": slopes, "sinks": sinks, "dropout_p": 0.1, "deterministic": True, "window": (300, 0)}
    return function, (q, k, v, offsets, offsets.clone(), longest, _length(draw, 9000)), options


def _serving(draw, dtype=torch.bfloat16):
    requests = _length(draw, 300)
    longest = draw.choice([1, 4, _length(draw, 2000)])
    tokens = requests - 1 + longest
    q, new, caches = _empty(tokens, 32, 128), _empty(tokens, 8, 128), _empty(2, 50, 16, 8, 128, dtype=dtype)
    options = {"page_table": _integers(requests, 2048)[:, : _length(draw, 2048)], "causal": True}
    options |= {"cu_seqlens_q": _integers(requests + 1), "max_seqlen_q": longest, "k_new": new, "v_new": new}
    return attnkern.kvcache_attention, (q, *caches, _integers(requests)), {"out": torch.empty_like(q), **options}


def _serving_invariant(draw):
    function, arguments, options = _serving(draw)
    return function, arguments, {"invariant": True, **options}


def _serving_fp8(draw):
    function, arguments, options = _serving(draw, torch.float8_e4m3fn)
    return function, arguments, {"k_descale": 0.5, "v_descale": _empty(1, dtype=torch.float32), **options}


def _latent(draw):
    requests, pool = _length(draw, 200), _empty(50, 64, 1, 576)
    arguments = (_empty(requests, draw.choice([1, 2]), 16, 576), pool, pool[..., :512], _integers(requests))
    return attnkern.kvcache_attention, arguments, {"page_table": _integers(requests, _length(draw, 100))}


def _wide(draw):
    """Long enough for several rounds."""
    seq = draw.choice([_length(draw, 9000), draw.randint(8200, 8300)])
    return attnkern.attention, (_empty(1, seq, 4, 512), *_empty(2, 1, seq, 1, 512)), {"causal": True}


def _float32(draw):
    function, tensors, options = _dense(draw, 128)
    return function, tuple(_empty(*tensor.shape, dtype=torch.float32) for tensor in tensors), options


def _chosen(draw):
    function, (q, k, v), options = _dense(draw)
    return function, (q, k, v), {"key_indices": _integers(*q.shape[:2], 1, draw.choice([96, 2048])), **options}


def _chosen_in_a_cache(draw):
    function, (q, *rest), options = _latent(draw)
    return function, (q, *rest), {"key_indices": _integers(*q.shape[:2], 1, _length(draw, 2048)), **options}


def _writing(draw):
    tokens = _length(draw, 3000)
    return attnkern.write_cache, (*_empty(2, 50, 16, 8, 128), *_empty(2, tokens, 8, 128), _integers(tokens)), {}


def _any_head_dim(draw):
    """Such a size ends up as a constant of the kernel, or sends the call to another one."""
    return _dense(draw, draw.choice([64, 96, 128]))


def _with_tangents(make_call, draw):
    function, (q, k, v, *rest), options = make_call(draw)

    def jvp(primals, tangents, *rest, **options):
        return torch.func.jvp(lambda *qkv: function(*qkv, *rest, **options), primals, tangents)[1]

    return jvp, ((q, k, v), tuple(map(torch.empty_like, (q, k, v))), *rest), options


def _launches_of(log, function, arguments, options, trains):
    log.start((arguments, list(options.values())))
    if trains:
        arguments = (*(tensor.detach().requires_grad_() for tensor in arguments[:3]), *arguments[3:])
    results = [function(*arguments, **options)]
    if trains:
        results += torch.autograd.grad(results[0], arguments[:3], torch.empty_like(results[0]))
    return log.launches, [(log.described(each), each.shape, each.stride()) for each in results if each is not None]


def _replayed_share(make_call, variant, trains, calls):
    """Of the later half of the calls."""
    draw, log, planned = random.Random(0), Log(), []
    card = H100._replace(capability=(8, 0)) if variant == "ampere" else H100
    with absent_card(log, card), mock.patch.object(Launch, "run", autospec=True, side_effect=Launch.run) as run:
        for _ in range(calls):
            function, arguments, options = make_call(draw)
            options |= {} if variant is None else {"variant": variant}
            run.reset_mock()
            actual = _launches_of(log, function, arguments, options, trains)
            planned.append(run.called)
            with unreplayed():
                expected = _launches_of(log, function, arguments, options, trains)
            assert actual[0] and actual == expected
    return 1 - sum(planned[calls // 2 :]) / (calls - calls // 2)


_CALLS = [
    *((make, None, False) for make in (_generating, _generating_padded, _dense, _unaligned, _any_head_dim)),
    *((make, None, False) for make in (_serving, _serving_fp8, _latent, _writing, _layer_of_a_model)),
    *((make, None, True) for make in (_dense, _packed, _packed_with_options)),
    (_packed_with_options, "triton_persistent_tma", True),
    *((partial(_sdpa, order=order), None, True) for order in ((0, 1, 2, 3), (2, 0, 1, 3))),
    *((_sdpa, None, trains) for trains in (False, True)),
    (_dense, "triton", True),
    *((make, "ampere", True) for make in (_dense, _packed)),
    (_wide, "triton_tma", True),
    (_float32, None, False),
    (_any_head_dim, "triton_tma", False),
    (_serving, "triton", False),
    (_serving_invariant, None, False),
    (_chosen, "triton", True),
    *((_chosen_in_a_cache, variant, False) for variant in ("triton", None)),
    (_wide, None, False),
    *((partial(_with_tangents, make), None, False) for make in (_dense, _packed_with_options)),
]


@pytest.mark.parametrize(("make_call", "variant", "trains"), _CALLS)
def test_a_replay_launches_what_a_fresh_plan_would(make_call, variant, trains, without_interpreter):
    assert without_interpreter(_replayed_share, make_call, variant, trains, 120) > 0


def _widths_of_new_head_dims():
    widths = []
    with absent_card(lambda compiled, programs, q, *rest: widths.append(q.block_shape[-1])):
        for dim in (24, 32, 40, 48, 56, 104, 112, 200, 208):
            attnkern.attention(*[_empty(2, 1000, 4, dim)] * 3, variant="hopper")
    return widths


def test_a_head_dim_may_first_come_up_in_a_recording(without_interpreter):
    assert without_interpreter(_widths_of_new_head_dims) == [32, 32, 64, 64, 64, 128, 128, 256, 256]


@pytest.mark.usefixtures("replays_on_this_device")
@pytest.mark.parametrize("variant", [None if ON_GPU else "split_kv", TUNED])
def test_a_decode_with_one_more_key_is_replayed(variant):
    def step(keys):
        q, k, v, options = Case(1, keys, batch=2, heads=1, causal=True, seed=keys).inputs()
        attend_and_check(variant, q, k, v, **options)

    for keys in range(18, 23):
        step(keys)
    with only_replays():
        step(29)


@pytest.mark.usefixtures("replays_on_this_device")
def test_another_packed_batch_is_replayed_in_both_passes():
    def step(*lengths):
        train_and_check(TUNED, Packed(lengths, heads=1, dim=64 if ON_GPU else 16, causal=True).call())

    for lengths in ((3, 4), (5, 2, 3), (4, 5), (7, 1, 3), (6, 6)):
        step(*lengths)
    with only_replays():
        step(2, 3, 0, 8)


@pytest.mark.usefixtures("replays_on_this_device")
def test_another_batch_of_requests_is_replayed():
    def step(requests):
        case = Cached(1, tuple(range(20, 20 + requests)), append=True, heads=1, kv_heads=1, dim=64, capacity=32)
        serve_and_check("split_kv", case.call())

    for requests in (2, 3, 3, 3):
        step(requests)
    with mock.patch("attnkern.api.kvcache.validate_cached", side_effect=AssertionError):
        step(3)
    step(4)


def _noted(function):
    """With a step that stands for a kernel. Also lists the calls that were not replayed."""
    planned = []

    def call(tensor):
        planned.append(None)
        replay.as_one_step(lambda: None)
        return function(tensor)

    return replay.replayed(call), planned


@pytest.mark.usefixtures("replays_on_this_device")
@pytest.mark.parametrize(
    ("of_length", "is_general"),
    [
        (lambda n: (n + 1, 7 - n, -n * n // 3, 100 % n, n / 4, 2**n, n | 5, divmod(n, 3), n.bit_length()), True),
        (lambda n: (min(n, 9), max(n, 4), n % 2 == 0, n - 5 or 1, sorted([n, 6]), int(n / 10)), True),
        (lambda n: len(range(n)), False),
        (lambda n: ({8: "found"}.get(n), n in {9}), False),
        (lambda n: (int(n), float(n)), False),
        (lambda n: f"{n}", False),
        (lambda n: [0] * n, False),
    ],
)
def test_a_size_acts_as_its_number(of_length, is_general):
    fast, planned = _noted(lambda tensor: of_length(tensor.shape[0]))
    for length in [*range(1, 20)] * 4:
        assert fast(torch.empty(length, device=DEVICE)) == of_length(length)
    fast, planned = _noted(lambda tensor: of_length(tensor.shape[0]))
    for length in (20, 22, 24, 26, 28):
        assert fast(torch.empty(length, device=DEVICE)) == of_length(length)
    assert len(planned) == (4 if is_general else 5)


_STEPS = {
    "new_empty": lambda x: x.new_empty((x.shape[1], x.shape[0] - 1, 2)),
    "new_zeros": lambda x: x.new_zeros(x.shape[0], x.shape[2]),
    "new_full": lambda x: x.new_full((), 1.0).expand(x.shape),
    "zeros": lambda x: torch.zeros(x.shape, device=x.device),
    "as_strided": lambda x: x.as_strided(x.shape[1:], x.stride()[1:]),
    "__getitem__": lambda x: x[None, 1:, ..., None, :2],
    "contiguous": lambda x: x.contiguous(),
    "detach": lambda x: x.detach(),
    "expand": lambda x: x[:1].expand(x.shape[2], x.shape[1], -1, x.shape[2]),
    "flatten": lambda x: x.flatten(0, 1),
    "float": lambda x: x.float(),
    "to": lambda x: x.to(torch.float64),
    "transpose": lambda x: x.transpose(0, -1),
}


@pytest.mark.usefixtures("replays_on_this_device")
@pytest.mark.parametrize("name", [*layouts.FROM_ARGUMENTS, *layouts.FROM_LAYOUT])
def test_a_replay_knows_the_layout_of_each_step(name):
    def layout(tensor):
        made = _STEPS[name](tensor)
        return tuple(made.shape), made.stride(), made.numel(), made.is_contiguous(), made.data_ptr() % 16

    draw, (fast, planned) = random.Random(0), _noted(layout)
    for _ in range(300):
        tensor = torch.empty([draw.choice([1, draw.randint(2, 99)]) for _ in range(3)], device=DEVICE, dtype=torch.half)
        tensor = tensor.permute(draw.choice([(0, 1, 2), (1, 0, 2), (2, 0, 1)]))[:, :: draw.choice([1, 1, 1, 2])]
        assert fast(tensor) == layout(tensor)
    assert len(planned) < 300
