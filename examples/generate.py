"""Generates tokens with a paged KV cache, and compares the logits with those of full recomputation by SDPA.

Run `python examples/generate.py`. It exits with an error if they part. The model's weights are random.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnkern

PROMPT_LENGTHS = (1, 16, 45, 90)
STEPS = 40
PAGE_SIZE, PAGES, MAX_PAGES = 16, 32, 9  # tokens in a page, pages in the pool, and the most that one request has
VOCABULARY, WIDTH = 256, 128
LAYERS, HEADS, KV_HEADS, HEAD_DIM = 2, 4, 2, 64
ROTARY_BASE = 100

# Takes the index of a layer, and its q, k and v.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Setup:
    device: str
    dtype: torch.dtype
    largest_gap: float  # between two logits


GPU = Setup("cuda", torch.float16, largest_gap=0.02)
CPU = Setup("cpu", torch.float32, largest_gap=0.0001)


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """The rotary position embedding of `[..., heads, dim]`, where `positions` is `[...]`."""
    pairs = x.shape[-1] // 2
    frequencies = (torch.arange(pairs, device=x.device) * (-math.log(ROTARY_BASE) / pairs)).exp()
    angles = positions[..., None, None] * frequencies
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.from_heads = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        # With the default weights attention is nearly a plain mean, and a wrong key would hardly show.
        nn.init.normal_(self.to_qkv.get_parameter("1.weight"), std=1.5 * WIDTH**-0.5)

    def forward(self, x: Tensor, positions: Tensor, attend: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], -2)
        x = x + self.from_heads(attend(rotate(q, positions), rotate(k, positions), v).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.to_logits = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """`tokens` and `positions` are `[batch, seq]`, or packed `[tokens]`."""
        x = self.embed(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, positions, functools.partial(attend, layer))
        return self.to_logits(x)


class PagedCache:
    """Its tensors only ever change in place, because a CUDA graph holds on to their addresses."""

    def __init__(self, setup: Setup, requests: int) -> None:
        # Slots and table entries that are not in use may hold anything.
        shape = (LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, HEAD_DIM)
        self.pool = torch.full(shape, torch.nan, dtype=setup.dtype, device=setup.device)
        self.page_table = torch.full((requests, MAX_PAGES), -1, dtype=torch.int32, device=setup.device)
        self.lengths = torch.zeros(requests, dtype=torch.int32, device=setup.device)
        self.free_pages, self.pages_held = torch.randperm(PAGES).tolist(), [0] * requests

    def reserve(self, lengths: list[int]) -> None:
        """Gives each request pages until it has room for so many tokens."""
        for request, length in enumerate(lengths):
            while self.pages_held[request] * PAGE_SIZE < length:
                self.page_table[request, self.pages_held[request]] = self.free_pages.pop()
                self.pages_held[request] += 1

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None = None) -> Tensor:
        """Writes `k` and `v` after each request's cached tokens, and attends to them all. It leaves `lengths` alone."""
        k_cache, v_cache = self.pool[layer]
        return attnkern.kvcache_attention(
            q,
            k_cache,
            v_cache,
            self.lengths,
            page_table=self.page_table,
            k_new=k,
            v_new=v,
            cu_seqlens_q=offsets,
            causal=True,
        )


def prefill(model: Transformer, cache: PagedCache, prompts: list[Tensor]) -> Tensor:
    """Runs every prompt in one packed call, and returns the logits after the last token of each."""
    lengths, device = [len(prompt) for prompt in prompts], prompts[0].device
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])
    cache.reserve(lengths)
    logits = model(torch.cat(prompts), positions, functools.partial(cache.attend, offsets=offsets))
    cache.lengths += offsets.diff()
    return logits[offsets[1:] - 1]


def as_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Captures `step` once. Every replay overwrites the tensor that it returns."""
    step()  # compiles the kernels, which cannot be done during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def generate(setup: Setup, model: Transformer, prompts: list[Tensor]) -> Tensor:
    """The logits of each token generated, `[requests, 1 + STEPS, VOCABULARY]`. The token is their argmax."""
    cache = PagedCache(setup, len(prompts))
    logits = [prefill(model, cache, prompts)]
    latest = logits[0].argmax(1, keepdim=True)

    def decode() -> Tensor:
        # Until the lengths move on, running this again only writes the same slots again.
        return model(latest, cache.lengths[:, None], cache.attend)[:, 0]

    cache.reserve([len(prompt) + 1 for prompt in prompts])
    step = as_graph(decode) if setup.device == "cuda" else decode
    for generated in range(1, STEPS + 1):
        cache.reserve([len(prompt) + generated for prompt in prompts])
        logits.append(step().clone())
        latest.copy_(logits[-1].argmax(1, keepdim=True))
        cache.lengths += 1
    return torch.stack(logits, 1)


def with_sdpa(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float32, so that the gap is not the rounding of SDPA."""
    dtype = q.dtype
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).to(dtype)


def recompute(model: Transformer, prompt: Tensor, generated: Tensor) -> Tensor:
    """The same logits without a cache. It is given the same tokens, so that a near-tie cannot lead it elsewhere."""
    tokens = torch.cat([prompt, generated[:-1]])[None]
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return model(tokens, positions, with_sdpa)[0, len(prompt) - 1 :]


@torch.no_grad()
def both_logits(setup: Setup) -> tuple[Tensor, Tensor]:
    """With the cache, and recomputed."""
    torch.manual_seed(0)
    model = Transformer().to(setup.device, setup.dtype)
    prompts = [torch.randint(VOCABULARY, (length,)).to(setup.device) for length in PROMPT_LENGTHS]
    ours = generate(setup, model, prompts)
    theirs = [recompute(model, prompt, tokens) for prompt, tokens in zip(prompts, ours.argmax(2), strict=True)]
    return ours.float().cpu(), torch.stack(theirs).float().cpu()


def complaint(ours: Tensor, theirs: Tensor, largest_gap: float) -> str | None:
    if not (gap := (ours - theirs).abs().max()) <= largest_gap:
        return f"The logits part by {gap:.4f}; expected at most {largest_gap}."
    return None


def main() -> None:
    setup = GPU if torch.cuda.is_available() else CPU
    ours, theirs = both_logits(setup)
    tokens = ours.argmax(2)
    for length, generated in zip(PROMPT_LENGTHS, tokens, strict=True):
        print(f"After a prompt of {length:2}:", *generated[:12].tolist(), "...")
    print(
        f"Full recomputation picks the same token at {(theirs.argmax(2) == tokens).sum()} of {tokens.numel()} places."
    )
    print(f"The largest gap between logits is {(ours - theirs).abs().max():.2g}.")
    sys.exit(complaint(ours, theirs, setup.largest_gap))


if __name__ == "__main__":
    main()
