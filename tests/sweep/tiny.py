"""A tiny random model of any type that transformers defines, made by shrinking its config."""

import dataclasses
import re
import warnings

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

MOST_PARAMETERS = 65_000_000
# The heads that published checkpoints have, the likeliest first.
TASKS = [
    "FOR_IMAGE_TEXT_TO_TEXT",
    "FOR_MULTIMODAL_LM",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "FOR_SPEECH_SEQ_2_SEQ",
    "FOR_MASKED_LM",
    "FOR_CAUSAL_LM",
    "FOR_OBJECT_DETECTION",
    "FOR_IMAGE_CLASSIFICATION",
    "FOR_CTC",
    "",
]
DEPTH = re.compile(r"(\w+_)?(num_(hidden_)?layers|n_layers?|(en|de)coder_layers)|depth|layers")
# The most that a setting may be, by a pattern for its name. The first match counts.
COUNTS = {
    r"(unpadded_|t2u_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base": 256,
    r"\w*(token_id|token_index|_token|padding_idx|pad_index)": 3,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts|experts_top_k": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_kv_shared_layers": 0,
    r"entity_vocab_size|encoder_hash_byte_group_vocab": 256,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim|expert_dim|d_ff|d_inner)": 256,
}
WIDTHS = {
    r"(\w+_)?(num_(attention_|key_value_|kv_|key_|value_)?heads|attention_heads|n_heads?)": 2,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 32,
    r"(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels|mamba_d_head": 64,
    r"(\w+_)?hidden_(size|dim)|d_model|n_embd|dim|emb(ed|edding)?_(dim|size)|\w+_lora_rank": 128,
    r"word_embed_proj_dim|projection_dim|hidden_size_(global|per_layer_input)": 128,
}
# What some configs leave out, though their models need it.
UNSET = {"head_dim": 64, "num_key_value_heads": 2, "vocab_size": 256, "prediction_length": 4}
UNSET |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
UNSET |= {"vocabulary_map": {"<image>": 3}}
# What shrinking cannot find out.
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_n_groups": 1}
SETTINGS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 128},
    },
    "ernie4_5_vl_moe_text": {"hidden_size": 256},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen2_5_omni": {"enable_audio_output": False},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 256},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "nemotron_h": {"n_groups": 1},
}


def model_types():
    return sorted(kind for kind in configuration_auto.CONFIG_MAPPING_NAMES if model_class(kind))


def is_decoder(kind):
    tasks = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING
    return any(configuration_auto.CONFIG_MAPPING[kind] in task for task in tasks)


def model_class(kind):
    """The name of the class in transformers, or None for a type that is only part of a model."""
    names = sorted(name for name in dir(modeling_auto) if name.endswith("_MAPPING_NAMES"))
    for name in [f"MODEL_{task}_MAPPING_NAMES".replace("__", "_") for task in TASKS] + names:
        found = getattr(modeling_auto, name).get(kind) if name.startswith("MODEL") else None
        if found:
            return found if isinstance(found, str) else found[0]
    return None


def _limited(name, value, limits):
    most = next((most for key, most in limits.items() if re.fullmatch(key, name)), None)
    if isinstance(value, list | tuple) and most is not None:
        return [_limited(name, each, limits) for each in value]
    return min(value, most) if type(value) is int and most is not None else value


def _fewer_layers(values):
    """Keeps one layer of each kind, and at least two."""
    depths = {n: v for n, v in values.items() if DEPTH.fullmatch(n) and type(v) is int and v > 2}
    changes = {}
    for name, depth in depths.items():
        lists = {n: v for n, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [tuple(str(each[i]) for each in lists.values()) for i in range(depth)]
        kept = sorted({0, 1} | {kinds.index(kind) for kind in kinds})[:5]
        changes |= {name: len(kept)} | {n: [v[i] for i in kept] for n, v in lists.items()}
    return changes


def _shrunk(config, limits, shallow):
    values = {f.name: vars(config).get(f.name) for f in dataclasses.fields(config)}
    derived = {f.name for f in dataclasses.fields(config) if f.default is None}
    changes = _fewer_layers(values) if shallow else {}
    for name, value in (values | changes).items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = _shrunk(value, limits, shallow)
        elif _limited(name, value, limits) != value:
            changes[name] = _limited(name, value, limits)
    if sections := (values.get("rope_parameters") or {}).get("mrope_section"):
        halves = [8] * len(sections) if len(sections) == 4 else [16, 8, 8]
        changes["rope_parameters"] = values["rope_parameters"] | {"mrope_section": halves}
    changes |= {n: v for n, v in UNSET.items() if values.get(n, v) is None}
    kept = {
        n: v for n, v in values.items() if _is_nested(v) or (n not in derived and v is not None)
    }
    return type(config)(**kept | changes | SETTINGS.get(config.model_type, {}))


def _is_nested(value):
    return isinstance(value, transformers.PretrainedConfig | str)


def _configure(kind):
    """The class, and the first config that gives a small enough model."""
    fault = None
    for limits, shallow in (COUNTS | WIDTHS, True), (COUNTS | WIDTHS, False), (COUNTS, True):
        try:
            model = getattr(transformers, model_class(kind))
            config = _shrunk(configuration_auto.CONFIG_MAPPING[kind](), limits, shallow)
            with torch.device("meta"):
                size = model(config).num_parameters()
            if size <= MOST_PARAMETERS:
                return model, config
            fault = fault or f"it has {size} parameters"
        except Exception as error:  # each config rejects what it dislikes in its own way
            fault = fault or repr(error)
    raise NotImplementedError(f"{kind} cannot be built tiny: {fault[:200]}")


def build(kind, dtype=torch.bfloat16):
    """Every matrix is random, even if it would start as zeros. NotImplementedError if it fails."""
    with warnings.catch_warnings(action="ignore"):
        model, config = _configure(kind)
        torch.manual_seed(0)
        built = model(config).to(dtype).eval()
    for weight in built.requires_grad_(False).parameters():
        if weight.ndim > 1 and weight.is_floating_point():
            weight.normal_(std=0.05)
    return built
