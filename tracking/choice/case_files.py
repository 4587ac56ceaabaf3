"""Files that stand for cases: a Hugging Face `config.json`, or a list of shapes such as `attnkern.record` writes."""

import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.cases import CASES, Pass, case_named, is_case
from benchmarks.harness.cases.dtypes import DTYPES
from benchmarks.harness.sets import PASS_NAMES, suite_for
from tracking import SetupError
from tracking.text import say

Call = tuple[str, Pass]  # a case, and the pass that the file has it in


class _Sizes(NamedTuple):
    tokens: int  # of a sequence, unless the model takes fewer
    decodes: int
    training_batch: int


# By device. On one thread of a CPU, a real length would take minutes.
_SIZES = {"cuda": _Sizes(8192, 16, 2), "cpu": _Sizes(256, 2, 1)}
_PASSES = {name: pass_ for pass_, name in PASS_NAMES.items()}
_LINE = re.compile(rf"(?:[0-9]+\s+)?(?:({'|'.join(_PASSES)})\s+)?(\S+)")
_ENCODER = re.compile(r"bert|maskedlm|imageclassification|\bvit", re.IGNORECASE)
# Weights given by mistake should not be read whole.
_LARGEST_FILE = 64 << 20


def is_file(name: str) -> bool:
    """Or is meant as one. A case comes first, so that a stray file cannot change what its name means."""
    looks_like_one = os.sep in name or re.search(r"\.[a-z]+$", name) is not None
    return name not in CASES and (looks_like_one or os.path.exists(name)) and not is_case(name)


def read(name: str, device: Callable[[], str]) -> list[Call]:
    """`device` is asked only for a config, and only once that has been read."""
    path = Path(os.path.expanduser(name))
    path = path / "config.json" if path.is_dir() else path
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is too large for a config or a list of shapes")
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".json" and not text.lstrip().startswith("{"):
            return _listed(text, name)
        calls = list(_Model(_completed(json.loads(text))).calls(device))
        for _, case, _ in calls:
            case_named(case)
    except OSError as error:
        raise SetupError(f"cannot read {path.absolute()}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"cannot read {path}: it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise SetupError(f"cannot read {path}: it is not JSON ({error})") from None
    except ValueError as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    for kind, case, _ in calls:
        say(f"{name}, {kind}: {case}")
    return [(case, pass_) for _, case, pass_ in calls]


def _listed(text: str, name: str) -> list[Call]:
    calls: dict[Call, None] = {}
    left_out: set[str] = set()
    for number, line in enumerate(text.splitlines(), 1):
        words, _, comment = map(str.strip, line.partition("#"))
        if not words:
            continue
        if (match := _LINE.fullmatch(words)) is None:
            raise ValueError(f"line {number} is {words[:80]!r}; expected [COUNT] [{'|'.join(_PASSES)}] SHAPE")
        case, pass_ = match[2], _PASSES[match[1] or "forward"]
        try:
            suite_for(case, pass_, "cpu")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
        calls[case, pass_] = None
        left_out.update(comment.removeprefix("without ").split(", ") if comment.startswith("without ") else ())
    if not calls:
        raise ValueError("it lists no shape")
    note = f". Some are timed without their {', '.join(sorted(left_out))}" * bool(left_out)
    say(f"{name} lists {len(calls)} call{'s' * (len(calls) != 1)}{note}.")
    return list(calls)


def _completed(config: Any) -> dict[str, Any]:
    """The config of the language model. A file may leave out whatever equals the default of its class."""
    if not isinstance(config, dict):
        raise ValueError("it is not a JSON object")
    inner = next((config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)), config)
    found = {key: config[key] for key in ("dtype", "torch_dtype") if key in config} | inner
    if not isinstance(kind := found.get("model_type"), str):
        return found
    if importlib.util.find_spec("transformers") is None:
        say(f"transformers is not installed, so what the config leaves to the defaults of {kind} is not filled in.")
        return found
    from transformers import CONFIG_MAPPING

    # A model with code of its own has no class here, and that code is never run.
    if kind not in CONFIG_MAPPING:
        return found
    try:
        loaded = CONFIG_MAPPING[kind].from_dict(dict(found))
    except Exception as error:
        raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from None
    return loaded.to_dict() | {alias: getattr(loaded, alias, None) for alias in loaded.attribute_map}


class _Model:
    def __init__(self, config: dict[str, Any]) -> None:
        if config.get("is_encoder_decoder"):
            raise ValueError("an encoder-decoder model has several kinds of attention; give their shapes")
        self._config = config
        self._heads = self._required("num_attention_heads", "n_head", "n_heads", "num_heads")
        names = f"{config.get('model_type')} {config.get('architectures')}"
        self._is_causal = config.get("is_decoder") or not _ENCODER.search(names)

    def calls(self, device: Callable[[], str]) -> Iterator[tuple[str, str, Pass]]:
        """The kind, shape and pass of each. Layers with a window and without have their own."""
        whole, cached = self._heads_and_dims()
        options, windows = self._options(), self._windows()
        longest = self._count("max_position_embeddings", "n_positions")
        sizes = _SIZES[device()]
        tokens = min(sizes.tokens, longest or sizes.tokens)
        # A window counts the query's own key.
        for window in dict.fromkeys(f"-window{size - 1}" if 0 < size < tokens else "" for size in windows):
            uncached = f"{whole}-s{tokens}{options}{window}" + "-alibi" * (self._config.get("alibi") is True)
            yield "prefill", f"b1-{uncached}", Pass.FORWARD
            if self._is_causal:
                yield "decode", f"b{sizes.decodes}-{cached}-k{tokens}{options}{window}-decode", Pass.FORWARD
            yield "training", f"b{sizes.training_batch}-{uncached}", Pass.BOTH

    def _heads_and_dims(self) -> tuple[str, str]:
        """Without a cache, and on one. MLA decodes on its latent vectors, with the projections absorbed."""
        heads, config = self._heads, self._config
        if rank := self._count("kv_lora_rank"):
            plain, rotary, dim_v = map(self._required, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
            return f"h{heads}-d{plain + rotary}-v{dim_v}", f"h{heads}-kv1-d{rank + rotary}-v{rank}-mla-page64"
        kv_heads = self._count("num_key_value_heads", "num_kv_heads", "multi_query_group_num") or heads
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            kv_heads = 1
        dim = self._count("head_dim", "kv_channels") or self._required("hidden_size", "n_embd", "d_model") // heads
        words = f"h{heads}-kv{kv_heads}-d{dim}"
        words += f"-v{dim_v}" if (dim_v := self._count("v_head_dim")) not in (0, dim) else ""
        return words, words

    def _options(self) -> str:
        config = self._config
        stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
        # fp8 is how the weights are stored, and not what attention is given.
        words = [next((word for word in ("fp16", "fp32") if DTYPES[word] == stated), "bf16")]
        words += ["causal"] * bool(self._is_causal) + ["sinks"] * (config.get("model_type") == "gpt_oss")
        if cap := config.get("attn_logit_softcapping"):
            if not isinstance(cap, int | float):
                raise ValueError(f"attn_logit_softcapping is {cap!r}; expected a number")
            words.append(f"softcap{cap:g}")
        return "".join(f"-{word}" for word in words)

    def _windows(self) -> list[int]:
        """One for each kind of layer, where 0 is none."""
        config = self._config
        if not self._is_causal or config.get("use_sliding_window") is False or not config.get("sliding_window"):
            return [0]
        size = self._required("sliding_window")
        if isinstance(kinds := config.get("layer_types"), list) and kinds:
            return sorted({size * (kind == "sliding_attention") for kind in kinds})
        return [0, size] if config.get("sliding_window_pattern") else [size]

    def _count(self, *keys: str) -> int:
        """The first of them that the config sets, or 0."""
        for key in keys:
            if (value := self._config.get(key)) is not None:
                if type(value) is not int or value < 1:
                    raise ValueError(f"{key} is {value!r}; expected a positive whole number")
                return value
        return 0

    def _required(self, *keys: str) -> int:
        if value := self._count(*keys):
            return value
        raise ValueError(f"it lacks {keys[0]}, which the config of a model with attention has")
