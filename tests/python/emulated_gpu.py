"""Makes torch seem to have the emulator for its GPU.

A "CUDA tensor" is a CPU tensor over the emulator's device memory. The host faults on that memory
except while torch works on it, and a kernel faults on any other.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

LIBRARY = Path(os.environ["NIBBLAS_EMULATOR"]).resolve()


class Machine(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("device", ctypes.c_int),
        ("stream", ctypes.c_void_p),
        ("is_emulated", ctypes.c_bool),
        ("broken_stream", ctypes.c_void_p),
    )


def function(library, name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


emulator, pointer, size = ctypes.CDLL(LIBRARY), ctypes.c_void_p, ctypes.c_size_t
MACHINE = function(emulator, "open_machine", Machine)()
allocate = function(emulator, "device_allocate", pointer, size)
release = function(emulator, "device_release", None, pointer)
begin_capture = function(emulator, "begin_capture", None)
end_capture = function(emulator, "end_capture", pointer)
replay = function(emulator, "replay", ctypes.c_double, pointer)
mprotect = function(ctypes.CDLL(None), "mprotect", ctypes.c_int, pointer, size, ctypes.c_int)

DEVICE = torch.device("cuda", MACHINE.device)
ANSWERS = {
    torch.Tensor.device.__get__: DEVICE,
    torch.Tensor.is_cpu.__get__: False,
    torch.Tensor.is_cuda.__get__: True,
    torch.Tensor.get_device: DEVICE.index,
}


class EmulatedGpu(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.sizes, self.capturing, self.stream = {}, False, MACHINE.stream
        monkeypatch.setattr("nibblas._cuda.LIBRARY", LIBRARY)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: DEVICE.index)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False
        )

    def holds(self, value):
        return torch.is_tensor(value) and value.untyped_storage().data_ptr() in self.sizes

    @contextlib.contextmanager
    def opened(self, tensors):
        def protect(access):
            for address in {tensor.untyped_storage().data_ptr() for tensor in tensors}:
                skipped = address % mmap.PAGESIZE
                assert mprotect(address - skipped, skipped + self.sizes[address], access) == 0

        protect(mmap.PROT_READ | mmap.PROT_WRITE)
        try:
            yield
        finally:
            protect(0)

    def upload(self, tensor, with_values):
        nbytes = max(tensor.nbytes, tensor.itemsize)
        address = allocate(nbytes)
        self.sizes[address] = nbytes
        memory = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(memory, lambda: (self.sizes.pop(address), release(address)))
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        uploaded = flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        if with_values:
            with self.opened([uploaded]):
                uploaded.copy_(tensor)
        return uploaded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        held = [value for value in tree_leaves((args, kwargs)) if self.holds(value)]
        if held and function in ANSWERS:
            return ANSWERS[function]
        assert not (held and function is torch.Tensor.numpy)

        target = "cpu" if function is torch.Tensor.cpu else kwargs.pop("device", None)
        if function is torch.Tensor.to and isinstance(args[-1], str | torch.device):
            args, target = (args[0], "cpu"), args[-1]
        with self.opened(held):
            result = function(*args, **kwargs)
            if not torch.is_tensor(result) or function is torch.Tensor.copy_:
                return result
            if not (held if target is None else torch.device(target).type == "cuda"):
                return result.clone() if self.holds(result) else result
        is_new = function in (torch.empty, torch.Tensor.new_empty)
        return result if self.holds(result) else self.upload(result, with_values=not is_new)

    def capture(self, work):
        """Record some work in a graph, and return a function that replays it."""
        begin_capture()
        self.capturing = True
        try:
            work()
        finally:
            self.capturing = False
            graph = end_capture()
        return lambda: replay(graph)
