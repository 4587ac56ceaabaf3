"""Logits and gradients of small models against those with eager attention."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.compat import huggingface
from tests.compat.huggingface_models import (
    DECODERS,
    WINDOW,
    assert_as_eager,
    assert_same,
    assert_within_twice_the_error,
    both_passes,
    build,
    gradients,
    inputs_of,
    padding,
    positions,
    tokens,
    transformers,
    watch_calls,
)
from tests.support.machine import DEVICE, ON_GPU

DOCUMENTS = [(9, 1, 10), (20,), (2, 18)]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    return watch_calls(monkeypatch)


@pytest.mark.parametrize("kind", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
def test_padding(name, kind):
    assert_as_eager(name, padding(kind), input_ids=tokens(), attention_mask=padding(kind))


@pytest.mark.parametrize("kind", ["none", "left"])
@pytest.mark.parametrize("name", ["llama4", "modernbert"])
def test_chunks_and_windows_that_look_both_ways(name, kind):
    assert_as_eager(name, padding(kind), input_ids=tokens(), attention_mask=padding(kind))


@pytest.mark.filterwarnings("ignore:.*never calls attnkern")
def test_a_model_that_computes_with_its_mask_gets_the_dense_one():
    assert_as_eager("bloom", input_ids=tokens(), attention_mask=padding("left"))


def test_a_decoder_can_look_both_ways():
    assert_as_eager("llama", input_ids=tokens(), is_causal=False)


@pytest.mark.parametrize("name", DECODERS)
def test_rows_packed_by_position_ids(name):
    assert_as_eager(name, input_ids=tokens(), position_ids=positions(*DOCUMENTS), use_cache=False)


def offsets(rows):
    starts = torch.tensor([0, *(length for row in rows for length in row)]).cumsum(0).to(DEVICE, torch.int32)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 20, "max_length_k": 20}


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(("name", "rows"), [*((name, 1) for name in DECODERS), ("mistral", 3)])
def test_rows_packed_by_offsets(name, rows, use_cache):
    """Eager attention ignores the offsets, so each document is run alone."""
    ids, documents = tokens(rows), DOCUMENTS[:rows]
    inputs = {"position_ids": positions(*documents), "use_cache": use_cache, **offsets(documents)}
    eager = build(name, "eager")
    alone = [eager(part[None]).logits for row, cut in zip(ids, documents, strict=True) for part in row.split(cut)]
    logits = torch.cat(alone, 1).view(rows, 20, -1)
    assert_same(both_passes(build(name), input_ids=ids, **inputs), (logits, gradients(eager, logits)))


def test_an_encoder_without_padding_is_packed_by_offsets():
    eager, ids = build("bert", "eager"), tokens(1)
    logits = torch.cat([eager(part).logits for part in ids.split(DOCUMENTS[0], 1)], 1)
    actual = both_passes(build("bert"), input_ids=ids, position_ids=positions(DOCUMENTS[0]), **offsets(DOCUMENTS[:1]))
    assert_same(actual, (logits, gradients(eager, logits)))


def test_offsets_beside_padding():
    places, kept = positions(*DOCUMENTS), padding("holes")
    document = (places == 0).cumsum(1)
    seen = (document[:, :, None] == document[:, None]).tril() & kept.bool()[:, None]
    inputs = {"input_ids": tokens(), "position_ids": places}
    actual = both_passes(build("llama"), kept, **inputs, attention_mask=kept, **offsets(DOCUMENTS))
    assert_same(actual, both_passes(build("llama", "eager"), kept, **inputs, attention_mask=additive(seen[:, None])))


def additive(seen):
    return torch.where(seen, 0.0, torch.finfo(torch.float32).min)


@pytest.mark.parametrize("form", ["boolean", "float", "BlockMask"])
def test_a_4d_mask_of_the_users(form):
    seen = torch.rand(3, 1, 20, 20, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.5
    seen |= torch.eye(20, dtype=torch.bool, device=DEVICE)
    mask = {"boolean": seen, "float": additive(seen)}.get(form)
    if form == "BlockMask":
        mask = create_block_mask(lambda b, h, q_idx, kv_idx: seen[b, 0, q_idx, kv_idx], 3, None, 20, 20, DEVICE)
    expected = both_passes(build("llama", "eager"), input_ids=tokens(), attention_mask=additive(seen))
    assert_same(both_passes(build("llama"), input_ids=tokens(), attention_mask=mask), expected)


def test_rows_that_a_float_mask_hides_have_eagers_gradients_on_a_kernel(monkeypatch):
    watch_calls(monkeypatch, "triton")
    seen = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).tril(-3)
    inputs = {"input_ids": tokens(1, 8), "attention_mask": additive(seen)}
    ours, eager = (build("llama", name, num_hidden_layers=1) for name in ("attnkern", "eager"))
    assert_same(both_passes(ours, **inputs), both_passes(eager, **inputs))


@pytest.mark.parametrize("overlay", ["or_mask_function", "and_mask_function", "block_sequence_ids"])
@pytest.mark.parametrize("create", ["create_causal_mask", "create_sliding_window_causal_mask"])
def test_overlays(create, overlay, calls):
    blocks = torch.tensor([-1] * 4 + [0] * 9 + [-1] * 7, device=DEVICE).expand(3, -1)
    overlays = {
        "or_mask_function": lambda b, h, q_idx, kv_idx: blocks[b, kv_idx] == 0,
        "and_mask_function": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx) % 3 != 1,
        "block_sequence_ids": blocks,
    }
    results, kept = [], padding("right")
    for model in (build("mistral"), build("mistral", "eager")):
        embeds = torch.empty(3, 20, 0, device=DEVICE)
        mask = getattr(transformers.masking_utils, create)(
            model.config, embeds, kept, None, **{overlay: overlays[overlay]}
        )
        results.append(both_passes(model, kept, input_ids=tokens(), attention_mask=mask))
    assert_same(*results)
    assert_fit_for_kernels(calls)


def assert_fit_for_kernels(calls):
    """No tensor has both lengths, and every mod can be lowered."""
    assert calls
    for tensors, options in calls:
        assert options.get("bias") is None or options["bias"].shape[2] == 1
        assert attnkern.explain(*tensors, **options)["triton"] == ()


@pytest.mark.parametrize("name", ["qwen2", "llama4"])
def test_padding_and_packing_need_no_dense_mask(name, calls):
    build(name)(tokens(), attention_mask=padding("left"))
    build(name)(tokens(), position_ids=positions(*DOCUMENTS), use_cache=False)
    assert_fit_for_kernels(calls)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("has_mask", [True, False])
def test_unpadded_text_needs_no_mod(has_mask, use_cache, calls):
    build("qwen2")(tokens(), attention_mask=padding("none") if has_mask else None, use_cache=use_cache)
    assert [(options["causal"], options["window"]) for _, options in calls] == [(True, (WINDOW - 1, 0)), (True, None)]
    for (_, k, _), options in calls:
        assert k.shape[2] == 2 and k._base is not None
        assert not any(options.get(name) for name in ("bias", "mask_mod", "score_mod"))


@pytest.mark.parametrize("kind", ["none", "right"])
def test_cross_attention(kind):
    memory = torch.randn(3, 13, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    kept = None if kind == "none" else padding(kind, 13)
    assert_as_eager("bert_decoder", input_ids=tokens(), encoder_hidden_states=memory, encoder_attention_mask=kept)


@pytest.mark.parametrize("kind", ["none", "right"])
def test_position_bias(kind):
    decoder = {"decoder_input_ids": tokens(3, 13), "decoder_attention_mask": padding(kind, 13)}
    assert_as_eager("t5", input_ids=tokens(), attention_mask=padding(kind), **decoder)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_gradient_checkpointing(use_reentrant):
    model = build("gemma2")
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    inputs = {"input_ids": tokens(), "position_ids": positions(*DOCUMENTS), "use_cache": False}
    assert_same(both_passes(model, **inputs), both_passes(build("gemma2", "eager"), **inputs))


def test_dropout_applies_in_training_only(calls):
    model = build("llama", attention_dropout=0.5)
    trained, evaluated = model.train()(tokens()).logits, model.eval()(tokens()).logits
    assert [options["dropout_p"] for _, options in calls] == [0.5, 0.5, 0, 0]
    assert not torch.allclose(trained, evaluated, atol=0.1)


IN_BFLOAT16 = [("llama", "none"), ("llama", "left"), ("llama", "packed")]
if ON_GPU:
    IN_BFLOAT16 += [("qwen2", "none"), ("mistral", "right"), ("gemma2", "left"), ("gpt_oss", "none"), ("bert", "right")]


@pytest.mark.parametrize(("name", "form"), IN_BFLOAT16)
def test_bfloat16(name, form):
    counted, inputs = inputs_of(form, 300 if ON_GPU else 20)
    models = build(name, dtype=torch.bfloat16), build(name, "eager", torch.bfloat16), build(name, "eager")
    assert_within_twice_the_error(*(both_passes(model, counted, **inputs) for model in models))


def test_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        results = [both_passes(build("llama", name), input_ids=tokens()) for name in ("attnkern", "eager")]
    assert_within_twice_the_error(*results, both_passes(build("llama", "eager"), input_ids=tokens()))


def layer(*args, module=None, **keywords):
    q, k, v = torch.randn(3, 2, 2, 9, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    out, _ = transformers.AttentionInterface()["attnkern"](module or torch.nn.Module(), q, k, v, *args, **keywords)
    return out


def everything():
    return torch.ones(9, 9, dtype=torch.bool, device=DEVICE)


@pytest.mark.parametrize("window", [3, (-1, 4)], ids=str)
def test_a_window_without_a_mask_hides_nothing(window):
    torch.testing.assert_close(layer(None, sliding_window=window), layer(everything()))


def test_a_causal_layer_without_a_mask_sees_every_key_and_warns():
    module = torch.nn.Module()
    module.is_causal = True
    for keywords in ({"module": module}, {"is_causal": True}):
        with pytest.warns(UserWarning, match="marked causal but has no attention mask"):
            torch.testing.assert_close(layer(None, **keywords), layer(everything()))


def test_a_layer_in_evaluation_drops_nothing_whatever_rate_it_passes():
    torch.testing.assert_close(layer(None, dropout=0.5, module=torch.nn.Module().eval()), layer(None))


def by_hand(bias, sinks=None):
    """What `layer` should give, in float64."""
    q, k, v = torch.randn(3, 2, 2, 9, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float64)
    scores = q @ k.mT / 8 + bias
    weights = (scores if sinks is None else torch.cat([scores, sinks], -1)).softmax(-1)[..., :9]
    return (weights @ v).transpose(1, 2).float()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(4)).to(DEVICE)


def causal_mask():
    return transformers.AttentionMaskInterface()["attnkern"](2, 9, 9, device=DEVICE)


@pytest.mark.parametrize("beside", ["position_bias", "float mask", "BlockMask", "sinks"])
def test_offsets_beside_options_that_are_laid_out_by_rows(beside):
    starts = torch.tensor([0, 4, 9, 10, 18], device=DEVICE)
    sample = torch.tensor([[0] * 4 + [1] * 5, [2] + [3] * 8], device=DEVICE)
    apart = additive((sample[:, :, None] == sample[:, None]).tril())[:, None]
    bias, sinks = randn(2, 2, 9, 9), randn(2, 2, 9, 1)
    mask, keywords, expected = {
        "position_bias": (causal_mask(), {"position_bias": bias}, by_hand(apart + bias)),
        "float mask": (bias + additive(everything().tril()), {}, by_hand(apart + bias)),
        "BlockMask": (create_block_mask(lambda b, h, i, j: j <= i, 2, None, 9, 9, DEVICE), {}, by_hand(apart)),
        "sinks": (causal_mask(), {"sinks": sinks}, by_hand(apart, sinks)),
    }[beside]
    torch.testing.assert_close(layer(mask, cu_seq_lens_q=starts, cu_seq_lens_k=starts, **keywords), expected)


@pytest.mark.parametrize("form", ["record", "float"])
@pytest.mark.parametrize("block", [None, 2])
def test_a_sparse_layer_sees_the_keys_that_it_selects_and_its_mask_allows(block, form):
    """Each query selects the first key or block, the last, and its own. The fourth entry is padding."""
    place, size = torch.arange(9, device=DEVICE), block or 1
    indices = torch.stack([0 * place, 0 * place + 8 // size, place // size, 0 * place - 1], -1).expand(2, 9, 4)
    seen = (indices[0, :, :, None] == place // size).any(1).tril()
    module = torch.nn.Module()
    module.indexer = mock.Mock(block_size=block)
    mask = causal_mask() if form == "record" else additive(everything().tril())
    keywords = {"block_indices": indices[:, None]} if block else {"indices": indices}
    torch.testing.assert_close(layer(mask, module=module, **keywords), by_hand(additive(seen)))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_may_change_its_mask_in_place(mode, calls):
    seen = everything().tril()
    with mode():
        mask = causal_mask()
        assert torch.equal(mask[0, 0], additive(seen))
        layer(mask)
        assert_fit_for_kernels(calls)
        mask[:, :, :, 5].fill_(0)
        mask[:, :, 0, 7] = 0
        seen[:, 5] = seen[0, 7] = True
        torch.testing.assert_close(layer(mask), by_hand(additive(seen)))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "block_table"])
def test_keywords_that_cannot_be_honoured_are_refused_by_name(name):
    with pytest.raises(attnkern.Unsupported, match=f"honour {name}"):
        build("llama")(tokens(), **{name: True if name == "output_attentions" else torch.ones(2)})


def test_malformed_arguments_are_named():
    starts = torch.tensor([0, 9, 18], device=DEVICE)
    with pytest.raises(TypeError, match=r"^attention_mask has dtype"):
        layer(torch.ones(1, 1, 9, 9, dtype=torch.int64, device=DEVICE))
    with pytest.raises(TypeError, match=r"^cu_seq_lens_k"):
        layer(causal_mask(), cu_seq_lens_q=starts)
    with pytest.raises(ValueError, match=r"^attention_mask was made for lengths \(9, 12\)"):
        layer(transformers.AttentionMaskInterface()["attnkern"](2, 9, 12, device=DEVICE))


def test_a_mask_moves_between_devices_without_becoming_dense():
    mask = transformers.AttentionMaskInterface()["attnkern"](3, 20, 20, attention_mask=padding("left"), device=DEVICE)
    moved = mask.to("meta", non_blocking=True)
    assert moved.causal and moved.kept.is_meta and moved.kept.shape == (3, 1, 1, 20)


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.9.0")
    with pytest.raises(ImportError, match=r"5\.9\.0; expected 5\.17"):
        huggingface.register()


def test_transformers_is_not_needed_before_register(monkeypatch):
    # The import below binds this name anew, and monkeypatch then puts it back.
    monkeypatch.setattr(attnkern, "compat", attnkern.compat)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith(("attnkern.compat", "transformers"))]:
            del sys.modules[name]
        sys.modules["transformers"] = None
        fresh = importlib.import_module("attnkern.compat.huggingface")
        with pytest.raises(ImportError, match="transformers"):
            fresh.register()


def test_the_timing_example_gives_equal_losses(monkeypatch, capsys):
    flags = ["--tokens", "32", "--heads", "4", "--head-dim", "64", "--layers", "1", "--steps", "1"]
    monkeypatch.setattr(sys, "argv", ["llama_step.py", *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llama_step.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[0] for row in rows] == ["unpadded", "padded", "packed"]
    for *_, ours, theirs in rows:
        assert float(ours) == pytest.approx(float(theirs), abs=0.01)
