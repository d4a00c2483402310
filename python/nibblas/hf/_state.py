"""A model's state_dict. transformers and PEFT expect its keys to be the parameters' names."""

from typing import Any

import torch
from torch import Tensor

from .. import nn, pack
from ..nn import _state
from ..nn._module import PackedModule


def _rebuild(arrays: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    return nn.PackedTensor(pack(_state.take_parts("weight", arrays)), dtype)


# It checks the arrays, so `torch.load` may call it on a file that nobody vouches for.
torch.serialization.add_safe_globals([_rebuild])


class _Entry(nn.PackedTensor):
    """It is saved as plain tensors, and without the layers that it is fused with."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_matrix:
            return super().__reduce_ex__(protocol)
        return _rebuild, (_state.entries("weight", self._contents), self.dtype)


def _mark_entries(model: object, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for key, value in state.items():
        is_own = key.startswith(prefix) and not isinstance(value, torch.nn.Parameter)
        if is_own and isinstance(value, nn.PackedTensor):
            value.__class__ = _Entry


def keep_names(model: torch.nn.Module) -> None:
    """Have each packed weight be one entry, where nibblas's modules would list its arrays."""
    for module in model.modules():
        if isinstance(module, PackedModule):
            module._lists_arrays = False
    if _mark_entries not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_mark_entries)  # type: ignore[no-untyped-call]
