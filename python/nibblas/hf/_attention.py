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
from torch.nn.functional import scaled_dot_product_attention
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
_MOST_CAUSAL_TOKENS = 2048  # then scores leave the cache, and the fused kernel is ahead


def _causal(queries: range, keys: int) -> Tensor:
    """Rows of the mask that transformers leaves out when there is no padding and no window."""
    return torch.ones(len(queries), keys, dtype=torch.bool).tril_(queries.start)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, torch.finfo(dtype).min)


def _in_strips(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    sinks: Tensor | None,
) -> Tensor:
    """One sequence, a strip of queries at a time, each against only the keys that it can see."""
    (heads, tokens, _), (groups, length, _) = query.shape, key.shape
    output = query.new_empty(tokens, groups, heads // groups, value.shape[-1])
    if sinks is not None:  # each strip takes one more key in front, and gives it the sink's logit
        key, value = (torch.nn.functional.pad(x, (0, 0, 1, 0)) for x in (key, value))
    for start in range(0, tokens, _STRIP_TOKENS):
        strip = slice(start, start + _STRIP_TOKENS)
        visible = _causal(range(tokens)[strip], length) if mask is None else mask[strip]
        if sinks is not None:
            visible = torch.nn.functional.pad(visible, (1, 0))
        seen = visible.any(0).nonzero()[:, 0].tolist() or [1]
        keys = slice(seen[0] - (sinks is not None), seen[-1] + 1)
        bias = _additive(visible[:, keys], query.dtype)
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
    options: dict[str, Any] = {
        "is_causal": mask is None and tokens > 1,
        "attn_mask": None if mask is None else _additive(mask, query.dtype),
        "scale": scale,
    }
    if sinks is None:
        output = scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    else:  # a sink has no value, so it only takes its share of the softmax away
        # No public call gives the softmax's sum. This is the kernel behind the one above.
        output, log_sum = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, **options
        )
        output.mul_(torch.sigmoid(log_sum - sinks.view(query.shape[1], -1))[..., None])
    return output.reshape(batch, heads, tokens, width).transpose(1, 2)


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
    mask = attention_mask
    is_causal = options.get("is_causal", module.is_causal) is not False
    is_plain = is_causal and not (
        module.training
        or options.get("output_attentions", module.config.output_attentions)
        or any(x.requires_grad for x in (query, key, value))
        or (mask is not None and mask.shape[1] > 1)
    )
    work = heads // key.shape[1] * _STRIP_TOKENS * key.shape[2] * width
    if (
        is_plain
        and HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and tokens >= _STRIP_TOKENS
        and work >= _LEAST_STRIP_WORK * torch.get_num_threads()
        and query.dtype == key.dtype == value.dtype == torch.float32
        and (tokens <= _MOST_CAUSAL_TOKENS if mask is None else mask.dtype == torch.bool)
    ):
        masks = [None] * batch if mask is None else list(mask.expand(batch, 1, tokens, -1)[:, 0])
        sequences = zip(query, key, value, masks, strict=True)
        return torch.stack([_in_strips(*each, scaling, sinks) for each in sequences]), None
    if is_plain and value.shape[-1] == width and query.dtype == key.dtype == value.dtype:
        return _fused(query, key, value, mask, scaling, sinks), None

    general = sdpa_attention_forward
    if sinks is not None:
        general = vars(inspect.getmodule(module))["eager_attention_forward"]
        if mask is None and is_causal and tokens > 1:
            mask = _causal(range(tokens), key.shape[2])[None, None]
        mask = None if mask is None else _additive(mask, query.dtype)
    return general(module, query, key, value, mask, scaling=scaling, **options)


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
