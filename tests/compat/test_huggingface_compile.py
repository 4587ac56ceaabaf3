"""Models under torch.compile, which must neither break the graph nor trace again at each length or step."""

import pytest
import torch

from tests.compat.huggingface_models import (
    assert_within_twice_the_error,
    both_passes,
    build,
    inputs_of,
    padding,
    tokens,
    transformers,
)
from tests.support.machine import DEVICE, ON_GPU

# Inductor compiles a whole model. Only the thread method ends a wait for a hung kernel.
pytestmark = pytest.mark.timeout(300, method="thread" if ON_GPU else "signal")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def three_models(name, **changes):
    """With attnkern in bfloat16, then the two that give the error of eager attention."""
    kinds = ("attnkern", torch.bfloat16), ("eager", torch.bfloat16), ("eager", torch.float32)
    return [build(name, *kind, **changes) for kind in kinds]


@pytest.mark.parametrize(
    ("name", "form"), [pytest.param("mistral", "left", marks=pytest.mark.gpu), ("llama", "packed")]
)
def test_one_graph_serves_every_length(name, form):
    model, *eager = three_models(name, num_hidden_layers=1)
    # Tracing a model's backward pass with symbolic shapes takes 20 s, which the run without a GPU cannot spare.
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager" if ON_GPU else "eager")
    for stance, length in [("default", 21), ("fail_on_recompile", 27)]:
        counted, inputs = inputs_of(form, length)
        with torch.compiler.set_stance(stance):
            actual = both_passes(model, counted, compiled, **inputs)
        assert_within_twice_the_error(actual, *(both_passes(other, counted, **inputs) for other in eager))


def test_offsets_break_no_graph():
    model, *eager = three_models("llama", num_hidden_layers=1)
    starts = torch.tensor([0, 7, 21, 42, 43, 63], dtype=torch.int32, device=DEVICE)
    _, inputs = inputs_of("packed", 21)
    # With a cache, the positions alone would not keep the samples apart.
    packed = inputs | {"use_cache": True, "cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    actual = both_passes(model, None, torch.compile(model, fullgraph=True, backend="eager"), **packed)
    assert_within_twice_the_error(actual, *(both_passes(other, **inputs) for other in eager))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["left", "packed"])
def test_training_in_cuda_graphs(form):
    model, *eager = three_models("llama", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        counted, inputs = inputs_of(form, 300)
        # The rows change places, so a graph that kept an old mask would show.
        counted = None if counted is None else counted.roll(step, 0)
        inputs = {name: x.roll(step, 0) for name, x in inputs.items() if name != "use_cache"} | {"use_cache": False}
        actual = both_passes(model, counted, compiled, **inputs)
        model.zero_grad()
        assert_within_twice_the_error(actual, *(both_passes(other, counted, **inputs) for other in eager))


def generated_logits(model, kept, **settings):
    """The tokens are forced, since rounding could make two models choose different ones."""
    text = tokens(3, 12)
    result = model.eval().generate(
        text[:, :8],
        attention_mask=kept,
        max_new_tokens=4,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda row, so_far: [text[row, len(so_far)].item()],
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return [torch.stack(result.logits)]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("left", None), *(pytest.param(kind, "reduce-overhead", marks=pytest.mark.gpu) for kind in ("none", "left"))],
)
def test_generate_compiles_its_static_cache_once(kind, mode):
    model, *eager = three_models("llama", num_hidden_layers=1)
    config = transformers.CompileConfig(fullgraph=True, backend="inductor" if mode else "aot_eager", mode=mode)
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    actual = generated_logits(model, padding(kind, 8), cache_implementation="static", compile_config=config)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert_within_twice_the_error(actual, *(generated_logits(other, padding(kind, 8)) for other in eager))
