"""Sends a call to the CPU or to a GPU. Nothing of CUDA or torch is loaded until a GPU is named."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

CPU = "cpu"


def device_name(device: object) -> str:
    """Turn what torch takes for a device into "cpu" or "cuda:N"."""
    if str(device) == CPU:
        return CPU
    from . import _cuda

    return _cuda.device_name(device)


def call(device: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function of the extension, which refuses any array that is not on `device`."""
    if device == CPU:
        return function(*arguments)
    from . import _cuda

    return _cuda.call(device, function, *arguments)


def reserve_scratch(device: str, size: Callable[[*Arguments], int], *arguments: *Arguments) -> None:
    """Make room for a product on a GPU, where it cannot allocate."""
    from . import _cuda

    _cuda.reserve_scratch(device, _cuda.call(device, size, *arguments))
