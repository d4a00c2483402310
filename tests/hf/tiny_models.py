"""Tiny random models, written as checkpoints and expanded again without nibblas."""

import json
import re
from functools import cache
from hashlib import sha1
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import load_file, save_file

COMMON = {
    "vocab_size": 160,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "gemma": {"head_dim": 16},
    "phi3": {},
    "qwen3_moe": {"num_experts": 12, **ROUTED},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {
        "num_local_experts": 6,
        "intermediate_size": 64,
        "head_dim": 16,
        "sliding_window": 5,
    },
    "deepseek_v3": {
        **ROUTED,
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
        **{"q_lora_rank": 160, "kv_lora_rank": 32, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16},
    },
    "falcon": {"num_kv_heads": 2, "ffn_hidden_size": 96},
    "mamba": {"time_step_rank": 32, "state_size": 8, "intermediate_size": 128},
    "gpt2": {"n_positions": 32},
}
PROMPT = torch.tensor([[1, 17, 159, 3, 88, 17, 42, 5, 120], [1, 4, 9, 16, 25, 36, 49, 64, 81]])
PROJECTION = r"(proj|_with_mqa|\.w[123]|query_key_value|dense\w*)\.weight$"


def build(kind, **changes):
    """Every parameter is random, biases and norms too, and is a bf16 number."""
    config = transformers.AutoConfig.for_model(kind, **COMMON | SETTINGS.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    random = torch.Generator().manual_seed(7)
    for name, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=random) * (0.5 if tensor.ndim == 3 else 0.2)
        tensor.copy_((values + (tensor.ndim == 1 and "norm" in name)).bfloat16())
    return model


@cache
def _saved(kind, changes):
    with TemporaryDirectory() as folder:
        build(kind, **dict(changes)).bfloat16().save_pretrained(folder)
        with open(f"{folder}/config.json") as file:
            config = json.load(file)
        return config, {k: v.clone() for k, v in load_file(f"{folder}/model.safetensors").items()}


def published(kind, **changes):
    """Return the configuration and bf16 tensors, under the names that the hub has them by."""
    config, tensors = _saved(kind, tuple(changes.items()))
    return dict(config), dict(tensors)


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def in_hub_cache(cache, repository, revision="main"):
    """Return the folder for a repository's files, as if they had been downloaded."""
    root, commit = (
        cache / f"models--{repository.replace('/', '--')}",
        sha1(revision.encode()).hexdigest(),
    )
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    return root / "snapshots" / commit


def reference(config, tensors, model_class=transformers.AutoModelForCausalLM):
    """What transformers makes of float tensors, in f32 and with its plainest code."""
    config = transformers.AutoConfig.for_model(**config)
    model, report = model_class._model_mapping[type(config)].from_pretrained(
        None,
        config=config,
        state_dict={name: tensor.float().contiguous() for name, tensor in tensors.items()},
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model


def logits_error(model, expected, prompt=PROMPT):
    with torch.no_grad():
        ours, theirs = model(prompt).logits.float(), expected(prompt).logits
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item()


def formats_of(model):
    """The format of each packed parameter."""
    weights = model.named_parameters(remove_duplicate=False)
    return {name: weight.format for name, weight in weights if hasattr(weight, "packed")}


def quantized(kind, convention, pattern=PROJECTION, **changes):
    """Return a quantized configuration and tensors, and the model that they expand to."""
    config, tensors = published(kind, **changes)
    stored, expanded = dict(tensors), dict(tensors)
    for name in filter(re.compile(pattern).search, tensors):
        parts, expanded[name] = convention.encode(stored.pop(name).float())
        stored |= {name.removesuffix(".weight") + end: part for end, part in parts.items()}
    return config | convention.config, stored, reference(config, expanded)
