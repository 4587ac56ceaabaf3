"""Samples with a paged cache, then trains on the same q, k and v, and counts the attention outputs that differ.

Run `python -m examples.same_bits`. It exits with an error if any does with `invariant=True`. Without a GPU, set
`TRITON_INTERPRET=1`. The model's weights are random.
"""

import itertools
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attnkern
from examples.generate import HEAD_DIM, KV_HEADS, LAYERS, VOCABULARY, Transformer

PAGE_SIZE = 16


class Setup(NamedTuple):
    device: str
    prompts: tuple[int, ...]
    prefill_chunk: int  # the most tokens of one prompt in a step
    steps: int
    variant: str | None = None


GPU = Setup("cuda", prompts=(3, 700, 2500, 9000), prefill_chunk=2048, steps=64)
CPU = Setup("cpu", prompts=(3, 40), prefill_chunk=25, steps=4, variant="triton")

# For each layer and request: q, k, v and the output of every step.
History = dict[tuple[int, int], list[tuple[Tensor, ...]]]


def offsets_of(lengths: list[int], device: str) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@torch.no_grad()
def sample(setup: Setup, model: Transformer, **options: Any) -> History:
    """As an engine does: each step has a chunk of every unfinished prompt, and a token of each other request."""
    device, requests = setup.device, len(setup.prompts)
    history: History = defaultdict(list)
    pages = (max(setup.prompts) + setup.steps) // PAGE_SIZE + 1
    pool = torch.empty(LAYERS, 2, requests * pages, PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=torch.float16, device=device)
    page_table = torch.randperm(requests * pages, dtype=torch.int32, device=device).view(requests, pages)
    waiting = [torch.randint(VOCABULARY, (length,), device=device) for length in setup.prompts]
    lengths = torch.zeros(requests, dtype=torch.int32, device=device)

    def step(tokens: list[Tensor]) -> Tensor:
        counts = [len(each) for each in tokens]
        offsets = offsets_of(counts, device)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            batch = {"page_table": page_table, "cu_seqlens_q": offsets, "max_seqlen_q": max(counts), **options}
            out = attnkern.kvcache_attention(q, pool[layer, 0], pool[layer, 1], lengths, k_new=k, v_new=v, **batch)
            for request, own in enumerate(zip(*(x.split(counts) for x in (q, k, v, out)), strict=True)):
                history[layer, request].append(own)
            return out

        positions = torch.cat([lengths[request] + torch.arange(n, device=device) for request, n in enumerate(counts)])
        logits = model(torch.cat(tokens), positions, attend)[offsets[1:] - 1]
        lengths.add_(offsets.diff())
        return logits.float().softmax(1).multinomial(1)

    for _ in range(setup.steps):
        sampled = step([tokens[: setup.prefill_chunk] for tokens in waiting])
        rests = [tokens[setup.prefill_chunk :] for tokens in waiting]
        waiting = [rest if len(rest) else token for rest, token in zip(rests, sampled, strict=True)]
    return history


def count_differences(setup: Setup, *, invariant: bool) -> tuple[int, int]:
    """Of the outputs' elements, those that differ, and all."""
    torch.manual_seed(0)
    options: dict[str, Any] = {"causal": True, "invariant": invariant, "variant": setup.variant}
    history = sample(setup, Transformer().to(setup.device, torch.float16), **options)
    differing = total = 0
    for layer in range(LAYERS):
        requests = [history[layer, request] for request in range(len(setup.prompts))]
        q, k, v, sampled = (torch.cat(each) for each in zip(*itertools.chain(*requests), strict=True))
        lengths = [sum(len(step[0]) for step in steps) for steps in requests]
        offsets, longest = offsets_of(lengths, setup.device), max(lengths)
        trained = attnkern.varlen_attention(q.requires_grad_(), k, v, offsets, offsets, longest, longest, **options)
        trained.float().square().sum().backward()
        differing += int((trained.view(torch.int16) != sampled.view(torch.int16)).sum())
        total += trained.numel()
    return differing, total


def main() -> None:
    setup = GPU if torch.cuda.is_available() else CPU
    for invariant in (False, True):
        differing, total = count_differences(setup, invariant=invariant)
        print(f"With invariant={invariant}, {differing} of {total} elements differ between sampling and training.")
    sys.exit("Expected none to differ." if differing else None)


if __name__ == "__main__":
    main()
