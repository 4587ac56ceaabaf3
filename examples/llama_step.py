"""Times a training step of transformers' Llama with `attn_implementation="attnkern"` and with `"sdpa"`.

A step is the forward and the backward pass in bfloat16, with no optimiser. The layers have the shape of Llama-3-8B's
and random weights; there are only a few, and the vocabulary is small. The two implementations share the weights and
take turns, so that a card that warms up slows both alike.

Run `python examples/llama_step.py`. On a CPU, add `--tokens 64 --heads 4 --head-dim 16 --layers 1 --steps 2`.
The first run also compiles kernels, for about ten seconds for each kind of batch.
"""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers

from attnkern.compat import huggingface

IMPLEMENTATIONS = ("attnkern", "sdpa")
BATCHES = ("unpadded", "padded", "packed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 1024
WARM_UP_STEPS = 1
# As in Llama-3-8B.
HEADS_PER_KV_HEAD, MLP_RATIO = 4, 3.5
# Where the packed documents start, as fractions of the row.
DOCUMENT_STARTS = (0, 0.4, 0.45, 0.7, 0.85)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"tokens": 8192, "layers": 3, "heads": 32, "head-dim": 128, "steps": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=BATCHES, help="default: all")
    arguments = parser.parse_args()
    for name, multiple in {"tokens": 4, "layers": 1, "heads": HEADS_PER_KV_HEAD, "head_dim": 2, "steps": 1}.items():
        if (value := getattr(arguments, name)) < 1 or value % multiple:
            parser.error(f"--{name.replace('_', '-')} is {value}; expected a positive multiple of {multiple}")
    return arguments


def new_model(arguments: argparse.Namespace) -> Any:
    width = arguments.heads * arguments.head_dim
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=int(MLP_RATIO * width),
        num_hidden_layers=arguments.layers,
        num_attention_heads=arguments.heads,
        num_key_value_heads=arguments.heads // HEADS_PER_KV_HEAD,
        max_position_embeddings=arguments.tokens,
        use_cache=False,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def batches(tokens: int) -> dict[str, dict[str, torch.Tensor]]:
    """Each is one row of `tokens`. The last quarter of the padded one is padding."""
    ids = torch.randint(VOCABULARY, (1, tokens), device=DEVICE)
    place = torch.arange(tokens, device=DEVICE)[None]
    is_text = place < tokens * 3 // 4
    starts = torch.tensor([int(tokens * start) for start in DOCUMENT_STARTS], device=DEVICE)
    positions = place - starts[torch.bucketize(place, starts, right=True) - 1]
    return {
        "unpadded": {"input_ids": ids, "labels": ids},
        "padded": {"input_ids": ids, "labels": ids.where(is_text, -100), "attention_mask": is_text.long()},
        "packed": {"input_ids": ids, "labels": ids.where(positions > 0, -100), "position_ids": positions},
    }


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def step(model: Any, implementation: str, batch: dict[str, torch.Tensor]) -> tuple[float, float]:
    """The milliseconds that it takes, and the loss."""
    model.set_attn_implementation(implementation)
    model.zero_grad()
    start = now()
    loss = model(**batch).loss
    loss.backward()
    return 1000 * (now() - start), loss.item()


def main() -> None:
    arguments = parse_arguments()
    huggingface.register()
    torch.manual_seed(0)
    model = new_model(arguments)
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", end=", ")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        f"{arguments.tokens} tokens, {arguments.layers} layers of {arguments.heads} heads of dim {arguments.head_dim}, "
        f"a vocabulary of {VOCABULARY}; medians of {arguments.steps} steps"
    )
    print(f"{'batch':10}{'attnkern, ms':>14}{'sdpa, ms':>12}{'sdpa / attnkern':>18}{'losses':>18}")
    inputs = batches(arguments.tokens)
    for name in arguments.batches:
        times: dict[str, list[float]] = {implementation: [] for implementation in IMPLEMENTATIONS}
        losses = {}
        for _ in range(WARM_UP_STEPS + arguments.steps):
            for implementation in IMPLEMENTATIONS:
                milliseconds, losses[implementation] = step(model, implementation, inputs[name])
                times[implementation].append(milliseconds)
        ours, theirs = (statistics.median(each[WARM_UP_STEPS:]) for each in times.values())
        both_losses = "".join(f"{loss:9.4f}" for loss in losses.values())
        print(f"{name:10}{ours:14.2f}{theirs:12.2f}{theirs / ours:18.3f}{both_losses}", flush=True)


if __name__ == "__main__":
    main()
