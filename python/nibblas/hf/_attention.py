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

from ..nn._eager import is_unobserved
from ..ops._attention import additive, causal_attention
from ..ops._direct import FLOATS

NAME = "nibblas"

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
    return not torch.is_grad_enabled() and x.is_cpu and is_unobserved(x) and x.dtype in FLOATS


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    **options: Any,
) -> Any:
    tokens, keys = query.shape[2], key.shape[2]
    mask, sinks = attention_mask, options.get("s_aux")
    is_causal = options.get("is_causal", module.is_causal) is not False
    if (
        is_causal
        and is_direct(query)
        and not module.training
        and (sinks is None or not options.get("output_attentions", module.config.output_attentions))
        and (output := causal_attention(query, key, value, scaling, mask, sinks)) is not None
    ):
        return output, None

    general = sdpa_attention_forward
    if sinks is not None:
        general = vars(inspect.getmodule(module))["eager_attention_forward"]
        if mask is None and is_causal and tokens > 1:
            mask = torch.ones(1, 1, tokens, keys, dtype=torch.bool, device=query.device).tril_()
    if mask is not None and (sinks is not None or mask.dtype != torch.bool):
        mask = additive(mask, query.dtype, torch.finfo(query.dtype).min)
    return general(module, query, key, value, mask, scaling=scaling, **options)


def choose(model: Any) -> None:
    """Make this a model's attention, if that is plain and on the CPU."""
    if is_known(model) and model.config.model_type in _MODEL_TYPES and model.device.type == "cpu":
        model.set_attn_implementation(NAME)


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
