"""Decoding from each kind of cache, against eager attention."""

import pytest
import torch

import attnkern
from attnkern.mods.ir.traced import UserMods
from attnkern.mods.trace import trace
from tests.compat.huggingface_models import (
    CACHE,
    DECODERS,
    assert_same,
    assert_within_twice_the_error,
    build,
    decoded,
    gradients,
    new_cache,
    padding,
    tokens,
    transformers,
    watch_calls,
)
from tests.support.machine import HALF, ON_GPU

# The window is first not full, then crossed within a step, and then slides under steps of one and of several tokens.
STEPS = (4, 1, 3, 1, 1, 5, 1, 4)


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    return watch_calls(monkeypatch)


@pytest.mark.parametrize("kind", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", [*DECODERS, "llama4"])
def test_steps_of_any_size(name, cache, kind):
    kept = kind and padding(kind)
    assert_same(*([decoded(build(name, how), cache, STEPS, kept)] for how in ("attnkern", "eager")))


@pytest.mark.parametrize("kind", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"] if ON_GPU else ["llama"])
def test_bfloat16(name, cache, kind):
    models = build(name, dtype=torch.bfloat16), build(name, "eager", torch.bfloat16), build(name, "eager")
    kept = kind and padding(kind)
    assert_within_twice_the_error(*([decoded(model, cache, (16, 1, 1, 1, 1), kept)] for model in models))


@pytest.mark.parametrize(("kind", "is_a_mod"), [("left", False), ("holes", True)])
def test_padding_on_the_left_is_no_mod(kind, is_a_mod, calls):
    decoded(build("llama"), "dynamic", STEPS, padding(kind))
    options = calls[-1][1]
    assert (options.get("bias") is not None, "cache_leftpad" in options) == (is_a_mod, not is_a_mod)


def test_a_window_over_a_cache_that_keeps_everything():
    results = []
    for model in (build("mistral"), build("mistral", "eager")):
        cache = transformers.DynamicCache()
        results.append([torch.cat([model(part, **{CACHE: cache}).logits for part in tokens().split(STEPS, 1)], 1)])
    assert_same(*results)


def test_gradients_with_a_static_cache():
    results = []
    for model in (build("llama"), build("llama", "eager")):
        cache, (past, new) = new_cache(model, "static"), tokens().split((15, 5), 1)
        with torch.no_grad():
            model(past, **{CACHE: cache})
        logits = model(new, **{CACHE: cache}).logits
        results.append((logits, gradients(model, logits)))
    assert_same(*results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_later_steps_bring_no_new_mod(cache, calls):
    """Each new program would compile a kernel."""

    def programs(steps):
        calls.clear()
        decoded(build("llama4"), cache, steps, padding("holes"))
        requests = [(UserMods(options["bias"], options["mask_mod"], None, None), q) for (q, *_), options in calls]
        return {trace(*request).mask.text for request in requests}

    assert programs((4, 3, 1, 2, 1, 1, 5, 2, 1)) == programs((5, 2, 1))


@pytest.mark.parametrize("kind", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "t5"])
def test_generate(name, cache, kind):
    settings = {"cache_implementation": cache, "max_new_tokens": 5, "do_sample": False, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": padding(kind, 8)[:, 2:6]}
    settings["attention_mask"][:, -1] = 1
    ours, eager = (build(name, how).eval().generate(tokens(3, 4), **settings) for how in ("attnkern", "eager"))
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same(ours.logits, eager.logits)


def fetched_model():
    hub = pytest.importorskip("huggingface_hub")
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        try:
            # Without a network this fails at once, where `from_pretrained` would retry for each file.
            folder = hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], etag_timeout=3)
            return folder, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        except OSError as error:
            failure = error
    pytest.skip(f"no pretrained model can be fetched: {type(failure).__name__}")


def test_greedy_text_with_real_weights():
    folder, model = fetched_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(["The capital of France is", "Once upon a time, in a small village, there"], padding=True)
    batch = batch.convert_to_tensors("pt")
    assert not batch.attention_mask.all()
    texts = []
    for implementation in ("eager", "attnkern"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        texts.append(tokenizer.batch_decode(model.generate(**batch, max_new_tokens=8, do_sample=False)))
    assert texts[0] == texts[1]


def _rows_of(model, kept):
    """The output of the first layer's attention at the kept tokens, whose q, k and v are the same in every call."""
    seen, layer = [], model.model.layers[0].self_attn
    generator = torch.Generator().manual_seed(0)
    for linear in (layer.q_proj, layer.k_proj, layer.v_proj):
        table = torch.randn(100, linear.out_features, generator=generator).to(linear.weight)
        linear.forward = lambda x, table=table: table[x[..., :4].gt(0).sum(-1) * 10 + x[..., 4:12].gt(0).sum(-1)]
    layer.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return lambda: torch.cat([seen.pop(0) for _ in list(seen)], 1)[kept.bool()]


def test_invariant_decoding_gives_the_bits_of_a_padded_training_step(monkeypatch):
    pytest.importorskip("triton")
    watch_calls(monkeypatch, None if ON_GPU else "triton")
    model, left = build("mistral", dtype=HALF, num_hidden_layers=1), padding("left", 12)
    both = left * padding("right", 12).flip(0)
    rows, ids = _rows_of(model, both), tokens(3, 12)
    with attnkern.set_invariant(True):
        model(ids, attention_mask=both, use_cache=False)
        trained, cache = rows(), transformers.DynamicCache()
        with torch.no_grad():
            for start, stop in ((0, 11), (11, 12)):
                model(ids[:, start:stop], attention_mask=left[:, :stop], **{CACHE: cache})
        assert torch.equal(rows(), trained)
        with pytest.raises(attnkern.Unsupported, match="DynamicCache"):
            decoded(model, "dynamic", (8, 1))
