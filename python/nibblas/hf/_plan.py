"""Matches a checkpoint with a model, so that every weight is found and every tensor is placed."""

import math
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from .. import Checkpoint
from .._arrays import FLOATS
from .._tensors import from_numpy
from ._architecture import Architecture
from ._config import NibblasConfig
from ._patterns import some
from ._stacks import Stack, find_stacks, weights_of

# A quantized matrix that belongs to no linear layer, such as a router's, is expanded up to this.
_MOST_EXPANDED_ELEMENTS = 1 << 23

_SCANNED_AT_ONCE = 1 << 22  # elements

# The conventions that store GPT-2's Conv1D as they would a linear layer.
_CONV1D_CONVENTIONS = ("gptq", "awq")

# Modules that hold most of a model, so that `format=` would mean little without them.
_ROUTED_EXPERTS = re.compile(r"(?<!Shared)Experts$|ExpertGLU$")


def require_finite(name: str, values: torch.Tensor) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(f"{name!r} holds NaN or infinity: the model is damaged")


class Plan:
    """Where everything in a checkpoint goes.

    Attributes:
        matrices: From the path of a linear layer or an embedding to its stored layer.
        stacks: From the path of a module of experts to its stored layers.
        scaled: From the path of an activation to the stored scales that divide its output.
    """

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        config: NibblasConfig,
        ignores_sizes: bool,
    ) -> None:
        """With `ignores_sizes`, transformers draws anew each float tensor of the wrong shape."""
        self._architecture, self.checkpoint = architecture, checkpoint
        self._unplaced = dict.fromkeys(checkpoint.tensors)
        self._unfilled = set(architecture.tensors)
        self._ignores_sizes = ignores_sizes
        self._expanded: dict[str, str] = {}  # from a parameter that is not packed to its layer
        self._plain: list[str] = []  # the stored tensors that transformers loads itself
        self._mismatched: set[tuple[str, torch.Size, torch.Size]] = set()
        self.matrices: dict[str, str] = {}
        self.stacks: dict[str, Stack] = {}
        self.scaled: dict[str, str] = {}

        if checkpoint.altered:
            raise ValueError(checkpoint.altered)
        self._experts = find_stacks(architecture, checkpoint)
        for stack in self._experts.values():
            if stack.layers and not stack.is_converted:
                self._place_stack(stack)
        for name, layer in checkpoint.layers.items():
            if len(layer.shape) == 2 and all(t in self._unplaced for t in layer.tensors):
                self._place_matrix(name)
        for name in list(self._unplaced):
            self._place_tensor(name, config.format is not None)
        for name in list(self._unplaced):
            self._place_scales(name)
        self._share_tied()
        self._require_all_matched(config.unused)
        if config.format or config.head_format or any(config.formats.values()):
            for name in checkpoint.tensors:  # but a buffer may be a mask, or an open limit
                if name not in self._unplaced and not architecture.is_buffer(name):
                    self._require_finite(name)

    def read(self, name: str) -> torch.Tensor:
        """Return a copy of a stored tensor, since a tensor cannot be read-only as the file is."""
        tensor = from_numpy(np.array(self.checkpoint.tensors[name]))
        self.checkpoint.release(name)
        return tensor

    def read_plain(self) -> dict[str, torch.Tensor]:
        """Return what transformers is to load itself."""
        expanded = {k: from_numpy(self.checkpoint.expand(n)) for k, n in self._expanded.items()}
        return {name: self.read(name) for name in self._plain} | expanded

    def correct(self, report: Any) -> None:
        """Tell transformers what will be packed, so that it draws no random values for that."""
        pending = {f"{path}.weight" for path in self.matrices}
        for path, stack in self.stacks.items():
            pending |= {f"{path}.{name}" for name in weights_of(stack.module)}
        ties = self._architecture.model.all_tied_weights_keys
        # Given both of a tied pair, it would compare their values.
        report.missing_keys -= {key for key in pending if ties.get(key) not in pending}
        report.missing_keys -= {key for key, *_ in self._mismatched}
        report.mismatched_keys |= self._mismatched
        report.unexpected_keys |= {*filter(self._architecture.is_for_another_class, self._unplaced)}

    def _require_finite(self, name: str) -> None:
        """Quantizing would turn NaN and infinity into numbers, or spread them over a block."""
        values = self.checkpoint.tensors[name].reshape(-1)
        for start in range(0, values.size if values.dtype in FLOATS else 0, _SCANNED_AT_ONCE):
            piece = np.require(values[start : start + _SCANNED_AT_ONCE], requirements="A")
            require_finite(name, from_numpy(piece))
            self.checkpoint.release(name)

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
        layer = self.checkpoint.layers[name]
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
            self._match(self.checkpoint.layers[name].tensors, ())
            if not stack.module.has_bias:
                continue
            biases = stack.biases.get(role, {})
            if sorted(biases) not in ([-1], list(range(shape[0]))):
                raise ValueError(f"the checkpoint lacks the bias of {name!r}, or a part of it")
            for bias in biases.values():
                wanted = shape[:2] if -1 in biases else shape[1:2]
                self._require_shape(bias, self.checkpoint.tensors[bias].shape, wanted)
            self._match(biases.values(), ())
        self._match((), (f"{stack.path}.{name}" for name in weights_of(stack.module)))
        self.stacks[stack.path] = stack

    def _place_matrix(self, name: str) -> None:
        layer = self.checkpoint.layers[name]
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
        shape, wanted = self._shape(name, is_conv1d), wanted[::-1] if is_conv1d else wanted
        if is_float and self._ignores_sizes and shape != wanted:
            return
        self._require_shape(name, shape, wanted)
        self._match(layer.tensors, [key])
        if is_packable:
            self.matrices[path] = name
        else:
            self._expanded[key] = name

    def _place_tensor(self, name: str, quantizes: bool) -> None:
        key, converter = self._architecture.target(name)
        if key is None:
            return
        stored, wanted = self.checkpoint.tensors[name], self._architecture.tensors[key]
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
            if self._ignores_sizes and stored.shape != wanted.shape:
                # Beside a quantizer, some versions of transformers would load it all the same.
                self._mismatched.add((key, torch.Size(stored.shape), wanted.shape))
                self._match([name], [key])
                return
            self._require_shape(name, stored.shape, wanted.shape)
        first, *others = converter.target_patterns if converter else [key]
        keys = [key, *(key.replace(first, other) for other in others)]
        self._match([name], keys)
        self._plain.append(name)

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
        scales = self.checkpoint.tensors[name]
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
        for target, source in ties.items():
            names = [self.matrices.get(key.removesuffix(".weight"), "") for key in (target, source)]
            if all(names) and names[0] != names[1] and self._are_equal(*names):
                self.matrices[target.removesuffix(".weight")] = names[1]

    def _are_equal(self, *names: str) -> bool:
        checkpoint = self.checkpoint
        first, second = (
            [checkpoint.tensors[t] for t in checkpoint.layers[n].tensors] for n in names
        )
        are_equal = [a.dtype for a in first] == [b.dtype for b in second] and all(
            torch.equal(*(from_numpy(x.reshape(-1).view(np.uint8)) for x in pair))
            for pair in zip(first, second, strict=True)
        )
        for name in names:
            checkpoint.release(name)
        return are_equal

    def _is_zero_bias(self, name: str) -> bool:
        """GPTQ's tools write one for a layer that has none."""
        return name.endswith(".bias") and not self.checkpoint.tensors[name].any()

    def _require_all_matched(self, unused: Sequence[str]) -> None:
        model = self._architecture.name
        layers = self.checkpoint.layers.values() if self._unplaced else ()
        # Activations and the KV cache stay float, and so need no scales.
        scales = {name for layer in layers if not layer.members for name in layer.extras}
        scales -= {layer.bias for layer in layers}
        spare = [
            name
            for name in self._unplaced
            if name not in scales
            and not self._architecture.is_harmless(name)
            and not self._architecture.is_for_another_class(name)
            and not any(fnmatchcase(name, pattern) for pattern in unused)
            and not self._is_zero_bias(name)
        ]
        missing = [
            key
            for key in self._unfilled
            if not self._architecture.is_computed(key) and not self._architecture.is_new_head(key)
        ]
        problems = []
        if missing:
            problems.append(f"the checkpoint lacks {some(missing)}, which {model} needs")
        if spare:
            problems.append(
                f"{model} has no place for {some(spare)} (unused= lists tensors to leave out)"
            )
        if problems:
            raise ValueError("; ".join(problems))
