"""Has a 16-bit model compute in f32.

16-bit arithmetic would add a divergence of its own, and f32 weights would double the memory. So
each block is widened only while it runs, and of an embedding table, only the rows that are read.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Module, ModuleList
from torch.overrides import TorchFunctionMode

_NARROW = torch.bfloat16, torch.float16


def compute_in_f32(model: Any, device: torch.device) -> None:
    """The blocks wait on the CPU if the GPU is short of room."""
    size = sum(tensor.nbytes for tensor in _tensors(model))
    has_room = device.type != "cuda" or 1.5 * size < torch.cuda.mem_get_info(device)[0]
    home = device if has_room else torch.device("cpu")
    stored: dict[Tensor, Tensor] = {}

    def enter(block: Module, *_: Any) -> None:
        for tensor in block.parameters():
            tensor.data = _wide(tensor.data.to(device))

    def leave(block: Module, *_: Any) -> None:
        for tensor in block.parameters():
            tensor.data = stored[tensor]

    for block in _blocks(model):
        stored |= {tensor: tensor.data.to(home) for tensor in block.parameters()}
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)

    head = getattr(model.get_output_embeddings(), "weight", model.get_input_embeddings().weight)
    tables = [m for m in model.modules() if isinstance(m, Embedding) and m.weight is not head]
    for table in tables:
        table.forward = partial(_look_up, table.forward)  # type: ignore[method-assign]
    narrow = {table.weight for table in tables}
    for tensor in _tensors(model):
        if tensor not in stored:
            moved = tensor.data.to(device)
            tensor.data = moved if tensor in narrow else _wide(moved)


class _WideRows(TorchFunctionMode):
    """Widens the rows as they are read, since some tables go on to scale them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return _wide(result) if func is torch.nn.functional.embedding else result


def _look_up(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with _WideRows():
        return forward(*args, **kwargs)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


def _tensors(model: Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _blocks(module: Module) -> Iterator[Module]:
    for child in module.children():
        if isinstance(module, ModuleList) and not isinstance(child, ModuleList):
            yield child
        else:
            yield from _blocks(child)
