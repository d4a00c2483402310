"""Quicker attention for a large batch that takes one token at a time."""

import weakref
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "nibblas_sdpa_for_decoding"
_EXTRAS = "position_bias", "softcap", "s_aux"


def preallocate(cache: Any, capacity: int) -> None:
    """Stop a cache from copying its keys for each token. A static one would read all its room."""
    for layer in getattr(cache, "layers", ()):
        update = getattr(type(layer), "update", None)
        is_wide = update is DynamicSlidingWindowLayer.update and layer.sliding_window >= capacity
        if update is DynamicLayer.update or is_wide:
            layer.update = partial(_append, weakref.proxy(layer), capacity)


def _append(
    layer: Any, capacity: int, keys: Tensor, values: Tensor, *_: object, **__: object
) -> tuple[Tensor, Tensor]:
    start = layer.get_seq_length()
    end = layer.cumulative_length = start + keys.shape[-2]
    if not start:
        layer.lazy_initialization(keys, values)
        layer.room = [x.new_empty(*x.shape[:-2], capacity, x.shape[-1]) for x in (keys, values)]
    for room, new in zip(layer.room, (keys, values), strict=True):
        room[..., start:end, :] = new
    layer.keys, layer.values = (room[..., :end, :] for room in layer.room)
    return layer.keys, layer.values


def use_plain_products(model: Any) -> None:
    """On a CPU, two batched products take half the time of PyTorch's fused attention."""
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation == "sdpa" and model.is_backend_compatible():
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        config._attn_implementation = _NAME


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    **options: Any,
) -> Any:
    batch, heads, tokens, width = query.shape
    extras = attention_mask, *arguments, *map(options.get, _EXTRAS)
    if tokens > 1 or any(each is not None for each in extras):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, *arguments, **options
        )
    # Heads that share keys read them once. With the keys on the left, nothing is copied.
    scale = options.get("scaling") or width**-0.5
    scores = (key @ query.reshape(batch, key.shape[1], -1, width).mT).mT
    scores = scores.to(torch.float32, memory_format=torch.contiguous_format).mul_(scale)
    return (scores.softmax(-1).to(value.dtype) @ value).reshape(batch, 1, heads, -1), None
