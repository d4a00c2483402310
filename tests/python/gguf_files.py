"""GGUF files, as the gguf package writes and reads them."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType


def write_gguf(path, tensors, keys=(), *, architecture="llama", alignment=None, **options):
    """A tensor is an array, or (bytes, type). A key is (name, value, type[, subtype])."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, value, *types in keys:
        writer.add_key_value(name, value, *(gguf.GGUFValueType[kind] for kind in types))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape, seed=0):
    """Any bytes, but for blocks in which some value is not finite, or is zero for a NaN scale."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // columns
    blocks = np.random.default_rng(seed).integers(256, size=(2 * count + 16, size), dtype=np.uint8)
    if kind == TYPES.NVFP4:
        blocks[:, :4] %= 0x7F
    with np.errstate(all="ignore"):
        is_sound = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[is_sound][:count].reshape(*shape[:-1], -1), kind


def values_of(tensor):
    return gguf.dequantize(*tensor)


def read_gguf(path):
    """The keys, as (types, value), and the tensors, as (data, type); each in the file's order."""
    reader = gguf.GGUFReader(path)
    keys = {
        name: (field.types, field.contents())
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.")
    }
    return keys, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


EVERY_KIND_OF_KEY = [
    ("a.u8", 200, "UINT8"),
    ("a.i8", -100, "INT8"),
    ("a.u16", 60000, "UINT16"),
    ("a.i16", -30000, "INT16"),
    ("a.u32", 4 * 10**9, "UINT32"),
    ("a.i32", -(10**9), "INT32"),
    ("a.u64", 2**64 - 1, "UINT64"),
    ("a.i64", -(2**63), "INT64"),
    ("a.f32", 0.375, "FLOAT32"),
    ("a.f64", 0.1, "FLOAT64"),
    ("a.bool", True, "BOOL"),
    ("tokenizer.chat_template", "{{ '\u00fc\0\n' }}", "STRING"),
    ("a.strings", ["", "\U0001f600", "two words"], "ARRAY", "STRING"),
    ("a.floats", [1.5, -2.0], "ARRAY", "FLOAT32"),
]
