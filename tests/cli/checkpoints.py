"""Small float checkpoints, and a reader of the command's output that shares no code with it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from cli_support import take_apart
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parents[1] / "producers" / "fixtures"
BLOCK = "model.layers.0"

DTYPES = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": np.uint8,
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "U32": np.uint32,
    "I64": np.int64,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def gaussian(shapes, dtype=ml_dtypes.bfloat16):
    """Each tensor has a size of its own, so that a scale from the wrong one shows."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.standard_normal(shape, np.float32) * rng.uniform(0.01, 0.1)).astype(dtype)
        for name, shape in shapes.items()
    }


def llama(hidden=128, intermediate=256, dtype=ml_dtypes.bfloat16):
    shapes = {
        "model.embed_tokens.weight": (32, hidden),
        "lm_head.weight": (32, hidden),
        "model.norm.weight": (hidden,),
        **{f"{BLOCK}.self_attn.{p}_proj.weight": (hidden, hidden) for p in "qkvo"},
        f"{BLOCK}.self_attn.q_proj.bias": (hidden,),
        f"{BLOCK}.mlp.gate_proj.weight": (intermediate, hidden),
        f"{BLOCK}.mlp.up_proj.weight": (intermediate, hidden),
        f"{BLOCK}.mlp.down_proj.weight": (hidden, intermediate),
    }
    return gaussian(shapes, dtype)


def save(folder, tensors, **config):
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def load(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        header, data = take_apart(file.read_bytes())
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                values = np.frombuffer(data[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
                tensors[name] = values.reshape(entry["shape"]).copy()
    return tensors


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


def fields(words, bits):
    octets = np.ascontiguousarray(words).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)


def decode(folder):
    """The weights of a compressed-tensors checkpoint with one scheme, by module."""
    tensors = load(folder)
    scheme = quantization(folder)["config_groups"]["group_0"]["weights"]
    bits, decoded = scheme["num_bits"], {}
    for name in (n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")):
        packed, scales = tensors.get(f"{name}.weight_packed"), tensors[f"{name}.weight_scale"]
        if packed is None:
            values = tensors[f"{name}.weight"].astype(float)
        else:
            values = fields(packed, bits) if scheme["type"] == "int" else E2M1[fields(packed, 4)]

        def spread(grid, shape=values.shape):
            block = scheme.get("block_structure") or np.floor_divide(shape, grid.shape)
            return grid.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]

        if scheme["type"] == "int":
            zeros = tensors.get(f"{name}.weight_zero_point")
            middle = 2 ** (bits - 1) if zeros is None else spread(fields(zeros.T, bits).T)
            values = values.astype(float) - middle
        scales = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(float)
        divisor = tensors.get(f"{name}.weight_global_scale", 1)
        decoded[name] = values * spread(np.atleast_2d(scales)) / divisor
    return decoded


def error(values, original):
    original = np.asarray(original, float)
    return np.linalg.norm(values - original) / np.linalg.norm(original)
