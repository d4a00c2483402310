"""Checkpoints with the shapes of real models, and random weights."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

import nibblas
from bench.workloads import Array, gaussian

GPT_OSS_LAYERS, GPT_OSS_VOCABULARY = 24, 201088
SPREAD = 0.02  # of a weight

_INT4_G32 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
            },
        }
    },
}


def llama() -> Any:
    return transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )


def gpt_oss(layers: int) -> Any:
    """The vocabulary is cut with the depth, so that the head keeps its share of the work."""
    return transformers.GptOssConfig(
        architectures=["GptOssForCausalLM"],
        vocab_size=GPT_OSS_VOCABULARY * layers // GPT_OSS_LAYERS,
        num_hidden_layers=layers,
        num_local_experts=32,
    )


@cache
def _pool() -> Array:
    return (gaussian(1 << 24) * SPREAD).astype(ml_dtypes.bfloat16)


def _weights(random: np.random.Generator, *shape: int) -> Array:
    """Drawing a billion numbers is slow, so these repeat a pool from a random place."""
    start, count = int(random.integers(len(_pool()) // 2)), math.prod(shape)
    return np.resize(_pool()[start : start + count], shape)


def _tensors(name: str, shape: tuple[int, ...], is_llama_int4: bool, seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    if "norm" in name:
        return {name: np.ones(shape, ml_dtypes.bfloat16)}
    if len(shape) == 3:  # as gpt-oss is published
        experts, inputs, outputs = shape
        stack = nibblas.quantize(_weights(random, experts, outputs, inputs), "mxfp4")
        blocks = stack.codes.reshape(experts, outputs, -1, 16)
        return {f"{name}_blocks": blocks, f"{name}_scales": np.asarray(stack.scales)}
    if is_llama_int4 and name.endswith("_proj.weight"):
        weight = nibblas.quantize(_weights(random, *shape), "int4-g32")
        return {
            f"{name}_packed": weight.codes.view(np.int32),
            f"{name}_scale": np.asarray(weight.scales),
            f"{name}_shape": np.array(shape),
        }
    return {name: _weights(random, *shape)}


def parameter_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


@contextmanager
def checkpoint(config: Any, is_float: bool = False) -> Iterator[Path]:
    """Write Llama as int4-g32 or in bf16, or gpt-oss with its experts in MXFP4."""
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as name:  # /tmp may be in memory
        folder = Path(name).resolve()
        tensors: dict[str, Array] = {}
        for seed, (key, shape) in enumerate(parameter_shapes(config).items()):
            tensors |= _tensors(key, shape, config.model_type == "llama" and not is_float, seed)
        save_file(tensors, folder / "model.safetensors")
        del tensors
        quantization = _INT4_G32 if config.model_type == "llama" else {"quant_method": "mxfp4"}
        settings = config.to_dict() | ({} if is_float else {"quantization_config": quantization})
        (folder / "config.json").write_text(json.dumps(settings))
        yield folder


def expanded(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    """The checkpoint as a plain transformers model."""
    state = {}
    with nibblas.open_checkpoint(folder) as stored:
        for name, shape in parameter_shapes(config).items():
            state[name] = tensor = torch.empty(shape, dtype=dtype)
            if name in stored.tensors:
                tensor.copy_(torch.from_numpy(stored.tensors[name].astype(np.float32)))
            elif len(shape) == 2:
                tensor.copy_(torch.from_numpy(stored[name.removesuffix(".weight")].dequantize()))
            else:
                for index, expert in enumerate(tensor):
                    expert.copy_(torch.from_numpy(stored[name][index].dequantize()).T)
    model_class = getattr(transformers, config.architectures[0])
    return model_class.from_pretrained(None, config=config, state_dict=state, dtype=dtype)
