"""Finds a model's stacks of experts among the stored layers."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import Checkpoint, Layer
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


_WEIGHTS = re.compile(r"(gate_up|gate|up|down)_proj(_bias)?")


def takes_every_token(module: torch.nn.Module) -> bool:
    """Whether experts take [E * T, H], where a token is zeros for each that it did not choose."""
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module has transformers' common interface for stacked experts.

    Llama 4's are given the attributes that describe all others.
    """
    if takes_every_token(module) and not hasattr(module, "has_gate"):
        vars(module).update(has_gate=True, has_bias=False, is_transposed=True, is_concatenated=True)
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))


def weights_of(module: torch.nn.Module) -> list[str]:
    """The names of the matrices and biases in a module of experts."""
    return list(filter(_WEIGHTS.fullmatch, module.state_dict(keep_vars=True)))


def roles_of(module: torch.nn.Module) -> list[str]:
    """Those of the module's matrices, in the order of their use."""
    return [
        role for role in ("gate_up", "gate", "up", "down") if f"{role}_proj" in module._parameters
    ]


@dataclass
class Stack:
    """What is stored for one module of experts, by role: gate, up, gate_up or down."""

    path: str
    module: Any
    layers: dict[str, str] = field(default_factory=dict)
    biases: dict[str, dict[int, str]] = field(default_factory=dict)  # by index, or -1 for all
    transposed: set[str] = field(default_factory=set)
    is_converted: bool = False  # transformers makes it of float tensors in a way of its own

    @property
    def input_roles(self) -> tuple[str, ...]:
        if not self.module.has_gate:
            return ("up",)
        return ("gate_up",) if "gate_up" in self.layers else ("gate", "up")

    def shape(self, role: str) -> tuple[int, ...]:
        """A role's [E, N, K], as the model wants it."""
        experts, hidden, inner = self.module.down_proj.shape
        if self.module.is_transposed:
            hidden, inner = inner, hidden
        if role == "down":
            return experts, hidden, inner
        return experts, 2 * inner if role == "gate_up" else inner, hidden


def _locate(architecture: Architecture, stored: str) -> tuple[str, re.Match[str]] | None:
    match = _STORED.fullmatch(architecture.renamed(stored))
    path = match and architecture.module_path(f"{match['block']}.experts")
    return (path, match) if match and path and is_experts(architecture.modules[path]) else None


def _add_layer(
    architecture: Architecture, checkpoint: Checkpoint, stacks: dict[str, Stack], layer: Layer
) -> None:
    """Give a stored stack to the module that it belongs to, if there is one."""
    first = layer.members[0] if layer.members else layer.name
    is_float = layer.convention == "float"
    tensor = checkpoint.layers[first].tensors[0] if is_float else f"{first}.weight"
    target, converter = architecture.target(tensor)
    found = _locate(architecture, f"{layer.name}.weight") or _locate(architecture, layer.name)
    path, _, leaf = (target or "").rpartition(".")
    if found and not found[1]["index"]:
        stack, role = stacks[found[0]], _ROLES[found[1]["projection"]]
    elif path in stacks and leaf in _ROLES:
        is_joined = converter is not None and len(converter.source_patterns) > 1
        stack, role = stacks[path], _ROLES.get(layer.name.split(".")[-1] if is_joined else leaf, "")
    else:
        return

    operations = {type(step).__name__ for step in converter.operations} if converter else set()
    if not role or operations - _PLAIN_OPERATIONS:
        if not is_float:
            raise ValueError(
                f"cannot run {layer.name!r} packed: {architecture.name} rearranges it while "
                "loading. Expand it first, with `nibblas convert --to bf16`"
            )
        stack.is_converted = True
        return
    if stack.layers.setdefault(role, layer.name) != layer.name:
        raise ValueError(f"{stack.layers[role]!r} and {layer.name!r} are the same projection")
    if not is_float:
        return

    transposed = False
    if target is not None:  # as transformers would read it
        shape = checkpoint.tensors[tensor].shape
        turned = "Transpose" in operations and shape != architecture.tensors[target].shape
        transposed = stack.module.is_transposed != turned
    # It looks at one tensor, which may be square. The layer's axes follow from its sibling too.
    is_known = layer.axes != "unknown" and not layer.members
    if is_known and transposed != (layer.axes == "transposed") and layer.shape == stack.shape(role):
        transposed = not transposed
    if transposed:
        stack.transposed.add(role)


def find_stacks(architecture: Architecture, checkpoint: Checkpoint) -> dict[str, Stack]:
    """Return the model's modules of experts, each with its stored layers and biases."""
    stacks = {
        path: Stack(path, module)
        for path, module in architecture.modules.items()
        if is_experts(module)
    }
    if not stacks:
        return stacks
    for layer in checkpoint.layers.values():
        if len(layer.shape) == 3:
            _add_layer(architecture, checkpoint, stacks, layer)
    for name in checkpoint.tensors:
        if name.endswith("bias") and (found := _locate(architecture, name)):
            stack, match = stacks[found[0]], found[1]
            if stack.module.has_bias:
                biases = stack.biases.setdefault(_ROLES[match["projection"]], {})
                biases[int(match["index"] or -1)] = name
    return stacks
