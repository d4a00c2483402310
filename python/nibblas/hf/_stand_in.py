"""The tensor that a model sees in place of a weight that is packed, or left in its file."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, Self

import torch
from torch.fx.node import map_aggregate
from torch.nn import functional

aten = torch.ops.aten


class Values(Protocol):
    """A matrix [N, K]. Its methods return new tensors, which share nothing with a file."""

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Return [len(ids), K], on the CPU."""

    def whole(self) -> torch.Tensor:
        """Return [N, K], on the CPU."""


Product = Callable[[torch.Tensor], torch.Tensor]


class Placeholder(torch.Tensor):
    """A tensor with a shape, a dtype and a device, but no memory."""

    @classmethod
    def _new(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # detach() needs the copy to be of its source's kind
            return cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def _refuse_saving(self, *_: object) -> NoReturn:
        raise TypeError(f"{self!r} cannot be saved or sent to another process")

    __reduce_ex__ = data_ptr = untyped_storage = _refuse_saving


class StandIn(Placeholder):
    """A read-only parameter that takes no memory.

    Models read `weight.dtype`, subclass `nn.Embedding` and `nn.Linear`, and multiply by a child's
    weight themselves. All of that works on a stand-in: a look-up reads the rows that it needs, a
    product runs on the packed weight, and any other operation is given a temporary copy.
    """

    _matrix: Values
    _product: Product | None  # x W^T
    _transposed: bool

    @staticmethod
    def __new__(
        cls: type["StandIn"],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        values: Values,
        product: Product | None = None,
        transposed: bool = False,
    ) -> "StandIn":
        self = cls._new(shape, dtype, device)
        self._matrix, self._product, self._transposed = values, product, transposed
        self._is_param = True  # makes it an nn.Parameter
        return self

    def _like(self, dtype: torch.dtype | None = None, flip: bool = False) -> Self:
        return type(self)(
            self.shape[::-1] if flip else self.shape,
            dtype or self.dtype,
            self.device,
            self._matrix,
            self._product,
            self._transposed != flip,
        )

    def _expand(self) -> torch.Tensor:
        values = self._matrix.whole().to(self.device, self.dtype)
        return values.T.contiguous() if self._transposed else values

    def _require_frozen(self) -> None:
        if self.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self!r} has no gradient, so its requires_grad must be False")

    def _look_up(self, ids: torch.Tensor) -> torch.Tensor:
        self._require_frozen()
        if ids.dtype not in (torch.int32, torch.int64):
            raise IndexError(f"the indices of an embedding are {ids.dtype}, not int32 or int64")
        rows = self._matrix.rows(ids.reshape(-1).cpu())
        return rows.to(self.device, self.dtype).view(*ids.shape, self.shape[1])

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]  # a graph cannot read a file
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            shortcut = _SHORTCUTS.get(func)
            result = shortcut(*args, **kwargs or {}) if shortcut else None
            return func(*args, **kwargs or {}) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for at, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                map_aggregate(args[at] if at < len(args) else kwargs.get(formal.name), _assign)
        if func in (aten.detach.default, aten.alias.default):
            return args[0]._like()
        if func is aten._to_copy.default and kwargs.get("device") in (None, args[0].device):
            return args[0]._like(kwargs.get("dtype"))
        args, kwargs = map_aggregate((args, kwargs), _expanded)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Self:
        return self._like()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<nibblas read-only weight {tuple(self.shape)} {self.dtype}>"


def _expanded(value: Any) -> Any:
    return value._expand() if isinstance(value, StandIn) else value


# Each shortcut returns None for a call that it leaves to PyTorch.


def _refuse() -> None:
    raise RuntimeError("the weights of a model from nibblas.hf.load are read-only")


def _assign(target: object, *_: Any) -> None:
    if isinstance(target, StandIn):
        _refuse()


def _set_data(target: torch.Tensor, data: torch.Tensor) -> None:
    """`Module.to` may change a stand-in's dtype this way."""
    if getattr(data, "_matrix", None) is not getattr(target, "_matrix", None):
        _refuse()


def _embedding(
    input: torch.Tensor, weight: StandIn, max_norm: float | None = None, **_: Any
) -> torch.Tensor | None:
    return weight._look_up(input) if max_norm is None and not weight._transposed else None


def _index(weight: torch.Tensor, index: Any) -> torch.Tensor | None:
    row, *rest = index if isinstance(index, tuple) and index else (index,)
    if not isinstance(weight, StandIn) or weight._transposed:
        return None
    if type(row) is int:
        return weight._look_up(torch.tensor(range(len(weight))[row]))[tuple(rest)]
    if isinstance(row, torch.Tensor) and row.dtype == torch.int64 and not rest:
        return weight._look_up(torch.where(row < 0, row + len(weight), row))
    return None


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor | None:
    if not isinstance(weight, StandIn) or not weight._product or weight._transposed:
        return None
    weight._require_frozen()
    return weight._product(input) if bias is None else weight._product(input) + bias


def _matmul(input: torch.Tensor, other: torch.Tensor, **options: Any) -> torch.Tensor | None:
    if options or isinstance(input, StandIn) == isinstance(other, StandIn):
        return None
    if isinstance(other, StandIn):
        return _linear(input, _transpose(other))
    product = _linear(other.mT, input) if other.ndim > 1 else None
    return None if product is None else product.mT


def _transpose(weight: StandIn) -> StandIn:
    weight._require_frozen()
    return weight._like(flip=True)


_SHORTCUTS: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.embedding: _embedding,
    functional.linear: _linear,
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
    torch.Tensor.t: _transpose,
    torch.Tensor.T.__get__: _transpose,  # type: ignore[attr-defined]
    torch.Tensor.__getitem__: _index,
    torch.Tensor.__setitem__: _assign,
    torch.Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
}
