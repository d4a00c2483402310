"""Attention for the CPU, registered with transformers. It rounds nothing that "sdpa" does not.

Once the products are packed, attention is most of what remains. transformers runs gpt-oss's sinks
eagerly, on several [heads, tokens, tokens] arrays, and PyTorch's fused kernel works through masked
keys, on a BLAS that is slow on AMD's CPUs.
"""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..ops._floats import HAS_ONEDNN, float_product

NAME = "nibblas"

# Their attention is plain, but for windows and sinks.
MODEL_TYPES = (
    *("deepseek_v3", "gemma", "gpt_oss", "llama", "mistral", "mixtral", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe"),
)

_STRIP_TOKENS = 128
_LEAST_STRIP_WORK = 1 << 22  # multiplications per thread; below it, Python's overhead shows


def _visible(mask: Tensor | None, query: Tensor, key: Tensor, is_causal: bool) -> Tensor:
    """Spell out the mask, which transformers leaves out when there is no padding and no window."""
    if mask is not None:
        return mask
    everything = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
    return everything.tril() if is_causal and query.shape[2] > 1 else everything


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def _in_strips(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """One sequence, a strip of queries at a time, each against only the keys that it can see."""
    (heads, tokens, _), groups = query.shape, len(key)
    output = query.new_empty(tokens, groups, heads // groups, value.shape[-1])
    if sinks is not None:  # each strip takes one more key in front, and gives it the sink's logit
        key, value = (torch.nn.functional.pad(x, (0, 0, 1, 0)) for x in (key, value))
        visible = torch.nn.functional.pad(visible, (1, 0))
    for start in range(0, tokens, _STRIP_TOKENS):
        strip = slice(start, start + _STRIP_TOKENS)
        seen = visible[strip].any(0).nonzero()[:, 0].tolist() or [1]
        keys = slice(seen[0] - (sinks is not None), seen[-1] + 1)
        bias = _additive(visible[strip, keys], query.dtype)
        for group, queries in enumerate((query[:, strip] * scale).chunk(groups)):
            scores = float_product(queries.contiguous(), key[group, keys]).add_(bias)
            if sinks is not None:
                scores[..., 0] = sinks.view(groups, -1, 1)[group]
            torch.softmax(scores, -1, out=scores)
            if sinks is not None:
                scores[..., 0] = 0
            output[strip, group] = float_product(scores, value[group, keys].T).transpose(0, 1)
    return output.flatten(1, 2)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    batch, heads, tokens, width = query.shape
    if tokens == 1:  # heads that share keys become one head's queries, and read the keys once
        query = query.reshape(batch, key.shape[1], -1, width)
    fused, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(
        query,
        key,
        value,
        is_causal=mask is None and tokens > 1,
        attn_mask=None if mask is None else _additive(mask, query.dtype),
        scale=scale,
    )
    output: Tensor = fused.reshape(batch, heads, tokens, width)
    if sinks is not None:  # a sink has no value, so it only takes its share of the softmax away
        kept = torch.sigmoid(log_sum.reshape(batch, heads, tokens) - sinks[:, None])
        output.mul_(kept[..., None])
    return output.transpose(1, 2)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **options: Any,
) -> Any:
    (batch, heads, tokens, width), sinks = query.shape, options.get("s_aux")
    is_causal = options.get("is_causal", module.is_causal) is not False
    is_plain = is_causal and not (
        module.training
        or options.get("output_attentions", module.config.output_attentions)
        or any(x.requires_grad for x in (query, key, value))
        or (attention_mask is not None and attention_mask.shape[1] > 1)
    )
    work = heads // key.shape[1] * _STRIP_TOKENS * key.shape[2] * width
    if (
        is_plain
        and HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and tokens >= _STRIP_TOKENS
        and work >= _LEAST_STRIP_WORK * torch.get_num_threads()
        and query.dtype == key.dtype == value.dtype == torch.float32
        and (visible := _visible(attention_mask, query, key, is_causal)).dtype == torch.bool
    ):
        sequences = zip(query, key, value, visible.expand(batch, -1, -1, -1)[:, 0], strict=True)
        return torch.stack([_in_strips(*each, scaling, sinks) for each in sequences]), None
    if is_plain and value.shape[-1] == width and query.dtype == key.dtype == value.dtype:
        return _fused(query, key, value, attention_mask, scaling, sinks), None

    general = sdpa_attention_forward
    if sinks is not None:
        general = vars(inspect.getmodule(module))["eager_attention_forward"]
        attention_mask = _additive(_visible(attention_mask, query, key, is_causal), query.dtype)
    return general(module, query, key, value, attention_mask, scaling=scaling, **options)


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
