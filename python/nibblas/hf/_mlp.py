"""A gated MLP as one call of the library, instead of three products and two passes over memory."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import Weight, nn, ops
from .._matmul import Precision
from ..nn import _eager
from ..nn._module import autocast
from . import _activations

_INPUTS = ("gate_proj", "up_proj"), ("gate_up_proj",)


class Half(nn.Linear):
    """The gate or the up projection, whose `weight` holds both."""

    def __init__(self, both: Weight, index: int, precision: Precision, dtype: torch.dtype) -> None:
        super().__init__(both, None, precision, dtype=dtype)
        self.index = index
        self.out_features //= 2

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return super().forward(input, out_dtype).chunk(2, -1)[self.index].contiguous()


class _Fused(torch.nn.Module):
    """Runs an MLP as a single expert that every token chooses.

    The MLP's own code runs instead whenever its parts matter: for a gradient, a hook or an adapter.
    """

    _parts: dict[str, Any]  # its children when it was fused
    _input: str
    _options: dict[str, Any]

    def _is_untouched(self) -> bool:
        return self._modules == self._parts and not any(
            part._forward_hooks
            or part._forward_pre_hooks
            or "forward" in vars(part)
            or getattr(part, "bias", None) is not None
            for part in self._parts.values()
        )

    def forward(self, *arguments: Any, **options: Any) -> Any:
        is_plain = len(arguments) == 1 and not options and not self.training
        if not (is_plain and self._is_untouched()) or _eager.wants_gradient(*arguments):
            return super().forward(*arguments, **options)
        (x,), first, second = arguments, self._parts[self._input], self._parts["down_proj"]
        options = self._options | {"precision": second.precision}
        if _eager.is_unobserved(x):
            return _eager.mlp(x, first.weight.packed, second.weight.packed, **options)
        handles = first._handle("weight"), second._handle("weight")
        return ops.moe(autocast(x), *handles, *_eager.one_expert(x), **options)


@cache
def _fused_class(original: type) -> type[_Fused]:
    return type(f"Fused{original.__name__}", (_Fused, original), {})


def fuse(
    module: Any,
    inputs: tuple[str, ...],
    options: dict[str, Any],
    gate_up: Weight,
    down: Weight,
    precision: Precision,
) -> None:
    """Give packed weights to an MLP, with the inputs and options that `recognize` found."""
    dtype = module.down_proj.weight.dtype
    module.down_proj = nn.Linear(down, None, precision, dtype=dtype)
    if len(inputs) == 1:
        module.gate_up_proj = nn.Linear(gate_up, None, precision, dtype=dtype)
    else:
        module.gate_proj, module.up_proj = (Half(gate_up, i, precision, dtype) for i in (0, 1))
    module.__class__ = _fused_class(module.__class__)
    module._parts, module._input, module._options = dict(module._modules), inputs[0], options


def recognize(module: torch.nn.Module) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """If the module is a plain gated MLP, return its input projections and `moe`'s options."""
    children = module._modules
    inputs = next((names for names in _INPUTS if all(name in children for name in names)), None)
    if inputs is None or "down_proj" not in children:
        return None
    projections = (*inputs, "down_proj")
    if set(module.state_dict()) != {f"{name}.weight" for name in projections}:
        return None
    if any(type(children[name]) is not torch.nn.Linear for name in projections):
        return None

    # With projections that pass their input on, what remains of the module is its activation.
    shell = copy.copy(module)
    shell._modules = {name: child for name, child in children.items() if name not in projections}
    vars(shell).update(
        gate_proj=lambda x: x.chunk(2, -1)[0],
        up_proj=lambda x: x.chunk(2, -1)[1],
        gate_up_proj=lambda x: x,
        down_proj=lambda x: x,
    )
    options = _activations.gated(shell.forward, module)
    return None if options is None else (inputs, options)
