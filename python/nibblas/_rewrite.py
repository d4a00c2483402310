"""Quantizing, converting and inspecting whole checkpoints."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _core
from ._arrays import Shape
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


def _measured(error: float) -> float | None:
    return None if math.isnan(error) else error


def _report(fields: tuple[Any, ...]) -> Report:
    convention, layers, formats, problems, notes, nbytes, original_nbytes, error, is_estimate = (
        fields
    )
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
    )


def _callback(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise ValueError(f"progress is {progress!r}, but must be a function of (done, total)")
    return progress


def _options(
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
        path: What `open_checkpoint` takes.
        against: The original checkpoint, to measure each layer's error from.
        progress: Called with (done, total) in bytes, many times a second. An exception from it
            ends the call, as Ctrl-C does.
    """
    original = None if against is None else file_path("against", against)
    return _report(_core.inspect_checkpoint(file_path("path", path), original, _callback(progress)))


def quantize_checkpoint(
    path: PathName,
    output: PathName,
    format: str,
    *,
    rounding: str = "search",
    imatrix: PathName | None = None,
    ignore: str | Iterable[str] = (),
    loader: Loader | None = None,
    force: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
) -> Report:
    """Quantize a float model's linear layers into a compressed-tensors checkpoint, or a GGUF file.

    It streams, never modifies the input, and its output loads whole or not at all. The report's
    errors are estimated from a sample of each large layer's rows.

    Args:
        path: What `open_checkpoint` takes.
        output: The folder to make or to fill. It also gets the config and the tokenizer's files.
            For a GGUF input it is a .gguf file, which gets the same metadata.
        format: A name such as "nvfp4" or "int4-g128"; for GGUF, a recipe such as "q4_k_m".
        rounding: As for `quantize`; "default" is the format's usual rule.
        imatrix: For GGUF, a file from `llama-imatrix`, which guides the search for scales.
        ignore: Layers to leave float: names, shell patterns, or "re:" and a regular expression.
        loader: Write for this one, and nibblas. By default both transformers and vLLM must be able
            to load the output.
        force: Replace the checkpoint in `output`. Other files there stay.
        shard_bytes: The most in one file, unless a tensor is larger; by default 5 GB, but a GGUF
            file is not split.
        progress: As for `inspect_checkpoint`.

    Raises:
        FileExistsError: Something is at `output`, and may not be replaced.
        ValueError: A file is damaged, or the model or its loaders do not suit the format.
    """
    patterns = [ignore] if isinstance(ignore, str) else ignore
    fields = _core.quantize_checkpoint(
        file_path("path", path),
        file_path("output", output),
        text("format", format),
        *_options(force, shard_bytes, progress, loader),
        text("rounding", rounding),
        tuple(text("a pattern in ignore", pattern) for pattern in patterns),
        *([] if imatrix is None else [file_path("imatrix", imatrix)]),
    )
    return _report(fields)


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
        file_path("path", path),
        file_path("output", output),
        text("to", to),
        *_options(force, shard_bytes, progress, loader),
        None,
        (),
    )
    return _report(fields)
