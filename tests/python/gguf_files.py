"""GGUF files, as the gguf package writes and reads them."""

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
RECIPES = ["q2_k", "q3_k_s", "q3_k", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1", "q4_k_s", "q4_k"]
RECIPES += ["q5_0", "q5_1", "q5_k_s", "q5_k", "q6_k", "q8_0", "mxfp4_moe"]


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


def types_of(tensors):
    return {name.removesuffix(".weight"): kind.name.lower() for name, (_, kind) in tensors.items()}


def deep_model(path, blocks, **settings):
    """Many blocks of tiny layers, for the choice of their types."""
    weights = np.ones((2, 256), np.float16)
    names = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
    tensors = {"token_embd.weight": weights} | {
        f"blk.{i}.{name}.weight": weights for i in range(blocks) for name in names.split()
    }
    settings = {"head_count": 8, "head_count_kv": 8} | settings
    keys = {f"attention.{k}" if "head" in k else k: value for k, value in settings.items()}
    keys |= {"block_count": blocks, "context_length": 8, "embedding_length": 256}
    typed = [(f"llama.{name}", value, "UINT32") for name, value in keys.items()]
    return write_gguf(
        path, tensors, [*typed, ("llama.attention.layer_norm_rms_epsilon", 1e-5, "FLOAT32")]
    )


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
