"""Converting and inspecting whole checkpoints, and the reports on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _core
from ._arrays import Shape
from ._hub import find_model
from ._scalars import PathName, file_path, integer, text
from ._stored import shape_of

Progress: TypeAlias = Callable[[int, int], object]
Loader: TypeAlias = Literal["transformers", "vllm", "nibblas"]


class LayerReport(NamedTuple):
    """A matrix of weights, or a stack of them."""

    name: str
    format: str  # a format's name, or that of a ggml type such as "iq2_xs"
    shape: Shape
    nbytes: int  # as stored, with scales and zero points
    error: float | None  # |decoded - original| / |original|, if it was measured
    reason: str | None  # why quantize_checkpoint left it float


class FormatReport(NamedTuple):
    """The layers of one format together."""

    format: str
    layers: int
    weights: int
    nbytes: int


class Finding(NamedTuple):
    """Something about a layer, a tensor or, without a name, the whole checkpoint."""

    name: str | None
    message: str


@dataclass(frozen=True, slots=True)
class Report:
    """Describes a checkpoint that was written or inspected.

    Attributes:
        convention: Such as "gptq"; "float" if no layer is quantized.
        layers: By name; compared with an original, the worst error first.
        formats: The one with the most weights first.
        problems: What is wrong with an inspected checkpoint.
        notes: What was left out, and what other tools will not load.
        nbytes: The size of all its tensors.
        original_nbytes: That of the input's or the original's, if there is one.
        error: That of the measured layers as one vector, if there are any.
        error_is_estimate: Whether it and the layers' errors come from a sample of the larger
            layers. `inspect_checkpoint` with `against` measures them exactly.
        file_nbytes: The size of an output's GGUF or safetensors files, with their headers.
    """

    convention: str
    layers: list[LayerReport] = field(repr=False)
    formats: list[FormatReport]
    problems: list[Finding]
    notes: list[Finding]
    nbytes: int
    original_nbytes: int | None
    error: float | None
    error_is_estimate: bool = False
    file_nbytes: int | None = None


def _measured(error: float) -> float | None:
    return None if math.isnan(error) else error


def report_of(fields: tuple[Any, ...]) -> Report:
    convention, layers, formats, problems, notes, nbytes, original_nbytes, *rest = fields
    error, is_estimate, file_nbytes, _ = rest
    return Report(
        convention,
        [
            LayerReport(name, format, shape_of(*extent), size, _measured(layer_error), reason)
            for name, format, extent, size, layer_error, reason in layers
        ],
        list(map(FormatReport._make, formats)),
        list(map(Finding._make, problems)),
        list(map(Finding._make, notes)),
        nbytes,
        original_nbytes or None,
        _measured(error),
        is_estimate,
        file_nbytes or None,
    )


def model_path(name: str, model: PathName) -> bytes:
    return file_path(name, find_model(model))


def _callback(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise ValueError(f"progress is {progress!r}, but must be a function of (done, total)")
    return progress


def writing_options(
    force: bool, shard_bytes: int | None, progress: Progress | None, loader: Loader | None
) -> tuple[bool, int, Progress | None, str | None]:
    most_bytes = 0 if shard_bytes is None else integer("shard_bytes", shard_bytes)
    chosen = None if loader is None else text("loader", loader)
    return force, most_bytes, _callback(progress), chosen


def inspect_checkpoint(
    path: PathName, *, against: PathName | None = None, progress: Progress | None = None
) -> Report:
    """Check every tensor. What is wrong is in the report's `problems`, and is not raised.

    Args:
        path: What `open_checkpoint` takes, or a hub id.
        against: The original checkpoint, to measure each layer's error from.
        progress: Called with (done, total) in bytes, many times a second. An exception from it
            ends the call, as Ctrl-C does.
    """
    original = None if against is None else model_path("against", against)
    return report_of(
        _core.inspect_checkpoint(model_path("path", path), original, _callback(progress))
    )


def convert_checkpoint(
    path: PathName,
    output: PathName,
    to: Literal["gptq", "awq", "compressed-tensors", "modelopt", "bf16"],
    *,
    loader: Loader | None = None,
    force: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write the same values in another convention, or refuse if it cannot hold them.

    "bf16" expands and rounds them. The other arguments are as for `quantize_checkpoint`.
    """
    fields = _core.convert_checkpoint(
        model_path("path", path),
        file_path("output", output),
        text("to", to),
        *writing_options(force, shard_bytes, progress, loader),
        None,
        (),
    )
    return report_of(fields)
