"""What the modules share: holding packed weights."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Parameter

from .._matmul import Precision
from .._quantized import Quantized
from .._tensors import from_numpy
from .._weight import Weight, pack
from . import _state
from ._contents import autocast as autocast
from ._tensor import DTYPES, PackedTensor

Packable: TypeAlias = PackedTensor | Weight | Quantized | Sequence[Quantized]
Values: TypeAlias = Tensor | ArrayLike


def as_tensor(values: Values) -> Tensor:
    if isinstance(values, Tensor):
        return values
    tensor = from_numpy(np.array(values))  # a copy, since a checkpoint's arrays are read-only
    return tensor if tensor.dtype in DTYPES else tensor.float()


def as_bias(name: str, values: Values | None, weight: Weight | Tensor) -> Parameter | None:
    """A Parameter stays itself. Anything else becomes one that is frozen, like the weight."""
    if values is None:
        return None
    bias, shape = as_tensor(values), tuple(weight.shape[:-1])
    if bias.shape != shape:
        raise ValueError(f"{name} has shape {tuple(bias.shape)}, but must have {shape}")
    if isinstance(bias, Parameter) and bias.device == torch.device(weight.device):
        return bias
    return Parameter(bias.detach().to(weight.device), requires_grad=False)


class PackedModule(torch.nn.Module):
    """A module whose packed weights are stored in its state_dict as plain arrays."""

    _packs = True  # or else a Quantized is kept as it is
    _lists_arrays = True  # or else a state_dict holds the PackedTensor itself

    def __init__(self, precision: Precision = "accurate") -> None:
        torch.nn.Module.__init__(self)  # and not a subclass's other base, which would allocate
        if precision not in get_args(Precision):
            raise ValueError(f"precision is {precision!r}, but must be 'accurate' or 'fast'")
        self.precision: Precision = precision

    def _as_parameter(
        self, weight: Packable, dtype: torch.dtype | None, device: torch.device | None = None
    ) -> PackedTensor:
        """A PackedTensor of that dtype stays itself, so that modules can share it."""
        if isinstance(weight, PackedTensor):
            is_fit = isinstance(weight, Parameter) and dtype in (None, weight.dtype)
            parameter = weight if is_fit else PackedTensor(weight, dtype)
        else:
            if not isinstance(weight, Weight) and (
                self._packs or not isinstance(weight, Quantized)
            ):
                weight = pack(weight, device)
            parameter = PackedTensor(weight, dtype, self.precision)
        if device not in (None, parameter.device):
            parameter = PackedTensor(parameter.to(device))
        return parameter

    def _hold(self, name: str, weight: Packable, axes: str, dtype: torch.dtype | None) -> None:
        parameter = self._as_parameter(weight, dtype)
        if parameter.ndim != len(axes):
            shape = tuple(parameter.shape)
            raise ValueError(f"{name} has shape {shape}, but must be [{', '.join(axes)}]")
        setattr(self, name, parameter)

    def _handle(self, name: str) -> Tensor:
        weight: PackedTensor = getattr(self, name)
        return weight._contents.handle()

    def _replacement(self, name: str, weight: Packable, keep_device: bool = True) -> PackedTensor:
        """A parameter that can take the place of one of this module's."""
        held: Tensor = getattr(self, name)
        device = held.device if keep_device and not held.is_meta else None
        parameter = self._as_parameter(weight, held.dtype if held.dtype in DTYPES else None, device)
        if parameter.shape != held.shape:
            raise ValueError(f"{name} has shape {tuple(held.shape)}, unlike {parameter!r}")
        return parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Weight | Quantized) and self._parameters.get(name) is not None:
            value = self._replacement(name, value)
        if self._packs and isinstance(value, PackedTensor) and isinstance(value.packed, Quantized):
            value.copy_(PackedTensor(pack(value.packed)))  # an embedding that is now a head too
        super().__setattr__(name, value)

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Parameter]]:
        # PyTorch 2.11 cannot compile a packed weight that two modules share, unless it finds this
        # method overridden.
        return super().named_parameters(*arguments, **options)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        for key, value in own.items():
            is_packed = isinstance(value, PackedTensor) and self._lists_arrays and not keep_vars
            destination.update(_state.entries(key, value._contents) if is_packed else {key: value})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        for name, held in self._parameters.items():
            key = prefix + name
            is_packed = f"{key}.format" in state_dict or isinstance(
                state_dict.get(key), PackedTensor
            )
            if held is None or not is_packed:
                continue
            loaded: Any = held
            try:
                given = state_dict.get(key)
                if not isinstance(given, PackedTensor):
                    given = _state.take_parts(key, state_dict)
                loaded = self._replacement(name, given, keep_device=not assigns)
            except ValueError as error:
                error_msgs.append(f"cannot load {key}: {error}")
            if not isinstance(held, PackedTensor) and loaded is not held:
                self._parameters[name] = loaded
            state_dict[key] = loaded  # which is then copied or assigned as any parameter is
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def format_of(weight: Tensor) -> str:
    return weight.format if isinstance(weight, PackedTensor) else str(weight.dtype)
