"""The quantized block's run on one batch, which waits wherever a weight is not rounded yet."""

from collections.abc import Callable, Collection, Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.nn import Module

from .. import Weight
from ._passes import Call
from ._tracing import Matrix, Product, Trace, aten, cloned


class _Enough(BaseException):
    """Leaves an operator, where no run can wait. A model might catch an `Exception`."""


def make_restartable(block: Module) -> None:
    """Let a `Replay` go back to the start of any of the block's modules."""
    for module in block.modules():
        module.forward = partial(_in_current_replay, module.forward)


def _in_current_replay(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return getcurrent().replay.restarting(partial(forward, *args, **kwargs))


class Replay(Trace):  # type: ignore[no-untyped-call]
    """Repeats the float block's choices of experts, so that both have the same token in each row.

    To reach several inputs at once, such as all experts', it may multiply by weights that are
    still float. It then goes back to the innermost module that it entered before that.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        exact: Trace,
        unrounded: Container[Matrix],
        packed: Mapping[Matrix, Weight] | None = None,
    ) -> None:
        super().__init__(weights, packed)
        self._unrounded, self._replayed = unrounded, exact.choices
        self._awaited: set[Matrix] = set()
        self._chosen = 0
        self._is_ahead = False  # whether it has used an unrounded weight

    def start(self, block: Module, call: Call) -> None:
        def run() -> Any:
            output = call.run(block)
            if self._is_ahead or self._awaited:
                raise _Enough
            return output

        self._residual = call.hidden
        self._coroutine = greenlet(lambda: self.restarting(run))
        self._coroutine.replay = self

    def advance(self, until: Collection[Matrix]) -> Any:
        """Run until these matrices' inputs are known. With none, return the block's output."""
        self._awaited = set(until)
        self.inputs.clear()
        self.residuals.clear()
        with self:
            output = self._coroutine.switch()
        if self._coroutine.dead:
            del self._coroutine, self._residual, self._latest
        return output

    def restarting(self, run: Callable[[], Any]) -> Any:
        if self._is_ahead:
            return run()
        state = self._residual, self._latest, self._chosen, False
        while True:
            with suppress(_Enough):
                return run()
            self._residual, self._latest, self._chosen, self._is_ahead = state
            self._coroutine.parent.switch()

    def _see(self, product: Product) -> None:
        self._is_ahead |= product.matrix in self._unrounded
        if product.matrix in self._awaited:
            super()._see(product)
            self._awaited.remove(product.matrix)
            if not self._awaited:
                raise _Enough

    def _choose(self, operator: Any, own: Any) -> Any:
        self._chosen += 1
        if self._chosen > len(self._replayed):
            return own
        replayed = cloned(self._replayed[self._chosen - 1])
        # A maximum is compared with the scores that it came from, as when PhiMoE masks the rest.
        return (own[0], replayed[1]) if operator is aten.max.dim else replayed
