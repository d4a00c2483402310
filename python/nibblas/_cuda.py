"""GPU contexts: one for each thread, device and stream, since a context's calls share scratch."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _core
from ._devices import Arguments, Result

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("nibblas needs PyTorch to use a GPU", name="torch") from error

LIBRARY = Path(_core.__file__).with_name("libnibblas_cuda.so")


@dataclass(eq=False)
class _Context:
    handle: object
    scratch_bytes: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: dict[tuple[int, int], _Context] = {}


_thread = _Thread()

# A graph holds the addresses in a context that it captured, and may be replayed at any time.
_captured: set[_Context] = set()


def _require_library() -> None:
    if not LIBRARY.exists():
        raise RuntimeError(
            f"this nibblas was built without CUDA ({LIBRARY} is missing);"
            " install it again with nvcc on the PATH"
        )


def device_name(device: Any) -> str:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but must be 'cpu', 'cuda' or 'cuda:N'")
    if parsed.type == "cpu":
        return "cpu"
    _require_library()
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is {device!r}, but PyTorch finds no GPU")
    return f"cuda:{torch.cuda.current_device() if parsed.index is None else parsed.index}"


@functools.cache
def _index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def _context(device: str, is_new: bool = False) -> _Context:
    index = _index(device)
    stream, contexts = (index, torch._C._cuda_getCurrentRawStream(index)), _thread.contexts
    if is_new or (context := contexts.get(stream)) is None:
        _require_library()
        context = contexts[stream] = _Context(_core.cuda_context(LIBRARY, *stream))
    if torch._C._cuda_isCurrentStreamCapturing():
        _captured.add(context)
    return context


def call(device: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    return _core.call_on(_context(device).handle, function, arguments)


def multiply(
    device: str,
    product: Callable[..., None],
    arguments: tuple[Any, ...],
    scratch_size: Callable[..., int],
    extent: tuple[Any, ...],
) -> None:
    """Asking first how much scratch a product needs would add to the host's time for each."""
    try:
        return _core.call_on(_context(device).handle, product, arguments)
    except MemoryError:  # which comes before any work is queued
        pass
    _reserve_scratch(device, call(device, scratch_size, *extent))
    return call(device, product, *arguments)


def _reserve_scratch(device: str, nbytes: int) -> None:
    context = _context(device)
    if context in _captured:
        nbytes = max(nbytes, 2 * context.scratch_bytes)  # so that the retired ones add up to less
        context = _context(device, is_new=context.scratch_bytes > 0)
    context.scratch_bytes = 0  # what a failure leaves
    try:
        call(device, _core.reserve_scratch, nbytes)
    except MemoryError:
        torch.cuda.empty_cache()  # the scratch comes from CUDA, past torch's allocator
        call(device, _core.reserve_scratch, nbytes)
    context.scratch_bytes = nbytes
