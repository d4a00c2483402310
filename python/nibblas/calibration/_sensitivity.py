"""How much the model's predictions depend on each layer's outputs, from one backward pass.

The gradient is that of the log-likelihood of a token drawn from the model's own prediction. Its
second moments are then the curvature of the KL divergence: the Fisher information.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ._layers import Layers
from ._moments import Moments, factor
from ._passes import Call, Pass, PausedModel, checked, hidden_of
from ._tracing import Matrix, Product, Watch
from ._work import Work

_BATCH_TOKENS = 1024  # whose logits are in memory at once
_DAMPING = 0.01  # about that of the rounding loop

# A few tokens, such as the attention sink, have most of the gradient. They would be all that the
# curvature showed, so no token's square counts for more than so many medians.
_MOST_MEDIANS = 4


class Sensitivity:
    """Keeps what it measures in a work folder, since all of it may not fit in memory."""

    def __init__(self, work: Work) -> None:
        self._work = work

    @property
    def is_measured(self) -> bool:
        return "importance" in self._work

    def importance(self) -> dict[Matrix, Tensor]:
        """The loss from a unit of squared error in each input's weights, all in one unit."""
        return {Matrix(*key): values for key, values in self._work["importance"].items()}

    def curvature(self, parameter: str) -> Tensor | None:
        """The second moments of the gradients of a parameter's outputs, if they were kept."""
        kept: Tensor | None = self._work.get(("curvature", parameter))
        return None if kept is None else kept.float()

    def hessian(self, parameter: str) -> Tensor | None:
        """For the embedding and the head, what takes the place of their inputs' moments."""
        hessian: Tensor | None = self._work.get(("hessian", parameter))
        return hessian

    def measure(
        self,
        model: PausedModel,
        layers: Layers,
        windows: Tensor,
        *,
        with_importance: bool,
        progress: Callable[[int, int], object],
    ) -> None:
        """The importance of the blocks' layers is left out unless it is asked for."""
        outer = layers.oriented(model.outer(layers.parameters))
        ends = _Gradients(with_inputs=True)
        steps, gradients = _forward(model, windows, Watch(outer, ends.see), progress)
        importance: dict[Matrix, Tensor] = {}
        for done, calls in enumerate(reversed(steps), 1):
            index = calls[0].block
            block, weights = model.load(index, model.owned_by(index, layers.parameters))
            seen = _Gradients(with_importance)
            with Watch(layers.oriented(weights), seen.see):
                gradients = [_backward(block, *each) for each in zip(calls, gradients, strict=True)]
            for parameter, moments in seen.outputs.items():
                self._work["curvature", parameter] = _shrunk(moments).bfloat16().cpu()
            importance |= {key: _pivots(each.total()) for key, each in seen.inputs.items()}
            model.release()
            progress(len(steps) + 3 * done, 4 * len(steps))

        hessians = _outer_hessians(model, outer, ends, windows, steps[0], gradients)
        for parameter, hessian in hessians.items():
            self._work["hessian", parameter] = hessian.cpu()
            importance[Matrix(parameter, None)] = _pivots(hessian)
        self._work["importance"] = {tuple(key): values for key, values in importance.items()}


class _Gradients:
    """Gathers what products show.

    Attributes:
        outputs: The moments of each dense parameter's gradients.
        inputs: Those of each matrix's inputs, each token weighted by its gradient's mean square.
    """

    def __init__(self, with_inputs: bool) -> None:
        self.outputs: dict[str, Moments] = defaultdict(Moments)
        self.inputs: dict[Matrix, Moments] = defaultdict(Moments)
        self._with_inputs = with_inputs
        self._rows: dict[Matrix, Tensor] = {}

    def see(self, product: Product) -> None:
        matrix = product.matrix
        if not product.is_backward:
            self._rows[matrix] = product.rows.detach()
            return
        gradients, rows = product.rows, self._rows.pop(matrix, None)
        if rows is None or len(rows) != len(gradients):
            return
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True, dtype=torch.float32)
        outputs = gradients.shape[1]
        if self._with_inputs:
            weighted = rows * (norms / outputs**0.5).to(rows.dtype)
            self.inputs[matrix].add(weighted)
        if matrix.expert is None and outputs <= 2 * rows.shape[1]:  # or they take too much room
            shares = (_MOST_MEDIANS**0.5 * norms.median() / norms).nan_to_num(1).clamp(max=1)
            capped = gradients * shares.to(gradients.dtype)
            self.outputs[matrix.parameter].add(capped)


def _forward(
    model: PausedModel, windows: Tensor, head: Watch, progress: Callable[[int, int], object]
) -> tuple[list[list[Call]], list[Tensor]]:
    """Return each block's calls, and the gradients of the last one's outputs."""
    passes, steps = model.start(windows, _BATCH_TOKENS), []
    random, gradients = torch.Generator().manual_seed(0), []
    while calls := [each.call for each in passes if each.call]:
        index = calls[0].block
        block, _ = model.load(index, ())
        for each, call in zip(passes, calls, strict=True):
            if (found := _resume(each, checked(call.run(block), index), head, random)) is not None:
                gradients.append(found)
        steps.append(calls)
        model.release()
        progress(min(len(steps), len(model.blocks)), 4 * len(model.blocks))
    return steps, gradients


def _resume(paused: Pass, output: Any, head: Watch, random: torch.Generator) -> Tensor | None:
    """Return the gradient of a block's output, if the model ends after it."""
    hidden = hidden_of(output).requires_grad_()
    with torch.enable_grad(), head:
        logits = paused.resume(output)
        if logits is None:
            hidden.requires_grad_(False)
            return None
        with torch.no_grad():
            surprise = torch.stack([_surprise(window, random) for window in logits])
        return torch.autograd.grad(logits, hidden, surprise)[0]


def _surprise(logits: Tensor, random: torch.Generator) -> Tensor:
    """The gradient of the cross entropy of one token, drawn from each prediction."""
    chances = logits.softmax(-1, dtype=torch.float32)
    bounds = chances.cumsum(-1)
    draws = torch.rand(len(bounds), 1, generator=random).to(bounds.device) * bounds[:, -1:]
    tokens = torch.searchsorted(bounds, draws).clamp(max=bounds.shape[1] - 1)
    return chances.scatter_add_(1, tokens, -torch.ones_like(draws)).to(logits.dtype)


def _backward(block: torch.nn.Module, call: Call, gradient: Tensor) -> Tensor:
    with torch.enable_grad():
        hidden = call.hidden.detach().requires_grad_()
        output = hidden_of(call.run(block, hidden))
        return torch.autograd.grad(output, hidden, gradient.view_as(output))[0]


def _outer_hessians(
    model: PausedModel,
    outer: dict[str, Tensor],
    head: _Gradients,
    windows: Tensor,
    calls: Iterable[Call],
    gradients: list[Tensor],
) -> dict[str, Tensor]:
    """An error in a row of the embedding is weighed by the curvature at the first block's input."""
    by_address = {
        outer[key.parameter].data_ptr(): each.total() for key, each in head.inputs.items()
    }
    table = model.model.get_input_embeddings().weight
    rows = table[windows.to(table.device)].flatten(0, 1).float()
    hidden = torch.cat([call.hidden.flatten(0, -2) for call in calls])
    if hidden.shape == rows.shape and any(each is table for each in outer.values()):
        scale = (hidden * rows).sum() / rows.square().sum()  # some models multiply their embeddings
        moments = Moments()
        for gradient in gradients:
            moments.add(gradient.flatten(0, -2))
        own = moments.total() * scale**2 / len(table)
        by_address[table.data_ptr()] = own + by_address.get(table.data_ptr(), 0)
    return {k: by_address[v.data_ptr()] for k, v in outer.items() if v.data_ptr() in by_address}


def _shrunk(moments: Moments) -> Tensor:
    """The fewer the samples, the less of the outputs' correlation is more than chance."""
    total = moments.total()
    total.diagonal().mul_(1 + len(total) / moments.count / 2)
    return total


def _pivots(hessian: Tensor) -> Tensor:
    """What is left of each input's moment after feedback from the largest input on."""
    order = hessian.diagonal().argsort()
    lower = factor(hessian[order][:, order], _DAMPING, _DAMPING)
    pivots = hessian.diagonal() if lower is None else lower.diagonal().square()[order.argsort()]
    return pivots.to("cpu", copy=True)
