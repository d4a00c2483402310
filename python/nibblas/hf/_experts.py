"""A model's own module of experts, on packed weights under the names that it has for them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import Parameter

from .. import nn
from .._matmul import Precision
from ..nn import functional
from . import _activations, _classes
from ._stacks import takes_every_token, weights_of


class PackedStack(nn.PackedTensor):
    """PEFT adapts experts by adding a product to their weights. That leaves these packed."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_update = func is torch.baddbmm and len(args) == 3 and isinstance(args[0], cls)
        if is_update and {*(kwargs or ())} <= {"alpha"}:
            return _Updated(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


class _Updated(Tensor):
    """stack + alpha * left @ right, computed only if something other than `Experts` asks."""

    terms: tuple[Tensor, Tensor, Tensor, float]

    def __new__(cls, stack: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> "_Updated":
        self = cls._make_wrapper_subclass(cls, stack.shape, dtype=stack.dtype, device=stack.device)
        self.terms = stack, left, right, alpha
        return self

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def computed(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            stack, left, right, alpha = value.terms
            return torch.baddbmm(stack.dequantize(), left, right, alpha=alpha)

        if func in _DESCRIPTIONS:
            return func(args[0].terms[0])
        args, kwargs = map_aggregate((args, kwargs or {}), computed)
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


_DESCRIPTIONS = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device")]


def _gate(module: Any, both: Tensor) -> Any:
    if not takes_every_token(module):
        return module._apply_gate(both)
    gate, up = both.chunk(2, -1)
    return up * module.act_fn(gate)


def moe_options(module: Any) -> dict[str, Any] | None:
    """The options with which `nibblas.moe` computes what the module does, if it can."""
    if getattr(module, "has_post_expert_norm", False):
        return None
    if module.state_dict(keep_vars=True).keys() != {*weights_of(module)}:
        return None
    if not module.has_gate:
        return _activations.ungated(module.act_fn)
    return _activations.gated(partial(_gate, module), module)


class Experts(nn.Experts):
    """Runs as one call, or else as a product for each projection with the model's code between.

    Weights are [E, N, K], even if the model's are transposed. Where gate and up differ in format or
    act-order, they are `gate_proj` and `up_proj`. They may lie on another device than the input.
    """

    has_gate: bool
    is_concatenated: bool
    roles: tuple[str, ...]  # those of its weights, the last of which is "down"
    was_transposed: bool
    _moe_options: dict[str, Any] | None

    @property
    def gate_up(self) -> Any:  # type: ignore[override]
        return getattr(self, f"{self.roles[0]}_proj")

    @property
    def down(self) -> Any:  # type: ignore[override]
        return self.down_proj

    def forward(  # type: ignore[override]
        self, x: Tensor, ids: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        if (
            ids is None or weights is None
        ):  # a token is zeros for each expert that it did not choose
            owners = torch.arange(self.num_experts, device=x.device, dtype=torch.int32)
            owners = owners.repeat_interleave(len(x) // self.num_experts)
            ids = torch.where(x.any(-1), owners, -1)[:, None]  # zeros would give zeros: skip them
            weights = torch.ones_like(ids, dtype=torch.float32)
        stacks = [getattr(self, f"{role}_proj") for role in self.roles]
        biases = [getattr(self, f"{role}_proj_bias", None) for role in self.roles]
        origin, device = x.device, stacks[0].device
        if origin != device:
            x, ids, weights = x.to(device), ids.to(device), weights.to(device)
        if self._moe_options is None or _Updated in map(type, stacks):
            y = self._by_steps(x, ids, weights, stacks, biases)
        else:
            options = {"gate_up_bias": biases[0], "down_bias": biases[1], **self._moe_options}
            y = functional.moe(
                x, stacks[0], stacks[1], ids, weights, precision=self.precision, **options
            )
        return y if origin == device else y.to(origin)

    def _product(self, x: Tensor, ids: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(stack, _Updated):
            return functional.matmul_experts(x, stack, ids, bias, self.precision)
        stack, left, right, alpha = stack.terms
        # The rank is low, so every token goes through all experts' factors, and keeps its own.
        low = torch.einsum("...k,erk->...er", x, right.to(x.dtype))
        is_chosen = ids[..., None] == torch.arange(len(right), device=ids.device)
        low = (low if x.ndim > ids.ndim else low.unsqueeze(-3)) * is_chosen[..., None]
        update = torch.einsum("...er,enr->...n", low, left.to(x.dtype))
        return self._product(x, ids, stack, bias).add(update, alpha=alpha)

    def _by_steps(
        self, x: Tensor, ids: Tensor, weights: Tensor, stacks: list[Tensor], biases: list[Any]
    ) -> Tensor:
        own: Any = self
        parts = [self._product(x, ids, *pair) for pair in zip(stacks[:-1], biases, strict=False)]
        both = self._joined(parts, -1).flatten(0, -2)
        inner = _gate(self, both) if self.has_gate else own.act_fn(both)
        y = self._product(inner.unflatten(0, ids.shape), ids, stacks[-1], biases[-1])
        if getattr(self, "has_post_expert_norm", False):
            y = own._apply_post_expert_norm(y.flatten(0, -2), ids.flatten()).view(y.shape)
        return (y.float() * weights[..., None]).sum(-2).to(x.dtype)

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        """Gate and up in the model's own order, along an axis that is counted from the end."""
        if len(parts) == 1:
            return parts[0]
        return torch.stack(parts, axis - self.is_concatenated).flatten(axis - 1, axis)

    def as_floats(self, roles: tuple[str, ...], ending: str = "") -> Tensor:
        """The parameter that the model's own module has for the inputs' roles, or for "down"."""
        parts = [getattr(self, f"{role}_proj{ending}") for role in roles]
        parts = [exact_values(part) for part in parts]
        values = self._joined(parts, -1 if ending else -2)
        is_turned = self.was_transposed and not ending
        return values.mT.contiguous() if is_turned else values

    def extra_repr(self) -> str:
        stacks = {role: getattr(self, f"{role}_proj") for role in self.roles}
        listed = ", ".join(
            f"{role}={stack!r}"
            for role, stack in stacks.items()
            if isinstance(stack, nn.PackedTensor)
        )
        return f"{listed}, precision={self.precision}"


def exact_values(weight: Tensor) -> Tensor:
    """A weight's values, unrounded by its nominal dtype."""
    if not isinstance(weight, nn.PackedTensor):
        return weight.detach()
    return nn.PackedTensor(weight, torch.float32).dequantize()


def _replace_parameters(module: Any, parameters: dict[str, Any]) -> None:
    for name in weights_of(module):
        delattr(module, name)
    for name, parameter in parameters.items():
        module.register_parameter(name, parameter)


def give_weights(
    module: Any, stacks: dict[str, Tensor], biases: dict[str, Parameter], precision: Precision
) -> None:
    """Make a model's module an `Experts`, with weights and biases by role."""
    options = moe_options(module) if len(stacks) == 2 else None
    parameters = {f"{role}_proj": stack for role, stack in stacks.items()}
    _replace_parameters(module, parameters | {f"{r}_proj_bias": bias for r, bias in biases.items()})
    vars(module).setdefault("was_transposed", module.is_transposed)
    vars(module).update(roles=tuple(stacks), precision=precision, _moe_options=options)
    module.num_experts, module.is_transposed = len(stacks["down"]), False
    _classes.mix(module, Experts)


def restore(module: Experts) -> None:
    """Give the module its own class again, and floats."""
    endings = ("", "_bias") if module.has_bias else ("",)
    parameters = {
        f"{'_'.join(roles)}_proj{ending}": Parameter(
            module.as_floats(roles, ending).to(module.down.dtype)
        )
        for roles in (module.roles[:-1], ("down",))
        for ending in endings
    }
    _replace_parameters(module, parameters)
    vars(module)["is_transposed"] = vars(module).pop("was_transposed")
    _classes.unmix(module)
