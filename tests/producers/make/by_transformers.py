"""Float, block FP8 and gpt-oss checkpoints, as transformers loads them.

Its writers run only on a GPU. So the FP8 tensors come from the conversion step that its writer
uses, and the MXFP4 tensors are random bytes. The values come from its loader.
"""

import json
from types import SimpleNamespace

import torch
from keep import ORIGINALS, as_array, make
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize


def float_tensors(name, weight, _):
    return {name: weight}


def fp8_tensors(name, weight, config):
    if not name.endswith("_proj.weight"):
        return {name: weight}
    return Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: weight})


def mxfp4_tensors(name, weight, _):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    blocks = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(119, 123, blocks, dtype=torch.uint8),
    }


def decode(folder):
    """Each projection, under the name that it has in the file."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    layers = {}
    for name, weight in model.named_parameters():
        experts, _, projection = name.rpartition(".")
        if model.config.model_type == "gpt_oss":
            if projection.endswith("_proj"):
                layers[name] = weight.mT
        elif projection == "gate_up_proj":
            layers[f"{experts}.gate_proj"], layers[f"{experts}.up_proj"] = weight.chunk(2, dim=1)
        elif name.endswith(("_proj.weight", "_proj")):
            layers[name.removesuffix(".weight")] = weight
    return {name: as_array(weight) for name, weight in layers.items()}


def write(folder, original, convert, quantization):
    torch.manual_seed(0)
    tensors = {}
    for name, weight in load_file(ORIGINALS / original / "model.safetensors").items():
        tensors |= convert(name, weight, quantization)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((ORIGINALS / original / "config.json").read_text())
    if quantization:
        config["quantization_config"] = quantization.to_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return decode(folder)


RECIPES = {
    "float-llama": {"original": "llama", "convert": float_tensors, "quantization": None},
    "fp8-block-ue8m0": {
        "original": "llama-wide",
        "convert": fp8_tensors,
        "quantization": FineGrainedFP8Config(scale_fmt="ue8m0"),
    },
    "fp8-block-moe": {
        "original": "qwen3-moe-wide",
        "convert": fp8_tensors,
        "quantization": FineGrainedFP8Config(),
    },
    "gpt-oss": {
        "original": "gpt-oss",
        "convert": mxfp4_tensors,
        "quantization": Mxfp4Config(
            modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router"]
        ),
    },
}

if __name__ == "__main__":
    make(write, RECIPES)
