"""Matches a checkpoint with a model, so that every weight is found and every tensor is placed."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from .. import Checkpoint
from .._arrays import FLOATS
from ._architecture import Architecture
from ._experts import Stack, find_stacks, weights_of

# A quantized matrix that belongs to no linear layer, such as a router's, is expanded up to this.
_MOST_EXPANDED_ELEMENTS = 1 << 23

# The conventions that store GPT-2's Conv1D as they would a linear layer.
_CONV1D_CONVENTIONS = ("gptq", "awq")

# Modules that hold most of a model, so that `format=` would mean little without them.
_ROUTED_EXPERTS = re.compile(r"(?<!Shared)Experts$|ExpertGLU$")


def some(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, sorted(names)[:3]))
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more"


class Plan:
    """Where everything in a checkpoint goes.

    Attributes:
        matrices: From the path of a linear layer or an embedding to its stored layer.
        stacks: From the path of a module of experts to its stored layers.
        expanded: From a parameter of any other module to its stored, quantized layer.
        plain: The stored tensors that transformers loads itself.
        misread: Those of them whose last two axes it would take the wrong way round.
        converted: From the path of a linear layer or of experts that it makes of those to a
            stored layer.
        scaled: From the path of an activation to the stored scales that divide its output.
        used: Every stored tensor that goes into the model.
    """

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        quantizes: bool,
        packs_f32: bool,
        unused: Sequence[str],
    ) -> None:
        self._architecture, self._checkpoint = architecture, checkpoint
        self._unplaced = dict.fromkeys(checkpoint.tensors)
        self._unfilled = set(architecture.tensors)
        self.matrices: dict[str, str] = {}
        self.stacks: dict[str, Stack] = {}
        self.expanded: dict[str, str] = {}
        self.plain: list[str] = []
        self.misread: set[str] = set()
        self.converted: dict[str, str] = {}
        self.scaled: dict[str, str] = {}

        if checkpoint.altered:
            raise ValueError(checkpoint.altered)
        self._experts = find_stacks(architecture, checkpoint)
        for stack in self._experts.values():
            formats = {checkpoint.layers[name].format for name in stack.layers.values()}
            if formats and not stack.is_converted and (packs_f32 or formats != {"f32"}):
                self._place_stack(stack)
            else:
                self.misread |= stack.misread
        for name, layer in checkpoint.layers.items():
            if len(layer.shape) == 2 and all(t in self._unplaced for t in layer.tensors):
                self._place_matrix(name)
        for name in list(self._unplaced):
            self._place_tensor(name, quantizes)
        for name in list(self._unplaced):
            self._place_scales(name)
        self._share_tied()
        self._require_all_matched(unused)
        self.used = [name for name in checkpoint.tensors if name not in self._unplaced]

    def _match(self, stored: Iterable[str], parameters: Iterable[str]) -> None:
        for name in stored:
            self._unplaced.pop(name, None)
        self._unfilled.difference_update(parameters)

    def _require_shape(self, stored: str, shape: Sequence[int], wanted: Sequence[int]) -> None:
        if tuple(shape) != tuple(wanted):
            raise ValueError(
                f"{stored!r} has shape {tuple(shape)}, but by config.json "
                f"{self._architecture.name} needs {tuple(wanted)}"
            )

    def _shape(self, name: str, transposed: bool) -> tuple[int, ...]:
        """A layer's [N, K] or [E, N, K]. It is the model that knows a float layer's axes."""
        layer = self._checkpoint.layers[name]
        *experts, rows, columns = layer.shape
        if layer.convention == "float" and transposed != (layer.axes == "transposed"):
            rows, columns = columns, rows
        return (*experts, rows, columns)

    def _place_stack(self, stack: Stack) -> None:
        for role in (*stack.input_roles, "down"):
            if role not in stack.layers:
                raise ValueError(f"the checkpoint lacks the {role} projection of {stack.path!r}")
            name, shape = stack.layers[role], stack.shape(role)
            self._require_shape(name, self._shape(name, role in stack.transposed), shape)
            self._match(self._checkpoint.layers[name].tensors, ())
            if not stack.module.has_bias:
                continue
            biases = stack.biases.get(role, {})
            if sorted(biases) not in ([-1], list(range(shape[0]))):
                raise ValueError(f"the checkpoint lacks the bias of {name!r}, or a part of it")
            for bias in biases.values():
                wanted = shape[:2] if -1 in biases else shape[1:2]
                self._require_shape(bias, self._checkpoint.tensors[bias].shape, wanted)
            self._match(biases.values(), ())
        self._match((), (f"{stack.path}.{name}" for name in weights_of(stack.module)))
        self.stacks[stack.path] = stack

    def _place_matrix(self, name: str) -> None:
        layer = self._checkpoint.layers[name]
        is_float = layer.convention == "float"
        key, converter = self._architecture.target(
            layer.tensors[0] if is_float else f"{name}.weight"
        )
        if key is None or (is_float and converter):
            return
        path, _, leaf = key.rpartition(".")
        module, wanted = self._architecture.modules[path], self._architecture.tensors[key].shape
        is_conv1d = isinstance(module, Conv1D)
        is_packable = leaf == "weight" and (
            is_conv1d or isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        )
        if is_float and not is_packable:
            return
        if not is_float and (
            converter
            or (is_conv1d and not layer.convention.startswith(_CONV1D_CONVENTIONS))
            or (not is_packable and math.prod(wanted) > _MOST_EXPANDED_ELEMENTS)
        ):
            raise ValueError(
                f"cannot run {name!r} packed: {self._architecture.name} keeps it in a "
                f"{type(module).__name__} that cannot take a {layer.convention} matrix as it is. "
                "Expand the checkpoint first, with `nibblas convert --to bf16`"
            )
        if key not in self._unfilled:
            raise ValueError(f"the checkpoint holds {key!r} twice, once as {name!r}")
        self._require_shape(
            name, self._shape(name, is_conv1d), wanted[::-1] if is_conv1d else wanted
        )
        self._match(layer.tensors, [key])
        if is_packable:
            self.matrices[path] = name
        else:
            self.expanded[key] = name

    def _place_tensor(self, name: str, quantizes: bool) -> None:
        key, converter = self._architecture.target(name)
        if key is None:
            return
        stored, wanted = self._checkpoint.tensors[name], self._architecture.tensors[key]
        owner = key.rpartition(".")[0]
        module = type(self._architecture.modules[owner]).__name__
        if wanted.is_floating_point() and stored.dtype not in (*FLOATS, "float64"):
            raise ValueError(f"cannot run {name!r}: it is {stored.dtype}, and in a {module}")
        if quantizes and _ROUTED_EXPERTS.search(module) and owner not in self._experts:
            raise ValueError(
                f"cannot quantize {name!r}: nibblas does not know a {module}. Without format=, "
                "the model loads with its experts in floats"
            )
        if converter is None:
            if key not in self._unfilled:
                raise ValueError(f"the checkpoint holds {key!r} twice, once as {name!r}")
            shape = stored.mT.shape if name in self.misread else stored.shape
            self._require_shape(name, shape, wanted.shape)
        first, *others = converter.target_patterns if converter else [key]
        keys = [key, *(key.replace(first, other) for other in others)]
        self._match([name], keys)
        self.plain.append(name)
        if (layer := name.removesuffix(".weight")) in self._checkpoint.layers:
            for path in (key.rpartition(".")[0] for key in keys):
                is_linear = type(self._architecture.modules.get(path)) is torch.nn.Linear
                if is_linear or (path in self._experts and path not in self.stacks):
                    self.converted[path] = layer

    def _place_scales(self, name: str) -> None:
        """AWQ stores them under an activation, a module with nothing of its own."""
        architecture = self._architecture
        stem, _, leaf = architecture.renamed(name).rpartition(".")
        if leaf != "scales" or not (path := architecture.module_path(stem)):
            return
        activation, parent = architecture.modules[path], path.rpartition(".")[0]
        widths = [
            width
            for sibling in architecture.modules[parent].children()
            if isinstance(sibling, torch.nn.Linear | Conv1D)
            for width in sibling.weight.shape
        ]
        if activation.state_dict() or not widths:
            return
        scales = self._checkpoint.tensors[name]
        width = scales.size if scales.size in widths else max(widths)
        self._require_shape(name, scales.shape, [width])
        if scales.dtype not in FLOATS or not (np.isfinite(scales) & (scales != 0)).all():
            raise ValueError(f"{name!r} divides an activation, so must be finite floats, and not 0")
        self._match([name], ())
        self.scaled[path] = name

    def _share_tied(self) -> None:
        """Give tied weights that the checkpoint leaves out the layer of one that it holds."""
        ties = self._architecture.model.all_tied_weights_keys
        for wanting, having in [*((b, a) for a, b in ties.items()), *ties.items()]:
            if wanting in self._unfilled and having not in self._unfilled:
                self._unfilled.remove(wanting)
                if layer := self.matrices.get(having.removesuffix(".weight")):
                    self.matrices[wanting.removesuffix(".weight")] = layer

    def _is_zero_bias(self, name: str) -> bool:
        """GPTQ's tools write one for a layer that has none."""
        return name.endswith(".bias") and not self._checkpoint.tensors[name].any()

    def _require_all_matched(self, unused: Sequence[str]) -> None:
        model = self._architecture.name
        layers = self._checkpoint.layers.values() if self._unplaced else ()
        # Activations and the KV cache stay float, and so need no scales.
        scales = {name for layer in layers if not layer.members for name in layer.extras}
        scales -= {layer.bias for layer in layers}
        spare = [
            name
            for name in self._unplaced
            if name not in scales
            and not self._architecture.is_harmless(name)
            and not any(fnmatchcase(name, pattern) for pattern in unused)
            and not self._is_zero_bias(name)
        ]
        missing = [key for key in self._unfilled if not self._architecture.is_computed(key)]
        problems = []
        if missing:
            problems.append(f"the checkpoint lacks {some(missing)}, which {model} needs")
        if spare:
            problems.append(
                f"{model} has no place for {some(spare)} (unused= lists tensors to leave out)"
            )
        if problems:
            raise ValueError("; ".join(problems))
