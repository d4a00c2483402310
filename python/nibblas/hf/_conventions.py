"""The conventions that `save_pretrained` writes, with the settings that describe each."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import Quantized, Stored, _core, export_layer
from .._formats import describe

Settings = dict[str, Any]

_BLOCK_SIZES = [32 << shift for shift in range(8)]  # that bitsandbytes has kernels for


class Written(NamedTuple):
    """What a checkpoint will hold."""

    layers: dict[str, Stored]
    floats: list[str]  # the names of the layers that are not quantized


class Convention(NamedTuple):
    export: Callable[[Quantized], Stored]  # raises ValueError for what it cannot hold
    settings: Callable[[Written], Settings]
    has_one_format: bool = True
    holds_conv1d: bool = False


def _grid(written: Written) -> Settings:
    format = describe(next(iter(written.layers.values())).format)
    return {"bits": format.bits, "group_size": format.block_columns or -1}


def _export_compressed(quantized: Quantized) -> Stored:
    if quantized.g_idx is not None:
        raise ValueError("compressed-tensors has dropped act-order")
    return export_layer(quantized, "compressed-tensors")


def _group(name: str, targets: list[str]) -> Settings:
    format = describe(name)
    weights: Settings = {
        "num_bits": format.bits,
        "type": "int" if "int" in name else "float",
        "symmetric": not format.zero,
        "strategy": "channel" if format.block_rows else "tensor",
    }
    if format.block_rows > 1:
        weights |= {
            "strategy": "block",
            "block_structure": [format.block_rows, format.block_columns],
        }
    elif format.block_columns:
        strategy = "tensor_group" if format.has_global_scale else "group"
        weights |= {"strategy": strategy, "group_size": format.block_columns}
    if format.scale != _core.SCALE_FLOAT:
        weights["scale_dtype"] = "torch.float8_e4m3fn" if name == "nvfp4" else "torch.uint8"
    packing = {"nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack", "mxfp8": "mxfp8"}.get(name)
    packing = packing or ("pack" if "int" in name else "float")
    return {"targets": targets, "weights": weights, "format": f"{packing}-quantized"}


def _compressed_tensors(written: Written) -> Settings:
    names: dict[str, list[str]] = {}
    for name in sorted(written.layers, key=lambda name: ".experts." not in name):  # theirs first
        names.setdefault(written.layers[name].format, []).append(name)
    is_mixed = len(names) > 1
    groups = [_group(format, its if is_mixed else ["Linear"]) for format, its in names.items()]
    packings = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "dequantize": not is_mixed,  # it then goes by the tensors, which suits every model
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": written.floats,
    }


def _export_gptq(quantized: Quantized) -> Stored:
    return export_layer(quantized, "gptq" if quantized.zeros is None else "gptq_v2")


def _gptq(written: Written) -> Settings:
    first = next(iter(written.layers.values()))
    return _grid(written) | {
        "quant_method": "gptq",
        "checkpoint_format": first.convention,
        "sym": first.convention == "gptq",
        "desc_act": True,
        "lm_head": "lm_head" in written.layers,
        "block_name_to_quantize": "",
        "modules_in_block_to_quantize": [list(written.layers)],
        "dynamic": {f"-:{re.escape(name)}$": {} for name in written.floats},
    }


def _export_metal(quantized: Quantized) -> Stored:
    """transformers' own kind of MLX, which says that no value was changed on the way."""
    stored = export_layer(quantized, "mlx")
    if "biases" not in stored.tensors:
        raise ValueError("Metal holds only integers")
    stored.tensors["qbiases"] = stored.tensors.pop("biases")
    return stored


def _export_bitsandbytes(quantized: Quantized) -> Stored:
    """It flattens a matrix, and stores each block's scale and the table of the codes' values."""
    name, size = (
        quantized.format.rpartition("-g")[0] or quantized.format,
        describe(quantized.format).block_columns,
    )
    kind = {"nf4": "nf4", "bnb-fp4": "fp4"}.get(name)
    if (
        not kind
        or size not in _BLOCK_SIZES
        or len(quantized.shape) != 2
        or quantized.shape[1] % size
    ):
        raise ValueError("bitsandbytes holds only its own formats, in whole blocks")
    every_code = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8)[None]
    table = Quantized(
        quantized.format, (1, 16), codes=every_code, scales=torch.ones(1, 1)
    ).dequantize()
    state = {"quant_type": kind, "blocksize": size, "dtype": "float32", "shape": quantized.shape}
    codes = quantized.codes.reshape(-1, 1)
    tensors = {
        "weight": codes << 4 | codes >> 4,
        "weight.absmax": torch.as_tensor(quantized.scales).float().flatten(),
        "weight.quant_map": table.flatten(),
        f"weight.quant_state.bitsandbytes__{kind}": torch.tensor(
            [*json.dumps(state).encode()]
        ).byte(),
    }
    return Stored("bitsandbytes", quantized.format, quantized.shape, tensors)


def _bitsandbytes(written: Written) -> Settings:
    is_nf4 = next(iter(written.layers.values())).format.startswith("nf4")
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4" if is_nf4 else "fp4",
        "llm_int8_skip_modules": written.floats,
    }


def _listing(method: str, **settings: Any) -> Callable[[Written], Settings]:
    def write(written: Written) -> Settings:
        grid = {} if method == "mxfp4" else _grid(written)
        return {"quant_method": method, "modules_to_not_convert": written.floats} | grid | settings

    return write


GPT_OSS = Convention(lambda q: export_layer(q, "gpt-oss"), _listing("mxfp4"))
AWQ = Convention(lambda q: export_layer(q, "awq"), _listing("awq", version="gemm", zero_point=True))
COMPRESSED_TENSORS = Convention(_export_compressed, _compressed_tensors, has_one_format=False)

# In the order in which they are tried.
USUAL = (
    COMPRESSED_TENSORS,
    Convention(_export_gptq, _gptq, holds_conv1d=True),
    Convention(_export_metal, _listing("metal")),
    Convention(_export_bitsandbytes, _bitsandbytes),
)
