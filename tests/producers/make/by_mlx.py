"""MLX checkpoints, by mlx-lm."""

import shutil
import tempfile

import mlx.core as mx
import numpy as np
from keep import ORIGINALS, TESTS, make
from mlx_lm import convert
from mlx_lm.utils import load_model


def decode_layer(layer):
    values = mx.dequantize(
        layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits, layer.mode
    )
    return np.array(values.astype(mx.float32)), str(values.dtype).removeprefix("mlx.core.")


def write(folder, original="llama", packed=None, **options):
    """`packed` names a fixture whose weights take the place of the original's."""
    with tempfile.TemporaryDirectory() as source:
        shutil.copytree(ORIGINALS / original, source, dirs_exist_ok=True)
        if packed:
            shutil.copytree(TESTS / "fixtures" / packed, source, dirs_exist_ok=True)
        folder.rmdir()  # it insists on making the folder
        convert(source, str(folder), quantize=True, **options)
    model, _ = load_model(folder)
    return {name: decode_layer(layer) for name, layer in model.named_modules() if "scales" in layer}


def mixed(name, _):
    if name.endswith("o_proj"):
        return False
    return {"bits": 8, "group_size": 32} if name.endswith(("down_proj", "v_proj")) else True


def widths(name, _):
    """Shapes alone cannot tell 3 bits in groups of 64 from 6 bits in groups of 32."""
    grids = {"q": (3, 64), "k": (6, 32), "v": (2, 64), "gate": (6, 64), "down": (5, 32)}
    bits, group = grids.get(name.rpartition(".")[2].removesuffix("_proj"), (3, 32))
    return {"bits": bits, "group_size": group}


RECIPES = {
    "mlx-widths": {"q_bits": 3, "q_group_size": 32, "quant_predicate": widths},
    "mlx-mixed": {"original": "qwen2", "q_group_size": 32, "quant_predicate": mixed},
    "mlx-moe": {"original": "qwen3-moe", "q_group_size": 32, "dtype": "float16"},
    "mlx-gpt-oss": {"original": "gpt-oss", "packed": "gpt-oss", "q_group_size": 32},
    "mlx-mxfp8": {"q_mode": "mxfp8"},
    "mlx-nvfp4": {"q_mode": "nvfp4"},
}

if __name__ == "__main__":
    make(write, RECIPES, rounds_often=["mlx-widths", "mlx-mixed", "mlx-moe", "mlx-gpt-oss"])
