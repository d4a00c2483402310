"""A GGUF file's settings as transformers' own. They are what llama.cpp takes, defaults included."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import Checkpoint

_FULL, _SLIDING = "full_attention", "sliding_attention"


class Header:
    """A file's settings without the architecture's prefix, and the shapes of its tensors."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = checkpoint.tensors
        self.architecture = str(checkpoint.metadata.get("general.architecture"))
        self._metadata = checkpoint.metadata

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"it lacks the setting {self.architecture}.{key}")
        return value

    def has(self, name: str, block: int = 0) -> bool:
        return f"blk.{block}.{name}" in self.tensors

    def shape(self, name: str, block: int | None = 0) -> tuple[int, ...]:
        name = f"{name}.weight" if block is None else f"blk.{block}.{name}.weight"
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return self.tensors[name].shape

    def head_size(self, sliding: bool = False) -> int:
        usual = self["embedding_length"] // self["attention.head_count"]
        size = self.get("attention.key_length", usual)
        return int(self.get("attention.key_length_swa", size) if sliding else size)


def _common(header: Header) -> dict[str, Any]:
    header.shape("attn_norm", header["block_count"] - 1)
    heads = header["attention.head_count"]
    return {
        "vocab_size": header.shape("token_embd", None)[0],
        "hidden_size": header["embedding_length"],
        "intermediate_size": header.get("feed_forward_length", 0),
        "num_hidden_layers": header["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": header.get("attention.head_count_kv", heads),
        "head_dim": header.head_size(),
        "max_position_embeddings": header["context_length"],
        "rms_norm_eps": header["attention.layer_norm_rms_epsilon"],
        "attention_bias": any(header.has(f"attn_{p}.bias") for p in ("q", "k", "v", "output")),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }


def _llama(header: Header) -> dict[str, Any]:
    if experts := header.get("expert_count"):
        routing = {"num_local_experts": experts, "num_experts_per_tok": header["expert_used_count"]}
        return {"model_type": "mixtral", "sliding_window": None, **routing}
    has_bias = any(header.has(f"ffn_{part}.bias") for part in ("gate", "up", "down"))
    return {"model_type": "llama", "mlp_bias": has_bias}


def _mistral3(header: Header) -> dict[str, Any]:
    if not (beta := header.get("attention.temperature_scale")):
        return _llama(header)
    rope = {
        "rope_type": "yarn",  # the type that may have an original length
        "factor": header["context_length"] / _trained_length(header),
        "rope_theta": header.get("rope.freq_base", 1e4),
        "llama_4_scaling_beta": beta,
        "original_max_position_embeddings": _trained_length(header),
    }
    return {"model_type": "ministral3", "sliding_window": None, "rope_parameters": rope}


def _routed(header: Header) -> dict[str, Any]:
    experts, _, inner = header.shape("ffn_down_exps")
    top_k = header["expert_used_count"]
    return {"num_experts": experts, "moe_intermediate_size": inner, "num_experts_per_tok": top_k}


def _qwen2_moe(header: Header) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": header.shape("ffn_up_shexp")[0]}
    return {"model_type": "qwen2_moe", "norm_topk_prob": False} | shared | _routed(header)


def _qwen3_moe(header: Header) -> dict[str, Any]:
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | _routed(header)


def _windows(header: Header, window: int, period: int) -> dict[str, Any]:
    """Of each `period` blocks the last sees everything, unless the file lists those that slide."""
    window, blocks = header.get("attention.sliding_window", window), range(header["block_count"])
    slides = header.get("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [not slides or (block + 1) % slides for block in blocks]
    return {
        "sliding_window": window or header["context_length"],
        "layer_types": [_SLIDING if window and each else _FULL for each in slides],
    }


def _query_scalar(header: Header, blocks_of_27b: int) -> dict[str, Any]:
    """No setting holds it: llama.cpp knows the one size that differs by its number of blocks."""
    share = header["embedding_length"] // header["attention.head_count"]
    is_27b = header["block_count"] == blocks_of_27b
    return {"query_pre_attn_scalar": share if is_27b else header.head_size()}


def _gemma2(header: Header) -> dict[str, Any]:
    return {
        "model_type": "gemma2",
        "attn_logit_softcapping": header.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0),
        **_windows(header, 4096, 2),
        **_query_scalar(header, 46),
    }


def _gemma3(header: Header) -> dict[str, Any]:
    return {
        "model_type": "gemma3_text",
        "final_logit_softcapping": header.get("final_logit_softcapping") or None,
        **_windows(header, 0, 6),
        **_query_scalar(header, 62),
    }


def _gemma4(header: Header) -> dict[str, Any]:
    windows = _windows(header, 0, 6)
    sliding, full = (windows["layer_types"].index(kind) for kind in (_SLIDING, _FULL))
    inner, last = header.shape("ffn_up")[0], header["block_count"] - 1
    settings = {
        "model_type": "gemma4_text",
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0) or None,
        "intermediate_size": inner,
        "use_double_wide_mlp": header.shape("ffn_up", last)[0] != inner,
        "head_dim": header.head_size(sliding=True),
        "global_head_dim": header.head_size(),
        "num_key_value_heads": header.shape("attn_k", sliding)[0] // header.head_size(True),
        "num_global_key_value_heads": header.shape("attn_k", full)[0] // header.head_size(),
        "attention_k_eq_v": not header.has("attn_v.weight", full),
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": header["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": header.shape("token_embd", None)[0],
    }
    if header.has("ffn_gate_inp.weight"):
        settings |= _routed(header) | {"enable_moe_block": True}
        settings["top_k_experts"] = settings.pop("num_experts_per_tok")
    return settings | windows


ARCHITECTURES: dict[str, Callable[[Header], dict[str, Any]]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    # Text has the same position on each axis, which leaves the vision models plain rotations.
    **dict.fromkeys(("qwen2", "qwen2vl"), lambda header: {"model_type": "qwen2"}),
    "qwen2moe": _qwen2_moe,
    **dict.fromkeys(("qwen3", "qwen3vl"), lambda header: {"model_type": "qwen3"}),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    "gemma": lambda header: {"model_type": "gemma"},
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}


def settings(header: Header) -> dict[str, Any]:
    """Return the arguments of `AutoConfig.for_model`. `set_rotations` does what they cannot."""
    if header.architecture not in ARCHITECTURES:
        raise ValueError(
            f"its architecture is {header.architecture!r}, and nibblas runs only "
            + ", ".join(ARCHITECTURES)
        )
    return _common(header) | ARCHITECTURES[header.architecture](header)


def set_rotations(rotary: torch.nn.Module, header: Header) -> None:
    """Give a model's rotary embedding the file's frequencies, which no setting can describe."""
    for prefix in "", f"{_FULL}_", f"{_SLIDING}_":
        if hasattr(rotary, f"{prefix}inv_freq"):
            frequencies, magnitude = _rotation(header, sliding=_SLIDING in prefix)
            for name in "inv_freq", "original_inv_freq":
                setattr(rotary, prefix + name, frequencies.float())
            setattr(rotary, f"{prefix}attention_scaling", magnitude)


def _trained_length(header: Header) -> int:
    return int(header.get("rope.scaling.original_context_length", header["context_length"]))


def _rotation(header: Header, sliding: bool) -> tuple[Tensor, float]:
    """The angle by which each pair of a head turns per position, and the pairs' magnitude."""
    size, suffix = header.head_size(sliding), "_swa" if sliding else ""
    if header.get(f"rope.dimension_count{suffix}", size) != size:
        raise ValueError("it rotates only a part of each head")
    base, kind = header.get(f"rope.freq_base{suffix}", 1e4), header.get("rope.scaling.type")
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear")) or 1.0
    factor = 1.0 if kind == "none" else factor
    pairs = torch.arange(size // 2, dtype=torch.float64)
    frequencies = base ** (-2 * pairs / size)
    magnitude = header.get("rope.scaling.attn_factor", 1.0)
    if sliding:
        return frequencies, magnitude
    for name in "rope_freqs.weight", "rope_factors_short.weight":
        if name in header.tensors:
            frequencies = frequencies / torch.tensor(header.tensors[name].astype(float))
    if kind != "yarn":
        return frequencies / factor, magnitude

    def yarn(key: str, default: float) -> float:
        is_read = header.architecture == "mistral3"
        return float(header.get(f"rope.scaling.yarn_{key}", default) if is_read else default)

    def pair_that_turns(times: float) -> float:
        return size * math.log(_trained_length(header) / (times * math.tau)) / (2 * math.log(base))

    first = max(0, math.floor(pair_that_turns(yarn("beta_fast", 32))))
    last = min(size - 1, math.ceil(pair_that_turns(yarn("beta_slow", 1))))
    stretched = ((pairs - first) / max(last - first, 0.001)).clamp(0, 1)
    growth = 0.1 * math.log(max(factor, 1.0))
    magnitude *= (1 + growth) / (1 + growth * yarn("log_multiplier", 0))
    return frequencies.lerp(frequencies / factor, stretched), magnitude
