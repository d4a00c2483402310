"""Puts nibblas' modules into a loaded model, in the places that the plan names."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .. import Weight, nn
from . import _llama4, _mlp
from ._experts import Stack, is_experts, weights_of
from ._plan import Plan
from ._scaled import ScaledActivation
from ._stand_in import StandIn
from ._stepwise import StepwiseExperts
from ._stored import Packer, StoredMatrix, read_tensor

# By model_type, the layers that a model writes to as it runs.
_WRITTEN = {"rwkv": ("attention.output", "feed_forward.value")}


class Step(NamedTuple):
    layers: list[str]  # the stored layers that it reads
    run: Callable[[], None]
    formats: Collection[str | None] = ()  # in which its layers will run
    is_head: bool = False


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

    def __init__(
        self, model: PreTrainedModel, plan: Plan, packer: Packer, adapted: Collection[str]
    ) -> None:
        """`adapted` has the paths of the modules whose weights an adapter will overwrite."""
        self._model, self._plan, self._packer = model, plan, packer
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._head = model.get_output_embeddings()
        endings = _WRITTEN.get(model.config.model_type, ())
        written = {*adapted, *(path for path in self._modules if path.endswith(endings))}
        layers = {plan.matrices[path] for path in written if path in plan.matrices}
        self._written = written | {path for path, name in plan.matrices.items() if name in layers}

    def steps(self, fuse: bool) -> Iterator[Step]:
        plan, matrices = self._plan, dict(self._plan.matrices)
        for path, module in self._modules.items():
            if path in plan.stacks:
                layers = list(plan.stacks[path].layers.values())
                formats = [self._packer.format_of(name, self._packer.format) for name in layers]
                yield Step(layers, partial(self._experts, plan.stacks[path]), formats)
            elif path in matrices and path in self._written:
                yield Step([], partial(self._expand, path))
            elif path in matrices and isinstance(module, torch.nn.Embedding):
                yield Step([], partial(self._stand_in, path, None))
            elif path in matrices:
                format = self._format(path, matrices[path])
                run = partial(self._linear if format else self._expand, path)
                yield Step([matrices[path]], run, [format], module is self._head)
            elif path in plan.converted:
                if format := self._format(path, plan.converted[path]):
                    yield from self._converted(path, format)
            elif path in plan.scaled:
                yield Step([], partial(self._scale, path))
            elif fuse and (step := self._fused_mlp(path, matrices)):
                yield step

    def _format(self, path: str, layer: str) -> str | None:
        """The format in which a module will run, or None if it is left to PyTorch."""
        stored = self._packer.checkpoint.layers[layer]
        if stored.convention == "float" and stored.role == "router":
            return None  # it is small, and rounding its input or weight would choose other experts
        return self._packer.format_of(layer, self._wanted_format(path))

    def _wanted_format(self, path: str) -> str | None:
        """Layers outside the base model are heads: for the vocabulary, or for a task."""
        model, prefix = self._model, f"{self._model.base_model_prefix}."
        if self._modules[path] is self._head:
            return self._packer.head_format
        is_task_head = model.base_model is not model and not path.startswith(prefix)
        return None if is_task_head else self._packer.format

    def _is_read_by_parent(self, path: str) -> bool:
        parent, _, leaf = path.rpartition(".")
        owner: type = type(self._modules[parent])
        return leaf in _names_beside_weight(owner)

    def _stand_in(self, path: str, product: nn.Linear | None) -> None:
        module, packer = self._modules[path], self._packer
        values = StoredMatrix(packer.checkpoint, self._plan.matrices[path])
        shape, dtype = module.weight.shape, module.weight.dtype
        module.weight = StandIn(shape, dtype, packer.device, values, product)

    def _expand(self, path: str) -> None:
        module, packer = self._modules[path], self._packer
        values = StoredMatrix(packer.checkpoint, name := self._plan.matrices[path]).whole()
        if isinstance(module, Conv1D) and packer.checkpoint.layers[name].convention != "float":
            values = values.T.contiguous()
        module.weight = torch.nn.Parameter(values.to(packer.device, module.weight.dtype), False)

    def _scale(self, path: str) -> None:
        scales = read_tensor(self._packer.checkpoint, self._plan.scaled[path])
        scaled = ScaledActivation(self._modules[path], scales.to(self._packer.dtype))
        self._model.set_submodule(path, scaled)

    def _linear(self, path: str) -> None:
        module, name, packer = self._modules[path], self._plan.matrices[path], self._packer
        wanted, transposed = self._wanted_format(path), isinstance(module, Conv1D)
        weight, dtype = packer.pack([name], wanted, transposed), module.weight.dtype
        if transposed or (type(module) is torch.nn.Linear and not self._is_read_by_parent(path)):
            packed = nn.Linear(weight, module.bias, packer.precision, dtype=dtype)
            self._model.set_submodule(path, packed)
        else:  # other code multiplies by this weight in its own way
            self._stand_in(path, nn.Linear(weight, None, packer.precision, dtype=dtype))

    def _converted(self, path: str, format: str) -> Iterator[Step]:
        """Pack floats that transformers has rearranged, and so holds in memory."""
        module, packer = _llama4.with_interface(self._modules[path]), self._packer
        pack = partial(packer.pack_loaded, name=self._plan.converted[path], format=format)

        def linear() -> None:
            dtype = module.weight.dtype
            packed = nn.Linear(pack(module.weight), module.bias, packer.precision, dtype=dtype)
            self._model.set_submodule(path, packed)
            del module.weight

        def experts() -> None:
            weights, biases = {}, {}
            for role in "gate_up" if module.has_gate else "up", "down":
                values = getattr(module, f"{role}_proj")
                weights[role] = pack(values.mT if module.is_transposed else values)
                biases[role] = getattr(module, f"{role}_proj_bias") if module.has_bias else None
            self._set_experts(Stack(path, module), weights, biases)

        if is_experts(module):
            yield Step([], experts, [format])
        elif not self._is_read_by_parent(path) and path not in self._written:
            yield Step([], linear, [format], module is self._head)

    def _fused_mlp(self, path: str, matrices: dict[str, str]) -> Step | None:
        """Take a gated MLP's projections out of `matrices`, if they can be packed together."""
        packer = self._packer
        if f"{path}.down_proj" not in matrices or not (
            found := _mlp.recognize(self._modules[path])
        ):
            return None
        inputs, options = found
        paths = [f"{path}.{name}" for name in (*inputs, "down_proj")]
        is_scaled = any(name.rpartition(".")[0] == path for name in self._plan.scaled)
        if is_scaled or self._is_read_by_parent(path) or set(paths) - set(matrices):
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

        return Step(layers, fuse, formats)

    def _experts(self, stack: Stack) -> None:
        packer = self._packer

        def bias(role: str) -> torch.Tensor:
            names = stack.biases[role]
            parts = [read_tensor(packer.checkpoint, names[index]) for index in sorted(names)]
            return parts[0] if -1 in names else torch.stack(parts)

        inputs = stack.input_roles
        is_joined = stack.options() and packer.can_join([stack.layers[role] for role in inputs])
        weights, biases = {}, {}
        for roles in [*([inputs] if is_joined else [(role,) for role in inputs]), ("down",)]:
            layers, name = [stack.layers[role] for role in roles], "_".join(roles)
            weights[name] = packer.pack(layers, packer.format, roles[0] in stack.transposed)
            has_bias = stack.module.has_bias
            biases[name] = torch.cat([bias(role) for role in roles], 1) if has_bias else None
        self._set_experts(stack, weights, biases)

    def _set_experts(
        self, stack: Stack, weights: dict[str, Weight], biases: dict[str, torch.Tensor | None]
    ) -> None:
        original, packer = _llama4.with_interface(self._modules[stack.path]), self._packer
        experts: torch.nn.Module
        if len(weights) == 2 and (options := stack.options()):
            (gate_up, down), (gate_up_bias, down_bias) = weights.values(), biases.values()
            experts = nn.Experts(
                gate_up,
                down,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                precision=packer.precision,
                dtype=packer.dtype,
                **options,
            )
        else:
            experts = StepwiseExperts(original, weights, biases, packer.precision, packer.dtype)
        for name in weights_of(original):
            delattr(original, name)
        if _llama4.is_experts(original):
            experts = _llama4.EveryToken(experts, original.num_experts)
        self._model.set_submodule(stack.path, experts)
