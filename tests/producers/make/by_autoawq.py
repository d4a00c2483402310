"""AWQ checkpoints, by AutoAWQ."""

import json

from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm
from keep import ORIGINALS, as_array, calibration_tokens, make
from safetensors.torch import load_file


def decode(folder):
    """Its loader needs a GPU or Intel's extension, so its reference decoder takes each layer."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = load_file(folder / "model.safetensors")
    layers = [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]

    def decode_layer(layer):
        parts = (tensors[f"{layer}.{part}"] for part in ("qweight", "qzeros", "scales"))
        return dequantize_gemm(*parts, config["bits"], config["group_size"]).T

    return {layer: as_array(decode_layer(layer)) for layer in layers}


def write(folder, original):
    model = AutoAWQForCausalLM.from_pretrained(str(ORIGINALS / original), device_map="cpu")
    tokens = calibration_tokens()
    model.quantize(
        quant_config={"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        calib_data=tokens.tolist(),
        max_calib_seq_len=tokens.shape[1],
        apply_clip=False,  # it needs a multiple of 64 outputs
    )
    model.save_quantized(str(folder))
    return decode(folder)


RECIPES = {"awq": {"original": "qwen2"}, "awq-moe": {"original": "mixtral"}}

if __name__ == "__main__":
    make(write, RECIPES, decode=decode)
