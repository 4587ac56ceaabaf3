"""Runs one architecture with attnkern and with eager attention, and says how they compare."""

import copy
import traceback
import warnings
from unittest import mock

import torch
import transformers

import attnkern
from tests.compat.architectures import configs, inputs
from tests.compat.architectures.exceptions import INPUTS

FAULTS = "wrong", "crashed", "silent"
_MOST_PARAMETERS = 120e6
# Of the largest value. float32's rounding gives about a hundredth of this.
_TOLERANCE = 5e-4


def compare(name, device="cpu"):
    """Returns the architecture's `outcome`, the `reason` for it, and the result of each of its `cases`."""
    # Some default configs name a backbone on the hub, and some models look there for kernels.
    with warnings.catch_warnings(), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        warnings.simplefilter("ignore")
        try:
            eager, settings, found, gaps = _runnable(name)
        except Exception as error:
            return {"outcome": "not built", "reason": _line(error), "cases": {}}
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ours = _build(name, settings, "attnkern", "cpu" if found else "meta")
        except attnkern.Unsupported as error:
            return {"outcome": "refused", "reason": _line(error), "cases": {}}
        except Exception as error:
            return {"outcome": "crashed", "reason": _line(error), "cases": {}}
        warned = sum("never calls attnkern" in str(warning.message) for warning in caught)
        if found:
            # The search for inputs may have left something cached in the first eager model.
            weights, eager = eager.state_dict(), _build(name, settings, "eager")
            for model in (ours, eager):
                model.load_state_dict(weights)
        called = set()
        attend = transformers.AttentionInterface()["attnkern"]

        def watched(module, *args, **kwargs):
            called.add(type(module).__name__)
            return attend(module, *args, **kwargs)

        with mock.patch.dict(transformers.AttentionInterface._global_mapping, attnkern=watched), _eager_masks():
            cases = {
                f"{kind}, {case}": result
                for kind, make in found.items()
                for case, result in _run_cases(ours.to(device), eager.to(device), make, device)
            }
    layers = {type(module).__name__ for module in ours.modules() if hasattr(module, "attnkern_refused")}
    return _verdict(cases, warned, called, layers, gaps) | {"cases": cases, "not reached": sorted(layers - called)}


def _verdict(cases, warned, called, layers, gaps):
    for fault in ("wrong", "crashed"):
        for case, result in cases.items():
            if result.startswith(fault):
                return {"outcome": fault, "reason": f"{case}: {result}"}
    reason = "; ".join(f"no {kind} input runs in eager: {error}" for kind, error in gaps.items())
    if warned > 1 or (warned and called):
        return {
            "outcome": "wrong",
            "reason": f"{warned} warnings that it never calls attnkern, and calls from {called}",
        }
    if warned:
        return {"outcome": "warned", "reason": reason}
    if called:
        return {"outcome": "equal" if "equal" in cases.values() else "refused", "reason": reason}
    if cases and not layers:
        return {"outcome": "silent", "reason": "it never called attnkern, and gave no warning"}
    return {"outcome": "not built", "reason": reason or "no input reaches its attention"}


def _line(error):
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename]
    place = f" ({frames[-1].filename.rsplit('/', 1)[-1]}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}{place}"


def _build(name, settings, implementation, device="cpu"):
    model_class = configs.model_class(name)
    config = model_class.config_class(**copy.deepcopy(settings))
    torch.manual_seed(0)
    with torch.device(device):
        chosen = {"attn_implementation": implementation, "experts_implementation": "eager"}
        return model_class._from_config(config, **chosen, dtype=torch.float32).eval()


@torch.no_grad()
def _randomise(model):
    """Freshly made weights give nearly uniform attention, and gates that hide it, so a wrong mask would not show."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.ndim > 1 and weight.numel():
            fan_in = weight[0].numel() if weight.ndim > 3 else max(weight.shape[1:])
            weight.normal_(std=fan_in**-0.5)
        elif weight.is_floating_point():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def _runnable(name):
    """The first tiny eager model that runs every kind of input that it takes, or else the one that runs the most."""
    best, errors, tried = None, [], []
    for settings in configs.tiny_settings(name):
        if settings in tried:
            continue
        tried.append(settings)
        try:
            size = _build(name, settings, "eager", "meta").num_parameters()
            if size > _MOST_PARAMETERS:
                best = best or (None, settings, {}, {"tiny": f"{size:,} parameters"})
                continue
            model = _randomise(_build(name, settings, "eager"))
        except Exception as error:
            errors.append(error)
            continue
        found, gaps = {}, {}
        for kind in ("text", "image", "audio"):
            failures = []
            if make := inputs.find(model, kind, INPUTS.get(name, lambda *_: {}), failures):
                found[kind] = make
            elif failures:
                gaps[kind] = _line(max(failures, key=lambda error: len(traceback.extract_tb(error.__traceback__))))
        # Many models cannot do without their image or their sound.
        if found or len(gaps) > 1:
            gaps.pop("text", None)
        if best is None or best[0] is None or len(found) > len(best[2]):
            best = model, settings, found, gaps
        if found and not gaps:
            break
    if best is None:
        raise errors[0]
    return best


def _run_cases(ours, eager, make, device):
    def given(batch):
        return {key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in make(batch).items()}

    try:
        eager(**given(batch := 2))
    except Exception:
        batch = 1
    taken = inputs.parameters(eager)
    plain = given(batch)
    yield "plain", _judge(ours, eager, lambda model: _both_passes(model, plain))
    yield "weights", _judge(ours, eager, lambda model: _weights(model, plain))
    padded = {side: _padded(plain, taken, side) for side in ("right", "left")}
    if padded["right"]:
        right = plain | padded["right"]
        yield "right padding", _judge(ours, eager, lambda model: _both_passes(model, right, "right"))
    if "input_ids" in plain and "attention_mask" in padded["left"]:
        shifted = _moved_right(plain) | padded["left"]
        yield "left padding", _judge(ours, eager, lambda model: _both_passes(model, shifted, "left"))
        plain = shifted
    if "input_ids" in plain and len(given(1)["input_ids"]) == 1:
        yield from _packed_cases(ours, eager, given(1), taken, device)
    if eager.can_generate():
        prompt = {key: value for key, value in plain.items() if not key.startswith("decoder_")}
        for cache in ("default", "static"):
            yield f"{cache} cache", _judge(ours, eager, lambda model, cache=cache: _generate(model, prompt, cache))


def _padded(plain, taken, side):
    """Masks that hide three tokens of the last row, or a quarter of its sound or its image."""
    masks = {}
    text = next(
        (plain[key] for key in ("input_ids", "input_values", "input_features", "inputs_embeds") if key in plain), None
    )
    if "attention_mask" in plain:
        masks["attention_mask"] = _mask(kept := plain["attention_mask"], kept.shape[1], 3, side)
    elif text is not None and "attention_mask" in taken:
        length = text.shape[1] if "input_ids" in plain or "inputs_embeds" in plain else max(text.shape[1:])
        masks["attention_mask"] = _mask(text, length, 3 if length < 100 or "input_ids" in plain else length // 4, side)
    if side == "right":
        if "decoder_input_ids" in plain and "decoder_attention_mask" in taken:
            rows = plain.get("decoder_attention_mask", plain["decoder_input_ids"])
            masks["decoder_attention_mask"] = _mask(rows, rows.shape[1], 3, side)
        if "pixel_mask" in taken and (pixels := plain.get("pixel_values")) is not None and pixels.ndim == 4:
            width = pixels.shape[3]
            masks["pixel_mask"] = _mask(pixels, width, width // 4, side)[:, None].repeat(1, pixels.shape[2], 1)
    return masks


def _mask(rows, length, hidden, side):
    mask = torch.ones(len(rows), length, dtype=torch.long, device=rows.device)
    mask[-1, slice(hidden) if side == "left" else slice(-hidden, None)] = 0
    return mask


def _moved_right(plain):
    """Brings three tokens of text to the front of the last row, so that padding hides no part of an image."""
    moved = dict(plain)
    for key in {"input_ids", "token_type_ids", "mm_token_type_ids"} & set(plain):
        moved[key] = torch.cat([plain[key][:-1], plain[key][-1:].roll(3, 1)])
    return moved


def _packed_cases(ours, eager, plain, taken, device):
    """One row of two samples. The first has the image, and the second is the last seven tokens."""
    length = plain["input_ids"].shape[1]
    first = length - 7
    if "position_ids" in taken:
        places = torch.cat([torch.arange(first), torch.arange(7)])[None].to(device)
        plain = plain | {"position_ids": places, "use_cache": False}
        yield "packed by positions", _judge(ours, eager, lambda model: _both_passes(model, plain))
    starts = torch.tensor([0, first, length], dtype=torch.int32, device=device)
    packed = plain | {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": first, "max_length_k": first}

    sample = torch.arange(length, device=device) < first
    with _eager_masks(apart=sample[:, None] != sample):
        result = _judge(ours, eager, lambda model: _both_passes(model, packed))
    # Not every model hands the offsets to its layers.
    if result.startswith("wrong") and _judge(ours, eager, lambda model: _both_passes(model, packed)) == "equal":
        result = "equal, but the offsets are ignored"
    yield "packed by offsets", result


def _eager_masks(apart=None):
    """The three ways in which the oracle is not plain eager attention, all of which the docs promise.

    Eager attention adds a boolean mask to the scores, where the model means it to hide keys. And it ignores offsets,
    so `apart` hides the other sample in each layer whose mask spans the text. A query that sees no key gives 0. That
    matters only with chosen blocks, since 5.17 picks them by position and may leave a real token none that it can see.
    """

    def get_interface(functions, name, default):
        def eager(module, query, key, value, attention_mask=None, *args, **kwargs):
            lowest = torch.finfo(query.dtype).min
            if attention_mask is not None and attention_mask.dtype == torch.bool:
                attention_mask = torch.where(attention_mask, 0.0, lowest)
            if apart is not None and (query.shape[2], key.shape[2]) == apart.shape:
                attention_mask = torch.where(apart, -torch.inf, 0.0 if attention_mask is None else attention_mask)
            result = default(module, query, key, value, attention_mask, *args, **kwargs)
            if kwargs.get("block_indices") is None:
                return result
            return result[0] * (attention_mask > lowest).any(-1, keepdim=True).transpose(1, 2), result[1]

        return eager if name == "eager" else functions.get(name, default)

    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)


def _judge(ours, eager, run):
    """Rounding can take a ReLU or a top-k the other way. So a difference counts if other weights show one too."""
    for seed in range(3):
        if seed:
            torch.manual_seed(seed)
            ours.load_state_dict(_randomise(eager).state_dict())
        result = _judge_once(ours, eager, run)
        if not result.startswith("wrong"):
            break
    return result


def _judge_once(ours, eager, run):
    try:
        torch.manual_seed(2)
        expected = run(eager)
        if not expected or not all(tensor.isfinite().all() for tensor in expected.values()):
            return "fails in eager: no finite result"
    except Exception as error:
        return f"fails in eager: {_line(error)}"
    try:
        torch.manual_seed(2)
        actual = run(ours)
    except attnkern.Unsupported as error:
        return f"refused: {_line(error)}"
    except Exception as error:
        return f"crashed: {_line(error)}"
    for key, tensor in expected.items():
        if key not in actual or actual[key].shape != tensor.shape:
            return f"wrong: {key} is missing or has another shape"
        error, largest = (actual[key] - tensor).abs().max(), tensor.abs().max()
        if not error <= _TOLERANCE * largest:
            return f"wrong: {key} off by {error / largest:.2%}"
    return "equal"


def _floats(value, path="output"):
    if isinstance(value, torch.Tensor):
        return {path: value} if value.is_floating_point() and value.numel() else {}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {name: tensor for key, item in items for name, tensor in _floats(item, f"{path}.{key}").items()}


def _finite(tensor):
    """Models mark what they rule out with infinity or the lowest float, which would swamp the rest."""
    return torch.where(tensor.abs() > 1e30, 0, tensor)


def _both_passes(model, given, padded_side=None):
    """Every output, and the gradients of a random loss on them. Padded tokens are left out: one may see no key."""
    outputs = _floats(model(**copy.deepcopy(given)))
    # A few models return the attention weights unasked.
    outputs = {key: _finite(tensor) for key, tensor in outputs.items() if "attentions" not in key}
    if padded_side and (counted := given.get("attention_mask")) is not None:
        batch, length = counted.shape
        by_token = {key: x for key, x in outputs.items() if x.ndim > 2 and len(x) == batch and x.shape[1] >= length}
        by_token = {key: x[:, :length][counted.bool()] for key, x in by_token.items()}
        # A pooled output may be that of the first token.
        outputs = by_token if by_token and padded_side == "left" else outputs | by_token
    torch.manual_seed(3)
    loss = sum((tensor * torch.randn(tensor.shape).to(tensor)).sum() for tensor in outputs.values())
    results = {key: tensor.detach() for key, tensor in outputs.items()}
    if isinstance(loss, torch.Tensor) and loss.requires_grad:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        results["gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
    return results


@torch.no_grad()
def _weights(model, given):
    return {
        key: x
        for key, x in _floats(model(**copy.deepcopy(given), output_attentions=True)).items()
        if "attentions" in key
    }


def _generate(model, prompt, cache):
    settings = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 12
    settings |= {"max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    result = model.generate(**copy.deepcopy(prompt), **settings, output_logits=True, return_dict_in_generate=True)
    logits = _floats(getattr(result, "logits", None), "logits")
    return {key: _finite(tensor) for key, tensor in logits.items()}
