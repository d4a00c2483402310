"""Attention for the CPU, registered with transformers. It rounds nothing that "sdpa" does not.

Once the products are packed, attention is most of what remains. transformers runs gpt-oss's sinks
eagerly, on several [heads, tokens, tokens] arrays, and PyTorch's fused kernel works through masked
keys, on a BLAS that is slow on AMD's CPUs.
"""

import inspect
import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from .. import _core
from ..nn._eager import is_unobserved

NAME = "nibblas"
DTYPES = {torch.float32: _core.F32, torch.bfloat16: _core.BF16, torch.float16: _core.F16}

# Their attention is plain, but for windows and sinks.
_MODEL_TYPES = (
    *("deepseek_v3", "gemma", "gpt_oss", "llama", "mistral", "mixtral", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe"),
)


def is_known(module: torch.nn.Module) -> bool:
    """Whether a module is transformers' own, and of a model whose code these steps match."""
    return (
        type(module).__module__.rpartition(".")[0].removeprefix("transformers.models.")
        in _MODEL_TYPES
    )


def is_direct(x: Tensor) -> bool:
    """Whether C may work on x by its address, out of PyTorch's sight."""
    return not torch.is_grad_enabled() and x.is_cpu and is_unobserved(x) and x.dtype in DTYPES


def vectors(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), DTYPES[x.dtype], x.shape, x.stride()


def _is_readable(x: Tensor) -> bool:
    strides = x.stride()
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in DTYPES
        and strides[3] == 1
        and 0 not in strides
    )


def _additive(mask: Tensor, dtype: torch.dtype, hidden: float) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype).contiguous()
    return torch.full(mask.shape, hidden, dtype=dtype, device=mask.device).masked_fill_(mask, 0)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **options: Any,
) -> Any:
    (batch, heads, tokens, _), sinks = query.shape, options.get("s_aux")
    mask, keys = attention_mask, key.shape[2]
    is_causal = options.get("is_causal", module.is_causal) is not False
    if (
        is_causal
        and is_direct(query)
        and not module.training
        and (sinks is None or not options.get("output_attentions", module.config.output_attentions))
        and all(map(_is_readable, (query, key, value)))
        and 0 < batch == len(key) == len(value)
        and (sinks is None or (sinks.is_cpu and sinks.shape == (heads,)))
        and (
            mask is None
            or (mask.is_cpu and len(mask) in (1, batch) and mask.shape[1:] == (1, tokens, keys))
        )
    ):
        output = query.new_empty(batch, tokens, heads, value.shape[3])
        mask = None if mask is None else _additive(mask, torch.float32, -math.inf)
        sinks = None if sinks is None else sinks.float().contiguous()
        q, k, v, y = map(vectors, (query, key, value, output.transpose(1, 2)))
        hidden = None if mask is None else vectors(mask)
        _core.attend(q, k, v, y, hidden, 0 if sinks is None else sinks.data_ptr(), scaling)
        return output, None

    general = sdpa_attention_forward
    if sinks is not None:
        general = vars(inspect.getmodule(module))["eager_attention_forward"]
        if mask is None and is_causal and tokens > 1:
            mask = torch.ones(1, 1, tokens, keys, dtype=torch.bool, device=query.device).tril_()
    if mask is not None and (sinks is not None or mask.dtype != torch.bool):
        mask = _additive(mask, query.dtype, torch.finfo(query.dtype).min)
    return general(module, query, key, value, mask, scaling=scaling, **options)


def choose(model: Any) -> None:
    """Make this a model's attention, if that is plain and on the CPU."""
    if is_known(model) and model.config.model_type in _MODEL_TYPES and model.device.type == "cpu":
        model.set_attn_implementation(NAME)


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
