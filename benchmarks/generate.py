"""The wall time of transformers' `generate` on a dynamic cache. `python -m benchmarks.generate` prints it."""

import copy
import functools
import importlib.util
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import measure, sets, subject
from benchmarks.harness.cases import case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.oracles import oracle
from benchmarks.harness.suite import NOT_INSTALLED, Samples, Skip, samples, unit


class Run(NamedTuple):
    layers: int = 8
    new_tokens: int = 24
    rounds: int = 7
    vocabulary: int = 32000


class Gpu:
    version = "1"
    grid = sets.GENERATE_GPU
    params = grid.axes
    param_names = ("case", "variant")
    timeout = 300

    def prepare(self, case: str, variant: str) -> None:
        _checked(case, self.grid.device, Run())

    @unit("seconds")
    def track_host_seconds(self, case: str, variant: str) -> Samples:
        return samples(timing(case, self.grid.device, Run()).seconds)

    @unit("wall time / SDPA's")
    def track_ratio_to_sdpa(self, case: str, variant: str) -> Samples:
        return samples(timing(case, self.grid.device, Run()).ratios())


@functools.cache
def timing(case_name: str, device: str, run: Run) -> measure.Timing:
    """Every round has lengths that attnkern has not met, as a real step has. SDPA may plan for them beforehand."""
    _checked(case_name, device, run)
    model, ours = _model(case_name, device, run), subject.transformers_name()
    seconds: dict[str, list[float]] = {ours: [], "sdpa": []}
    for turn in range(run.rounds):
        prompts = _prompts(case_name, device, run, longer_by=(1 + turn) * run.new_tokens)
        _generate(model, "sdpa", prompts, run)
        for name in sorted(seconds, reverse=bool(turn % 2)):
            seconds[name].append(_generate(model, name, prompts, run)[1])
    return measure.Timing(seconds[ours], seconds["sdpa"], None, None)


@functools.cache
def _checked(case_name: str, device: str, run: Run) -> None:
    """Our logits are no further than twice SDPA's from those of eager attention in float32, without a cache."""
    model, prompts = _model(case_name, device, run), _prompts(case_name, device, run, longer_by=0)
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("eager")

    def error(name: str) -> float:
        result, _ = _generate(model, name, prompts, run, output_logits=True, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(prompts["attention_mask"], (0, run.new_tokens - 1), value=1)
        with torch.no_grad():
            logits = exact(result.sequences[:, :-1], attention_mask=mask, logits_to_keep=run.new_tokens).logits
        return float((torch.stack(result.logits, 1) - logits).norm() / logits.norm())

    ours, theirs = error(subject.transformers_name()), error("sdpa")
    oracle.require(ours <= 2 * theirs, f"the logits have a relative error of {ours:.3g}, and SDPA's {theirs:.3g}")


def _generate(model: Any, name: str, prompts: dict[str, Tensor], run: Run, **keywords: bool) -> tuple[Any, float]:
    model.set_attn_implementation(name)
    wait = torch.get_device_module(model.device).synchronize
    wait()
    began = time.perf_counter()
    result = model.generate(**prompts, max_new_tokens=run.new_tokens, do_sample=False, **keywords)
    wait()
    return result, time.perf_counter() - began


def _model(case_name: str, device: str, run: Run) -> Any:
    """A Llama with the case's heads and random weights. It has no token that would end a sequence early."""
    if importlib.util.find_spec("transformers") is None:
        raise Skip(f"transformers {NOT_INSTALLED}")
    import transformers

    case = case_named(case_name)
    sizes: dict[str, Any] = {
        "vocab_size": run.vocabulary,
        "hidden_size": case.heads * case.dim,
        "intermediate_size": case.heads * case.dim,
        "num_hidden_layers": run.layers,
        "num_attention_heads": case.heads,
        "num_key_value_heads": case.kv_heads,
    }
    config = transformers.LlamaConfig(**sizes, eos_token_id=None, pad_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, case.dtype)).eval()


def _prompts(case_name: str, device: str, run: Run, *, longer_by: int) -> dict[str, Tensor]:
    """As long as the case's keys, and padded on the left."""
    case = case_named(case_name)
    assert isinstance(case, CacheCase)
    lengths = torch.tensor(case.keys) + longer_by
    mask = torch.arange(int(lengths.max()), 0, -1) <= lengths[:, None]
    tokens = torch.randint(1, run.vocabulary, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("error: this needs a GPU")
    for name in Gpu.grid.cases:
        found = timing(name, "cuda", Run())
        speeds = sorted(1 / ratio for ratio in found.ratios())
        spread, milliseconds = f"{speeds[0]:.3f} to {speeds[-1]:.3f}", 1e3 * statistics.median(found.seconds)
        print(f'{name}: {milliseconds:.1f} ms, {statistics.median(speeds):.3f}x against "sdpa" (rounds: {spread})')
