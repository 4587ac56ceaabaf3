"""The architectures of the installed transformers, and tiny configs made from their default ones."""

import copy
import re

import transformers
from transformers.models.auto import modeling_auto

from tests.compat.architectures.exceptions import DEFAULTS, SETTINGS

# An architecture is built as the class in the first of these that lists it. Those that can generate come first.
_TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM", "MASKED_LM", "CAUSAL_LM"]
_TASKS += ["TEXT_RECOGNITION"]
_TABLES = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS] + ["MODEL_MAPPING_NAMES"]
_TABLES += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_FOR_.*_NAMES", name)]
ARCHITECTURES = {name: listed for table in reversed(_TABLES) for name, listed in getattr(modeling_auto, table).items()}
ARCHITECTURES = dict(sorted(ARCHITECTURES.items()))

_DEPTH = r"(.*_)?(num|n)_(\w+_)?layers?|(.*_)?(en|de)coder_layers|depth|layers|[lrx]_layers|num_layers_per_stack"
_HEADS = r"(.*_)?(heads|n_head)"
_WIDTH = r".*(hidden|embed|embedding|proj|projection|out|output|input|model|encoder|decoder)_(size|dim)s?"
_WIDTH += "|d_model|n_embd|emb_dim|dim|upsample_groups|adapter_in_dim"
_HEAD_DIM = r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels|rotary_dim"
# Sizes on which no other depends, and the most that each may be. Windows and top-k are shorter than the test's text.
_LIMITS = {
    r".*(intermediate|ffn|ffn_hidden|mlp|feed_?forward)_(size|dim)(_mlp)?|d_ff|dff|dim_ff|d_inner|dim_feedforward": 32,
    r".*_lora_rank|moe_hidden_size|share_expert_dim|projector_hidden_size|.*_linear_units": 32,
    r"(?!type_).*vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab": 320,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|index_topk_blocks|index_block_size|index_kpool": 2,
    r"n_group|num_group|num_expert_group|topk_group": 1,
    r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers|max_window_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window_size|index_topk|indexer_budget": 8,
    r"num_queries|num_query_tokens|two_stage_num_proposals|num_detection_tokens|(.*_)?(num|n)_latents": 6,
    r"max_position_embeddings|n_positions|max_seq_len": 4096,
    r"max_source_positions": 64,
    r"mm_tokens_per_image": 16,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
}
# Settings that some default configs leave at None, with which their models cannot run.
_MISSING = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "vocab_size": 320}
_MISSING |= {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_MISSING |= {"prediction_length": 4, "context_length": 8}


def model_class(name):
    listed = ARCHITECTURES[name]
    return getattr(transformers, listed if isinstance(listed, str) else listed[0])


def default_settings(name):
    return model_class(name).config_class(**copy.deepcopy(DEFAULTS.get(name, {}))).to_dict()


def tiny_settings(name):
    """Yields ways to shrink the default config, smallest first. Sizes depend on each other, so not all of them run."""
    default = default_settings(name)
    ways = [_two_heads, *(_divided(factor) for factor in (8, 2)), lambda settings: None]
    for shrinks_images in (True, False):
        for narrow in ways:
            settings = copy.deepcopy(default)
            _replace_timm(settings)
            narrow(settings)
            tokens = {}
            for part in _parts(settings):
                _cut_depth(part)
                _limit(part)
                _renumber_tokens(part, tokens)
                if shrinks_images:
                    _shrink_images(part)
            _join_towers(settings)
            for path, value in SETTINGS.get(name, {}).items():
                _set(settings, path, copy.deepcopy(value))
            yield settings


def _set(settings, path, value):
    *parents, key = path.split(".")
    for parent in parents:
        settings = settings[parent]
    settings[key] = value


def _parts(settings):
    yield settings
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            yield from _parts(value)


def _sizes(part, pattern):
    return {key: size for key, size in part.items() if type(size) is int and re.fullmatch(pattern, str(key))}


def _two_heads(settings):
    """Keeps the head dims, on which rotary embeddings depend. A width that others repeat changes in all of them."""
    widths = {}
    for part in _parts(settings):
        heads = _sizes(part, _HEADS)
        most = next((heads[key] for key in ("num_attention_heads", "num_heads", "n_head") if key in heads), None)
        most = most or max(heads.values(), default=0)
        for key in ("d_model", "n_embd", "emb_dim", "embed_dim", "hidden_size"):
            if most > 2 and type(width := part.get(key)) is int:
                widths.setdefault(width, 2 * width // most if width % (2 * most) == 0 else 128)
        for key, count in heads.items():
            part[key] = min(count, 1 if count < most and re.search("key_value|kv", key) else 2)
        for key in ("num_attention_heads_per_layer", "num_key_value_heads_per_layer"):
            if part.get(key):
                part[key] = [2] * len(part[key])
    for part in _parts(settings):
        for key, size in _sizes(part, _WIDTH).items():
            times = next((times for times in (1, 2, 3, 4) if size / times in widths), None)
            if times and not re.fullmatch(_HEAD_DIM, key):
                part[key] = times * widths[size // times]


def _divided(factor):
    """Keeps the numbers of heads, and every ratio of two widths."""

    def narrow(settings):
        pattern = rf"{_WIDTH}|{_HEAD_DIM}|.*_(dim|channels)|hidden_sizes|mamba_d_(head|ssm)|lru_width|num_filters"
        for part in _parts(settings):
            for key, size in part.items():
                if re.fullmatch(pattern, str(key)):
                    if type(size) is int and size >= 32:
                        part[key] = size // factor
                    elif isinstance(size, list | tuple) and all(type(each) is int for each in size):
                        part[key] = [each // factor if each >= 32 else each for each in size]

    return narrow


def _cut_depth(part):
    """Keeps a layer of each kind, and at least two."""
    for key, depth in _sizes(part, _DEPTH).items():
        # The outputs of a backbone are those of particular layers.
        if depth <= 2 or key == "num_kv_shared_layers" or len(part.get("out_indices") or ()) > 1:
            continue
        lists = {name: value for name, value in part.items() if isinstance(value, list | tuple)}
        per_layer = {name: value for name, value in lists.items() if len(value) == depth}
        kinds = list(zip(*(value for value in per_layer.values() if len(set(map(str, value))) <= 4), strict=True))
        kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
        if part.get("num_kv_shared_layers"):
            # The last layer reads the keys of an earlier one of its kind.
            kept.append(kept[-1])
        if "stage_names" in part:
            part |= {"out_features": None, "out_indices": None}
        part[key] = len(kept)
        for name, value in lists.items():
            is_index = re.search("(_|^)(layers?|indexes|indices|idxs?|layer_ids)$", name) and not re.search(
                "rope|per_", name
            )
            if is_index and part[name] and all(type(layer) is int for layer in value):
                part[name] = sorted({min(layer, len(kept) - 1) for layer in value})
            elif name in per_layer:
                part[name] = [value[layer] for layer in kept]
        if isinstance(changes := part.get("per_layer_config"), dict):
            changes = {int(layer): change for layer, change in changes.items()}
            part["per_layer_config"] = {new: changes[old] for new, old in enumerate(kept) if old in changes}
    for key in ("depths", "stage_num_blocks"):
        if isinstance(part.get(key), list | tuple):
            part[key] = [min(depth, 2) for depth in part[key]]


def _limit(part):
    for pattern, most in _LIMITS.items():
        part |= {key: min(size, most) for key, size in _sizes(part, pattern).items()}
    missing = dict(_MISSING)
    if type(heads := part.get("num_attention_heads")) is int and type(part.get("hidden_size")) is int:
        missing |= {"num_key_value_heads": heads, "head_dim": part["hidden_size"] // heads}
    part |= {key: value for key, value in missing.items() if part.get(key, value) is None}
    part |= {key: max(size, 64) for key, size in _sizes(part, "max_position_embeddings").items()}
    if isinstance(part.get("intermediate_size"), list):
        part["intermediate_size"] = [32] * len(part["intermediate_size"])
    for key in ("vision_feature_layer", "vision_feature_layers"):
        if isinstance(part.get(key), list | tuple):
            part[key] = [min(max(layer, -2), 1) for layer in part[key]]


def _renumber_tokens(part, tokens):
    """Special tokens stay distinct, within the small vocabulary and above the test's text."""
    for key, value in part.items():
        if re.fullmatch(r".*_(id|token_index)", str(key)):
            if type(value) is int and value >= 256:
                part[key] = tokens.setdefault(value, 256 + len(tokens))
            elif isinstance(value, list | tuple):
                part[key] = [tokens.setdefault(each, 256 + len(tokens)) if each >= 256 else each for each in value]
            elif value is None and re.match("(image|video|audio)_token", key):
                part[key] = tokens.setdefault(key, 256 + len(tokens))


def _join_towers(settings):
    """Many default configs pair a tower with a text model of another width."""
    for whole in _parts(settings):
        if width := (whole.get("text_config") or {}).get("hidden_size"):
            for part in _parts(whole):
                part |= dict.fromkeys(_sizes(part, "out_hidden_size|text_hidden_size"), width)
        if "image_grid_pinpoints" in whole and "image_size" in whole["vision_config"]:
            whole["image_grid_pinpoints"] = [[whole["vision_config"]["image_size"]] * 2]


def _replace_timm(settings):
    """A backbone from timm has no attention of transformers, and needs torchvision."""
    backbone = settings.get("backbone_config") or {}
    if backbone.get("model_type") == "timm_backbone":
        stages = backbone.get("out_indices") or backbone.get("_out_indices") or [4]
        settings["backbone_config"] = transformers.ResNetConfig(out_indices=list(stages)).to_dict()


def _shrink_images(part):
    if type(part.get("image_size")) is int:
        patch = part.get("patch_size")
        is_flat = type(patch) is int and "depths" not in part
        part["image_size"] = min(part["image_size"], 8 * patch if is_flat else 64)
    part |= dict.fromkeys(_sizes(part, "num_frames|frames_per_clip"), 2)
