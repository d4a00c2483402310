"""Packed weights as tensors, which is the only way that an operator can take them.

A handle has its weight's shape and strides of zero, so it stores one number: a random token. The
storage owns the weight, so whatever holds the tensor, be it a graph or a pending backward pass,
keeps the weight alive. Since the token is data, a compiled graph serves every weight of a shape.

The compiler makes no CUDA graph around an operator that takes a CPU tensor. So the handle of a
weight on a GPU is there too, and since the host cannot read it, its address is the token.
"""

import ctypes
import secrets
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._devices import CPU
from .._quantized import Quantized
from .._weight import Weight


class _Token(ctypes.c_int64):
    weight: Weight | Quantized


_NO_ADDRESS = 1 << 62
_tokens: WeakValueDictionary[int, _Token] = WeakValueDictionary()


def handle(weight: Weight | Quantized) -> Tensor:
    """Return the tensor that stands for a packed weight in an operator, and keeps it alive.

    It means nothing in another process. Make it once, outside any compiled function.
    """
    if not isinstance(weight, Weight | Quantized):
        raise ValueError(f"weight is a {type(weight).__name__}, but must come from nibblas.pack")
    token = _Token(secrets.randbits(62) | _NO_ADDRESS)
    token.weight = weight
    with torch.inference_mode(False):  # or a backward pass could not keep it
        if weight.device == CPU:
            tensor = torch.frombuffer(token, dtype=torch.int64).expand(weight.shape)
        else:
            tensor = torch.empty((), dtype=torch.int64, device=weight.device).expand(weight.shape)
            token.value = tensor.data_ptr()
            vars(tensor.untyped_storage())["token"] = token
            # As mark_static_address does, which is slow to import. A graph would take a copy.
            vars(tensor)["_dynamo_static_input_type"] = "unguarded"
    _tokens[token.value] = token
    return tensor


def weight_of(handle: Tensor) -> Any:
    token = None
    if handle.dtype == torch.int64 and (address := handle.data_ptr()) and handle.numel():
        token = _tokens.get(_Token.from_address(address).value if handle.is_cpu else address)
    if token is None or token.weight.shape != handle.shape:
        raise ValueError(
            f"a {handle.dtype} tensor of shape {tuple(handle.shape)} stands for no packed weight "
            "in this process: pass what nibblas.ops.handle returned, as it is"
        )
    return token.weight
