"""A model across devices. Unlike in accelerate, what lies on the CPU runs there."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.integrations.accelerate import _get_device_map

from .._devices import device_name
from ._experts import Experts
from ._patterns import matches
from ._stacks import is_experts

DeviceMap = dict[str, torch.device]


def _as_device(given: Any) -> torch.device:
    if given == "disk":
        raise ValueError(
            "the device_map has modules on 'disk', but packed weights must be in memory: allow "
            "more with max_memory=, or choose a smaller format"
        )
    return torch.device(device_name(f"cuda:{given}" if isinstance(given, int) else given))


def main_device(device_map: dict[str, Any]) -> torch.device:
    devices = [_as_device(device) for device in device_map.values()]
    return next((device for device in devices if device.type != "cpu"), devices[0])


def device_of(path: str, device_map: DeviceMap) -> torch.device:
    while path and path not in device_map:
        path = path.rpartition(".")[0]
    return device_map.get(path) or main_device(device_map)


def resolve(model: torch.nn.Module, device_map: dict[str, Any]) -> DeviceMap:
    """Return the map with devices for values, and each pattern replaced by what it matches."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = modules.keys() | model.state_dict().keys()
    resolved: DeviceMap = {}
    for key, device in device_map.items():
        paths = [key] if key in names else [path for path in modules if matches(key, path)]
        if not paths:
            raise ValueError(f"the device_map has {key!r}, which matches no module of the model")
        resolved |= dict.fromkeys(paths, _as_device(device))
    return resolved


def infer(
    model: torch.nn.Module, mode: str, max_memory: Any, quantizer: Any, sizes: dict[str, float]
) -> dict[str, Any]:
    """Share the model out as transformers does, but send experts to the CPU before anything else.

    `sizes` has the bytes for an element of each module, and is what `quantizer` answers from.
    """
    experts = [path for path, module in model.named_modules() if is_experts(module)]
    on_cpu: dict[str, Any] = {}
    while True:
        found: dict[str, Any] = _get_device_map(model, mode, dict(max_memory), quantizer)
        has_gpu = any(isinstance(device, int) for device in max_memory)
        if not (experts and has_gpu and {"cpu", "disk"} & {*found.values()}):
            return found | on_cpu
        on_cpu[path := experts.pop()], sizes[path] = "cpu", 0


class _Crossing:
    """Hooks that take a module's inputs to its device, and its outputs back."""

    def __init__(self, device: torch.device) -> None:
        self._device = self._origin = device

    def enter(self, _: object, arguments: Any, options: Any) -> Any:
        tensors = filter(torch.is_tensor, tree_leaves((arguments, options)))
        self._origin = next((tensor.device for tensor in tensors), self._device)
        return tree_map_only(torch.Tensor, lambda x: x.to(self._device), (arguments, options))

    def leave(self, _: object, arguments: Any, output: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.to(self._origin), output)


def connect(model: Any, device_map: DeviceMap | None) -> None:
    """Move what is not packed to its device, and have activations follow."""
    if not device_map or len({*device_map.values()}) == 1:
        return

    def visit(module: torch.nn.Module, path: str, caller: torch.device | None) -> None:
        device = device_of(path, device_map)
        module._apply(lambda tensor: tensor.to(device), recurse=False)  # type: ignore[no-untyped-call]
        if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
            device = caller or device  # its parent calls its members
        elif device != caller and not isinstance(module, Experts):  # which fetch their own inputs
            crossing = _Crossing(device)
            module.register_forward_pre_hook(crossing.enter, with_kwargs=True)
            module.register_forward_hook(crossing.leave)
        for name, child in module.named_children():
            # A base model may be called by itself, or be passed over, as generate does.
            is_model = hasattr(child, "base_model_prefix")
            visit(child, f"{path}.{name}".lstrip("."), None if is_model else device)

    visit(model, "", None)
    # transformers takes the first for the model's own, and looks for "cpu" among the rest.
    entries = {"": main_device(device_map)} | device_map
    model.hf_device_map = {
        path: "cpu" if at.type == "cpu" else at.index for path, at in entries.items()
    }
