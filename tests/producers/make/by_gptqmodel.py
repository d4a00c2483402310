"""GPTQ and AWQ checkpoints, by GPTQModel."""

import json

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.nn_modules.qlinear import AWQuantLinear, BaseQuantLinear
from keep import ORIGINALS, as_array, calibration_tokens, make


def decode(folder):
    """An AWQ layer has no method that decodes it, so it multiplies the identity."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    backend = BACKEND.TORCH_AWQ if config["quant_method"] == "awq" else BACKEND.TORCH
    model = GPTQModel.load(str(folder), backend=backend, device="cpu", dtype=torch.float16).model
    return {
        name: as_array(
            layer(torch.eye(layer.in_features, dtype=torch.float16)).T
            if isinstance(layer, AWQuantLinear)
            else layer.dequantize_weight().T
        )
        for name, layer in model.named_modules()
        if isinstance(layer, BaseQuantLinear)
    }


def write(folder, original="llama", backend=BACKEND.TORCH, **options):
    config = QuantizeConfig(**{"bits": 4, "group_size": 32} | options, offload_to_disk=False)
    model = GPTQModel.load(str(ORIGINALS / original), config, device="cpu", dtype=torch.float16)
    samples = torch.from_numpy(calibration_tokens())[:, None]
    model.quantize(
        [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in samples],
        backend=backend,
    )
    model.save(str(folder))
    return decode(folder)


ACT_ORDER = {"desc_act": True, "act_group_aware": False}
RECIPES = {
    "gptq-int4": {"original": "qwen2"},
    "gptq-uint4-act-order": {"sym": False, **ACT_ORDER},
    "gptq-zero-at-zero": {"original": "llama-one-sided", "sym": False},
    "gptq-v2-uint8": {"bits": 8, "sym": False, "format": "gptq_v2", "group_size": 64},
    "gptq-dynamic": {
        "act_group_aware": False,
        "dynamic": {
            r"-:.*\.o_proj": {},
            r"+:.*\.0\..*down.*": {"bits": 8, "group_size": -1},
            r".*\.(?:gate|up)_proj": {"group_size": 16, "sym": False},
        },
    },
    "gptq-2-and-3": {
        "original": "llama-one-sided",
        "bits": 3,
        "sym": False,
        "dynamic": {r".*\.(?:q|o)_proj": {"bits": 2}, r".*\.(?:k|o|up)_proj": {"sym": True}},
        **ACT_ORDER,
    },
    "gptq-planar": {
        "bits": 5,
        "sym": False,
        "dynamic": {
            r".*\.(?:q|gate)_proj": {"bits": 3},
            r".*\.(?:k|up)_proj": {"bits": 6},
            r".*\.v_proj": {"bits": 2},
        },
    },
    "gptq-act-order-moe": {"original": "qwen3-moe", "group_size": 16, **ACT_ORDER},
    "awq-gptqmodel": {
        "original": "llama-square",  # it needs a multiple of 64 outputs
        "quant_method": "awq",
        "format": "gemm",
        "sym": False,
        "backend": BACKEND.TORCH_AWQ,
    },
}

if __name__ == "__main__":
    make(write, RECIPES, decode=decode)
