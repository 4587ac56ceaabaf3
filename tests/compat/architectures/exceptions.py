"""What the general rules cannot work out: mostly default configs that do not run, and inputs of one's own."""

import torch


def _by_name(table):
    return {name: value for names, value in table.items() for name in names.split()}


def _within(part, settings):
    return {f"{part}.{path}": value for path, value in settings.items()}


_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_COMPASS = {"rope_parameters": {"full_attention": _ROPE}}
_HUNYUAN = {"rope_parameters.mrope_section": [16, 16, 16, 16], "head_dim": 128}
_GLM = {"head_dim": 128}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
# The default config has no sparse layer. It comes first, since in 5.17 its indexer reads the states of padding.
_SPARSE_BLOCKS = {"layer_types": None, "sparse_attention_config": {"sparse_attention_freq": [1, 0]}}
_SPARSE_BLOCKS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "index_n_heads": 2}
_OMNI = {"text_config.head_dim": 128, "audio_config.max_source_positions": 100, "vision_start_token_id": 12}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_VISUAL_TOKENS = {f"<|visual token {i:06}|>": 260 + i for i in range(8)}
_BERT_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_SAM2 = {"backbone_config.image_size": [128, 128], "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]}

# Given to the config's constructor, before it is shrunk.
DEFAULTS = _by_name(
    {
        "gemma4 gemma4_unified embedding_gemma2": {"vision_config": {}, "audio_config": {}},
        "diffusion_gemma": {"vision_config": {}},
        "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": _BERT_DECODER},
        "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _BERT_DECODER},
        "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _BERT_DECODER},
        "vision-text-dual-encoder": {"vision_config": {"model_type": "vit"}, "text_config": {"model_type": "bert"}},
        "granite4_vision": {"text_config": {"model_type": "granite4_vision_text"}},
        "gemma4_assistant gemma4_unified_assistant": {"text_config": _ASSISTANT},
        "chameleon": {"vocabulary_map": {"<image>": 256} | {f"IMGIMG{'ABCDEFGH'[i]}Z": 260 + i for i in range(8)}},
        "emu3": {"vocabulary_map": {"<image>": 256, "<|extra_200|>": 257} | _VISUAL_TOKENS},
    }
)

# Set after it is shrunk. Dots lead into sub-configs.
SETTINGS = _by_name(
    {
        "apertus1p5": {"image_token_offset": 280, "audio_token_offset": 296}
        | {"vision_config.codebook_size": 16, "audio_config.codebook_size": 16, "vision_config.base_channels": 32},
        "aria": {"projector_patch_to_query_dict": {49: 4}, "max_value_projector_patch_to_query_dict": 4},
        "audio-spectrogram-transformer": {"max_length": 128},
        "autoformer": {"label_length": 4, "moving_average": 3},
        "bamba": {"attn_layer_indices": [1], "mamba_d_head": 256},
        "blt": {"encoder_config.hidden_size_global": 256, "decoder_config.hidden_size_global": 256},
        "chameleon": {"vq_config.num_embeddings": 8, "vq_config.base_channels": 32, "vq_config.resolution": 64},
        "clap": {"audio_config.hidden_size": 768},
        "cohere_asr_v2": _within("alignment_head_config", {"word_timestamp_layer": 0, "word_boundary_layer": 1}),
        "cohere_compass": _within("text_config", _COMPASS),
        "cohere_compass_text": _COMPASS,
        "dbrx": {
            "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},
            "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 256},
        },
        "deepseek_ocr2": {
            "text_config.mlp_layer_types": ["dense", "dense"],
            "vision_config.sam_config.downsample_channels": [32, 256],
        },
        "depth_pro": {"patch_size": 128, "intermediate_hook_ids": [1, 0], "scaled_images_ratios": [1, 1, 1]}
        | {"fusion_hidden_size": 8, "scaled_images_feature_dims": [8] * 3, "intermediate_feature_dims": [8] * 2},
        "dory": {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
        },
        "emu3": {"vq_config.codebook_size": 8, "vq_config.base_channels": 32, "vq_config.hidden_size": 128},
        "eomt eomt_dinov3 videomt": {"num_blocks": 1},
        "esm": {"pad_token_id": 1, "mask_token_id": 2},
        "fun_asr_nano": {"adaptor_config.intermediate_size": 64},
        "gemma4_assistant gemma4_unified_assistant": {"text_config.num_kv_shared_layers": 0},
        "glm4v_moe": _within("text_config", _GLM),
        "glm4v_moe_text": _GLM,
        "granite4_vision": {
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [1] * 4,
            "downsample_rate": "1/7",
        },
        "granite_speech granite_speech_plus": {"projector_config.encoder_hidden_size": 1024},
        "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_d_head": 256},
        "hrm_text": {"num_hidden_layers": 16},
        "hunyuan_vl": _within("text_config", _HUNYUAN),
        "hunyuan_vl_text": _HUNYUAN,
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 2},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
        "lightglue": {
            "descriptor_dim": 128,
            "hidden_size": 128,
            "keypoint_detector_config.descriptor_decoder_dim": 128,
        },
        "llama4": _within("vision_config", dict.fromkeys(["intermediate_size", "vision_output_dim"], 384))
        | _within("vision_config", dict.fromkeys(["projector_input_dim", "projector_output_dim"], 384)),
        "lw_detr": {"projector_scale_factors": [1.0], "projector_in_channels": [256], "num_feature_levels": 1},
        "minimax_m3_vl": _within("text_config", _SPARSE_BLOCKS),
        "minimax_m3_vl_text": _SPARSE_BLOCKS,
        "mllama": {"vision_config.vision_output_dim": 320},
        "moonshine_streaming": {"num_key_value_heads": 2},
        "muse_glimmer muse_spark": {"out_hidden_size": 768},
        "neucodec xcodec2": {"quantization_dim": 256},
        "omdet-turbo": {"apply_layernorm_after_vision_backbone": False, "encoder_in_channels": [256, 512, 1024]},
        "ovis2": {"hidden_size": 256},
        "patchtsmixer": {"self_attn": True},
        "phi4_multimodal": {"vision_config.crop_size": 112}
        | _within("audio_config", dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel"], 128)),
        "pp_doclayout_v2": {"decoder_in_channels": [64] * 3, "class_thresholds": [0.0, 0.0], "class_order": [0, 1]},
        "qwen2_5_omni": _within("thinker_config", _OMNI) | {"enable_audio_output": False},
        "qwen2_5_omni_thinker": _OMNI,
        "qwen2_vl": {"vision_config.hidden_size": 256},
        "qwen3_omni_moe": {"enable_audio_output": False},
        "qwen3_asr": {"audio_config.output_dim": 256},
        "qwen3_omni_moe_thinker": {"vision_start_token_id": 12},
        "qwen4_exp": _within("text_config", _INDEXER),
        "qwen4_exp_text": _INDEXER,
        "recurrent_gemma": {"num_hidden_layers": 3},
        "sam2": _within("vision_config", _SAM2),
        "sam2_hiera_det_model": {"image_size": [128, 128]},
        "sam2_vision_model": _SAM2,
        "sam3_lite_text_text_model": {"num_hidden_layers": 4},
        "seggpt": {"merge_index": 0, "image_size": [128, 64]},
        "step3p7": {"text_config.sliding_window": 8},
        "t5gemma2_encoder": {"text_config.dropout_rate": 0.0},
        "vibevoice": {"audio_config.num_filters": 2, "semantic_model_config.num_filters": 2},
        "xlstm": {"num_blocks": 2},
        "xmod": {"default_language": "en_XX"},
        "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
        "zamba2": {"mamba_headdim": 160},
    }
)

_randn = torch.randn


def _ones(*shape, dtype=torch.long):
    return torch.ones(shape, dtype=dtype)


def _ids(*shape):
    return torch.randint(12, 99, shape)


def _time_series(config, batch, given):
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": _randn(batch, past),
        "past_time_features": _randn(batch, past, 0),
        "past_observed_mask": torch.ones(batch, past),
        "future_values": _randn(batch, future),
        "future_time_features": _randn(batch, future, 0),
    }


def _assistant(config, batch, given):
    states = {}
    for kind, layer in zip(config.text_config.layer_types, config.text_config.per_layer_config, strict=True):
        states[kind] = tuple(_randn(2, batch, layer.num_key_value_heads, 15, layer.head_dim))
    embeds = _randn(batch, 1, 2 * config.backbone_hidden_size)
    return {"input_ids": None, "inputs_embeds": embeds, "shared_kv_states": states, "attention_mask": _ones(batch, 15)}


def _robot(config, batch, given):
    actions = _randn(batch, config.chunk_size, config.max_action_dim)
    inputs = {"actions": actions, "pixel_attention_mask": _ones(batch, 1, dtype=torch.bool)}
    inputs["pixel_values"] = _randn(batch, 1, 3, 112, 112)
    inputs["input_ids"] = torch.cat([torch.full((batch, 64), config.vlm_config.image_token_id), _ids(batch, 23)], 1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return inputs | ({"state": _randn(batch, config.max_state_dim)} if config.model_type == "pi0" else {})


def _with_image(changes):
    return lambda config, batch, given: changes(config, batch, given) if any("pixel" in key for key in given) else {}


def _with_sound(changes):
    sounds = {"input_features", "input_values"}
    return lambda config, batch, given: changes(config, batch, given) if sounds & set(given) else {}


def _molmo(config, batch, given):
    return {
        "pixel_values": _randn(batch, 729, 588),
        "image_token_pooling": torch.arange(16).view(4, 4).repeat(batch, 1),
        "image_grids": torch.tensor([[2, 2, 0, 0]] * batch),
        "image_num_crops": _ones(batch),
    }


def _phi4(config, batch, given):
    if "image_pixel_values" in given:
        return {"image_attention_mask": _ones(batch, 2, 8, 8), "image_sizes": 112 * _ones(batch, 2)}
    return {"audio_embed_sizes": 4 * _ones(batch)} if "audio_input_features" in given else {}


def _boxes(config, batch, given):
    return {"bbox": torch.rand(*given["input_ids"].shape, 4).sort().values}


def _kosmos(config, batch, given):
    ids = _ids(batch, config.latent_query_num + 23)
    places = torch.arange(ids.shape[1]).expand(batch, -1)
    return {
        "input_ids": ids,
        "image_embeds_position_mask": ((places > 3) & (places <= 3 + config.latent_query_num)).long(),
    }


# From the config, the batch size and the guessed inputs, to changes in those. None takes an input away.
INPUTS = _by_name(
    {
        "autoformer informer time_series_transformer": _time_series,
        "blip_2_qformer": lambda c, b, x: {
            "query_embeds": _randn(b, 6, c.hidden_size),
            "encoder_hidden_states": _randn(b, 9, c.encoder_hidden_size),
        },
        "blt hrm_text": lambda c, b, x: {"use_cache": False},
        "bros udop": _boxes,
        "clap": lambda c, b, x: {"input_features": _randn(b, 1, 64, 64)},
        "colqwen2": _with_image(lambda c, b, x: {"pixel_values": _randn(b, 64, 1176)}),
        "decision_transformer": lambda c, b, x: {
            "states": _randn(b, 7, c.state_dim),
            "actions": _randn(b, 7, c.act_dim),
            "returns_to_go": _randn(b, 7, 1),
            "timesteps": _ids(b, 7),
        },
        "diffusion_gemma": lambda c, b, x: {"decoder_attention_mask": _ones(b, x["input_ids"].shape[1] + 11)},
        "dia": lambda c, b, x: {"decoder_input_ids": _ids(b, 11, 9)},
        "fun_asr_nano fun_asr_nano_encoder": _with_sound(lambda c, b, x: {"input_features": _randn(b, 128, 560)}),
        "gemma4_unified": _with_sound(lambda c, b, x: {"input_features": _randn(b, 128, 640)}),
        "granite_speech granite_speech_plus": _with_sound(
            lambda c, b, x: {"input_features_mask": _ones(b, 27, dtype=torch.bool)}
        ),
        "dots3_note": _with_sound(lambda c, b, x: {"chunk_sample_lengths": 16000 * _ones(b)}),
        "kyutai_speech_to_text": lambda c, b, x: {"input_ids": _ids(b, 23, 33)},
        "molmo2": _with_image(_molmo),
        "neomme": _with_image(lambda c, b, x: {"pixel_values": _randn(4 * b, 3072)}),
        "phi4_multimodal": _phi4,
        "vibevoice": _with_sound(lambda c, b, x: {"padding_mask": _ones(b, 16000)}),
        "voxtral_realtime": lambda c, b, x: {"input_features": _randn(b, 128, 8 * 23)},
        "gemma4_assistant gemma4_unified_assistant": _assistant,
        "granite_docling": _with_image(lambda c, b, x: {"pixel_attention_mask": _ones(b, 1, dtype=torch.bool)}),
        "granite_speech5_ctc granite_speech5_encoder": lambda c, b, x: {"input_features": _randn(b, 128, 320)},
        "idefics": _with_image(lambda c, b, x: {"image_attention_mask": _ones(*x["input_ids"].shape, 1)}),
        "inkling2 inkling2_loop inkling2_vision": _with_image(
            lambda c, b, x: {"pixel_values": _randn(b * 64, 40, 40, 3)}
        ),
        "inkling_mm_model": _with_image(lambda c, b, x: {"pixel_values": _randn(b * 4, 2, 40, 40, 3)}),
        "jev": lambda c, b, x: {
            "marks": _ones(b, 1) * 9,
            "num_options": _ones(b, 1) * 2,
            "question_type_ids": _ones(b, 1),
        },
        "kosmos-2": _with_image(_kosmos),
        "liquid_codec liquid_codec_encoder": lambda c, b, x: {"input_features": _randn(b, 1923, 64)},
        "liquid_codec_decoder": lambda c, b, x: {"latents": _randn(b, 48, 12)},
        "lxmert": lambda c, b, x: {"visual_feats": _randn(b, 5, c.visual_feat_dim), "visual_pos": _randn(b, 5, 4)},
        "mimi_decoder pocket_tts_audio_tokenizer_decoder": lambda c, b, x: {"latents": _randn(b, c.hidden_size, 12)},
        "muse_glimmer_assistant": lambda c, b, x: {
            "noise_embeds": _randn(b, 16, c.hidden_size),
            "attention_mask": _ones(b, 25),
            "context_hidden_states": _randn(b, 9, c.hidden_size * len(c.target_layer_ids)),
        },
        "musicgen musicgen_melody": lambda c, b, x: {"input_ids": _ids(b * c.num_codebooks, 23)},
        "nemotron3_5_transcribe_word_timestamp": lambda c, b, x: {"inputs_embeds": _randn(b, 23, c.hidden_size)},
        "neucodec xcodec2": lambda c, b, x: {"input_values": _randn(b, 1, 6400), "input_features": _randn(b, 20, 160)},
        "omdet-turbo": lambda c, b, x: {
            "classes_input_ids": _ids(2 * b, 5),
            "classes_attention_mask": _ones(2 * b, 5),
            "tasks_input_ids": _ids(b, 5),
            "tasks_attention_mask": _ones(b, 5),
            "classes_structure": 2 * _ones(b),
        },
        "oneformer": lambda c, b, x: {"task_inputs": _ids(b, c.task_seq_len)},
        "patchtsmixer patchtst": lambda c, b, x: {"past_values": _randn(b, c.context_length, 1)},
        "pi0 pi05": _robot,
        "seggpt": lambda c, b, x: {
            key: _randn(b, 3, 64, 64) for key in ("pixel_values", "prompt_pixel_values", "prompt_masks")
        },
        "timesfm": lambda c, b, x: {
            "past_values": _randn(b, 256),
            "past_values_padding": torch.zeros(b, 256),
            "freq": _ones(b, 1),
        },
        "timesfm2_5": lambda c, b, x: {"past_values": _randn(b, 256)},
        "videomt": lambda c, b, x: {"pixel_values_videos": _randn(b, 2, 3, 128, 128)},
    }
)
