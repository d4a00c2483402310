"""The steps of transformers for which a quantizer has no hook. Other models pass straight on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel, modeling_utils

from .. import nn
from . import _adapter, _saving
from ._config import METHOD, NibblasConfig
from ._quantizer import Quantizer

Function = Callable[..., Any]


def _around(owner: object, name: str) -> Callable[[Function], Function]:
    """Have a function be called in place of `owner.name`, with that as its first argument."""

    def install(wrapper: Function) -> Function:
        original = getattr(owner, name)
        call = functools.wraps(original)(lambda *given, **named: wrapper(original, *given, **named))
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(call) if is_static else call)
        return wrapper

    return install


def _is_packed(model: Any) -> bool:
    """The flag is on every configuration of the model, and so on its base model too."""
    return getattr(model.config, "_is_quantized", False) and any(
        isinstance(weight, nn.PackedTensor) for weight in model.parameters()
    )


@_around(modeling_utils, "get_hf_quantizer")
def _choose_quantizer(original: Function, config: Any, given: Any, *rest: Any, **named: Any) -> Any:
    """transformers would insist on the quantizer that the checkpoint names."""
    ours = getattr(config, "quantization_config", None) if given is None else given
    if isinstance(ours, dict) and ours.get("quant_method") == METHOD:
        ours = NibblasConfig(**ours)
    if not isinstance(ours, NibblasConfig):
        return original(config, given, *rest, **named)
    for part in config, config.get_text_config(decoder=True):
        for key in "quantization_config", "compression_config", "quantization":
            vars(part).pop(key, None)
    quantizer, config, device_map = original(config, ours, *rest, **named)
    quantizer.chooses_attention = not config._attn_implementation
    return quantizer, config, device_map


@_around(modeling_utils, "maybe_load_adapters")
def _find_adapter(original: Function, model: Any, *given: Any, **named: Any) -> Any:
    """Older releases pass over the subfolder of a local folder."""
    if named.get("subfolder") == _adapter.NONE["subfolder"]:
        return None, model, {}
    return original(model, *given, **named)


@_around(PreTrainedModel, "_load_pretrained_model")
def _load_weights(
    original: Function,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    expected_keys: Any = None,
) -> Any:
    """transformers would read every weight as floats, and knows fewer conventions."""
    quantizer = load_config.hf_quantizer
    if not isinstance(quantizer, Quantizer) or expected_keys is not None:  # or it is an adapter
        return original(model, state_dict, checkpoint_files, load_config, expected_keys)
    return quantizer.load_weights(original, model, state_dict, checkpoint_files, load_config)


@_around(PreTrainedModel, "save_pretrained")
def _save(original: Function, model: Any, *given: Any, **named: Any) -> Any:
    is_ours = isinstance(getattr(model, "hf_quantizer", None), Quantizer) or _is_packed(model)
    if not is_ours or getattr(model, "_hf_peft_config_loaded", False):  # which saves the adapter
        return original(model, *given, **named)
    shell, tensors = _saving.as_stored(model)
    call = inspect.signature(original).bind(shell, *given, **named)
    call.arguments["state_dict"] = tensors
    return original(*call.args, **call.kwargs)


@_around(PreTrainedModel, "get_memory_footprint")
def _footprint(original: Function, model: Any, *given: Any, **named: Any) -> Any:
    """transformers multiplies the count of elements by the size of the nominal dtype."""
    packed = [weight for weight in model.parameters() if isinstance(weight, nn.PackedTensor)]
    saved = sum(weight.numel() * weight.element_size() - weight.nbytes for weight in packed)
    return original(model, *given, **named) - saved
