"""Watching a block multiply by its weights, whatever code it does that with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import Weight
from . import _kernels
from ._passes import Call

aten = torch.ops.aten
_PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default
_CHOICES = aten.topk.default, aten.sort.default, aten.max.dim, aten.argmax.default


class Matrix(NamedTuple):
    """A parameter of the model, or one expert of it."""

    parameter: str
    expert: int | None


class Product(NamedTuple):
    matrix: Matrix
    rows: Tensor  # the inputs, or the outputs' gradients
    is_backward: bool


def products(weights: Mapping[str, Tensor], operator: Any, args: Any) -> Iterator[Product]:
    """Yield an operator's products with `weights`, which are views [N, K] or [E, N, K]."""
    if operator not in _PRODUCTS:
        return
    left, right = args[-2:]
    if right.ndim == 3 and right.stride(0) == 0:
        left, right = left.flatten(0, 1), right[0]
    for name, weight in weights.items():
        offset = (right.data_ptr() - weight.data_ptr()) // weight.itemsize
        if not 0 <= offset < weight.numel():
            continue
        for is_backward, view in (False, weight.mT), (True, weight):
            if (right.shape[-2:], right.stride()[-2:]) == (view.shape[-2:], view.stride()[-2:]):
                first = offset // weight.stride(0)
                for expert, rows in enumerate(left if right.ndim == 3 else [left], first):
                    matrix = Matrix(name, expert if weight.ndim == 3 else None)
                    yield Product(matrix, rows, is_backward)
                return


class Watch(TorchDispatchMode):
    """Calls a function with each product, forward or backward."""

    def __init__(self, weights: Mapping[str, Tensor], see: Callable[[Product], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._weights, self._see = weights, see

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for product in products(self._weights, operator, args):
            self._see(product)
        return operator(*args, **kwargs or {})


class Trace(TorchDispatchMode):
    """One run of a block on one batch.

    Attributes:
        inputs: What each matrix multiplied.
        residuals: The residual stream at that time.
        added: The matrices whose outputs went straight into that stream.
        choices: The results of the operators that choose experts.
    """

    _residual: Tensor

    def __init__(
        self, weights: Mapping[str, Tensor], packed: Mapping[Matrix, Weight] | None = None
    ) -> None:
        """`packed` may hold the same values as some of the weights, and is quicker."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._packed = {} if packed is None else packed
        self.inputs: dict[Matrix, Tensor] = {}
        self.residuals: dict[Matrix, Tensor] = {}
        self.added: set[Matrix] = set()
        self.choices: list[Any] = []
        self._weights = weights
        self._latest: tuple[Matrix, Tensor] | None = None

    def run(self, block: Module, call: Call, depths: "Depths | None" = None) -> Any:
        self._residual = call.hidden
        with self, depths or nullcontext():  # the outer mode would not see the library's kernels
            output = call.run(block)
        self._latest = None
        return output

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = list(products(self._weights, operator, args))
        for product in found:
            if not product.is_backward:
                self._see(product)
        is_forward = len(found) == 1 and not found[0].is_backward
        packed = self._packed.get(found[0].matrix) if is_forward else None
        result = _kernels.run(operator, args, kwargs or {}, packed)
        if operator in _CHOICES:
            return self._choose(operator, result)
        if operator is aten.add.Tensor:
            self._follow_residual(args, result)
        elif found:
            self._latest = found[0].matrix, result
        return result

    def _see(self, product: Product) -> None:
        self.inputs.setdefault(product.matrix, product.rows)
        self.residuals.setdefault(product.matrix, self._residual)

    def _choose(self, operator: Any, own: Any) -> Any:
        self.choices.append(cloned(own))
        return own

    def _follow_residual(self, terms: Any, total: Tensor) -> None:
        places = {each.data_ptr() for each in terms if isinstance(each, Tensor)}
        if self._residual.data_ptr() not in places or total.shape != self._residual.shape:
            return
        if self._latest and self._latest[1].data_ptr() in places:
            matrix, output = self._latest
            if self.residuals.get(matrix) is self._residual and output.numel() == total.numel():
                self.added.add(matrix)
        self._residual, self._latest = total, None


class Depths(TorchDispatchMode):
    """Attributes:
    of: For each parameter, how many products come before its own, on the longest path to it.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.of: dict[str, int] = {}
        self._weights = weights
        self._of_storage: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _storages((args, kwargs))
        depth = max((self._of_storage.get(storage, 0) for storage in given), default=0)
        found = [product.matrix.parameter for product in products(self._weights, operator, args)]
        for parameter in found:
            self.of.setdefault(parameter, depth)
        result = operator(*args, **kwargs or {})
        for storage in _storages(result):
            self._of_storage[storage] = depth + bool(found)
        return result


def _storages(values: Any) -> list[Any]:
    return [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor)]


def cloned(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)
