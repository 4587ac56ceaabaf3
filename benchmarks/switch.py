"""The wall time of models that know nothing of attnkern, without the switch and with it.

`python -m benchmarks.switch [NAME ...]` prints it, for inference and for both passes, in bfloat16 with random weights.
A speed is the median over the turns, with its 99% interval.
Where FlashAttention is not installed, the model that imports it is compared with SDPA's FlashAttention-2.
"""

import contextlib
import functools
import gc
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from benchmarks.harness import measure, subject
from benchmarks.harness.oracles import oracle
from benchmarks.harness.suite import median_interval

_STEPS = 2  # in a turn


class Size(NamedTuple):
    batch: int
    tokens: int
    heads: int
    dim: int
    layers: int = 2


Model = tuple[nn.Module, Callable[[torch.dtype], Tensor]]  # and its forward pass in a dtype
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [batch, seq, heads, dim]


def _tokens(size: Size) -> Tensor:
    return torch.randn(size.batch, size.tokens, size.heads * size.dim, dtype=torch.bfloat16)


def _flux(size: Size) -> Model:
    """A ninth of the tokens are text.

    It has only double blocks. A single block's dO has other strides, and SDPA then faults on torch 2.11.
    """
    diffusers = importlib.import_module("diffusers")
    blocks = {"num_layers": size.layers, "num_single_layers": 0}
    rotary = size.dim // 8, 7 * size.dim // 16, 7 * size.dim // 16
    model = diffusers.FluxTransformer2DModel(
        **blocks, num_attention_heads=size.heads, attention_head_dim=size.dim, axes_dims_rope=rotary
    ).bfloat16()
    words = size.tokens // 9
    shapes = (size.batch, size.tokens - words, 64), (size.batch, words, 4096), (size.batch, 768), (size.batch,)
    inputs = [torch.rand(shape, dtype=torch.bfloat16) for shape in shapes]
    places = {"img_ids": 64 * torch.rand(size.tokens - words, 3), "txt_ids": torch.zeros(words, 3)}
    return model, lambda dtype: model(*(each.to(dtype) for each in inputs), **places).sample


def _encoder(size: Size) -> Model:
    width, x = size.heads * size.dim, _tokens(size)
    layer = nn.TransformerEncoderLayer(width, size.heads, 4 * width, dropout=0, activation="gelu", batch_first=True)
    model = nn.TransformerEncoder(layer, size.layers).bfloat16()
    return model, lambda dtype: model(x.to(dtype))


def _decoder(size: Size, attend: Attend, window: int) -> Model:
    """Causal, with four heads on each KV head. In float32, SDPA with a mask stands in for `attend`."""
    width, heads, tokens = size.heads * size.dim, (size.heads, size.heads // 4, size.heads // 4), _tokens(size)
    widths = (width, sum(heads) * size.dim), (width, width), (width, 4 * width), (4 * width, width)
    layers: Any = nn.ModuleList(nn.ModuleList(nn.Linear(*each) for each in widths) for _ in range(size.layers))

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = q.new_ones(size.tokens, size.tokens, dtype=torch.bool).tril().triu(1 - window)
        k, v = k.repeat_interleave(4, 2), v.repeat_interleave(4, 2)
        return _by_head(functional.scaled_dot_product_attention, q, k, v, attn_mask=mask)

    def forward(dtype: torch.dtype) -> Tensor:
        x = tokens.to(dtype)
        for qkv, out, up, down in layers:
            q, k, v = qkv(functional.rms_norm(x, (width,))).unflatten(2, (-1, size.dim)).split(heads, 2)
            x = x + out((exact if dtype == torch.float32 else attend)(q, k, v).flatten(2))
            x = x + down(functional.gelu(up(functional.rms_norm(x, (width,)))))
        return x

    return layers.bfloat16(), forward


def _flex(size: Size) -> Model:
    """A causal window of half the tokens, under `torch.compile`."""

    def window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx) & (q_idx - kv_idx < size.tokens // 2)

    mask = flex_attention.create_block_mask(window, None, None, size.tokens, size.tokens, torch.get_default_device())
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)
    return _decoder(size, functools.partial(_by_head, compiled, block_mask=mask, enable_gqa=True), size.tokens // 2)


def _flash_attn(size: Size) -> Model:
    # FlashAttention-4 alone makes a package of that name, which has no such function.
    module = importlib.util.find_spec("flash_attn") and importlib.import_module("flash_attn")
    if function := getattr(module, "flash_attn_func", None):
        attend = functools.partial(function, causal=True)
    else:
        flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(functional.scaled_dot_product_attention)
        attend = functools.partial(_by_head, flash, is_causal=True, enable_gqa=True)
    return _decoder(size, attend, size.tokens)


def _by_head(attend: Callable[..., Any], *tensors: Tensor, **options: Any) -> Tensor:
    return attend(*(tensor.transpose(1, 2) for tensor in tensors), **options).transpose(1, 2)


MODELS: dict[str, tuple[Callable[[Size], Model], Size]] = {
    "encoder": (_encoder, Size(8, 2048, 16, 64, layers=4)),
    "small-encoder": (_encoder, Size(2, 128, 12, 64, layers=4)),
    "flex_attention": (_flex, Size(1, 8192, 32, 128)),
    "flash_attn": (_flash_attn, Size(1, 8192, 32, 128)),
    "diffusers": (_flux, Size(1, 4608, 24, 128)),
    "diffusers-batch-2": (_flux, Size(2, 4608, 24, 128)),
}


# These keep the function that they found when they were built. The others serve both sides.
_BUILT_FOR_A_SIDE = (_flex, _flash_attn)


class Comparison:
    """A model without the switch and with it."""

    def __init__(self, build: Callable[[Size], Model], size: Size, device: str) -> None:
        def built(state: Any) -> Model:
            torch.manual_seed(0)
            with state(), torch.device(device):
                return build(size)

        plain = built(contextlib.nullcontext)
        switched = built(subject.switched) if build in _BUILT_FOR_A_SIDE else plain
        self._models: dict[Any, Model] = {contextlib.nullcontext: plain, subject.switched: switched}
        self._wait = torch.get_device_module(device).synchronize

    def check(self, *, is_training: bool) -> str:
        """Returns the switch's report. With it, the error against float32 is at most twice that without it."""
        plain = contextlib.nullcontext
        exact, theirs = self._results(plain, is_training, torch.float32), self._results(plain, is_training)
        with subject.switched() as switch:
            ours = self._results(subject.switched, is_training)
        for truth, *others in zip(exact, ours, theirs, strict=True):
            error, allowed = (float((each - truth).norm() / truth.norm()) for each in others)
            oracle.require(error <= 2 * allowed, f"the error is {error:.3g}, and without the switch {allowed:.3g}")
        return switch.report()

    def timing(self, *, is_training: bool, seconds: float = 5.0) -> measure.Timing:
        """The sides take turns every two steps, since a host's speed varies more than they differ."""
        times: dict[Any, list[float]] = {state: [] for state in self._models}
        with _turns() as turn_to:

            def burst(state: Any) -> float:
                turn_to(state)
                began = time.perf_counter()
                for _ in range(_STEPS):
                    self._step(state, is_training)
                self._wait()
                return (time.perf_counter() - began) / _STEPS

            for state in [*times] * 2:
                burst(state)
            end, order = time.perf_counter() + seconds, [*times]
            while not times[subject.switched] or time.perf_counter() < end:
                for state in order:
                    times[state].append(burst(state))
                order.reverse()
        return measure.Timing(times[subject.switched], times[contextlib.nullcontext], None, None)

    def _results(self, state: Any, is_training: bool, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
        """The output, and all the gradients."""
        # diffusers' own method warns of every cast.
        model = nn.Module.to(self._models[state][0], dtype)
        out = self._step(state, is_training, dtype)
        gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        return [out, torch.cat(gradients)] if is_training else [out]

    def _step(self, state: Any, is_training: bool, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        model, forward = self._models[state]
        model.train(is_training).zero_grad()
        with torch.set_grad_enabled(is_training):
            out = forward(dtype)
        if is_training:
            # After a last norm, the sum of the squares would be a constant.
            out.backward(out.detach().flip(-1))
        return out.detach()


@contextlib.contextmanager
def _turns() -> Iterator[Callable[[Any], None]]:
    """Turns the switch on, and gives a function that puts one side's functions in place.

    To turn the switch itself takes longer than a step, and so does a collection of garbage.
    """
    before = {module: dict(vars(module)) for module in (torch, functional, flex_attention)}
    with subject.switched():
        ours = {
            (module, name): vars(module)[name]
            for module, names in before.items()
            for name in names
            if vars(module)[name] is not names[name]
        }

        def turn_to(state: Any) -> None:
            for (module, name), function in ours.items():
                setattr(module, name, function if state is subject.switched else before[module][name])

        gc.disable()
        try:
            yield turn_to
        finally:
            gc.enable()


def described(found: measure.Timing) -> str:
    speeds, milliseconds = [1 / ratio for ratio in found.ratios()], 1e3 * statistics.median(found.seconds)
    low, high = median_interval(speeds)
    return f"{milliseconds:.2f} ms, {statistics.median(speeds):.3f}x ({low:.3f} to {high:.3f}, of {len(speeds)} turns)"


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(MODELS):
        raise SystemExit(f"error: the models are {', '.join(MODELS)}")
    if not torch.cuda.is_available():
        raise SystemExit("error: this needs a GPU")
    for name in sys.argv[1:] or MODELS:
        if name.startswith("diffusers") and importlib.util.find_spec("diffusers") is None:
            print("diffusers is not installed")
            continue
        comparison = Comparison(*MODELS[name], "cuda")
        for kind, is_training in (("inference", False), ("both passes", True)):
            report = comparison.check(is_training=is_training).partition("\n")[2]
            print(f"{name}, {kind}: {described(comparison.timing(is_training=is_training))}\n{report}", flush=True)
