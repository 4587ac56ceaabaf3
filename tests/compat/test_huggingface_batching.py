"""`generate_batch`, transformers' continuous batching."""

import pytest
import torch

import attnkern
from attnkern.compat.huggingface import paged
from tests.compat.huggingface_models import build, transformers
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw

PROMPTS = [[5, 7, 9], list(range(1, 21)), [8] * 11]
pytestmark = pytest.mark.skipif(
    not hasattr(transformers.generation.continuous_batching.initialization, "ensure_block_table_is_available"),
    reason="this release hands its cache to the attention function",
)


def _tokens(model):
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # The second prompt takes two steps, the last of them beside a request that decodes.
    batching = transformers.ContinuousBatchingConfig(page_size=8, num_blocks=64, max_batch_tokens=16)
    results = model.generate_batch(PROMPTS, generation, batching).values()
    assert [result.error for result in results] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results]


@pytest.mark.parametrize(
    ("name", "original", "is_paged"), [("llama", "sdpa", True), ("qwen2", "sdpa", False), ("gpt_oss", "eager", False)]
)
def test_it_gives_the_same_tokens(monkeypatch, name, original, is_paged):
    tables = []

    def watched(*tensors, **options):
        tables.append(options["page_table"])
        return attnkern.kvcache_attention(*tensors, **options, variant="split_kv")

    monkeypatch.setattr(paged, "kvcache_attention", watched)
    model = build(name)
    assert _tokens(model) == _tokens(build(name, original))
    # transformers has no table for a sliding layer.
    assert bool(tables) == is_paged and model.config._attn_implementation == "attnkern"


def test_a_request_that_pads_the_batch_writes_nothing_and_gives_zeros():
    q, new, cache = draw((1, 2, 2, 16), (1, 2, 2, 16), (3, 4, 2, 16))
    lists = {"cu_seq_lens_q": [0, 1, 1], "cu_seq_lens_k": [0, 3, 3], "block_table": [[2], [-1]]}
    keywords = {name: torch.tensor(each, dtype=torch.int32, device=DEVICE) for name, each in lists.items()}
    k_cache, v_cache = cache.clone(), cache.clone()
    out = paged.attend(q, new, new, {"causal": True}, keywords | {"k_cache": k_cache, "v_cache": v_cache})
    cache[2, 2] = new[0, 0]
    assert torch.equal(k_cache, cache) and not out[0, 1].any()
    assert_as_float64(out[:, :1], plain.attention(q[:, :1].double(), *[cache[2:, :3].double()] * 2))
