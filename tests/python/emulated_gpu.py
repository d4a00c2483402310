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
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nibblas.nn import PackedTensor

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
OPEN = mmap.PROT_READ | mmap.PROT_WRITE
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
        self.captured = []  # memory that a graph may use
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr("nibblas._cuda.LIBRARY", LIBRARY)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: DEVICE.index)
        monkeypatch.setattr(
            torch._C, "_cuda_isCurrentStreamCapturing", lambda: self.capturing, raising=False
        )
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False
        )
        for name, operator in OPDEFS.items():
            if name.startswith("nibblas::"):
                monkeypatch.setitem(operator._backend_fns, None, self.entered(operator._init_fn))

    def holds(self, value):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return is_plain and value.untyped_storage().data_ptr() in self.sizes

    def protect(self, addresses, access):
        for address in list(addresses):
            skipped = address % mmap.PAGESIZE
            if size := self.sizes.get(address):
                assert mprotect(address - skipped, skipped + size, access) == 0

    @contextlib.contextmanager
    def opened(self, tensors):
        addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.protect(addresses, OPEN)
        try:
            yield
        finally:
            self.protect(addresses, 0)

    def all_uploaded(self, values):
        return tree_map_only(
            torch.Tensor, lambda t: t if self.holds(t) else self.upload(t, True), values
        )

    def entered(self, operator):
        """An operator's body, which PyTorch calls from where this mode cannot see."""

        def run(*arguments):
            if not any(map(self.holds, arguments)):
                return operator(*arguments)
            self.protect(self.sizes, 0)
            arguments = self.all_uploaded(arguments)
            with self:
                result = operator(*arguments)
            self.protect(self.sizes, OPEN)
            return result

        return run

    def upload(self, tensor, with_values):
        nbytes = max(tensor.nbytes, tensor.itemsize)
        address = allocate(nbytes)
        self.sizes[address] = nbytes
        memory = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(memory, lambda: (self.sizes.pop(address), release(address)))
        if self.capturing:
            self.captured.append(memory)
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        uploaded = flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())
        if with_values:
            with self.opened([uploaded]):
                uploaded.copy_(tensor)
        return uploaded

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.nn.functional.embedding and PackedTensor in types:
            return NotImplemented  # which hands it to the tensor, with this mode still on
        is_packed_move = function is torch.Tensor.to and PackedTensor in types
        if is_packed_move or function is torch.Tensor._make_wrapper_subclass:
            return function(*args, **kwargs)
        held = [value for value in tree_leaves((args, kwargs)) if self.holds(value)]
        if held and (function is torch.autograd.grad or str(function).startswith("nibblas.")):
            self.protect(self.sizes, OPEN)
            try:
                return self.all_uploaded(function(*args, **kwargs))
            finally:
                self.protect(self.sizes, 0)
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
