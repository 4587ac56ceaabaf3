"""`generate_batch`, transformers' continuous batching."""

import pytest
import torch

import attnkern
from attnkern.compat.huggingface import paged, release
from tests.compat.huggingface_models import build, transformers
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw

PROMPTS = [[5, 7, 9], list(range(1, 21)), [8] * 11]
PAGE = "block_size" if release() == (5, 17) else "page_size"
pytestmark = pytest.mark.skipif((5, 17) < release() < (5, 27), reason="this release is refused")
if release() == (5, 17):
    pytest.importorskip("psutil", reason="this release finds no memory for the cache without it")


def _tokens(model):
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # The second prompt takes two steps, the last of them beside a request that decodes.
    sizes = {PAGE: 8, "num_blocks": 64, "max_batch_tokens": 16}
    # Eager experts wait for the GPU, so no CUDA graph can hold them.
    graphs = False if model.config.model_type == "gpt_oss" else None
    batching = transformers.ContinuousBatchingConfig(**sizes, use_cuda_graph=graphs)
    results = model.generate_batch(PROMPTS, generation, batching).values()
    assert [result.error for result in results] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results]


@pytest.mark.parametrize(
    ("name", "original", "is_paged"),
    [("llama", "sdpa", True), ("qwen2", "sdpa", False), ("mistral", "sdpa", False), ("gpt_oss", "eager", False)],
)
def test_it_gives_the_same_tokens(monkeypatch, name, original, is_paged):
    tables = []

    def watched(*tensors, **options):
        tables.append(options["page_table"])
        return attnkern.kvcache_attention(*tensors, **options, variant="split_kv")

    monkeypatch.setattr(paged, "kvcache_attention", watched)
    model = build(name)
    # On a GPU, ours run in CUDA graphs.
    assert _tokens(model) == _tokens(build(name, original))
    # transformers has no table for a sliding layer.
    assert bool(tables) == is_paged and model.config._attn_implementation == "attnkern"


@pytest.mark.gpu
def test_a_busy_gpu_does_not_clear_the_inputs_of_the_first_step(monkeypatch):
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    expected = _tokens(build("llama", "sdpa"))
    clear, compute = ContinuousBatchingIOs._reset_static_tensors, ModelRunner.compute_batch

    def clear_late(self, full_reset=False):
        if full_reset and self.device.type == "cuda":
            torch.cuda._sleep(10**8)
        clear(self, full_reset)

    # While another process has the GPU, kernels wait and copies do not.
    def compute_later(self, *args, **kwargs):
        self.inputs_and_outputs.compute_stream.wait_stream(torch.cuda.current_stream())
        return compute(self, *args, **kwargs)

    monkeypatch.setattr(ContinuousBatchingIOs, "_reset_static_tensors", clear_late)
    monkeypatch.setattr(ModelRunner, "compute_batch", compute_later)
    assert _tokens(build("llama")) == expected


@pytest.mark.skipif(release() == (5, 17), reason="this release has a path of its own")
def test_a_release_with_another_cache_is_refused(monkeypatch):
    monkeypatch.delattr(paged.initialization, "ensure_block_table_is_available")
    with pytest.raises(attnkern.Unsupported, match=r"Install 5\.17, or 5\.27"):
        _tokens(build("llama"))


def test_a_request_that_pads_the_batch_writes_nothing_and_gives_zeros():
    q, new, cache = draw((1, 2, 2, 16), (1, 2, 2, 16), (3, 4, 2, 16))
    lists = {"cu_seq_lens_q": [0, 1, 1], "cu_seq_lens_k": [0, 3, 3], "block_table": [[2], [-1]]}
    keywords = {name: torch.tensor(each, dtype=torch.int32, device=DEVICE) for name, each in lists.items()}
    k_cache, v_cache = cache.clone(), cache.clone()
    out = paged.attend(q, new, new, {"causal": True}, keywords | {"k_cache": k_cache, "v_cache": v_cache})
    cache[2, 2] = new[0, 0]
    assert torch.equal(k_cache, cache) and not out[0, 1].any()
    assert_as_float64(out[:, :1], plain.attention(q[:, :1].double(), *[cache[2:, :3].double()] * 2))
