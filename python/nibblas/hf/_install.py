"""Packs a model's matrices, and puts them into its modules."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from .. import Weight, nn
from . import _experts, _formats, _fused, _sources, _state
from ._config import FLOAT_FORMATS, NibblasConfig
from ._devices import DeviceMap, device_of
from ._plan import Plan
from ._scaled import ScaledActivation
from ._sources import Loaded, Source, Stored

# By model_type, the layers that a model writes to as it runs.
_WRITTEN = {"rwkv": ("attention.output", "feed_forward.value")}

# A float head for a task stays an ordinary, trainable parameter up to this size.
_MOST_PLAIN_ELEMENTS = 1 << 22


class FromConv1D(nn.Linear):
    """Takes the place of GPT-2's Conv1D, whose weight is the transpose of this one's."""


class _Installer:
    def __init__(
        self,
        model: PreTrainedModel,
        plan: Plan | None,
        config: NibblasConfig,
        device_map: DeviceMap | None,
        new: Collection[str],
    ) -> None:
        self._model, self._plan, self._config, self._device_map = model, plan, config, device_map
        self._sources = sources = _sources.find(model, plan, new)
        wanted = _formats.choose(model, sources, config)
        self._formats = {key: self._format(source, wanted[key]) for key, source in sources.items()}
        for key, source in sources.items():
            if isinstance(source, Loaded) and wanted[key]:
                source.require_finite()
        # Tied modules share a parameter, unless they differ in format or device.
        self._shared: dict[object, Tensor] = {}
        self._ties = {key: self._tie(key) for key in sources}

    def _weight(self, source: Source) -> Any:
        """The parameter that the module has now, which may be on the meta device."""
        if isinstance(source, Loaded):
            return source.parameter
        return source.module.down_proj if source.role else source.module.weight

    def _device(self, source: Source) -> torch.device:
        if self._device_map:
            return device_of(source.path, self._device_map)
        return torch.device(self._weight(source).device)

    def _format(self, source: Source, wanted: str | None) -> str | None:
        """The format in which a matrix will be held, or None if it is left to PyTorch."""
        weight, format = self._weight(source), source.format_as(wanted)
        if source.path.endswith(_WRITTEN.get(self._model.config.model_type, ())):
            return None
        if wanted or format not in FLOAT_FORMATS or isinstance(weight, nn.PackedTensor):
            return format
        if format == "f32":
            format = {torch.bfloat16: "bf16", torch.float16: "f16"}.get(weight.dtype, format)
        if source.role:
            return format
        is_small = weight.numel() <= _MOST_PLAIN_ELEMENTS
        if _formats.kind_of(self._model, source) == "other" and (is_small or source.is_router):
            return None  # rounding a router's input would choose other experts
        return format if format != "f32" and self._device(source).type == "cpu" else None

    def _tie(self, key: str) -> tuple[object, ...]:
        source = self._sources[key]
        return source.identity, self._formats[key], self._device(source)

    def _pack(self, keys: list[str]) -> Weight:
        (first, *others), format = (self._sources[key] for key in keys), str(self._formats[keys[0]])
        rounding = self._config.rounding_for(format) if first.format in FLOAT_FORMATS else None
        return first.pack(others, format, rounding, str(self._device(first)))

    def _is_kept(self, key: str) -> bool:
        """Whether the module has the parameter that it should."""
        source, format = self._sources[key], self._formats[key]
        weight = self._weight(source)
        return isinstance(source, Loaded) and format == getattr(weight, "format", None)

    def _can_join(self, keys: list[str]) -> bool:
        kinds = {(self._sources[key].kind, *self._ties[key][1:]) for key in keys}
        return len(kinds) == 1 and self._formats[keys[0]] is not None and not self._is_kept(keys[0])

    def groups(self) -> Iterator[list[str]]:
        """The matrices that are packed together, or go into one module. Embeddings come last."""
        sources = dict(self._sources)
        for path, module in self._model.named_modules() if self._config.fuse else ():
            keys = [f"{path}.{name}.weight" for name in _fused.find_set(module, path)]
            layers = [sources[key].module for key in keys if key in sources]
            if (
                len(layers) == len(keys)
                and all(
                    type(layer) in (torch.nn.Linear, nn.Linear, _fused.Linear) for layer in layers
                )
                and len({layer.in_features for layer in layers}) == 1
                and self._can_join(keys)
            ):
                yield keys
                for key in keys:
                    del sources[key]
        by_module: dict[str, list[str]] = {}
        for key in sorted(
            sources, key=lambda key: isinstance(sources[key].module, torch.nn.Embedding)
        ):
            by_module.setdefault(sources[key].path, []).append(key)
        yield from by_module.values()

    def install(self, keys: list[str]) -> None:
        if self._sources[keys[0]].role:
            self._experts(keys)
            return
        ties = [self._ties[key] for key in keys]
        if not all(tie in self._shared for tie in ties):
            weights = self._fused_parameters(keys) if keys[1:] else [self._parameter(keys[0])]
            self._shared |= zip(ties, weights, strict=True)
        for key, tie in zip(keys, ties, strict=True):
            self._give(self._sources[key], self._shared[tie])

    def _fused_parameters(self, keys: list[str]) -> list[Any]:
        weight, dtype = self._pack(keys), self._weight(self._sources[keys[0]]).dtype
        layers = nn.Projections.from_packed(weight, None, self._config.precision, dtype=dtype)
        return [layer.weight for layer in layers]

    def _parameter(self, key: str) -> Any:
        source, format = self._sources[key], self._formats[key]
        weight, device = self._weight(source), self._device(source)
        is_embedding = isinstance(source.module, torch.nn.Embedding)
        if self._is_kept(key) or (
            is_embedding and isinstance(source, Loaded) and format == source.format
        ):
            return weight
        if format is None:
            values = source.floats().to(device, weight.dtype)
            return Parameter(
                (values.T if isinstance(source.module, Conv1D) else values).contiguous()
            )
        if not is_embedding:
            return nn.PackedTensor(self._pack([key]), weight.dtype, self._config.precision)
        rows = source.quantized(
            format, self._config.rounding_for(format)
        )  # which may stay in a file
        return nn.PackedTensor(rows if device.type == "cpu" else rows.to(device), weight.dtype)

    def _give(self, source: Source, weight: Tensor) -> None:
        module = source.module
        if isinstance(module, Conv1D) and isinstance(weight, nn.PackedTensor):
            module.__class__ = FromConv1D
            module.out_features, module.in_features = weight.shape
        elif type(module) is torch.nn.Linear and isinstance(weight, nn.PackedTensor):
            module.__class__ = nn.Linear  # a subclass multiplies by the weight in its own way
        if isinstance(module, nn.Linear):
            module.precision = self._config.precision
        module.weight = weight

    def _experts(self, keys: list[str]) -> None:
        first = self._sources[keys[0]]
        module, dtype, device = first.module, self._weight(first).dtype, self._device(first)
        inputs = keys[:-1]
        is_joined = len(inputs) > 1 and module.is_concatenated and self._can_join(inputs)
        stacks, biases = {}, {}
        for group in *([inputs] if is_joined else [[key] for key in inputs]), keys[-1:]:
            sources = [self._sources[key] for key in group]
            role = "_".join(source.role for source in sources)
            if self._is_kept(group[0]):
                stacks[role] = self._weight(sources[0])
            else:
                stacks[role] = _experts.PackedStack(self._pack(group), dtype)
            if module.has_bias:
                bias = torch.cat([self._bias(source) for source in sources], 1)
                biases[role] = Parameter(bias.to(device, dtype))
        _experts.give_weights(module, stacks, biases, self._config.precision)

    def _bias(self, source: Source) -> Any:
        if not (self._plan and isinstance(source, Stored)):
            return getattr(source.module, f"{source.role}_proj_bias").detach()
        names = self._plan.stacks[source.path].biases[source.role]
        parts = [self._plan.read(names[index]) for index in sorted(names)]
        return parts[0] if -1 in names else torch.stack(parts)


def _untie_what_differs(model: PreTrainedModel) -> None:
    """Or tying again, as PEFT and Trainer do, would replace a head that has a format of its own."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel):

            def kept(ties: dict[str, str], owner: Any = part) -> dict[str, str]:
                find = owner.get_parameter_or_buffer
                return {
                    target: source
                    for target, source in ties.items()
                    if find(target) is find(source)
                }

            if (ties := part.get_expanded_tied_weights_keys()) != kept(ties):
                part._tied_weights_keys = kept(ties)
            part.all_tied_weights_keys = kept(getattr(part, "all_tied_weights_keys", {}))


@torch.inference_mode(False)  # or the model could be used in that mode only
def install(
    model: PreTrainedModel,
    plan: Plan | None,
    config: NibblasConfig,
    device_map: DeviceMap | None,
    new: Collection[str],
) -> None:
    """Pack the matrices that `plan` finds in a checkpoint, and those that the model holds.

    Without a `device_map`, each stays on its device. Parameters that are `new` stay as they are.
    """
    installer = _Installer(model, plan, config, device_map, new)
    for keys in logging.tqdm(list(installer.groups()), desc="Packing weights"):
        installer.install(keys)
    if plan:
        for path, name in plan.scaled.items():
            scales = plan.read(name).to(model.device, model.dtype)
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), scales))
    for path, module in model.named_modules():
        if config.fuse:
            _fused.fuse(module, path)
    _untie_what_differs(model)
    _state.keep_names(model)


def uninstall(model: PreTrainedModel) -> None:
    """Give the model its own modules again, with their weights in floats."""
    for module in model.modules():
        _fused.unfuse(module)
        if isinstance(module, _experts.Experts):
            _experts.restore(module)
    for weight in model.parameters():
        if isinstance(weight, nn.PackedTensor):
            weight.requires_grad_()  # which turns it into floats
    for module in model.modules():
        if isinstance(module, nn.Linear):
            _restore(module)


def _restore(layer: Any) -> None:
    if isinstance(layer, FromConv1D):
        layer.register_parameter("weight", Parameter(layer.weight.detach().T.contiguous()))
    layer.__class__ = Conv1D if isinstance(layer, FromConv1D) else torch.nn.Linear
