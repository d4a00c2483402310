"""Checkpoints by NVIDIA's Model Optimizer."""

import copy

import modelopt.torch.quantization as mtq
import torch
from keep import ORIGINALS, as_array, calibration_tokens, make
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def decode_layer(weight, weight_scale, weight_scale_2):
    if weight_scale_2 is not None:
        packed = NVFP4QTensor(torch.Size([len(weight), weight.shape[1] * 2]), torch.float32, weight)
        return packed.dequantize(
            scale=weight_scale, double_scale=weight_scale_2, block_sizes={-1: 16}
        )
    if weight_scale.dtype == torch.uint8:
        return MXFP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=weight_scale)
    packed = FP8QTensor(weight.shape, torch.float32, weight)
    if weight_scale.ndim < 2:
        return packed.dequantize(scale=weight_scale.reshape(-1, 1))
    return packed.dequantize(scale=weight_scale.squeeze(1, 3), block_sizes={-1: 128, -2: 128})


def decode(folder):
    """ModelOpt has no loader for what it exports, so its tensor classes decode each layer."""
    tensors = load_file(folder / "model.safetensors")
    layers = [key.removesuffix(".weight_scale") for key in tensors if key.endswith("weight_scale")]
    parts = ["weight", "weight_scale", "weight_scale_2"]
    return {
        layer: as_array(decode_layer(*(tensors.get(f"{layer}.{part}") for part in parts)))
        for layer in layers
    }


def write(folder, config, original="llama", more=()):
    model = AutoModelForCausalLM.from_pretrained(ORIGINALS / original, dtype=torch.bfloat16)
    config = copy.deepcopy(config)
    config["quant_cfg"] += more
    mtq.quantize(model, config, lambda model: model(torch.from_numpy(calibration_tokens())))
    export_hf_checkpoint(model, export_dir=folder)
    return decode(folder)


FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{name}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for name in ("weight", "input")
]
RECIPES = {
    "modelopt-nvfp4": {"config": mtq.NVFP4_DEFAULT_CFG, "more": mtq.FP8_KV_CFG["quant_cfg"]},
    "modelopt-fp8": {"config": mtq.FP8_DEFAULT_CFG},
    "modelopt-fp8-channel": {"config": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG},
    "modelopt-fp8-block": {
        "config": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        "original": "llama-ragged",
    },
    "modelopt-mxfp8": {"config": mtq.MXFP8_DEFAULT_CFG},
    "modelopt-mixed": {"config": mtq.NVFP4_DEFAULT_CFG, "more": FP8_ATTENTION},
    "modelopt-nvfp4-moe": {"config": mtq.W4A16_NVFP4_CFG, "original": "qwen3-moe"},
}

if __name__ == "__main__":
    nvfp4 = ["modelopt-nvfp4", "modelopt-nvfp4-moe", "modelopt-mixed"]
    make(write, RECIPES, rounds_often=nvfp4, decode=decode)
