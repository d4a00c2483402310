"""A model writes many windows of text at once."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from ._decoding import preallocate
from ._model import FloatModel
from ._replica import replicate

FREE = -1  # in a window, where the model is to write

_STATE_SHARE = 0.3  # of the memory that the weights leave, for the caches and logits of a batch
_LOGIT_BYTES = 16  # for each logit, with the copies that sampling makes
_MOST_ROWS = 512
_CHUNK = 256  # tokens of the vocabulary


def generate(
    source: FloatModel,
    windows: Tensor,
    known: int,
    random: torch.Generator,
    device: torch.device,
    progress: Callable[[int, int], object] | None,
) -> Tensor:
    """Fill in the FREE places with tokens below `known`, sampled as the model predicts them."""
    model, device, memory = replicate(source, device)
    count, length = windows.shape
    draws = torch.rand(count, length, dtype=torch.float64, generator=random).to(device)
    windows, done = windows.to(device, copy=True), 0

    def advance(tokens: int) -> None:
        nonlocal done
        done += tokens
        if progress:
            progress(done, windows.numel())

    advance(0)
    with torch.no_grad():
        batches = -(-count // _batch_size(model, windows, draws, known, memory))
        for batch in zip(windows.tensor_split(batches), draws.tensor_split(batches), strict=True):
            _write(model, *batch, known, length, advance)
    source.release()
    return windows.cpu()


def _batch_size(model: Any, windows: Tensor, draws: Tensor, known: int, memory: int) -> int:
    """As many rows as fit, by the state that a trial of one row leaves."""
    trial = torch.cat([windows[:1, :1], torch.full_like(windows[:1, :1], FREE)], 1)
    state = _write(model, trial, draws[:1], known, windows.shape[1], lambda tokens: None)
    row_bytes = sum(_storages(state).values()) + _LOGIT_BYTES * known
    return min(_MOST_ROWS, max(1, int(_STATE_SHARE * memory) // row_bytes))


def _write(
    model: Any,
    windows: Tensor,
    draws: Tensor,
    known: int,
    capacity: int,
    advance: Callable[[int], None],
) -> Any:
    """Fill in one batch, in place, and return the model's state after it."""
    rows, length = windows.shape
    advance(rows)

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: object,
        stopping_criteria: object,
        generation_config: object,
        **state: Any,
    ) -> Any:
        for value in state.values():
            preallocate(value, capacity)
        # Prompts go a token at a time too, so that those of any length share a batch.
        for place in range(1, length):
            inputs = model.prepare_inputs_for_generation(
                windows[:, :place],
                next_sequence_length=1 if state.get("use_cache") else None,
                is_first_iteration=place == 1,
                **state,
            )
            outputs = model(**inputs, return_dict=True)
            state = model._update_model_kwargs_for_generation(outputs, state)
            chosen = sample(outputs.logits[:, -1, :known], draws[:, place])
            windows[:, place] = chosen.where(windows[:, place] == FREE, windows[:, place])
            del outputs
            advance(rows)
        return state

    # transformers sets up whatever cache and inputs the architecture needs, and hands them over.
    model.generation_config = transformers.GenerationConfig(max_length=capacity, use_cache=True)
    first = windows[:, :1]
    return model.generate(first, attention_mask=torch.ones_like(first), custom_generate=loop)


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Return the token of each row at which its cumulative probability passes its draw, in [0, 1).

    A running sum is slow, so it first finds a chunk of the vocabulary, and then a token in that.
    """
    chances = logits.softmax(-1, torch.float32)
    rows, whole = len(chances), chances.shape[1] // _CHUNK * _CHUNK
    sums = chances[:, :whole].view(rows, whole // _CHUNK, _CHUNK).sum(-1)
    sums = torch.cat([sums, chances[:, whole:].sum(-1, keepdim=True)], -1)
    if not sums.isfinite().all():
        raise ValueError("the model predicts NaN, so it cannot be calibrated: check its weights")
    chunk, draws = _find(sums, draws[:, None])
    tokens = chunk * _CHUNK + torch.arange(_CHUNK, device=chunk.device)
    inside = chances.gather(1, tokens.clamp(max=chances.shape[1] - 1)) * (tokens < chances.shape[1])
    return tokens.gather(1, _find(inside, draws)[0])[:, 0]


def _find(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row that its draw falls in, and how far into that entry it falls."""
    ends = weights.double().cumsum(-1)
    target = draws.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = torch.searchsorted(ends, target, right=True)
    return index, 1 - (ends.gather(1, index) - target) / weights.gather(1, index)


def _storages(state: Any, depth: int = 6) -> dict[int, int]:
    """The bytes behind each tensor in a cache of any kind, by address."""
    if isinstance(state, Tensor):
        return {state.untyped_storage().data_ptr(): state.untyped_storage().nbytes()}
    state = state if isinstance(state, dict | list | tuple) else getattr(state, "__dict__", ())
    parts = (state.values() if isinstance(state, dict) else state) if depth else ()
    return {key: size for part in parts for key, size in _storages(part, depth - 1).items()}
