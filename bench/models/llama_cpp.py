"""llama.cpp on the same weights, written as GGUF."""

import ctypes
import importlib
import os
import sys
import time
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

import nibblas
from bench.workloads import Array

_TYPES = gguf.GGMLQuantizationType
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt_oss": gguf.MODEL_ARCH.GPT_OSS}


def _blocks(weight: nibblas.Quantized) -> tuple[Array, Any]:
    """A weight's very values as ggml's bytes, [..., N, row bytes], and their type."""
    codes = weight.codes
    if weight.format == "bf16":
        return codes, _TYPES.BF16
    scales = np.asarray(weight.scales)
    codes = codes.reshape(*scales.shape, -1)
    if weight.format == "int8-g32":
        kind, codes = _TYPES.Q8_0, codes ^ 0x80
    else:  # a byte pairs elements i and i + 16
        nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, 2, 16)
        codes = nibbles[..., 0, :] | nibbles[..., 1, :] << 4
        kind = _TYPES.MXFP4 if weight.format == "mxfp4" else _TYPES.Q4_0
    scales = scales if weight.format == "mxfp4" else scales.astype(np.float16)
    blocks = np.concatenate([scales[..., None].view(np.uint8), codes], -1)
    return blocks.reshape(*weight.shape[:-1], -1), kind


def _tensors(stored: Any, config: Any, rest: str | None) -> Iterator[tuple[str, Array, Any]]:
    """Yield each tensor under its name in the checkpoint, with rows in llama.cpp's order."""
    matrices = {n for n in stored.layers if not n.endswith(("router", "bias"))}
    for name in sorted(matrices):
        weight = stored[name]
        is_multiplied = "embed" not in name or config.tie_word_embeddings
        if rest and weight.format == "bf16" and is_multiplied:
            weight = nibblas.quantize(stored.tensors[f"{name}.weight"], rest)
        data, kind = _blocks(weight)
        if config.model_type == "llama" and name.endswith(("q_proj", "k_proj")):
            halves = data.reshape(-1, 2, config.head_dim // 2, data.shape[-1])
            data = halves.swapaxes(1, 2).reshape(data.shape)  # its rotary pairs are adjacent
        yield f"{name}.weight", data, kind
    packed = {tensor for name in matrices for tensor in stored.layers[name].tensors}
    for name in set(stored.tensors) - packed:
        key = name.replace("_bias", ".bias").replace("sinks", "sinks.weight")
        yield key, stored.tensors[name].astype(np.float32), None


def write(folder: Path, config: Any, rest: str | None) -> Path:
    """Write the checkpoint as GGUF, with its bf16 matrices in the format `rest`, if given."""
    path, architecture = folder / f"{rest}.gguf", _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.model_type == "gpt_oss":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    with nibblas.open_checkpoint(folder) as stored:
        for name, data, kind in _tensors(stored, config, rest):
            parts = {name: data}
            if "gate_up" in name:
                gate, up = (name.replace("gate_up", part) for part in ("gate", "up"))
                parts = {gate: data[:, 0::2], up: data[:, 1::2]}
            for key, part in parts.items():
                ours = names.get_name(key, try_suffixes=(".weight", ".bias"))
                writer.add_tensor(str(ours), np.ascontiguousarray(part), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def library() -> Any:
    if prefix := os.environ.get("GGML_PREFIX"):
        sys.path.insert(0, prefix)
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    module = importlib.import_module("llama_cpp")
    module.llama_backend_init()
    return module


class Model:
    """A GGUF file in llama.cpp, with its default settings."""

    def __init__(
        self, path: Path, vocabulary: int, most_tokens: int, threads: int, repack: bool = True
    ) -> None:
        self._llama = llama = library()
        self._vocabulary = vocabulary
        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = repack
        model = llama.llama_model_load_from_file(bytes(path), loading)
        if not model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = most_tokens
        settings.n_threads = settings.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, settings)
        weakref.finalize(self, llama.llama_model_free, model)
        weakref.finalize(self, llama.llama_free, self._context)

    def decode(self, tokens: list[int]) -> Array:
        llama, ids = self._llama, (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(ids))):
            raise SystemExit("llama.cpp failed to decode")
        logits = llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))

    def logits(self, prompt: list[int]) -> Array:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)
        return self.decode(prompt).copy()

    def generate(self, prompt: list[int], count: int) -> list[float]:
        token, times = int(self.logits(prompt).argmax()), [time.perf_counter()]
        while len(times) < count:
            token = int(self.decode([token]).argmax())
            times.append(time.perf_counter())
        return times
