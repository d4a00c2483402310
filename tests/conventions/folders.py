"""Writes and reads model folders without the library, and checks what the library makes of them."""

import json
import struct

import numpy as np
import pytest
from dialects import DIALECTS
from reference import BF16, E4M3, E8M0, decode

import nibblas

DTYPES = {
    "U8": np.uint8,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "U32": np.uint32,
    "I64": np.int64,
    "F8_E4M3": E4M3,
    "F8_E8M0": E8M0,
    "F16": np.float16,
    "BF16": BF16,
    "F32": np.float32,
}
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
LAYER = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"
STACK = f"{EXPERTS}.down_proj"


def header(tensors):
    """A file's start, with an odd length, so that no tensor is aligned by design."""
    entries, end = {}, 0
    for name, array in tensors.items():
        offsets = [end, end := end + array.nbytes]
        dtype = DTYPE_NAMES[array.dtype]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (1 - len(text) % 2)
    return struct.pack("<Q", len(text)) + text


def save(folder, tensors, config, shards=1):
    """Deals the tensors out to the shards in turn, which parts a layer's tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    weight_map = {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}" if shards > 1 else "model"
        held = dict(list(tensors.items())[shard::shards])
        data = b"".join(array.tobytes() for array in held.values())
        (folder / f"{name}.safetensors").write_bytes(header(held) + data)
        weight_map |= dict.fromkeys(held, f"{name}.safetensors")
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def load(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        contents = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", contents)[0]
        for name, entry in json.loads(contents[8:start]).items():
            if name != "__metadata__":
                data = contents[start:][slice(*entry["data_offsets"])]
                tensors[name] = np.frombuffer(data, DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensors


def write(folder, dialect, q, shards=1):
    """One layer, named LAYER. A stack is named STACK, and stored one expert at a time if it can."""
    written = DIALECTS[dialect]
    if len(q.shape) == 2:
        tensors = written.tensors(LAYER, q)
    elif dialect in ("gpt-oss", "mlx"):
        tensors = written.tensors(STACK, q)
    else:
        tensors = {}
        for expert in range(q.shape[0]):
            tensors |= written.tensors(f"{EXPERTS}.{expert}.down_proj", q[expert])
    return save(folder, tensors, written.config(q), shards)


def example(dialect, format, shape=(24, 128), act_order=False, name=LAYER):
    """A weight, with its tensors and configuration for a test to change."""
    written = DIALECTS[dialect]
    shape = (2, *shape) if dialect == "gpt-oss" else shape
    q = written.random_weight(np.random.default_rng(6), format, shape, act_order)
    return q, written.tensors(name, q), written.config(q)


def assert_same_values(actual, expected):
    np.testing.assert_array_equal(decode(actual), decode(expected), strict=True)


def assert_reads(folder, q, name=LAYER):
    with nibblas.open_checkpoint(folder) as checkpoint:
        assert_same_values(checkpoint[name], q)


def refusal(folder, name=LAYER):
    """Why the layer cannot be had: the fault may show on opening or on reading."""
    with pytest.raises(ValueError, match=r"\w") as raised:
        nibblas.open_checkpoint(folder)[name]
    return str(raised.value).replace(str(folder), "")
