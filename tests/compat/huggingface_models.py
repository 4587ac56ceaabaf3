"""Small random models of transformers, their inputs, and the comparison with their eager attention."""

import copy
import functools
import inspect

import pytest
import torch

import attnkern
from attnkern.compat import huggingface
from tests.support.machine import DEVICE

transformers = pytest.importorskip("transformers")
layer = pytest.importorskip("attnkern.compat.huggingface.layer")
huggingface.register()

VOCABULARY, WINDOW = 50, 6
# The name under which a model takes its cache has changed.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    # Large enough for attention to be far from uniform.
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 64}
_BOTH_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_BERT = {**_SIZES, "hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", {**_DECODER, **_BOTH_LAYERS, "use_sliding_window": True}),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": WINDOW}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, **_BOTH_LAYERS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 48},
    ),
    # Every token goes to both experts, or rounding could send it to another one.
    "gpt_oss": (
        "GptOssForCausalLM",
        {
            **_DECODER,
            **_BOTH_LAYERS,
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "experts_implementation": "eager",
        },
    ),
    "llama4": (
        "Llama4ForCausalLM",
        {**_DECODER, "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "moe_layers": []}
        | {"intermediate_size_mlp": 32},
    ),
    "bert": ("BertForMaskedLM", {**_BERT, **_NO_DROPOUT}),
    "bert_decoder": ("BertLMHeadModel", {**_BERT, **_NO_DROPOUT, "is_decoder": True, "add_cross_attention": True}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {**_BERT, "local_attention": WINDOW, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 32, "d_kv": 64, "num_heads": 2, "num_layers": 1}
        | {"dropout_rate": 0.0, "decoder_start_token_id": 0, "eos_token_id": None},
    ),
    "bloom": ("BloomForCausalLM", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 1, "n_head": 2}),
}
DECODERS = ("llama", "qwen2", "mistral", "gemma2", "gpt_oss")


@functools.cache
def _original(name, implementation, changes):
    class_name, settings = _MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**settings | dict(changes), attn_implementation=implementation))


def build(name, implementation="attnkern", dtype=torch.float32, **changes):
    """Every implementation gets the same weights."""
    return copy.deepcopy(_original(name, implementation, tuple(changes.items()))).to(DEVICE, dtype)


def watch_calls(monkeypatch, variant=None):
    """Returns a list that gets the tensors and the options of each call that a layer makes of attnkern.

    On a GPU, float32 runs on `torch` unless a variant is named: each mask would compile kernels of its own, and the
    tests in bfloat16 are the ones that reach those.
    """
    calls = []

    def watched(function, *tensors, **options):
        calls.append((tensors, options))
        return function(*tensors, **options, variant=variant or ("torch" if tensors[0].itemsize == 4 else None))

    for module, function in [
        ("layer", attnkern.attention),
        ("layer", attnkern.kvcache_attention),
        ("packing", attnkern.varlen_attention),
    ]:
        monkeypatch.setattr(
            f"attnkern.compat.huggingface.{module}.{function.__name__}", functools.partial(watched, function)
        )
    # A replay would pass them by.
    monkeypatch.setattr(layer, "_attend_to_band", inspect.unwrap(layer._attend_to_band))
    return calls


def tokens(batch=3, length=20):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def padding(kind, length=20):
    """For three rows, of which the first is whole."""
    place = torch.arange(length, device=DEVICE)
    missing = torch.tensor([[0], [3], [length // 2 - 1]], device=DEVICE)
    masks = {
        "none": place + missing >= 0,
        "left": place >= missing,
        "right": place < length - missing,
        "holes": (place * missing) % 5 != 2,
    }
    return masks[kind].long()


def positions(*rows):
    """Each row is the lengths of the documents in it."""
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows]).to(DEVICE)


def inputs_of(form, length):
    """The tokens that count, and the inputs, for packed rows or a kind of padding."""
    if form == "packed":
        documents = [(length // 3, length - length // 3), (length,), (1, length - 1)]
        return None, {"input_ids": tokens(3, length), "position_ids": positions(*documents), "use_cache": False}
    return padding(form, length), {"input_ids": tokens(3, length), "attention_mask": padding(form, length)}


def both_passes(model, counted=None, run=None, **inputs):
    """The logits of the counted tokens, and all the gradients that a loss on those gives."""
    logits = (model if run is None else run)(**inputs).logits
    logits = logits if counted is None else logits[counted.bool()]
    return logits.detach().clone(), gradients(model, logits)


def gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    model.zero_grad()
    (logits * weights).sum().backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same(actual, expected):
    """Up to float32's rounding, which scales with the largest logit or gradient."""
    for ours, theirs in zip(actual, expected, strict=True):
        largest = max(x.abs().max().item() for x in (theirs.values() if isinstance(theirs, dict) else [theirs]))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * largest)


def assert_as_eager(name, counted=None, **inputs):
    assert_same(both_passes(build(name), counted, **inputs), both_passes(build(name, "eager"), counted, **inputs))


def assert_within_twice_the_error(actual, rounded, exact):
    """Of eager attention in the same dtype. The norm is over all the logits, and over all the gradients."""
    for results in zip(actual, rounded, exact, strict=True):
        ours, theirs, truth = (
            torch.cat([x.flatten() for x in (result.values() if isinstance(result, dict) else [result])]).float()
            for result in results
        )
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm()


def new_cache(model, kind):
    """Either kind slides in the layers that have a window."""
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=32)
    return transformers.DynamicCache(config=model.config)


@torch.no_grad()
def decoded(model, kind, steps, kept=None):
    """The logits of the kept tokens, when the model is given so many more in each step."""
    cache, logits, seen = new_cache(model, kind), [], 0
    for part in tokens(3, sum(steps)).split(steps, 1):
        seen += part.shape[1]
        logits.append(model(part, attention_mask=None if kept is None else kept[:, :seen], **{CACHE: cache}).logits)
    return torch.cat(logits, 1) if kept is None else torch.cat(logits, 1)[kept[:, :seen].bool()]
