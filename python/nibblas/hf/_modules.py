"""Puts nibblas' modules into a loaded model, in the places that the plan names."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .. import nn
from . import _mlp
from ._experts import Stack
from ._plan import Plan
from ._stand_in import StandIn
from ._stored import Packer, StoredMatrix, read_tensor

# A router is small, and rounding its input or its weight would choose other experts.
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate|wg)(\.(classifier|layer|linear))?$")
_MOST_ROUTER_OUTPUTS = 1024


class Step(NamedTuple):
    layers: list[str]  # the stored layers that it reads
    run: Callable[[], None]


@cache
def _names_beside_weight(owner: type) -> frozenset[str]:
    """The attributes that a class uses in those of its methods which mention `.weight`."""
    methods = [
        inspect.unwrap(method)
        for name, method in inspect.getmembers(owner, inspect.isfunction)
        if not name.startswith("__") and not hasattr(PreTrainedModel, name)
    ]
    methods.append(inspect.unwrap(getattr(owner, "forward", owner)))
    used = [method.__code__.co_names for method in methods if inspect.isfunction(method)]
    return frozenset(name for names in used if "weight" in names for name in names)


class Installer:
    """Lists the steps that replace a model's stand-ins with packed weights."""

    def __init__(self, model: PreTrainedModel, plan: Plan, packer: Packer) -> None:
        self._model, self._plan, self._packer = model, plan, packer
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._head = model.get_output_embeddings()

    def steps(self, fuse: bool) -> Iterator[Step]:
        matrices = dict(self._plan.matrices)
        for path, module in self._modules.items():
            if path in self._plan.stacks:
                stack = self._plan.stacks[path]
                yield Step(list(stack.layers.values()), partial(self._experts, stack))
            elif path in matrices and isinstance(module, torch.nn.Embedding):
                yield Step([], partial(self._stand_in, path, None))
            elif path in matrices:
                yield Step([matrices[path]], partial(self._linear, path))
            elif path in self._plan.converted:
                yield Step([], partial(self._converted_linear, path))
            elif fuse and (step := self._fused_mlp(path, matrices)):
                yield step

    def _wanted_format(self, path: str) -> str | None:
        """Layers outside the base model are heads: for the vocabulary, or for a task."""
        model, prefix = self._model, f"{self._model.base_model_prefix}."
        if self._modules[path] is self._head:
            return self._packer.head_format
        is_task_head = model.base_model is not model and not path.startswith(prefix)
        return None if is_task_head else self._packer.format

    def _is_router(self, path: str) -> bool:
        outputs = len(self._modules[path].weight)
        return bool(_ROUTER.search(path)) and outputs <= _MOST_ROUTER_OUTPUTS

    def _is_read_by_parent(self, path: str) -> bool:
        parent, _, leaf = path.rpartition(".")
        owner: type = type(self._modules[parent])
        return leaf in _names_beside_weight(owner)

    def _stand_in(self, path: str, product: nn.Linear | None) -> None:
        module, packer = self._modules[path], self._packer
        values = StoredMatrix(packer.checkpoint, self._plan.matrices[path])
        shape, dtype = module.weight.shape, module.weight.dtype
        module.weight = StandIn(shape, dtype, packer.device, values, product)

    def _linear(self, path: str) -> None:
        module, name, packer = self._modules[path], self._plan.matrices[path], self._packer
        wanted, transposed = self._wanted_format(path), isinstance(module, Conv1D)
        is_float = packer.checkpoint.layers[name].convention == "float"
        if (is_float and self._is_router(path)) or packer.format_of(name, wanted) is None:
            values = StoredMatrix(packer.checkpoint, name).whole()
            module.weight = torch.nn.Parameter(values.to(packer.device, module.weight.dtype), False)
            return
        weight, dtype = packer.pack([name], wanted, transposed), module.weight.dtype
        if transposed or (type(module) is torch.nn.Linear and not self._is_read_by_parent(path)):
            packed = nn.Linear(weight, module.bias, packer.precision, dtype=dtype)
            self._model.set_submodule(path, packed)
        else:  # other code multiplies by this weight in its own way
            self._stand_in(path, nn.Linear(weight, None, packer.precision, dtype=dtype))

    def _converted_linear(self, path: str) -> None:
        """Pack a float layer that transformers has split or joined, and so holds in memory."""
        packer = self._packer
        format = packer.format_of(self._plan.converted[path], self._wanted_format(path))
        if format and not self._is_router(path) and not self._is_read_by_parent(path):
            layer = self._modules[path].to(packer.device)
            packed = nn.Linear.from_linear(
                layer, format, packer.precision, rounding=packer.rounding_for(format)
            )
            self._model.set_submodule(path, packed)
            del layer.weight

    def _fused_mlp(self, path: str, matrices: dict[str, str]) -> Step | None:
        """Take a gated MLP's projections out of `matrices`, if they can be packed together."""
        packer = self._packer
        if f"{path}.down_proj" not in matrices or not (
            found := _mlp.recognize(self._modules[path])
        ):
            return None
        inputs, options = found
        paths = [f"{path}.{name}" for name in (*inputs, "down_proj")]
        if self._is_read_by_parent(path) or set(paths) - set(matrices):
            return None
        wanted, layers = self._wanted_format(paths[0]), [matrices[path] for path in paths]
        formats = [packer.format_of(name, wanted) for name in layers]
        if None in formats or not packer.can_join(layers[:-1]):
            return None
        for projection in paths:
            del matrices[projection]

        def fuse() -> None:
            weights = packer.pack(layers[:-1], wanted), packer.pack(layers[-1:], wanted)
            _mlp.fuse(self._modules[path], inputs, options, *weights, packer.precision)

        return Step(layers, fuse)

    def _experts(self, stack: Stack) -> None:
        packer = self._packer

        def bias(role: str) -> torch.Tensor:
            names = stack.biases[role]
            parts = [read_tensor(packer.checkpoint, names[index]) for index in sorted(names)]
            return parts[0] if -1 in names else torch.stack(parts)

        weights, biases = [], []
        for roles in stack.input_roles, ("down",):
            layers = [stack.layers[role] for role in roles]
            weights.append(packer.pack(layers, packer.format, roles[0] in stack.transposed))
            has_bias = stack.module.has_bias
            biases.append(torch.cat([bias(role) for role in roles], 1) if has_bias else None)
        experts = nn.Experts(
            *weights,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            precision=packer.precision,
            dtype=packer.dtype,
            **stack.options(),
        )
        self._model.set_submodule(stack.path, experts)
