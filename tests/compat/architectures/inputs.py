"""Random inputs for a model, guessed from its signature and its config."""

import contextlib
import inspect
import itertools
import re

import torch

TEXT = 23  # Tokens in a row, beside those of an image or a sound. No other length in a tiny model is likely to equal it


def parameters(model):
    return inspect.signature(model.forward).parameters


def setting(config, *names, default=None, within=("vision_config",)):
    """The first of these settings, looked for in the named sub-configs first."""
    parts = [getattr(config, part, None) for part in within] + [config]
    parts += [getattr(config, part, None) for part in config.sub_configs]
    for part, name in itertools.product(parts, names):
        with contextlib.suppress(Exception):
            if (value := getattr(part, name, None)) is not None:
                return value
    return default


def _pair(size):
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _text(model, batch, length=TEXT):
    return torch.randint(
        12, min(setting(model.config, "vocab_size", default=99, within=["text_config"]), 99), (batch, length)
    )


def _images(model, batch):
    """Yields each layout in which models take images. An image has 64 patches where the model leaves that open."""
    config, taken = model.config, parameters(model)
    channels = setting(config, "num_channels", "in_channels", "in_chans", default=3)
    channels = channels if isinstance(channels, int) else 3
    patch = _pair(setting(config, "patch_size", "spatial_patch_size", default=16))[0]
    frames = setting(config, "temporal_patch_size", "patch_temporal", default=1)
    names = "pixel_values", "image_pixel_values", "pixel_values_images", "flattened_patches", "image_patches"
    name = next((name for name in (*names, "pixel_values_videos") if name in taken), None)
    if name is None and "hidden_states" in taken and "grid_thw" in taken:
        name = "hidden_states"
    if name is None:
        return
    row = channels * patch * patch

    def each(*values):
        return torch.tensor([values] * batch)

    for side in (8, 12):
        count = side * side
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).expand(batch, -1, -1)
        grids = {
            "image_grid_thw": each(1, side, side),
            "grid_thw": each(1, side, side),
            "image_grid_hw": each(side, side),
            "spatial_shapes": each(side, side),
            "target_sizes": each(side, side),
            "image_position_ids": places,
            "pixel_position_ids": places,
        }
        if not (grids := {key: grid for key, grid in grids.items() if key in taken}):
            break
        if "spatial_shapes" in taken:
            grids["pixel_attention_mask"] = torch.ones(batch, count, dtype=torch.long)
        grids |= {key: each(2)[:, 0] for key in ("image_merge_sizes", "merge_sizes") if key in taken}
        tokens = batch * count
        for shape in [
            (tokens, frames * row),
            (tokens, row),
            (batch, count, row),
            (tokens, channels, patch, patch),
            (1, tokens, channels, patch, patch),
            (1, channels, patch, tokens * patch),
            (batch, count, 9 * row),
        ]:
            yield {name: torch.randn(shape), **grids}
    if name == "flattened_patches":
        places = torch.cartesian_prod(torch.arange(1.0, 9), torch.arange(1.0, 9)).expand(batch, -1, -1)
        row = setting(config, "patch_embed_hidden_size")
        yield {name: torch.cat([places, torch.randn(batch, 64, row)], -1)}
    if name == "image_patches":
        yield {name: torch.randn(batch, 4, row)}
    given = setting(config, "image_size", "img_size")
    for height, width in dict.fromkeys(
        [*([_pair(given)] if given else []), (64, 64), (min(8 * patch, 256),) * 2, (224, 224)]
    ):
        image = channels, height, width
        if "aspect_ratio_ids" in taken:
            tiles = setting(config, "max_num_tiles")
            ratios = {"aspect_ratio_ids": each(1), "aspect_ratio_mask": each([1] * tiles)}
            yield {name: torch.randn(batch, 1, tiles, *image), **ratios}
        for tiles in [(), (1,), (2,), (setting(config, "num_frames", default=4),)]:
            yield {name: torch.randn(batch, *tiles, *image)}
            if "image_sizes" in taken:
                yield {name: torch.randn(batch, *tiles, *image), "image_sizes": each(height, width)}


def _sounds(model, batch):
    config, taken = model.config, parameters(model)
    within = "audio_config", "encoder_config", "encoder"
    if "input_values" in taken:
        for shape in [(batch, 4000), (batch, 1, 16000), (batch, 1, 19200)]:
            yield {"input_values": torch.randn(shape)}
    name = next((name for name in ("input_features", "audio_input_features", "audio_mel") if name in taken), None)
    if name is None and "input_values" not in taken:
        return
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_feat_size", "input_dim"
    bins = setting(config, *names, "feature_size", "input_size", default=128, within=within)
    masks = [key for key in ("input_features_mask", "feature_attention_mask", "audio_mel_mask") if key in taken]
    for frames in dict.fromkeys([2 * setting(config, "max_source_positions", default=64, within=within), 200]):
        kept = {key: torch.ones(batch, frames, dtype=torch.bool) for key in masks}
        for shape in [(batch, bins, frames), (batch, frames, bins)]:
            yield {name or "input_values": torch.randn(shape), **kept}


def _with_text(model, batch, media, kind, placeholders):
    """Adds the text, which opens with so many tokens that stand for the image or the sound."""
    config, taken, inputs = model.config, parameters(model), dict(media)
    if "input_ids" in taken and (not media or "decoder_input_ids" not in taken or kind == "image"):
        ids = _text(model, batch)
        token = setting(config, f"{kind}_token_id", f"{kind}_token_index", f"{kind}_patch_id", within=())
        if placeholders and token is not None:
            start = setting(config, "vision_start_token_id", f"{kind}_start_token_id", default=12, within=())
            end = setting(config, "vision_end_token_id", f"{kind}_end_token_id", default=12, within=())
            ids = torch.cat([torch.tensor([[start, *[token] * placeholders, end]] * batch), ids], 1)
            marks = (ids == token).long() * (kind == "image")
            inputs |= {key: marks for key in ("mm_token_type_ids", "token_type_ids") if key in taken}
        inputs["input_ids"] = ids
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = _text(model, batch, 11)
    if "qformer_input_ids" in taken:
        inputs["qformer_input_ids"] = _text(model, batch, 5)
    return inputs


def find(model, kind, extra, failures):
    """Returns a function from the batch size to inputs that the model runs, or None. Adds each error to `failures`.

    `kind` is "text", "image" or "audio". `extra` changes what is particular to the architecture.
    """
    layouts = {"text": lambda model, batch: [{}], "image": _images, "audio": _sounds}[kind]

    def inputs(batch, layout, placeholders):
        torch.manual_seed(1)
        media = next(itertools.islice(layouts(model, batch), layout, None))
        guessed = _with_text(model, batch, media, kind, placeholders)
        return {
            key: value for key, value in (guessed | extra(model.config, batch, guessed)).items() if value is not None
        }

    for layout, _ in enumerate(layouts(model, 1)):
        counts = [0 if kind == "text" else 4]
        for count in itertools.islice(counts, 6):
            try:
                with torch.no_grad():
                    model(**inputs(1, layout, count))
                return lambda batch, layout=layout, count=count: inputs(batch, layout, count)
            except Exception as error:
                failures.append(error)
                # The complaint that too few tokens stand for an image says how many it needs.
                if kind != "text" and re.search("token|features|placeholder|shape mismatch|expanded size", str(error)):
                    width = setting(model.config, "hidden_size", default=1, within=["text_config"])
                    numbers = [int(number) for number in re.findall(r"\d+", str(error))]
                    numbers = dict.fromkeys(numbers + [number // width for number in numbers if number % width == 0])
                    counts += [number for number in numbers if 0 < number <= 1200 and number not in counts]
    return None
