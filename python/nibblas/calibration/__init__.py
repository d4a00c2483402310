"""Calibrated quantization, which `quantize_checkpoint` runs when it is given `calibrate=`."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from .. import Plan, Quantized, __version__
from .._rewrite import Progress
from ._blocks import Rounder
from ._layers import Layers
from ._model import open_model
from ._passes import PausedModel
from ._replica import quickest_dtype
from ._samples import samples
from ._sensitivity import Sensitivity
from ._work import Work, identity

_WINDOW = 512
_NARROW, _SHORT_WINDOW = 1024, 256  # under this hidden size, attention would take most of the time
# By default, tokens grow with the hidden size, as far as their activations fit in memory.
_LEAST_TOKENS, _BYTES_PER_INPUT = 32768, 32
_MOST_TOKENS = 1 << 24
_GRADIENT_TOKENS = 8192

# What a token costs in each step, in passes through the model.
_WRITING_COST, _GRADIENT_COST, _ROUNDING_COST = 2, 5, 4


@torch.inference_mode(False)  # gradients are needed, whatever mode the caller is in
@torch.no_grad()
def calibrate(
    path: Path,
    work: Path,
    plan: Callable[[Mapping[str, NDArray[Any]] | None], Plan],
    *,
    mixed: bool,
    text: Path | None,
    tokens: int | None,
    seed: int,
    device: str | None,
    progress: Progress | None,
) -> dict[str, Quantized]:
    """Return the layers that the model runs, as views of files in `work`.

    Args:
        path: A float checkpoint.
        work: A folder for finished steps. A later call with the same arguments goes on from them.
        plan: Gives the layers' formats, from their importance if it is known.
        mixed: Whether the formats depend on the importance.
        text, tokens, seed, device, progress: As for `quantize_checkpoint`.
    """
    place = _device(device)
    source = open_model(path, work)
    hidden_size = source.model.get_input_embeddings().weight.shape[1]
    tokens = _token_count(tokens, hidden_size, place)
    files = (each for each in source.checkpoint.folder.iterdir() if _is_input(each, path))
    texts = identity(text) if text else None
    folder = Work(work, __version__, identity(*files), texts, tokens, seed)

    planned = plan(None)
    layers = Layers(source, planned)
    # Gradients take as long as all the rest, and gain a tenth where nothing else needs them.
    inner = {id(each) for each in source.blocks.parameters()}
    has_ends = any(id(source.model.get_parameter(name)) not in inner for name in layers.parameters)
    gradient_tokens = min(tokens, _GRADIENT_TOKENS) if mixed or has_ends else 0
    costs = (
        0 if text or "windows" in folder else _WRITING_COST * tokens,
        _GRADIENT_COST * gradient_tokens,
        _ROUNDING_COST * tokens,
    )
    writing, measuring, rounding = (_share(progress, costs, step) for step in range(3))
    length = _SHORT_WINDOW if hidden_size < _NARROW else _WINDOW
    write = partial(samples, source, text, tokens, length, seed, place, writing)
    windows = folder.once("windows", write)

    model = PausedModel(source, place)
    sensitivity = Sensitivity(Work(folder.folder, list(layers.parts), mixed))
    if gradient_tokens and not sensitivity.is_measured:
        some = windows[:: max(1, windows.numel() // gradient_tokens)]
        sensitivity.measure(model, layers, some, with_importance=mixed, progress=measuring)
    if mixed:
        planned = plan(layers.importance(planned, sensitivity.importance()))
        layers = Layers(source, planned)

    rounder = Rounder(model, layers, planned, sensitivity, Work(folder.folder, planned.layers))
    rounder.run(windows, rounding)
    return rounder.done


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:  # the first is from a build without CUDA
        reason = str(error).partition("\n")[0]
        raise ValueError(f"cannot calibrate on the device {name!r}: {reason}") from error


def _token_count(tokens: int | None, hidden_size: int, device: torch.device) -> int:
    if tokens is None:
        return max(_LEAST_TOKENS, _BYTES_PER_INPUT * hidden_size // quickest_dtype(device).itemsize)
    if not 0 < tokens <= _MOST_TOKENS:
        raise ValueError(f"tokens is {tokens}, but must be from 1 to {_MOST_TOKENS}")
    return tokens


def _is_input(file: Path, path: Path) -> bool:
    """A GGUF file's folder may hold the output too, and a split file's parts change together."""
    return file.is_file() and (
        file.name == path.name or not (path.suffix == ".gguf" and path.is_file())
    )


def _share(progress: Progress | None, costs: tuple[int, ...], step: int) -> Progress:
    """Return the callback by which one step reports its share of the whole."""

    def report(done: int, total: int) -> None:
        if progress:
            progress(sum(costs[:step]) + costs[step] * done // max(total, 1), sum(costs))

    return report
