"""Sends a call to the CPU or to a GPU. Nothing of CUDA or torch is loaded until a GPU is named."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

CPU = "cpu"


@functools.cache
def _gpu() -> Any:
    from . import _cuda

    return _cuda


def device_name(device: object) -> str:
    """Turn what torch takes for a device into "cpu" or "cuda:N"."""
    return CPU if str(device) == CPU else str(_gpu().device_name(device))


def call(device: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call a function of the extension, which refuses any array that is not on `device`."""
    result: Result = (
        function(*arguments) if device == CPU else _gpu().call(device, function, *arguments)
    )
    return result


def multiply(
    device: str,
    product: Callable[..., None],
    arguments: tuple[Any, ...],
    scratch_size: Callable[..., int],
    *extent: object,
) -> None:
    """`call` for a product, which on a GPU needs `scratch_size(*extent)` bytes reserved."""
    if device == CPU:
        product(*arguments)
    else:
        _gpu().multiply(device, product, arguments, scratch_size, extent)
