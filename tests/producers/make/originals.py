"""Writes the tiny float models, with seeded random weights, that the producers quantize."""

import json

import torch
import transformers
from keep import ORIGINALS, VOCABULARY
from tokenizers import Tokenizer, models, pre_tokenizers

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WIDE = {"hidden_size": 128, "num_attention_heads": 1, "head_dim": 128}
MODELS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),  # has biases
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "mixtral": ("mixtral", {"num_local_experts": 3, "intermediate_size": 32}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}
        | {"head_dim": 16, "num_hidden_layers": 2},  # one for each kind of attention
    ),
    "llama-one-sided": ("llama", {}),  # has rows of one sign, whose zero point is 0 or the top
    "llama-square": ("llama", {"intermediate_size": 64, "num_key_value_heads": 2}),
    # For blocks of 128 x 128.
    "llama-ragged": ("llama", {"hidden_size": 144, "intermediate_size": 160}),
    "llama-wide": ("llama", WIDE | {"intermediate_size": 256}),
    "qwen3-moe-wide": (
        "qwen3_moe",
        WIDE | EXPERTS | {"num_experts": 2, "moe_intermediate_size": 128},
    ),
}


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def randomize(model):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.normal_(0, 0.06)
            parameter *= torch.empty(parameter.shape[-1]).uniform_(0.3, 2)
            parameter *= torch.empty(*parameter.shape[:-1], 1).uniform_(0.3, 2)


def add_older_spellings(file, sizes):
    """Published models have these keys, and mlx-lm and transformers 4 look for them."""
    config = json.loads(file.read_text())
    config |= sizes | {"rope_theta": config["rope_parameters"]["rope_theta"]}
    file.write_text(json.dumps(config, indent=2) + "\n")


for name, (model_type, sizes) in MODELS.items():
    config = transformers.AutoConfig.for_model(model_type, **SIZES | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        randomize(model)
        if name.endswith("one-sided"):
            weight = model.model.layers[0].mlp.down_proj.weight
            weight[::3], weight[1::9] = weight[::3].abs(), -weight[1::9].abs()
    model.save_pretrained(ORIGINALS / name)
    add_older_spellings(ORIGINALS / name / "config.json", sizes)
    tokenizer().save_pretrained(ORIGINALS / name)
