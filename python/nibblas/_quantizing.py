"""Quantizing whole checkpoints, and planning to."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from . import _core
from ._arrays import FLOATS, DType, Shape, Values, coefficients, compact, matrix, on_host
from ._formats import describe
from ._quantized import Quantized, require_quantized
from ._rewrite import Finding, Loader, Progress, Report, model_path, report_of, writing_options
from ._scalars import PathName, file_path, integer, real, text
from ._stored import shape_of

T = TypeVar("T")

_MARK = ".nibblas"  # in a folder of calibration, so that no other is ever removed


class PlannedLayer(NamedTuple):
    """A layer of the input that will be quantized. A stack of experts is one."""

    name: str  # as `open_checkpoint(path)[name]` takes it
    format: str
    shape: Shape
    nbytes: int  # as stored, with scales and zero points
    fused: int  # alike for layers that share a format and, in nvfp4, each expert's global scale
    scale_dtype: DType | None  # as `quantize` takes it; None if the format fixes that of its scales


@dataclass(frozen=True, slots=True)
class Plan:
    """What `quantize_checkpoint` would write.

    Attributes:
        layers: Those that will be quantized, by name.
        nbytes: The size of the output's GGUF or safetensors files, with their headers.
        notes: As in a `Report`.
    """

    layers: list[PlannedLayer] = field(repr=False)
    nbytes: int
    notes: list[Finding]


def _items(name: str, values: Mapping[str, T] | None) -> list[tuple[str, T]]:
    if values is not None and not isinstance(values, Mapping):
        raise ValueError(f"{name} is a {type(values).__name__}, but must be a dict")
    return [(text(f"a key of {name}", key), value) for key, value in (values or {}).items()]


def _as_in_file(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _bytes(size: int | str) -> int:
    if not isinstance(size, str):
        return integer("size", size)
    parts = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(?:([KMGT])(I?)B|B)?", size.upper())
    if not parts:
        raise ValueError(f"size is {size!r}, but must be bytes, or such as '500MB' or '5GB'")
    unit = (1024 if parts[3] else 1000) ** " KMGT".index(parts[2] or " ")
    return integer("size", int(Decimal(parts[1]) * unit))


def _budget(bits: float | None, size: int | str | None) -> tuple[float, int]:
    budget = 0 if bits is None else real("bits", bits), 0 if size is None else _bytes(size)
    for name, given, value in zip(("bits", "size"), (bits, size), budget, strict=True):
        if given is not None and not value > 0:
            raise ValueError(f"{name} is {given!r}, but must be above 0")
    return budget


@dataclass(frozen=True)
class _Request:
    """The arguments of `quantize_checkpoint`."""

    path: bytes
    output: bytes | None
    format: str | None
    formats: Mapping[str, str] | None
    bits: float | None
    size: int | str | None
    importance: Mapping[str, Values] | None
    imatrix: PathName | None
    ignore: tuple[str, ...]
    loader: Loader | None
    layers: Mapping[str, Quantized] | None = None
    rounding: str = "search"
    force: bool = False
    shard_bytes: int | None = None
    progress: Progress | None = None

    def _arguments(self) -> tuple[Any, ...]:
        importance = [
            (name, compact(on_host(coefficients(f"importance[{name!r}]", values, 1)), "f4"))
            for name, values in _items("importance", self.importance)
        ]
        return (
            self.path,
            self.output,
            None if self.format is None else text("format", self.format),
            *writing_options(self.force, self.shard_bytes, self.progress, self.loader),
            text("rounding", self.rounding),
            tuple(text("a pattern in ignore", pattern) for pattern in self.ignore),
            None if self.imatrix is None else file_path("imatrix", self.imatrix),
            tuple((key, text("a format", name)) for key, name in _items("formats", self.formats)),
            *_budget(self.bits, self.size),
            tuple((_as_in_file(name), matrix(array)) for name, array in importance),
            tuple(
                (_as_in_file(name), require_quantized("layers", weight).to("cpu")._view)
                for name, weight in _items("layers", self.layers)
            ),
        )

    def plan(self) -> Plan:
        fields = _core.plan_checkpoint(*self._arguments())
        dtypes = {number: dtype for dtype, number in FLOATS.items()}
        layers = []
        for name, format, extent, nbytes, fused, dtype in fields[-1]:
            scale_dtype = dtypes[dtype] if describe(format).scale == _core.SCALE_FLOAT else None
            layers.append(PlannedLayer(name, format, shape_of(*extent), nbytes, fused, scale_dtype))
        return Plan(layers, fields[-2], report_of(fields).notes)

    def write(self) -> Report:
        return report_of(_core.quantize_checkpoint(*self._arguments()))


@contextmanager
def _work_folder(output: bytes) -> Iterator[Path]:
    """It is removed at the end, unless the run failed with some of the work done."""
    work = Path(os.fsdecode(os.path.abspath(output)) + ".calibration")
    if os.path.lexists(work) and (work.is_symlink() or not (work / _MARK).exists()):
        raise FileExistsError(f"{work}: calibration needs this name for its work; move it away")
    work.mkdir(parents=True, exist_ok=True)
    with open(work / _MARK, "a") as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{work}: another run is calibrating for this output") from None
        try:
            yield work
        except BaseException as error:
            if any(path.is_file() and path.name != _MARK for path in work.rglob("*")):
                error.add_note(f"the same command goes on from the work in {work}")
            else:
                shutil.rmtree(work, ignore_errors=True)
            raise
        shutil.rmtree(work, ignore_errors=True)  # NFS keeps a file for as long as it is mapped


def _calibrated(
    request: _Request, source: Path | None, tokens: int | None, seed: int, device: str | None
) -> Report:
    given = {"importance": request.importance, "layers": request.layers, "imatrix": request.imatrix}
    for name, value in (given | {"rounding": None if request.rounding == "search" else 1}).items():
        if value is not None:
            raise ValueError(f"calibration takes the place of {name}: give one or the other")
    if tokens is not None and integer("tokens", tokens) < 1:
        raise ValueError(f"tokens is {tokens}, but must be above 0")
    if source and (source.is_dir() or not source.exists()):
        raise FileNotFoundError(f"{source}: there is no such file of text to calibrate on")
    planned = first = replace(request, progress=None).plan()  # refusals come before the long run

    def plan(importance: Mapping[str, Values] | None) -> Plan:
        nonlocal request, planned
        if importance is None:
            return first
        request = replace(request, importance=importance)
        planned = replace(request, progress=None).plan()
        return planned

    try:
        from .calibration import calibrate
    except ModuleNotFoundError as error:
        raise ImportError(
            f"calibration needs {error.name}. Run: pip install 'nibblas[transformers]'"
        ) from error
    assert request.output is not None
    mixed = request.bits is not None or request.size is not None
    with _work_folder(request.output) as work:
        layers = calibrate(
            Path(os.fsdecode(request.path)),
            work,
            plan,
            mixed=mixed,
            text=source,
            tokens=tokens,
            seed=integer("seed", seed),
            device=None if device is None else text("device", device),
            progress=request.progress,
        )
        request = replace(request, layers=layers)
        if mixed:  # the layers that were not calibrated keep the formats that they have in the plan
            rest = (layer for layer in planned.layers if layer.name not in layers)
            formats = {f"re:{re.escape(layer.name)}$": layer.format for layer in rest}
            request = replace(request, format=None, formats=formats, bits=None, size=None)
        report = request.write()
    unsaid = (note for note in planned.notes if note not in report.notes)
    return replace(report, notes=[*report.notes, *unsaid])


def _patterns(ignore: str | Iterable[str]) -> tuple[str, ...]:
    return (ignore,) if isinstance(ignore, str) else tuple(ignore)


def plan_checkpoint(
    path: PathName,
    format: str | None = None,
    *,
    formats: Mapping[str, str] | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    importance: Mapping[str, Values] | None = None,
    imatrix: PathName | None = None,
    ignore: str | Iterable[str] = (),
    loader: Loader | None = None,
) -> Plan:
    """Tell what `quantize_checkpoint` would write with these arguments, or refuse as it would.

    It writes nothing, and reads at most a sample of the weights.
    """
    wanted = format, formats, bits, size, importance, imatrix, _patterns(ignore), loader
    return _Request(model_path("path", path), None, *wanted).plan()


def quantize_checkpoint(
    path: PathName,
    output: PathName,
    format: str | None = None,
    *,
    formats: Mapping[str, str] | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    importance: Mapping[str, Values] | None = None,
    layers: Mapping[str, Quantized] | None = None,
    calibrate: bool | PathName = False,
    tokens: int | None = None,
    seed: int = 0,
    device: str | None = None,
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
        path: What `open_checkpoint` takes, or a hub id.
        output: The folder to make or to fill. It also gets the config and the tokenizer's files.
            For a GGUF input it is a .gguf file, which gets the same metadata.
        format: A name such as "nvfp4" or "int4-g128"; for GGUF, a recipe such as "q4_k_m". A layer
            that it cannot hold takes the nearest format that can.
        formats: The formats of some layers, by patterns as in `ignore`. The last that matches
            counts, and layers that are fused with one take its format too.
        bits: Choose each layer's format, for the least loss at this many bits per weight. With
            safetensors, `format` then names the family to choose from.
        size: The same, for the size of the GGUF or safetensors files: bytes, or such as "5GB".
        importance: By the input's layers, what each input's squared error counts for: [K], or
            [E, K]. With `bits` or `size`, all layers must have it in one unit.
        layers: By the input's layers, weights to write as they are, in place of rounding.
        calibrate: Run the model, and round so as to keep its outputs: on a file of text, or with
            True on text that the model writes. A call that was interrupted goes on from the folder
            `output` + ".calibration", which is removed once the output is whole.
        tokens: How much text to calibrate on.
        seed: For writing or sampling that text.
        device: Where to run the model; by default a GPU, if there is one.
        rounding: As for `quantize`; "default" is the format's usual rule.
        imatrix: For GGUF, a file from `llama-imatrix`, which guides the search for scales.
        ignore: Layers to leave float: names, shell patterns, or "re:" and a regular expression.
        loader: Write for this one, and nibblas. By default both transformers and vLLM must be able
            to load the output.
        force: Replace the checkpoint in `output`. Other files there stay.
        shard_bytes: The most in one file, unless a tensor is larger; by default 5 GB, but a GGUF
            file is not split.
        progress: As for `inspect_checkpoint`. Calibration first counts its own steps to the end.

    Raises:
        FileExistsError: Something is at `output`, and may not be replaced.
        ValueError: A file is damaged, or the model or its loaders do not suit the format.
    """
    wanted = format, formats, bits, size, importance, imatrix, _patterns(ignore), loader
    path, output = model_path("path", path), file_path("output", output)
    request = _Request(path, output, *wanted, layers, rounding, force, shard_bytes, progress)
    if calibrate is not False:
        source = None if calibrate is True else Path(os.fsdecode(file_path("calibrate", calibrate)))
        return _calibrated(request, source, tokens, seed, device)
    if tokens is not None or seed or device is not None:
        raise ValueError("tokens, seed and device are for calibrating: pass calibrate too")
    return request.write()
