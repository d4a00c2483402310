"""A model's own forward pass, paused at each block, so that all the text takes a block together."""

import copy
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.nn import Module, Parameter

from ._model import FloatModel
from ._replica import quickest_dtype


class Call(NamedTuple):
    """What the model passes to one of its blocks."""

    block: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        hidden: Tensor = self.args[0] if self.args else self.kwargs["hidden_states"]
        return hidden

    def run(self, block: Module, hidden: Tensor | None = None) -> Any:
        """Return the block's output, for these hidden states if they are given."""
        hidden = self.hidden if hidden is None else hidden
        if self.args:
            return block(hidden, *self.args[1:], **self.kwargs)
        return block(**self.kwargs | {"hidden_states": hidden})


def hidden_of(output: Any) -> Tensor:
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


def checked(output: Any, block: int) -> Any:
    if not all(bound.isfinite() for bound in hidden_of(output).aminmax()):
        raise ValueError(
            f"block {block} of the float model gives NaN or infinity, so it cannot be calibrated; "
            "`nibblas inspect` finds weights that are not finite"
        )
    return output


class Pass:
    """One batch on its way through the model.

    Attributes:
        call: The call at which it waits, or None once it has ended.
    """

    def __init__(self, model: Module, tokens: Tensor) -> None:
        self._coroutine = greenlet(lambda: model(input_ids=tokens, use_cache=False))
        self.call: Call | None = self._coroutine.switch()

    @property
    def waiting(self) -> Call:
        assert self.call is not None
        return self.call

    def resume(self, output: Any) -> Tensor | None:
        """Go on with the block's output. Returns the logits, if that was the last block."""
        result = self._coroutine.switch(output)
        self.call = None if self._coroutine.dead else result
        return result.logits if self._coroutine.dead else None


def _pause(block: int, *args: Any, **kwargs: Any) -> Any:
    caller = getcurrent().parent
    assert caller is not None
    return caller.switch(Call(block, args, kwargs))


class PausedModel:
    """Takes a model over. Its blocks stay in their files until `load` is asked for one."""

    def __init__(self, source: FloatModel, device: torch.device) -> None:
        self.model, self.blocks, self.device = source.model, source.blocks, device
        self.dtype = quickest_dtype(device)
        self._source = source
        self._stored = dict(self.model.named_parameters(remove_duplicate=False))
        for index, block in enumerate(self.blocks):
            block.forward = partial(_pause, index)

        inner = {id(module) for module in self.blocks.modules()}
        placed: dict[int, Parameter] = {}  # tied weights stay one
        for module in (each for each in self.model.modules() if id(each) not in inner):
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
            for name, stored in module.named_parameters(recurse=False):
                if id(stored) not in placed:
                    placed[id(stored)] = self._place(stored)
                setattr(module, name, placed[id(stored)])

    def _place(self, stored: Tensor, *, copied: bool = False) -> Parameter:
        is_fixed = stored in self._source.in_f32 or not stored.is_floating_point()
        dtype = stored.dtype if is_fixed else self.dtype
        device = stored.device if stored.is_meta else self.device
        return Parameter(stored.to(device, dtype, copy=copied).contiguous(), requires_grad=False)

    def stored(self, parameter: str) -> Tensor:
        """Return a parameter as its file has it."""
        stored: Tensor = self._stored[parameter]
        return stored

    def outer(self, parameters: Collection[str]) -> dict[str, Tensor]:
        """Return those of the model's parameters that no block holds."""
        inner = {id(each) for each in self.blocks.parameters()}
        names = (name for name in parameters if id(self._stored[name]) not in inner)
        return {name: self.model.get_parameter(name) for name in names}

    def owned_by(self, block: int, parameters: Collection[str]) -> list[str]:
        """Return those of the model's parameters that are the block's."""
        own = {id(each) for each in self.blocks[block].parameters()}
        return [name for name in parameters if id(self._stored[name]) in own]

    def load(
        self, block: int, parameters: Collection[str], *, writable: bool = False
    ) -> tuple[Module, dict[str, Tensor]]:
        """Return a block that runs, and its copies of the named parameters."""
        written = {id(self._stored[name]) for name in parameters if writable}
        original = self.blocks[block]
        copies: dict[int, Any] = {
            id(each): self._place(each, copied=id(each) in written)
            for each in original.parameters()
        }
        weights = {name: copies[id(self._stored[name])] for name in parameters}
        loaded = copy.deepcopy(original, copies).to(self.device)
        del loaded.forward
        return loaded, weights

    def release(self) -> None:
        self._source.release()

    def release_ends(self) -> None:
        """Drop any copies of the embedding and the head, once passes need only the blocks."""
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        weights = {id(getattr(end, "weight", None)) for end in ends}
        for name, placed in self.model.named_parameters():
            if id(placed) in weights:
                placed.data = self._stored[name].data
        self.release()

    def start(self, windows: Tensor, batch_tokens: int) -> list[Pass]:
        batches = torch.split(windows, max(1, batch_tokens // windows.shape[1]))
        return [Pass(self.model, batch.to(self.device)) for batch in batches]
