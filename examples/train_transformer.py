"""Trains one small transformer twice from the same weights, with attnkern and with SDPA, and compares the losses.

Run `python examples/train_transformer.py`. It exits with an error if the losses part, or do not fall.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

import attnkern

STEPS = 200
LEARNING_RATE = 0.1
VOCABULARY, LAG, NOISE = 16, 2, 0.1
LAYERS, HEADS, KV_HEADS = 2, 4, 2
ROTARY_BASE = 100

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Setup:
    device: str
    autocast: bool  # to bfloat16
    batch: int
    seq: int
    width: int
    head_dim: int
    largest_gap: float  # between the two losses, at any step


GPU = Setup("cuda", autocast=True, batch=8, seq=320, width=128, head_dim=64, largest_gap=0.03)
CPU = Setup("cpu", autocast=False, batch=8, seq=64, width=64, head_dim=16, largest_gap=0.001)


def with_attnkern(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attnkern.attention(q, k, v, causal=True)


def with_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def rotate(x: Tensor) -> Tensor:
    """The rotary position embedding of `[batch, seq, heads, dim]`."""
    seq, pairs = x.shape[1], x.shape[3] // 2
    frequencies = ROTARY_BASE ** (-torch.arange(pairs, device=x.device) / pairs)
    angles = torch.arange(seq, device=x.device)[:, None, None] * frequencies
    (first, second), cos, sin = x.chunk(2, 3), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], 3).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, head_dim: int, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, (HEADS + 2 * KV_HEADS) * head_dim))
        self.from_heads = nn.Linear(HEADS * head_dim, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (HEADS + 2 * KV_HEADS, -1)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        x = x + self.from_heads(self.attend(rotate(q), rotate(k), v).flatten(2))
        return x + self.mlp(x)


def make_batches(setup: Setup) -> Tensor:
    """`[STEPS, batch, seq + 1]` tokens. Most are one more than the token `LAG` places back: a job for attention."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(VOCABULARY, (STEPS, setup.batch, setup.seq + 1), generator=generator)
    is_noise = torch.rand(tokens.shape, generator=generator) < NOISE
    for at in range(LAG, setup.seq + 1):
        tokens[..., at] = torch.where(is_noise[..., at], tokens[..., at], (tokens[..., at - LAG] + 1) % VOCABULARY)
    return tokens.to(setup.device)


def train(setup: Setup, attend: Attend) -> Tensor:
    """The loss at each step."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, setup.width),
        *(Block(setup.width, setup.head_dim, attend) for _ in range(LAYERS)),
        nn.LayerNorm(setup.width),
        nn.Linear(setup.width, VOCABULARY),
    ).to(setup.device)
    # Adam would hide a gradient that is wrong by a constant factor.
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    losses = []
    for tokens in make_batches(setup):
        with torch.autocast(setup.device, torch.bfloat16, enabled=setup.autocast):
            loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def complaint(ours: Tensor, theirs: Tensor, largest_gap: float) -> str | None:
    if not (gap := (ours - theirs).abs().max()) <= largest_gap:
        return f"The losses part by {gap:.4f}; expected at most {largest_gap}."
    if not (final := ours[-10:].mean()) <= (goal := math.log(VOCABULARY) / 3):
        return f"The loss falls to {final:.4f}; expected at most {goal:.4f}, a third of that of guessing."
    return None


def main() -> None:
    setup = GPU if torch.cuda.is_available() else CPU
    ours, theirs = train(setup, with_attnkern), train(setup, with_sdpa)
    print("step  attnkern    SDPA")
    for step in (1, *range(10, STEPS + 1, 10)):
        print(f"{step:4}  {ours[step - 1]:8.4f}  {theirs[step - 1]:6.4f}")
    print(f"The largest gap is {(ours - theirs).abs().max():.2g}.")
    sys.exit(complaint(ours, theirs, setup.largest_gap))


if __name__ == "__main__":
    main()
