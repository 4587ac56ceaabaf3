"""Tokens a second from transformers' continuous batching. `python -m benchmarks.generate_batch` prints them.

The model has layers of Llama-3-8B's shape, in bfloat16 with random weights. Its best two logits are often so close that
rounding picks between them. So a token is checked by how far it falls short of the best, in float32.
"""

import copy
import inspect
import statistics
import time
from typing import Any, NamedTuple

import torch

from benchmarks.harness import subject
from benchmarks.harness.oracles import oracle


class Run(NamedTuple):
    layers: int = 4
    heads: int = 32
    dim: int = 128
    vocabulary: int = 32000
    requests: int = 32
    longest_prompt: int = 1024
    new_tokens: int = 64


class Generated(NamedTuple):
    tokens: list[list[int]]
    seconds: float  # from the first request to the last token
    whole_seconds: float  # of the call, which also makes the cache and captures CUDA graphs


def new_model(run: Run, device: str) -> Any:
    import transformers

    width = run.heads * run.dim
    sizes: dict[str, Any] = {"vocab_size": run.vocabulary, "hidden_size": width, "intermediate_size": 7 * width // 2}
    sizes.update(num_hidden_layers=run.layers, num_attention_heads=run.heads, num_key_value_heads=run.heads // 4)
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=run.longest_prompt + run.new_tokens)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts(run: Run) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    lengths = torch.linspace(run.longest_prompt // 8, run.longest_prompt, run.requests).int().tolist()
    return [torch.randint(run.vocabulary, (length,), generator=generator).tolist() for length in lengths]


def generate(model: Any, name: str, run: Run, *, has_graphs: bool) -> Generated:
    import transformers

    generation = transformers.GenerationConfig(max_new_tokens=run.new_tokens, do_sample=False, eos_token_id=-1)
    # Pages have 256 tokens. SDPA's mask is as wide as the cache, so that is no larger than it must be.
    pages = run.requests * (2 + (run.longest_prompt + run.new_tokens) // 256)
    settings: dict[str, Any] = {"num_blocks": pages, "max_batch_tokens": 2 * run.longest_prompt}
    # Otherwise transformers would move "sdpa" to FlashAttention, if it finds that.
    if "auto_switch_to_flash" in inspect.signature(transformers.ContinuousBatchingConfig).parameters:
        settings["auto_switch_to_flash"] = False
    elif name == "sdpa":
        name = "paged|sdpa"
    model.set_attn_implementation(name)
    batching, requests = transformers.ContinuousBatchingConfig(**settings, use_cuda_graph=has_graphs), prompts(run)
    began = time.perf_counter()
    results = list(model.generate_batch(requests, generation, batching, progress_bar=False).values())
    whole_seconds = time.perf_counter() - began
    oracle.require([result.error for result in results] == [None] * run.requests, f"{name} failed a request")
    seconds = max(result.lifespan[1] for result in results) - min(result.created_time for result in results)
    return Generated([result.generated_tokens for result in results], seconds, whole_seconds)


@torch.no_grad()
def check(model: Any, run: Run, ours: Generated, theirs: Generated) -> None:
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("eager")

    def shortfall(generated: Generated) -> float:
        """The worst, over a quarter of the requests."""
        gaps = []
        for prompt, tokens in list(zip(prompts(run), generated.tokens, strict=True))[::4]:
            text = torch.tensor([prompt + tokens], device=model.device)
            logits = exact(text[:, :-1], logits_to_keep=run.new_tokens).logits[0]
            gaps.append(logits.amax(1) - logits.gather(1, text[0, len(prompt) :, None])[:, 0])
        return float(torch.cat(gaps).max())

    worst, allowed = shortfall(ours), 2 * shortfall(theirs)
    oracle.require(worst <= allowed, f"a token's logit is {worst:.3g} below the best; expected at most {allowed:.3g}")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("error: this needs a GPU")
    run, attnkern = Run(), subject.transformers_name()
    model, ways = new_model(run, "cuda"), [(name, graphs) for name in ("sdpa", attnkern) for graphs in (False, True)]
    # The first round compiles kernels.
    first, *rounds = [{way: generate(model, way[0], run, has_graphs=way[1]) for way in ways} for _ in range(4)]
    for way in ways:
        check(model, run, first[way], first[ways[0]])
        rate = run.requests * run.new_tokens / statistics.median(each[way].seconds for each in rounds)
        whole = statistics.median(each[way].whole_seconds for each in rounds)
        print(f"{way[0]}, {'with' if way[1] else 'no'} CUDA graphs: {rate:.0f} tokens a second, {whole:.2f} s a call")
