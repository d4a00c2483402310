"""Stacks of experts: finding them among the stored layers, and running them on nibblas."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import Checkpoint
from . import _activations
from ._architecture import Architecture

_ROLES = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("down_proj", "w2"), "down"),
    "gate_up_proj": "gate_up",
}

# MLX says switch_mlp, and experts that are stored one each have an index.
_STORED = re.compile(
    rf"(?P<block>.*)\.(?:experts|switch_mlp)(?:\.(?P<index>\d+))?"
    rf"\.(?P<projection>{'|'.join(_ROLES)})(?:\.weight|(?P<bias>[._]bias))?"
)

# Conversions that only join or turn the stored matrices, which packing does itself.
_PLAIN_OPERATIONS = {"MergeModulelist", "Concatenate", "Transpose"}


def is_experts(module: torch.nn.Module | None) -> bool:
    """Whether the module has transformers' common interface for stacked experts."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))


@dataclass
class Stack:
    """What is stored for one module of experts, by role: gate, up, gate_up or down."""

    path: str
    module: Any
    layers: dict[str, str] = field(default_factory=dict)
    biases: dict[str, dict[int, str]] = field(default_factory=dict)  # by index, or -1 for all
    transposed: set[str] = field(default_factory=set)

    @property
    def input_roles(self) -> tuple[str, ...]:
        if not self.module.has_gate:
            return ("up",)
        return ("gate_up",) if "gate_up" in self.layers else ("gate", "up")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each role's [E, N, K], as the model wants it."""
        experts, hidden, inner = self.module.down_proj.shape
        if self.module.is_transposed:
            hidden, inner = inner, hidden
        rows = 2 * inner if "gate_up" in self.input_roles else inner
        inputs = dict.fromkeys(self.input_roles, (experts, rows, hidden))
        return inputs | {"down": (experts, hidden, inner)}

    def options(self) -> dict[str, Any]:
        """The options with which `nibblas.moe` computes what the module does."""
        module = self.module
        if module.has_gate:
            options = _activations.gated(module._apply_gate, module)
        else:
            options = _activations.ungated(module.act_fn)
        extras = [n for n in module.state_dict() if n.removesuffix("_bias") not in _ROLES]
        if options is None or extras or getattr(module, "has_post_expert_norm", False):
            unknown = "their activation" if options is None else "what they do besides multiplying"
            raise ValueError(
                f"cannot run {self.path!r}, a {type(module).__name__}: nibblas lacks {unknown}"
            )
        return options if "gate_up" in self.layers else options | {"interleaved": False}


def _locate(architecture: Architecture, stored: str) -> tuple[str, re.Match[str]] | None:
    match = _STORED.fullmatch(architecture.renamed(stored))
    path = match and architecture.module_path(f"{match['block']}.experts")
    return (path, match) if match and path and is_experts(architecture.modules[path]) else None


def _is_transposed(architecture: Architecture, stack: Stack, tensor: str, shape: Any) -> bool:
    """Whether a float tensor is [K, N], as transformers would read it."""
    target, converter = architecture.target(tensor)
    operations = {type(step).__name__ for step in converter.operations} if converter else set()
    if unknown := operations - _PLAIN_OPERATIONS:
        raise ValueError(f"cannot pack {tensor!r}: {architecture.name} needs {min(unknown)} for it")
    if target is None:
        return False
    turned = "Transpose" in operations and tuple(shape) != architecture.tensors[target].shape
    return bool(stack.module.is_transposed != turned)


def find_stacks(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Stack]:
    """Return the model's modules of experts, each with its stored layers and biases."""
    stacks = {
        path: Stack(path, module)
        for path, module in architecture.modules.items()
        if is_experts(module)
    }
    if not stacks:
        return stacks
    for name, layer in checkpoint.layers.items():
        if len(layer.shape) != 3:
            continue
        found = _locate(architecture, f"{name}.weight") or _locate(architecture, name)
        if found and not found[1]["index"]:
            stack, role = stacks[found[0]], _ROLES[found[1]["projection"]]
            if stack.layers.setdefault(role, name) != name:
                raise ValueError(f"{stack.layers[role]!r} and {name!r} are the same projection")
            first = layer.members[0] if layer.members else name
            tensor = f"{first}.weight" if f"{first}.weight" in checkpoint.tensors else first
            shape = checkpoint.tensors[tensor].shape if layer.convention == "float" else ()
            if _is_transposed(architecture, stack, tensor, shape) and layer.convention == "float":
                stack.transposed.add(role)
    for name in checkpoint.tensors:
        if name.endswith("bias") and (found := _locate(architecture, name)):
            stack, match = stacks[found[0]], found[1]
            if stack.module.has_bias:
                biases = stack.biases.setdefault(_ROLES[match["projection"]], {})
                biases[int(match["index"] or -1)] = name
    return stacks
