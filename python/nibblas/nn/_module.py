"""What the modules share: holding packed weights."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import Parameter

from .. import ops
from .._matmul import Precision
from .._quantized import Quantized
from .._tensors import from_numpy
from .._weight import Weight, pack
from ._tensor import PackedTensor

Packable: TypeAlias = Weight | Quantized | Sequence[Quantized]
Values: TypeAlias = Tensor | ArrayLike

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def autocast(x: Tensor) -> Tensor:
    """Cast x as autocast casts the input of a linear layer."""
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def as_tensor(values: Values) -> Tensor:
    if isinstance(values, Tensor):
        return values
    tensor = from_numpy(np.array(values))  # a copy, since a checkpoint's arrays are read-only
    return tensor if tensor.dtype in _DTYPES else tensor.float()


def as_bias(name: str, values: Values | None, weight: Weight) -> Parameter | None:
    """A Parameter stays itself. Anything else becomes one that is frozen, like the weight."""
    if values is None:
        return None
    bias = as_tensor(values)
    if bias.shape != weight.shape[:-1]:
        raise ValueError(f"{name} has shape {tuple(bias.shape)}, but must have {weight.shape[:-1]}")
    if isinstance(bias, Parameter) and bias.device == torch.device(weight.device):
        return bias
    return Parameter(bias.detach().to(weight.device), requires_grad=False)


def as_weight(name: str, weight: Packable, axes: str) -> Weight:
    packed = weight if isinstance(weight, Weight) else pack(weight)
    if len(packed.shape) != len(axes):
        raise ValueError(f"{name} has shape {packed.shape}, but must be [{', '.join(axes)}]")
    return packed


def _require_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype}, but must be float32, float16 or bfloat16")
    return dtype


class PackedModule(torch.nn.Module):
    """A module whose packed weights are attributes, and entries of its state_dict.

    They are not parameters, which optimizers and DistributedDataParallel would try to write.
    """

    def __init__(
        self, weights: dict[str, Weight], precision: Precision, dtype: torch.dtype | None
    ) -> None:
        torch.nn.Module.__init__(self)  # and not a subclass's other base, which would allocate
        if precision not in get_args(Precision):
            raise ValueError(f"precision is {precision!r}, but must be 'accurate' or 'fast'")
        self.precision: Precision = precision
        self._handles: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self._hold(name, weight, _require_dtype(dtype or torch.get_default_dtype()))

    def _hold(self, name: str, weight: Weight, dtype: torch.dtype) -> None:
        self.__dict__[name] = PackedTensor(weight, dtype)
        self._handles = self._handles | {name: ops.handle(weight)}

    def _handle(self, name: str) -> Tensor:
        if torch.compiler.is_exporting():
            from ._export import is_exporting  # too slow to import before it is needed

            if is_exporting():
                raise TypeError(
                    f"{type(self).__name__} cannot be exported: the saved program would lack its "
                    "packed weights. torch.compile works."
                )
        return self._handles[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("_handles", ()):
            super().__setattr__(name, value)
        elif problem := self._replace(name, value):
            raise TypeError(problem)

    def _replace(self, name: str, value: object) -> str | None:
        """Take another module's packed weight, or say why not."""
        held: PackedTensor = getattr(self, name)
        if not isinstance(value, PackedTensor):
            return f"{name} is packed, and cannot take a {type(value).__name__}: make a new module"
        if (value.shape, value.device) != (held.shape, held.device):
            return f"{name} is {held!r} on {held.device}, unlike {value!r} on {value.device}"
        self._hold(name, value.packed, held.dtype)
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._handles:
            held: PackedTensor = getattr(self, name)
            moved = fn(torch.empty(0, dtype=held.dtype, device=held.device))
            if moved.device != held.device:
                raise ValueError(
                    f"{held!r} was packed for {held.device}, and cannot move to {moved.device}: "
                    "pack it again with device="
                )
            self.__dict__[name] = PackedTensor(held.packed, _require_dtype(moved.dtype))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles": list(self._handles)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        handles = {name: ops.handle(state[name].packed) for name in state["_handles"]}
        super().__setstate__(state | {"_handles": handles})  # type: ignore[no-untyped-call]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: getattr(self, name) for name in self._handles})
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        for name in self._handles:
            if prefix + name not in state_dict:
                missing_keys.append(prefix + name)
            elif problem := self._replace(name, state_dict.pop(prefix + name)):
                error_msgs.append(prefix + problem)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
