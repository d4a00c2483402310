"""A packed weight as a parameter."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import Parameter, functional

from .._matmul import Precision
from .._quantized import Quantized
from .._weight import Weight
from ._contents import Contents, Packed

aten = torch.ops.aten

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_OWN_ATTRIBUTES = ("precision", "_contents", "_aliases", "_is_matrix", "_is_param")


class _WrittenError(RuntimeError):
    """Leaves PyTorch's dispatcher, within which a tensor cannot change its kind."""

    def __init__(self, tensor: "PackedTensor") -> None:
        super().__init__(f"{tensor!r} is packed, so only Python code can write to it")
        self.tensor = tensor


class PackedTensor(Tensor):
    """A frozen parameter that keeps its values quantized.

    `F.linear`, `F.embedding` and `x @ w.T` run on it as it is, and any other operation reads a
    temporary copy in floats. Writing to it, or asking for its gradient, turns it into an ordinary
    float parameter for good, since quantizing again would round a small change away.

    Args:
        packed: A Weight; or a Quantized, such as a mapped embedding, to look rows up in.
        dtype: That of the values which it gives; by default, PyTorch's default dtype.
        precision: Of its products, as for `nibblas.matmul`.
    """

    precision: Precision
    _contents: Contents
    _aliases: weakref.WeakValueDictionary[int, "PackedTensor"]  # it and its views, by id
    _is_matrix: bool  # whether it shows the contents as they are, unlike most views

    def __new__(
        cls,
        packed: "Packed | Contents | PackedTensor",
        dtype: torch.dtype | None = None,
        precision: Precision = "accurate",
        requires_grad: bool = False,  # accelerate makes a parameter anew as it would a Parameter
    ) -> Self:
        if isinstance(packed, PackedTensor):
            dtype, precision, packed = dtype or packed.dtype, packed.precision, packed._contents
        elif isinstance(packed, Weight | Quantized):
            packed = Contents(packed)
        elif not isinstance(packed, Contents):
            raise ValueError(f"packed is a {type(packed).__name__}, not a Weight or a Quantized")
        if (dtype := dtype or torch.get_default_dtype()) not in DTYPES:
            raise ValueError(f"dtype is {dtype}, but must be float32, float16 or bfloat16")
        self = cls._make(packed, precision, torch.empty(packed.shape, dtype=dtype, device="meta"))
        self._is_param = True
        return self.requires_grad_(requires_grad)

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    @classmethod
    def _make(cls, contents: Contents, precision: Precision, form: Tensor) -> Self:
        """With the shape, strides and dtype of `form`."""
        geometry = form.shape, form.stride(), int(form.storage_offset())
        device = torch.device(contents.packed.device)
        with torch.inference_mode(False):  # detach() needs the copy to be of its source's kind
            self = cls._make_wrapper_subclass(cls, *geometry, dtype=form.dtype, device=device)
        self._contents, self.precision = contents, precision
        self._is_matrix = form.shape == contents.shape and form.is_contiguous()
        self._aliases = weakref.WeakValueDictionary({id(self): self})
        return self

    @property
    def packed(self) -> Packed:
        """The weight itself. That of a fused layer also holds the other layers' rows."""
        return self._contents.packed

    @property
    def format(self) -> str:
        """The format's name."""
        return self._contents.packed.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it really takes, of which `element_size` knows nothing."""
        return self._contents.nbytes

    def unpack(self) -> list[Quantized]:
        """Return the parts that its rows were packed from, as `nibblas.unpack` does."""
        return self._contents.unpack()

    def dequantize(self) -> Tensor:
        """Return its values as a new, plain tensor."""
        contents, geometry = self._contents, (self.shape, self.stride())
        if self._is_matrix:
            return contents.values(self.dtype)
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        # A view of a few rows expands only those.
        begin, inputs = int(self.storage_offset()), contents.shape[-1]
        last = begin + sum((n - 1) * stride for n, stride in zip(*geometry, strict=True))
        is_dense = len(contents.shape) == 2
        rows = slice(begin // inputs, last // inputs + 1) if is_dense else slice(0, None)
        return contents.values(self.dtype, rows).as_strided(*geometry, begin - rows.start * inputs)

    def _form(self) -> Tensor:
        whole = torch.empty(self._contents.shape, dtype=self.dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _view(self, form: Any) -> Any:
        view = self._make(self._contents, self.precision, form)
        view._aliases = self._aliases
        self._aliases[id(view)] = view
        return view

    def _become(self, other: Tensor) -> None:
        """Take the place of a new tensor, but stay the object that modules and optimizers hold.

        `torch.utils.swap_tensors` does the same, but refuses once the compiler has seen a tensor.
        """
        del self._aliases[id(self)]
        is_parameter = vars(self).get("_is_param", False)
        ours = {name: vars(self).pop(name) for name in _OWN_ATTRIBUTES if name in vars(self)}
        vars(self).update(vars(other))
        vars(other).update(ours)
        torch._C._swap_tensor_impl(self, other)
        self.__class__, other.__class__ = type(other), type(self)  # type: ignore[assignment]
        if isinstance(self, PackedTensor):
            del self._aliases[id(other)]
            self._aliases[id(self)], self._is_param = self, is_parameter
        elif is_parameter:
            self.__class__ = Parameter

    def _turn_to_floats(self) -> None:
        with torch.inference_mode(False):
            # A copy, since a large result may be lent by the package, and cannot be resized.
            values = self._contents.values(self.dtype).clone()
            for alias in list(self._aliases.values()):
                view = values.as_strided(alias.shape, alias.stride(), alias.storage_offset())
                alias._become(view.data)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._become(value.detach())

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode:
            self._turn_to_floats()
            self.requires_grad = True
        return self

    def share_memory_(self) -> Self:
        return self  # nothing can write it, and another process is sent its arrays

    def data_ptr(self) -> int:
        return 0  # as for any tensor without memory

    def untyped_storage(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no memory in floats, and cannot be exported. Take its dequantize() or "
            "unpack(), or save the state_dict of a module from nibblas.nn."
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(func)
        if shortcut is not None and (result := shortcut(*args, **kwargs)) is not None:
            return result
        try:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        except _WrittenError as error:
            written = error.tensor
        written._turn_to_floats()
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, PackedTensor) and (result := first._stay_packed(func, args, kwargs)):
            return result[0]
        for at, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                map_aggregate(args[at] if at < len(args) else kwargs.get(formal.name), _write)
        args, kwargs = map_aggregate((args, kwargs), _floats)
        return func(*args, **kwargs)

    def _stay_packed(self, func: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any] | None:
        """The result of an operation on it, in a tuple, unless that needs floats."""
        # Under inference_mode, an operation that is made of others arrives whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return (result,)
        if func.is_view and func is not aten.view.dtype:
            return (map_aggregate(func(self._form(), *args[1:], **kwargs), self._view),)
        if func is aten.set_.source_Tensor and args[1] is self:
            return (self,)  # as when it is given a parametrization
        if func is aten.copy_.default and self._holds(args[1]):
            return (self,)  # as when DistributedDataParallel makes the ranks agree
        if func in (aten._to_copy.default, aten.clone.default) and self._is_matrix:
            device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
            if dtype in DTYPES and device.type in ("cpu", "cuda"):
                return (
                    self._make(self._contents.to(device), self.precision, self._form().to(dtype)),
                )
        return None

    def _holds(self, values: object) -> bool:
        if not isinstance(values, Tensor) or values.shape != self.shape or values.is_meta:
            return False
        return torch.equal(self.dequantize(), _floats(values).to(self.device, self.dtype))

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_matrix:
            return self.dequantize().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return type(self), (self._contents, self.dtype, self.precision)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return type(self)(self) if self._is_matrix else self.dequantize()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<nibblas.nn.PackedTensor {self.format} {tuple(self.shape)}>"


def _floats(value: Any) -> Any:
    return value.dequantize() if isinstance(value, PackedTensor) else value


def _write(target: object) -> None:
    if isinstance(target, PackedTensor):
        raise _WrittenError(target)


def contents_of(weight: object) -> Contents | None:
    """What the kernels can multiply by in place of a tensor, if anything."""
    if isinstance(weight, PackedTensor) and weight._is_matrix and weight._contents.multiplies:
        return weight._contents
    return None


# Each shortcut returns None for a call that it leaves to PyTorch.


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    contents = contents_of(weight)
    if contents is None or len(contents.shape) != 2 or isinstance(input, PackedTensor):
        return None
    return contents.linear(input, bias, weight.precision, None)


def _matmul(input: Tensor, other: Tensor, **options: Any) -> Tensor | None:
    if options or min(input.ndim, other.ndim) < 1:
        return None
    if isinstance(other, PackedTensor):
        return _linear(input, other.mT) if other.ndim == 2 else None
    product = _linear(other.mT, input) if other.ndim > 1 else None
    return None if product is None else product.mT


def _embedding(
    input: Tensor,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *unused: object,
    **of_gradients: object,
) -> Tensor | None:
    is_packed = isinstance(weight, PackedTensor) and weight._is_matrix and weight.ndim == 2
    if not is_packed or max_norm is not None:
        return None
    try:
        return weight._contents.gather(input, weight.dtype)  # type: ignore[no-any-return]
    except ValueError as error:  # PyTorch's embeddings raise this
        raise IndexError(*error.args) from None


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Tensor | None:
    """Loading one packed parameter into another leaves it packed."""
    is_packed = (isinstance(t, PackedTensor) and t._is_matrix for t in (target, source))
    if not all(is_packed) or target.shape != source.shape:
        return None
    contents = source._contents.to(target.device)
    for alias in target._aliases.values():
        alias._contents = contents
    return target  # type: ignore[no-any-return]


def _on_floats(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *arguments, **options: method(_floats(tensor), *arguments, **options)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    Tensor.copy_: _copy,
    **{method: _on_floats(method) for method in (Tensor.numpy, Tensor.tolist, Tensor.__array__)},
}
