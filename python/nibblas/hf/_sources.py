"""Where the values of a model's matrices are: in a checkpoint, or in the model already."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from .. import Checkpoint, Quantized, Weight, nn, pack, quantize
from .._formats import describe
from .._tensors import from_numpy
from ._config import FLOAT_FORMATS
from ._experts import exact_values
from ._plan import Plan, require_finite
from ._stacks import is_experts, roles_of

_ROUTER = re.compile(r"router|expert_gate$|\.gate($|\.)")
_MOST_EXPERTS = 1024  # some MLPs call their own, far wider, projection "gate"


def narrowest(values: Tensor) -> Tensor:
    """Return float32 values in 16 bits, if they came from there."""
    for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32 else ():
        if values.is_meta:
            break
        if torch.equal(narrow := values.to(dtype), values):
            return narrow
    return values


@dataclass
class Source(ABC):
    """The matrix of the module at `path`; or, with a `role`, one of its stacks of experts."""

    path: str
    module: Any
    role: str

    @property
    @abstractmethod
    def format(self) -> str:
        """The format that it is in."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """Equal for tied weights."""

    @property
    @abstractmethod
    def kind(self) -> object:
        """Equal for those that can be packed as one weight."""

    @abstractmethod
    def floats(self) -> Tensor:
        """Its values, [N, K] or [E, N, K]."""

    @abstractmethod
    def quantized(self, format: str, rounding: str | None) -> Quantized:
        """Its plain arrays in a format, which must be its own unless it is float."""

    @abstractmethod
    def pack(self, others: Sequence[Any], format: str, rounding: str | None, device: str) -> Weight:
        """Pack it, and after it others of its kind."""

    @property
    def names(self) -> list[str]:
        """What a pattern may match."""
        roles = {self.role, *self.role.split("_")}
        return [f"{self.path}.{role}_proj" for role in roles] if self.role else [self.path]

    @property
    def is_router(self) -> bool:
        is_named_so = not self.role and _ROUTER.search(self.path) is not None
        return is_named_so and len(self.module.weight) <= _MOST_EXPERTS

    def format_as(self, wanted: str | None) -> str:
        return wanted if wanted and self.format in FLOAT_FORMATS else self.format


@dataclass
class Stored(Source):
    checkpoint: Checkpoint
    name: str
    is_transposed: bool

    @cached_property
    def format(self) -> str:
        return self.checkpoint.layers[self.name].format

    @property
    def identity(self) -> object:
        return self.name

    @property
    def names(self) -> list[str]:
        return [*super().names, self.name]

    @property
    def kind(self) -> object:
        if self.format in FLOAT_FORMATS:
            return self.format, self.is_transposed
        row = self.checkpoint.read(self.name, rows=slice(1))
        order = None if row.g_idx is None else row.g_idx.tobytes()
        return self.format, getattr(row.scales, "dtype", None), order

    def floats(self) -> Tensor:
        layer = self.checkpoint.layers[self.name]
        values = from_numpy(self.checkpoint.expand(self.name, out_dtype=_WIDTHS.get(self.format)))
        self.checkpoint.release(self.name)
        is_turned = self.format in FLOAT_FORMATS and self.is_transposed != (
            layer.axes == "transposed"
        )
        return values.mT if is_turned else values

    def quantized(self, format: str, rounding: str | None) -> Quantized:
        if format == self.format:
            return self.checkpoint.read(self.name)
        return quantize(self.floats(), format, rounding=rounding)

    def pack(self, others: Sequence[Any], format: str, rounding: str | None, device: str) -> Weight:
        return self.checkpoint.pack(
            [self.name, *(other.name for other in others)],
            format=None if format == self.format else format,
            rounding=rounding,
            axes="transposed" if self.is_transposed else "standard",
            device=device,
        )


_WIDTHS = {"bf16": "bfloat16", "f16": "float16"}


@dataclass
class Loaded(Source):
    """It holds no tensor, so that each is freed as soon as its module has a packed one."""

    @property
    def parameter(self) -> Any:
        return getattr(self.module, f"{self.role}_proj" if self.role else "weight")

    @cached_property
    def format(self) -> str:
        if isinstance(self.parameter, nn.PackedTensor):
            return self.parameter.format
        dtype = narrowest(self.parameter.detach()).dtype
        return next((name for name, its in FLOAT_FORMATS.items() if its == dtype), "f32")

    @cached_property
    def identity(self) -> object:
        return id(self.parameter)

    @property
    def kind(self) -> object:
        return (self.format,) if self.format in FLOAT_FORMATS else self.identity

    def floats(self) -> Tensor:
        values = exact_values(self.parameter).to(
            "cpu", FLOAT_FORMATS.get(self.format, torch.float32)
        )
        is_turned = self.module.is_transposed if self.role else isinstance(self.module, Conv1D)
        return values.mT if is_turned else values

    def quantized(self, format: str, rounding: str | None) -> Quantized:
        return quantize(self.floats().contiguous(), format, rounding=rounding)

    def pack(self, others: Sequence[Any], format: str, rounding: str | None, device: str) -> Weight:
        sources = [self, *others]
        if not (others and describe(format).has_global_scale):
            return pack([source.quantized(format, rounding) for source in sources], device)
        # Engines run a fused set under one global scale.
        parts = [source.floats() for source in sources]
        whole, start, pieces = quantize(torch.cat(parts, -2), format, rounding=rounding), 0, []
        for part in parts:
            pieces.append(whole[..., start : (start := start + part.shape[-2]), :])
        return pack(pieces, device)

    def require_finite(self) -> None:
        if not isinstance(self.parameter, nn.PackedTensor):
            require_finite(self.names[0], self.parameter.detach())


def find(model: torch.nn.Module, plan: Plan | None, new: Collection[str] = ()) -> dict[str, Source]:
    """Return the sources by their parameters' names, but for those that are `new` and untrained."""
    sources: dict[str, Source] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if plan and (stack := plan.stacks.get(path)):
            for role in *stack.input_roles, "down":
                place = plan.checkpoint, stack.layers[role], role in stack.transposed
                sources[f"{path}.{role}_proj"] = Stored(path, module, role, *place)
        elif is_experts(module):
            sources |= {f"{path}.{r}_proj": Loaded(path, module, r) for r in roles_of(module)}
        elif plan and (name := plan.matrices.get(path)):
            place = plan.checkpoint, name, isinstance(module, Conv1D)
            sources[f"{path}.weight"] = Stored(path, module, "", *place)
        elif (
            isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
            and f"{path}.weight" not in new
            and "weight" in module._parameters
            and module.weight.numel()
        ):
            sources[f"{path}.weight"] = Loaded(path, module, "")
    return sources
