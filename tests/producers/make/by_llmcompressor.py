"""compressed-tensors checkpoints, by llmcompressor."""

import torch
from compressed_tensors.compressors import ModelCompressor
from datasets import Dataset
from keep import ORIGINALS, as_array, calibration_tokens, make
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, PreTrainedTokenizerFast

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
INT8 = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
IGNORE = ["lm_head", "re:.*mlp.gate$", "re:.*router$"]


def integers(bits, group_size=None, targets=("Linear",), **more):
    strategy = "group" if group_size else "channel"
    weights = {"num_bits": bits, "type": "int", "strategy": strategy, "group_size": group_size}
    return {"targets": list(targets), "weights": weights | more}


def decode(folder):
    """A dense model's projections, as transformers loads them."""
    expanded = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=expanded)
    modules = model.named_modules()
    return {name: as_array(module.weight) for name, module in modules if name.endswith("_proj")}


def write(folder, original, modifier=QuantizationModifier, shard_size="1GB", groups=(), **recipe):
    if groups:
        recipe["config_groups"] = {f"group_{at}": group for at, group in enumerate(groups)}
    model = AutoModelForCausalLM.from_pretrained(ORIGINALS / original, dtype=torch.bfloat16)
    tokens = calibration_tokens()
    oneshot(
        model=model,
        processor=PreTrainedTokenizerFast(
            tokenizer_file=str(ORIGINALS / original / "tokenizer.json"), pad_token="<pad>"
        ),
        recipe=modifier(**{"ignore": IGNORE} | recipe),
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": tokens * 0 + 1}),
        num_calibration_samples=len(tokens),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(folder, save_compressed=True, max_shard_size=shard_size)
    layers = {
        name: module
        for name, module in model.named_modules()
        if getattr(getattr(module, "quantization_scheme", None), "weights", None)
        and hasattr(module, "weight_scale")
    }
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return {name: as_array(module.weight) for name, module in layers.items()}


RECIPES = {
    "ct-int4": {"original": "llama", "groups": [integers(4, 32)], "shard_size": "12KB"},
    "ct-uint4": {"original": "qwen2", "groups": [integers(4, 32, symmetric=False)]},
    "ct-w8a8": {"original": "llama", "scheme": "W8A8"},
    "ct-w4a8": {"original": "llama", "groups": [integers(4, 32) | {"input_activations": INT8}]},
    "ct-fp8": {"original": "llama", "scheme": "FP8", "kv_cache_scheme": FP8_CACHE},
    "ct-fp8-block": {"original": "llama-ragged", "scheme": "FP8_BLOCK"},
    "ct-nvfp4": {"original": "llama", "scheme": "NVFP4"},
    "ct-mxfp4": {"original": "llama", "scheme": "MXFP4A16"},
    "ct-mxfp8": {"original": "llama", "scheme": "MXFP8A16"},
    "ct-mixed": {
        "original": "llama",
        "groups": [
            integers(8, 32, ["re:.*q_proj$"]),
            integers(8, 16, ["re:.*[kv]_proj$"], symmetric=False),
            integers(4, None, ["model.layers.0.self_attn.o_proj"], symmetric=False),
            integers(8, None, ["re:.*(gate|up)_proj$"], type="float"),
            integers(4, None, ["Linear"]),
        ],
    },
    "ct-widths": {
        "original": "llama-ragged",
        "groups": [
            integers(2, 16, ["re:.*q_proj$"], symmetric=False),
            integers(3, 16, ["re:.*(k|down)_proj$"], symmetric=False),
            integers(5, None, ["re:.*(v|o)_proj$"], symmetric=False),
            integers(6, 16, ["Linear"]),
        ],
    },
    "ct-int4-moe": {"original": "qwen3-moe", "groups": [integers(4, 32)]},
    "ct-nvfp4-moe": {"original": "qwen3-moe", "scheme": "NVFP4A16"},
    "ct-fp8-moe": {"original": "qwen3-moe", "scheme": "FP8_DYNAMIC"},
    "ct-mxfp4-gpt-oss": {"original": "gpt-oss", "scheme": "MXFP4A16"},
}

if __name__ == "__main__":
    make(write, RECIPES, rounds_often=["ct-nvfp4", "ct-nvfp4-moe"], decode=decode)
