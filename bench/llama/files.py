"""GGUF files of random weights, in any shapes and types, as ggml itself quantizes them."""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from bench.models.llama_cpp import library
from bench.workloads import Array

Shapes = Mapping[str, tuple[int, ...]]
Recipe = Callable[[str, int], str]  # from a matrix's name and its block to its type

DISTINCT_ROWS = 251  # quantizing all the rows of a real matrix would take minutes


@dataclass(frozen=True)
class Architecture:
    """A model under llama.cpp's names. Shapes have the inputs last."""

    name: str
    settings: Mapping[str, int | float]
    blocks: list[Shapes]
    vocabulary: int
    tied: bool = False

    @property
    def hidden(self) -> int:
        return self.blocks[0]["attn_norm.weight"][0]


def attention(
    hidden: int, heads: int, key_heads: int, size: int
) -> tuple[dict[str, int | float], dict[str, tuple[int, ...]]]:
    """The settings and the tensors of grouped-query attention."""
    settings: dict[str, int | float] = {
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "attention.key_length": size,
        "attention.value_length": size,
    }
    return settings, {
        "attn_norm.weight": (hidden,),
        "attn_q.weight": (heads * size, hidden),
        "attn_k.weight": (key_heads * size, hidden),
        "attn_v.weight": (key_heads * size, hidden),
        "attn_output.weight": (hidden, heads * size),
    }


def gated(hidden: int, inner: int, *experts: int, suffix: str = "") -> dict[str, tuple[int, ...]]:
    """The tensors of a gated layer: dense, or with a router and so many experts."""
    suffix = "_exps" if experts else suffix
    return {
        **({"ffn_gate_inp.weight": (*experts, hidden)} if experts else {}),
        f"ffn_gate{suffix}.weight": (*experts, inner, hidden),
        f"ffn_up{suffix}.weight": (*experts, inner, hidden),
        f"ffn_down{suffix}.weight": (*experts, hidden, inner),
    }


def routed(inner: int, experts: int, top_k: int) -> dict[str, int | float]:
    return {
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": top_k,
    }


def llama(
    blocks: int, vocabulary: int, hidden: int, inner: int, heads: tuple[int, int, int]
) -> Architecture:
    settings, shapes = attention(hidden, *heads)
    shapes |= {"ffn_norm.weight": (hidden,)} | gated(hidden, inner)
    settings["feed_forward_length"] = inner
    return Architecture("llama", settings, [shapes] * blocks, vocabulary)


def qwen3_moe(
    blocks: int,
    vocabulary: int,
    hidden: int,
    inner: int,
    heads: tuple[int, int, int],
    experts: int,
    top_k: int,
) -> Architecture:
    settings, shapes = attention(hidden, *heads)
    shapes |= {f"attn_{part}_norm.weight": heads[2:] for part in "qk"}
    shapes |= {"ffn_norm.weight": (hidden,)} | gated(hidden, inner, experts)
    settings |= routed(inner, experts, top_k)
    return Architecture("qwen3moe", settings, [shapes] * blocks, vocabulary)


def q4_k_m(name: str, block: int) -> str:
    """llama.cpp's usual mix, which gives Q6_K to the head and to half of two other matrices."""
    wider = name.startswith(("attn_v.", "ffn_down")) and block % 2 == 0
    return "Q6_K" if wider or name == "output.weight" else "Q4_K"


def quantized(values: Array, kind: Any) -> Array:
    """A matrix as ggml's bytes."""
    rows, columns = values.shape
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (values, blocks))
    sizes = map(ctypes.c_int64, (0, rows, columns))
    library().llama_cpp._lib["ggml_quantize_chunk"](int(kind), *pointers, *sizes, None)
    return blocks


@cache
def _distinct_rows(kind: Any, columns: int) -> Array:
    values = np.random.default_rng(columns).standard_normal((DISTINCT_ROWS, columns), np.float32)
    return quantized(values / np.float32(columns**0.5), kind)


def write(path: Path, model: Architecture, recipe: Recipe, *, expanded: bool = False) -> Path:
    """Write the model. With `expanded`, write the very same values in f32."""
    writer = gguf.GGUFWriter(path, model.name)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_block_count(len(model.blocks))
    writer.add_context_length(1 << 15)
    writer.add_embedding_length(model.hidden)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in model.settings.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{model.name}.{key}", value)

    rng, table = np.random.default_rng(0), (model.vocabulary, model.hidden)
    outer = {"token_embd.weight": table, "output_norm.weight": (model.hidden,)}
    outer |= {} if model.tied else {"output.weight": table}
    for block, shapes in enumerate([outer, *model.blocks], -1):
        for name, shape in shapes.items():
            stored = f"blk.{block}.{name}" if block >= 0 else name
            if len(shape) == 1 or name.endswith("bias"):
                noise = rng.standard_normal(shape, np.float32) / 4
                writer.add_tensor(stored, noise + ("norm" in name))
                continue
            kind = gguf.GGMLQuantizationType["F32" if "_inp" in name else recipe(name, block)]
            count = int(np.prod(shape[:-1]))
            rows = rng.permutation(max(count, DISTINCT_ROWS))[:count] % DISTINCT_ROWS
            blocks = _distinct_rows(kind, shape[-1])[rows.reshape(shape[:-1])]
            if expanded:
                writer.add_tensor(stored, gguf.dequantize(blocks, kind).astype(np.float32))
            else:
                writer.add_tensor(stored, blocks, raw_dtype=kind)
    return finish(writer, path)


def finish(writer: Any, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
