"""What a module shows in place of its weight."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from .._weight import Weight

_COPIES = (
    torch.ops.aten.alias.default,
    torch.ops.aten.clone.default,
    torch.ops.aten.detach.default,
)


class Placeholder(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory."""

    @classmethod
    def _new(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # detach() needs the copy to be of its source's kind
            return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def _refuse_saving(self, *_: object) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be saved or sent to another process. Keep the checkpoint or the "
            "Quantized that it came from; `nibblas quantize` writes a quantized checkpoint."
        )

    # Every way in which pickle, torch.save and safetensors reach for the bytes.
    __reduce_ex__ = data_ptr = untyped_storage = _refuse_saving


class PackedTensor(Placeholder):
    """A packed weight with a tensor's shape, dtype and device, but no values.

    Computing with it, changing it or saving it is an error. Its dtype is nominal: that of the
    activations which the surrounding model passes.

    Attributes:
        packed: The weight itself.
    """

    packed: Weight

    def __new__(cls, packed: Weight, dtype: torch.dtype) -> Self:
        self = cls._new(packed.shape, dtype, torch.device(packed.device))
        self.packed = packed
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Self:
        if func in _COPIES:
            return cls(args[0].packed, args[0].dtype)
        raise RuntimeError(  # Tensor's operators would swallow a TypeError
            f"{func} needs the values of a weight that nibblas has packed, which has none to "
            "read or write. Call its module, or dequantize the Quantized that it came from."
        )

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":  # PyTorch would swap the metadata, and the packed weight would stay
            raise TypeError(f"{self!r} cannot take new values: make a new module")
        if name == "requires_grad" and value:
            raise TypeError(f"{self!r} is packed, and has no gradient")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self.packed, self.dtype)  # nothing can change a packed weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<nibblas.nn.PackedTensor {self.packed.format} {self.packed.shape}>"
