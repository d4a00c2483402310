"""Each checkpoint convention as its producers write it, restated in NumPy.

A weight comes as a `nibblas.Quantized`, which serves only to hold the arrays.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from reference import BF16, E2M1, E4M3, WHOLE_AXIS, spec, unpacked_codes
from samples import random_arrays, shuffled_groups

import nibblas

AWQ_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]  # the output that each nibble of a word holds


def words(fields, bits, axis=-1):
    """Packs along `axis` into one string of bits, the first field lowest, in 32-bit words."""
    fields = np.moveaxis(fields, axis, -1).astype(np.uint8)
    string = np.unpackbits(fields[..., None], -1, bits, "little").reshape(*fields.shape[:-1], -1)
    string = np.pad(string, [(0, 0)] * (fields.ndim - 1) + [(0, -string.shape[-1] % 32)])
    packed = np.ascontiguousarray(np.packbits(string, -1, "little"))
    return np.moveaxis(packed.view(np.int32), -1, axis)


def zero_points(q):
    middle = 2 ** (spec(q.format).bits - 1)
    return np.full(q.scales.shape, middle, np.uint8) if q.zeros is None else q.zeros


def group_size(format):
    group = spec(format).block[1]
    return -1 if group == WHOLE_AXIS else group


def elements(q):
    """FP4 codes as bytes, and other float codes in their own type."""
    element = spec(q.format).element
    return q.codes if element == E2M1 else q.codes.view(element)


def scales(q):
    return q.scales.view(E4M3) if q.format == "nvfp4" else q.scales


def flat_scales(q):
    """An FP8 tensor's scale has no axes, and a channel's has one."""
    return scales(q)[{"fp8-tensor": (..., 0, 0), "fp8-channel": (..., 0)}.get(q.format, ...)]


# ---- Tensors, by the suffix that follows the layer's name ----------------------------------------


def float_tensors(q):
    return {".weight": elements(q)}


def gptq_v2_tensors(q):
    bits, _, _, (_, group), _ = spec(q.format)
    g_idx = np.arange(q.shape[-1]) // group if q.g_idx is None else q.g_idx
    return {
        ".qweight": words(unpacked_codes(q), bits).mT,
        ".qzeros": words(zero_points(q).mT, bits),
        ".scales": q.scales.mT,
        ".g_idx": np.broadcast_to(g_idx.astype(np.int32), (*q.shape[:-2], q.shape[-1])),
    }


def gptq_tensors(q):
    """As GPTQModel: the ones are taken from the whole word, so a field that is 0 borrows."""
    tensors, bits = gptq_v2_tensors(q), spec(q.format).bits
    if bits == 3:  # but these wrap round
        return tensors | {".qzeros": words(zero_points(q).mT - 1, bits)}
    ones = np.int32({2: 0x55555555, 4: 0x11111111, 8: 0x01010101}[bits])
    return tensors | {".qzeros": tensors[".qzeros"] - ones}


def awq_tensors(q):
    def packed(fields):
        order = np.arange(q.shape[-2]).reshape(-1, 8)[:, AWQ_NIBBLES].ravel()
        return words(fields[..., order, :].mT, 4)

    return {
        ".qweight": packed(unpacked_codes(q)),
        ".qzeros": packed(zero_points(q)),
        ".scales": q.scales.mT,
    }


def ct_packed_tensors(q):
    bits = spec(q.format).bits
    return {
        ".weight_packed": words(unpacked_codes(q), bits),
        ".weight_scale": q.scales,
        ".weight_shape": np.broadcast_to(np.int64(q.shape[-2:]), (*q.shape[:-2], 2)),
        ".weight_zero_point": None if q.zeros is None else words(q.zeros, bits, axis=-2),
        ".weight_g_idx": q.g_idx,
    }


def ct_int_tensors(q):
    def signed(codes):
        return (codes.astype(int) - 2 ** (spec(q.format).bits - 1)).astype(np.int8)

    return {
        ".weight": signed(unpacked_codes(q)),
        ".weight_scale": q.scales,
        ".weight_zero_point": None if q.zeros is None else signed(q.zeros),
    }


def ct_float_tensors(q):
    return {
        ".weight_packed" if "fp4" in q.format else ".weight": elements(q),
        ".weight_scale": q.scales[..., 0] if q.format == "fp8-tensor" else scales(q),
        ".weight_global_scale": 1 / q.global_scale[..., None] if q.format == "nvfp4" else None,
    }


def modelopt_tensors(q):
    plane = q.scales[..., None, :, None] if q.format == "fp8-block" else flat_scales(q)
    return {".weight": elements(q), ".weight_scale": plane, ".weight_scale_2": q.global_scale}


def fp8_tensors(q):
    suffix = ".weight_scale_inv" if q.format == "fp8-block" else ".weight_scale"
    return {".weight": elements(q), suffix: flat_scales(q)}


def gpt_oss_tensors(q):
    return {"_blocks": q.codes.reshape(*q.shape[:-1], -1, 16), "_scales": q.scales}


def quark_tensors(q):
    return {".weight": elements(q), ".weight_scale": flat_scales(q)}


def mlx_tensors(q):
    packed = words(unpacked_codes(q), spec(q.format).bits).view(np.uint32)
    return {".weight": packed, ".scales": q.scales, ".biases": q.offsets}


# ---- What config.json says -----------------------------------------------------------------------


def config_of(method, **fields):
    return {"quantization_config": {"quant_method": method, **fields}}


def gptq_config(q, version="gptq"):
    return config_of(
        "gptq",
        bits=spec(q.format).bits,
        group_size=group_size(q.format),
        sym=q.zeros is None,
        desc_act=q.g_idx is not None,
        checkpoint_format=version,
        meta={"quantizer": ["gptqmodel:7.7.0"]},
    )


def awq_config(q):
    return config_of(
        "awq", bits=4, group_size=group_size(q.format), zero_point=True, version="gemm"
    )


def ct_config(q, format=None):
    bits, element, _, (rows, group), _ = spec(q.format)
    strategy = "channel" if group == WHOLE_AXIS else "group"
    if rows > 1 or q.format == "nvfp4":
        strategy = {1: "tensor_group", 128: "block", WHOLE_AXIS: "tensor"}[rows]
    weights = {
        "num_bits": bits,
        "type": "int" if element is None else "float",
        "symmetric": q.zeros is None,
        "strategy": strategy,
        "group_size": group if strategy.endswith("group") else None,
        "block_structure": [128, 128] if strategy == "block" else None,
        "actorder": None if q.g_idx is None else "group",
        "dynamic": False,
    }
    float_formats = {
        "nvfp4": "nvfp4-pack-quantized",
        "mxfp4": "mxfp4-pack-quantized",
        "mxfp8": "mxfp8-quantized",
    }
    return config_of(
        "compressed-tensors",
        format=format or float_formats.get(q.format, "float-quantized"),
        config_groups={"group_0": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        quantization_status="compressed",
    )


def modelopt_config(q):
    algorithm, group = {
        "nvfp4": ("NVFP4", 16),
        "mxfp8": ("MXFP8", 32),
        "fp8-tensor": ("FP8", None),
        "fp8-channel": ("FP8_PER_CHANNEL_PER_TOKEN", None),
        "fp8-block": ("FP8_PB_WO", 128),
    }[q.format]
    sizes = {"group_size": group} if group else {}
    return config_of("modelopt", quant_algo=algorithm, ignore=["lm_head"], **sizes)


def fp8_config(q):
    blocks = {"weight_block_size": [128, 128]} if q.format == "fp8-block" else {}
    return config_of("fp8", fmt="e4m3", activation_scheme="dynamic", **blocks)


def quark_config(q):
    weight = {
        "mxfp4": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"},
        "fp8-tensor": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"},
        "fp8-channel": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0},
    }[q.format]
    return config_of(
        "quark",
        global_quant_config={"weight": weight},
        export={"weight_format": "real_quantized", "pack_method": "reorder"},
        exclude=["lm_head"],
    )


def mlx_config(q):
    mode = q.format if q.offsets is None else "affine"
    fields = {"group_size": group_size(q.format), "bits": spec(q.format).bits, "mode": mode}
    return {"quantization": fields, "quantization_config": fields}


# ---- The table -----------------------------------------------------------------------------------


class Dialect(NamedTuple):
    convention: str
    formats: list[str]
    arrange: Callable
    config: Callable
    scale_dtype: type = np.float32
    row_step: int = 1  # N must be a multiple of this
    column_step: int = 1  # and K of this, or of the group if 0
    act_order: bool = False

    def tensors(self, name, q):
        return {name + end: array for end, array in self.arrange(q).items() if array is not None}

    def round_up(self, format, rows, columns):
        """The least shape from this one up that it can hold."""
        _, _, byte_scale, block, _ = spec(format)
        step = block[1] if byte_scale or not self.column_step else self.column_step
        step = 8 if step == WHOLE_AXIS else step
        return rows + -rows % self.row_step, columns + -columns % step

    def random_weight(self, rng, format, shape, act_order=False):
        arrays = random_arrays(rng, format, shape, self.scale_dtype)
        if "zeros" in arrays:
            arrays["zeros"] = rng.integers(2 ** spec(format).bits, size=arrays["zeros"].shape)
        if format == "nvfp4":  # a reciprocal survives being inverted twice
            multiplier = 1 / (1 / arrays["global_scale"])
            arrays["global_scale"] = None if self.convention == "mlx" else multiplier
        if act_order:
            arrays["g_idx"] = shuffled_groups(rng, format, (*shape[:-2], shape[-1]))
        return nibblas.Quantized(format, shape, **arrays)


INTEGERS = ["int4-g32", "int4-channel", "uint4-g16", "uint4-g128", "int8-g64", "uint8-channel"]
FP8 = ["fp8-tensor", "fp8-channel", "fp8-block"]
AFFINE = ["uint4-g32-offset", "uint4-g64-offset", "uint8-g128-offset"]
CT = "compressed-tensors"
GPTQ_SHAPES = {"scale_dtype": np.float16, "row_step": 8, "column_step": 8, "act_order": True}

DIALECTS = {
    "float": Dialect("float", ["bf16", "f16"], float_tensors, lambda _: {}),
    "gptq": Dialect("gptq", INTEGERS, gptq_tensors, gptq_config, **GPTQ_SHAPES),
    "gptq-v2": Dialect(
        "gptq-v2", INTEGERS, gptq_v2_tensors, lambda q: gptq_config(q, "gptq_v2"), **GPTQ_SHAPES
    ),
    "awq": Dialect(
        "awq", ["uint4-g32", "uint4-channel"], awq_tensors, awq_config, np.float16, 8, 0
    ),
    "ct-packed": Dialect(
        CT, INTEGERS, ct_packed_tensors, lambda q: ct_config(q, "pack-quantized"), BF16, 1, 1, True
    ),
    "ct-int": Dialect(
        CT,
        ["int8-channel", "int8-g32", "uint8-channel"],
        ct_int_tensors,
        lambda q: ct_config(q, "int-quantized"),
        np.float16,
    ),
    "ct-float": Dialect(CT, [*FP8, "nvfp4", "mxfp4", "mxfp8"], ct_float_tensors, ct_config, BF16),
    "modelopt": Dialect("modelopt", [*FP8, "nvfp4", "mxfp8"], modelopt_tensors, modelopt_config),
    "fp8": Dialect("fp8", ["fp8-block", "fp8-tensor"], fp8_tensors, fp8_config),
    "gpt-oss": Dialect("gpt-oss", ["mxfp4"], gpt_oss_tensors, lambda _: config_of("mxfp4")),
    "quark": Dialect("quark", ["mxfp4", *FP8[:2]], quark_tensors, quark_config, BF16),
    "mlx": Dialect(
        "mlx", [*AFFINE, "mxfp4", "mxfp8", "nvfp4"], mlx_tensors, mlx_config, BF16, column_step=0
    ),
}
SPELLINGS = [(name, format) for name, dialect in DIALECTS.items() for format in dialect.formats]
