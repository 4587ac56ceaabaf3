"""`attnkern.compat.activate()`: which calls reach the kernels, which go on to the original, and how it is undone."""

import contextlib
import copy
import importlib.metadata
import importlib.util
import inspect
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_early

import attnkern
from attnkern.compat import flash_attn as adapter
from attnkern.dispatch import backends
from attnkern.triton.backend import TritonBackend
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, both_passes, draw

SHAPE = (2, 2, 20, 16)
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore::DeprecationWarning")


@pytest.fixture
def launches(monkeypatch):
    """The Problem of each forward pass on a kernel, which is the default on this device."""
    seen, forward = [], TritonBackend.forward
    monkeypatch.setattr(backends, "KERNEL_DEVICE", DEVICE)
    monkeypatch.setattr(TritonBackend, "forward", lambda self, problem: seen.append(problem) or forward(self, problem))
    torch.compiler.reset()
    return seen


@pytest.fixture
def switch(launches):
    with attnkern.compat.activate(always=True) as switch:
        yield switch


def _reasons(switch):
    return [route.reason for route in switch.counts.elements()]


def _compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


either_way = pytest.mark.parametrize("wrap", [lambda function: function, _compiled], ids=["eager", "compiled"])


def _causal(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def _by_head(q, k, v, **options):
    return plain.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


@either_way
def test_sdpa_runs_on_a_kernel(switch, launches, wrap):
    tensors = draw(SHAPE, SHAPE, SHAPE)
    exact = both_passes(partial(_by_head, causal=True), *tensors, dtype=torch.float64)
    assert_as_float64(both_passes(wrap(_causal), *tensors), exact)
    assert len(launches) == 1 and set(_reasons(switch)) == {None}


@either_way
@pytest.mark.parametrize(
    ("dim", "dtype", "reason"), [(16, torch.float64, "not torch.float64"), (584, torch.float32, "up to 576, not 584")]
)
def test_what_no_kernel_takes_goes_to_the_original(switch, launches, wrap, dim, dtype, reason):
    (q,) = draw((1, 2, 9, dim), dtype=dtype)
    assert torch.equal(wrap(_causal)(q, q, q), torch._C._nn.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert not launches and reason in _reasons(switch)[0]


@either_way
def test_what_the_adapter_refuses_goes_to_the_original(switch, launches, wrap):
    (q,) = draw(SHAPE)
    out = wrap(lambda q: functional.scaled_dot_product_attention(q, q, q, scale=torch.inf))(q)
    assert out.shape == q.shape and not launches
    assert _reasons(switch)[0].startswith("scale is inf")


def test_a_malformed_call_raises_pytorchs_error(switch):
    q, k = draw(SHAPE, (2, 2, 20, 8))
    with pytest.raises(RuntimeError):
        functional.scaled_dot_product_attention(q, k, k)
    with pytest.raises(TypeError):
        functional.scaled_dot_product_attention(q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["ours", "original"])
def test_a_causal_bias_keeps_its_meaning(switch, dtype):
    q, k = draw((1, 2, 5, 16), (1, 2, 9, 16), dtype=dtype)
    out = functional.scaled_dot_product_attention(q, k, k, attn_mask=causal_lower_right(5, 9))
    assert_as_float64(out, _by_head(q.double(), k.double(), k.double(), causal=True))


def test_a_subclass_keeps_its_own_rules(switch, launches):
    class Tagged(torch.Tensor):
        pass

    q = draw(SHAPE)[0].as_subclass(Tagged)
    assert type(_causal(q, q, q)) is Tagged
    assert not launches and _reasons(switch) == ["an argument is a Tagged"]


def test_exported_and_scripted_graphs_hold_pytorchs_op(switch):
    class Layer(nn.Module):
        def forward(self, q):
            return functional.scaled_dot_product_attention(q, q, q)

    (q,) = draw(SHAPE)
    for graph in (torch.export.export(Layer(), (q,)), torch.jit.trace(Layer(), q), torch.jit.script(Layer())):
        assert "scaled_dot_product_attention" in str(graph.graph) and "attnkern::" not in str(graph.graph)
    assert torch.jit.script(nn.MultiheadAttention(16, 2, device=DEVICE))(q[0], q[0], q[0])[0].shape == q[0].shape


@either_way
@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
def test_a_transformer_encoder(launches, wrap, is_training):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0, batch_first=True, device=DEVICE)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(is_training)
    (x,) = draw((2, 20, 32))
    padding = torch.arange(20, device=DEVICE) >= torch.tensor([[20], [13]], device=DEVICE)

    def run(model, dtype):
        function = partial(model, src_key_padding_mask=padding)
        with torch.set_grad_enabled(is_training):
            return both_passes(function, x, dtype=dtype) if is_training else function(x.to(dtype))

    exact = run(copy.deepcopy(model).double(), torch.float64)
    with attnkern.compat.activate(always=True):
        assert_as_float64(run(wrap(model), torch.float32), exact)
    assert len(launches) == 2


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_compiled_function_follows_the_switch(launches, kind):
    (q,) = draw(SHAPE)
    module = nn.MultiheadAttention(16, 1, device=DEVICE)
    graphs = []

    def call(q):
        return _causal(q, q, q) if kind == "function" else module(q[0], q[0], q[0], need_weights=False)

    compiled = torch.compile(call, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    compiled(q)
    with attnkern.compat.activate(always=True):
        compiled(q), compiled(q)
    compiled(q)
    # Inductor's cache goes by these graphs.
    assert ["attnkern" in code for code in graphs] == [False, True] and len(launches) == 2


def test_one_graph_serves_every_length(switch):
    compiled = _compiled(_causal, dynamic=True)
    compiled(*draw((2, 3, 70, 16)) * 3)
    (q,) = draw((4, 3, 90, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_float64(compiled(q, q, q), _by_head(*[q.double()] * 3, causal=True))


@either_way
def test_flex_attention(switch, launches, wrap):
    tensors = draw((2, 4, 20, 16), SHAPE, SHAPE, (4, 20))
    mask = flex.create_block_mask(lambda b, h, q_idx, kv_idx: kv_idx <= q_idx, None, None, 20, 20, DEVICE)
    attend = wrap(flex.flex_attention)

    def ours(q, k, v, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score + table[h, kv_idx]

        out, aux = attend(q, k, v, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
        assert out.is_contiguous()
        return out + aux.lse[..., None]

    def exact(q, k, v, table):
        out, lse = plain.attention(
            *(x.transpose(1, 2) for x in (q, k, v)), causal=True, bias=table[:, None], return_lse=True
        )
        return out.transpose(1, 2) + lse[..., None]

    assert_as_float64(both_passes(ours, *tensors), both_passes(exact, *tensors, dtype=torch.float64))
    assert len(launches) == 1 and set(_reasons(switch)) == {None}


@either_way
def test_flex_attention_gives_max_scores(switch, launches, wrap):
    (q,) = draw(SHAPE)
    _, aux = wrap(flex.flex_attention)(q, q, q, scale=0.5, return_aux=flex.AuxRequest(max_scores=True))
    assert_as_float64(aux.max_scores, (q.double() @ q.double().mT * 0.5).amax(3))
    assert aux.lse is None and len(launches) == 1


def test_flex_attention_keeps_a_mod_that_only_it_can_run(switch, launches):
    q, rows = draw(SHAPE, (20, 65))
    rows /= 4
    out = flex.flex_attention(q, q, q, lambda score, b, h, q_idx, kv_idx: score + rows[q_idx].dot(rows[kv_idx]))
    assert_as_float64(out, _by_head(*[q.double()] * 3, bias=rows.double() @ rows.double().T))
    assert not launches and "cannot be lowered" in _reasons(switch)[0]


@either_way
def test_varlen_attn(switch, launches, wrap):
    tensors, offsets = draw(*[(20, 2, 16)] * 3), torch.tensor([0, 7, 20], dtype=torch.int32, device=DEVICE)
    ours = wrap(lambda q, k, v: varlen.varlen_attn(q, k, v, offsets, offsets, 13, 13, window_size=(-1, 0)))
    exact = both_passes(partial(plain.packed_attention, offsets=offsets, causal=True), *tensors, dtype=torch.float64)
    assert_as_float64(both_passes(ours, *tensors), exact)
    assert len(launches) == 1


@pytest.mark.parametrize("is_paged", [False, True], ids=["slots", "pages"])
def test_varlen_attn_on_a_cache(switch, is_paged):
    q, k = draw((2, 2, 16), (2, 16, 2, 16))
    starts, used = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 1, 2], [5, 11]))
    pool, cu_k, table = (k, None, starts[:2, None]) if is_paged else (k.flatten(0, 1), 16 * starts, None)
    out = varlen.varlen_attn(q, pool, pool, starts, cu_k, 1, 16, seqused_k=used, block_table=table)
    for row, length in enumerate(used.tolist()):
        keys = k[None, row, :length].double()
        assert_as_float64(out[row], plain.attention(q[None, None, row].double(), keys, keys)[0, 0])
    assert _reasons(switch) == [None]


@either_way
@pytest.mark.parametrize("module", ["flash_attn", "flash_attn.flash_attn_interface", "flash_attn_interface"])
def test_flash_attn_can_be_imported(switch, launches, module, wrap):
    function, tensors = importlib.import_module(module).flash_attn_func, draw(*[(2, 20, 2, 16)] * 3)
    exact = both_passes(partial(plain.attention, causal=True), *tensors, dtype=torch.float64)
    assert_as_float64(both_passes(partial(wrap(function), causal=True), *tensors), exact)
    assert len(launches) == 1 and "window_size" in inspect.signature(function).parameters


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hides any real flash_attn, and installs one with the given source."""

    def write(source):
        (tmp_path / "flash_attn").mkdir()
        (tmp_path / "flash_attn" / "__init__.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        monkeypatch.delitem(sys.modules, name)
    yield write
    sys.modules.pop("flash_attn", None)


def test_an_installed_flash_attn_gets_the_rest_and_is_restored(launches, install):
    install("def flash_attn_func(q, k, v): return 'original'")
    import flash_attn

    before, (q,) = dict(vars(flash_attn)), draw(SHAPE)
    with attnkern.compat.activate(always=True):
        assert flash_attn.flash_attn_func(q, q, q).shape == q.shape and len(launches) == 1
        assert flash_attn.flash_attn_func(*[q.double()] * 3) == "original"
    assert vars(flash_attn) == before


def test_without_a_working_flash_attn_the_torch_variant_runs_and_libraries_see_a_release(launches, install):
    install("raise ImportError('undefined symbol')")
    (q,) = draw(SHAPE, dtype=torch.float64)
    with attnkern.compat.activate(always=True) as switch:
        from flash_attn import flash_attn_func
        from flash_attn.bert_padding import pad_input  # noqa: F401
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward
        from flash_attn.layers.rotary import apply_rotary_emb  # noqa: F401

        torch.testing.assert_close(flash_attn_func(q, q, q), plain.attention(q, q, q))
        assert importlib.util.find_spec("flash_attn") and importlib.metadata.version("flash-attn").startswith("2.")
        assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]
        with pytest.raises(attnkern.Unsupported, match="private passes"):
            _wrapped_flash_attn_forward(q, q, q)
    assert "1 call of flash_attn.flash_attn_func: attnkern's torch variant (" in switch.report()
    assert "flash_attn" not in sys.modules and not hasattr(adapter.flash_attn_func, "__wrapped__")


def _state():
    functions = functional.scaled_dot_product_attention, functional.multi_head_attention_forward, imported_early
    fused = torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd
    return *functions, *fused, flex.flex_attention, varlen.varlen_attn


def test_it_is_undone_even_by_an_error(launches):
    before, finders, (q,) = _state(), list(sys.meta_path), draw(SHAPE)
    with contextlib.suppress(KeyError), attnkern.compat.activate(always=True):
        assert all(old != new for old, new in zip(before, _state(), strict=True))
        kept = functional.scaled_dot_product_attention
        raise KeyError
    assert _state() == before and sys.meta_path == finders
    assert torch.equal(kept(q, q, q), imported_early(q, q, q)) and not launches


def test_only_the_outermost_switch_turns_it_off(switch):
    attnkern.compat.activate(always=True).remove()
    imported_early(*draw(SHAPE, SHAPE, SHAPE))
    assert _reasons(switch) == [None]


def test_pytorchs_hook_turns_it_on_and_off():
    before = _state()
    torch.nn.attention.activate_flash_attention_impl("attnkern")
    during = _state()
    torch.nn.attention.restore_flash_attention_impl()
    assert during != before == _state()
