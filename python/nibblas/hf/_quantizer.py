"""The quantizer that transformers calls while it loads a model."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantizer

from . import _attention, _devices, _files, _formats, _install, _sources
from ._architecture import Architecture
from ._config import METHOD, NibblasConfig
from ._plan import Plan

Model = TypeVar("Model", bound=PreTrainedModel)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Leaves the matrices on the meta device while transformers loads the rest, then packs them."""

    quantization_config: NibblasConfig
    is_trainable = is_compileable = True
    chooses_attention = False

    def __init__(self, quantization_config: NibblasConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._plan: Plan | None = None
        self._device_map: Any = None
        self._max_memory: Any = None
        self._new: set[str] = set()  # the parameters that transformers drew at random
        self._element_sizes: dict[str, float] = {}

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        self._device_map = device_map or {"": self.quantization_config._device or "cpu"}
        if isinstance(device_map, str):  # transformers then tells adjust_max_memory the limits
            return device_map
        return {"": _devices.main_device(self._device_map)}

    def adjust_max_memory(self, max_memory: Any) -> Any:
        self._max_memory = self._max_memory or dict(max_memory)
        return max_memory

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._element_sizes.get(param_name.rpartition(".")[0], param.element_size())

    def load_weights(
        self, load: Callable[..., Any], model: Any, state: Any, files: Any, settings: Any
    ) -> Any:
        """Have transformers `load` what will not be packed from the files."""
        config = self.quantization_config
        if state is None and (checkpoint := _files.open_weights(files, settings)):
            architecture = Architecture(model, settings.weight_mapping)
            self._plan = Plan(architecture, checkpoint, config, settings.ignore_mismatched_sizes)
            state = _files.read_extras(files, settings) | self._plan.read_plain()

        sources = _sources.find(model, self._plan)
        self._element_sizes = _formats.element_sizes(model, sources, config)
        if isinstance(self._device_map, str):
            mode, sizes = self._device_map, self._element_sizes
            self._device_map = _devices.infer(model, mode, self._max_memory, self, sizes)
        self._device_map = _devices.resolve(model, self._device_map)
        # With several devices, accelerate would copy the CPU's weights to a GPU at every step.
        settings.device_map.clear()
        settings.device_map[""] = _devices.main_device(self._device_map)

        report, offloaded = load(model, state, files, settings)
        if self._plan:
            self._plan.correct(report)
        self._new = report.missing_and_mismatched() - model.all_tied_weights_keys.keys()
        return report, offloaded

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> Any:
        plan, self._plan = self._plan, None  # which would keep the files open
        _install.install(model, plan, self.quantization_config, self._device_map, self._new)
        _devices.connect(model, self._device_map)
        if self.chooses_attention:
            _attention.choose(model)
        return model

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> Any:
        _install.uninstall(model)
        return model.to(dtype or model.dtype)


def quantize(model: Model, config: NibblasConfig | str | None = None, **options: Any) -> Model:
    """Pack a transformers model's float layers in place, each on its own device, and return it.

    Args:
        model: Layers that are quantized already keep their format.
        config: A `NibblasConfig`, or the `format` of one.
        options: The other arguments of a `NibblasConfig`.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be one of transformers' models; "
            "nibblas.nn.Linear.from_linear quantizes any other's layers"
        )
    if not isinstance(config, NibblasConfig):
        config = NibblasConfig(config, **options)
    elif options:
        raise TypeError(f"{min(options)!r} belongs in the NibblasConfig that was given")
    if not isinstance(getattr(model, "hf_quantizer", None), Quantizer | None):
        raise ValueError(
            "the model has another library's quantizer: load its checkpoint with a NibblasConfig"
        )
    quantizer = Quantizer(config, pre_quantized=False)
    quantizer.chooses_attention = model.config._attn_implementation == "sdpa"
    quantizer._process_model_after_weight_loading(model)
    model.config.quantization_config = config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True
    model.hf_quantizer, model.is_quantized, model.quantization_method = quantizer, True, METHOD
    return model
