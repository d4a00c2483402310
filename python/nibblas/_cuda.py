"""GPU contexts: one for each thread, device and stream, since a context's calls share scratch."""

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


def _current_stream(device: str) -> tuple[int, int]:
    index = int(device.removeprefix("cuda:"))
    return index, torch._C._cuda_getCurrentRawStream(index)


def _require_no_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "nibblas cannot allocate while a graph is captured: first make the largest call on"
            " this thread and stream, then pass that stream to torch.cuda.graph(stream=...)"
        )


def _new_context(stream: tuple[int, int]) -> _Context:
    _require_library()
    _require_no_capture()
    _thread.contexts[stream] = context = _Context(_core.cuda_context(LIBRARY, *stream))
    return context


def _context(stream: tuple[int, int]) -> _Context:
    return _thread.contexts.get(stream) or _new_context(stream)


def call(device: str, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    context = _context(_current_stream(device))
    if torch.cuda.is_current_stream_capturing():
        _captured.add(context)
    return _core.call_on(context.handle, function, arguments)


def reserve_scratch(device: str, nbytes: int) -> None:
    stream = _current_stream(device)
    context = _context(stream)
    if nbytes <= context.scratch_bytes:
        return
    _require_no_capture()
    if context in _captured:
        context = _new_context(stream)
    context.scratch_bytes = 0  # what a failure leaves
    try:
        call(device, _core.reserve_scratch, nbytes)
    except MemoryError:
        torch.cuda.empty_cache()  # the scratch comes from CUDA, past torch's allocator
        call(device, _core.reserve_scratch, nbytes)
    context.scratch_bytes = nbytes
