"""MXFP4 checkpoints, by AMD Quark."""

import torch
from keep import ORIGINALS, as_array, calibration_tokens, make
from quark.torch import (
    LLMTemplate,
    ModelQuantizer,
    export_safetensors,
    import_model_from_safetensors,
)
from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
from quark.torch.utils.llm import preprocess_for_quantization
from transformers import AutoModelForCausalLM


def load(original):
    model = AutoModelForCausalLM.from_pretrained(ORIGINALS / original, dtype=torch.bfloat16)
    preprocess_for_quantization(model)
    return model


def write(folder, original, **recipe):
    model = load(original)
    quantizer = ModelQuantizer(LLMTemplate.get(model.config.model_type).get_config(**recipe))
    samples = torch.utils.data.DataLoader(torch.from_numpy(calibration_tokens()))
    export_safetensors(quantizer.freeze(quantizer.quantize_model(model, samples)), folder)
    model = import_model_from_safetensors(load(original), str(folder), device="cpu")
    return {
        name: as_array(layer._get_qweight(layer.weight))
        for name, layer in model.named_modules()
        if isinstance(layer, QParamsLinear)
    }


RECIPES = {
    "quark-mxfp4": {
        "original": "llama",
        "scheme": "mxfp4_weight_only",
        "exclude_layers": ["lm_head", "*o_proj"],
    },
    "quark-mxfp4-moe": {"original": "qwen3-moe", "scheme": "mxfp4_weight_only"},
    "quark-mixed": {
        "original": "llama",
        "scheme": "mxfp4_weight_only",
        "layer_config": {"*self_attn*": "ptpc_fp8", "*down_proj": "fp8"},
    },
}

if __name__ == "__main__":
    make(write, RECIPES)
