"""Runs the original over the text, and then each of the other models, one at a time."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeVar

from .._core import VERSION
from .._floors import require
from .._hub import find_model
from .._rewrite import Progress
from .._scalars import PathName, file_path, integer
from .._texts import Document, read_documents
from . import _predictions
from ._gguf_model import GgufModel
from ._model import Model, require_package, require_same_vocabulary
from ._statistics import Estimate, geometric_mean, mean, quantile
from ._windows import choose_windows, default_text

TOKENS, WINDOW = 16384, 512
LOADERS = "transformers", "nibblas"
DEVICES = "cpu", "cuda"

Result = TypeVar("Result")


class Score(NamedTuple):
    """How one model differs from the original."""

    name: str
    loader: str  # what ran it: "llama.cpp", "transformers" or "nibblas"
    nbytes: int  # of the files that hold its weights
    kl: Estimate  # the mean KL divergence, in nats
    kl_99: Estimate  # its 99th percentile
    top_1: Estimate  # the share of tokens at which both find the same next token likeliest
    perplexity: Estimate
    perplexity_ratio: Estimate  # over the original's; far more precise than either


@dataclass(frozen=True, slots=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        against, nbytes, perplexity: The original's name, size and perplexity.
        text: The file that the models read, or None for the default text.
        tokens, windows: How much of it each model read.
        scores: One for each output, in the order given.
    """

    against: str
    nbytes: int
    perplexity: Estimate
    text: str | None
    tokens: int
    windows: int
    scores: list[Score]


def evaluate(
    outputs: PathName | Sequence[PathName],
    *,
    against: PathName,
    text: PathName | None = None,
    tokens: int = TOKENS,
    window: int = WINDOW,
    loader: Literal["transformers", "nibblas"] | None = None,
    device: Literal["cpu", "cuda"] | None = None,
    cache: PathName | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Measure how far each output's predictions are from those of the original.

    Args:
        outputs: A model or several. Each is a folder, a GGUF file, or a hub id such as
            "owner/name" or "owner/name/file.gguf".
        against: The original, likewise. Its tokenizer reads the text.
        text: A file of plain text or JSON lines; by default, Python's language reference.
        tokens: The most tokens to read. They are taken from all over the text.
        window: The most tokens that a model reads at once.
        loader: What runs the outputs that are not GGUF. By default, transformers runs floats and
            compressed-tensors that fit in memory once expanded. `nibblas.hf.load` runs the rest.
        device: By default, a GPU if there is one.
        cache: A folder that keeps the original's predictions for later calls.
        progress: Called with (done, total) in tokens. An exception from it ends the call.

    Raises:
        ValueError: A model cannot be run, or the vocabularies differ.
        ImportError: A package that runs one of the models is missing.
    """
    *_, whole = evaluations(outputs, against, text, tokens, window, loader, device, cache, progress)
    return whole


def evaluations(
    outputs: PathName | Sequence[PathName],
    against: PathName,
    text: PathName | None,
    tokens: int,
    window: int,
    loader: str | None,
    device: str | None,
    cache: PathName | None,
    progress: Progress | None,
) -> Iterator[Evaluation]:
    """Yield all that is known after each output. What can be refused early is refused first."""
    names = [outputs] if isinstance(outputs, str | bytes | os.PathLike) else list(outputs)
    if not names:
        raise ValueError("there is no output to evaluate")
    for name, count in ("tokens", tokens), ("window", window):
        if integer(name, count) < 2:
            raise ValueError(f"{name} is {count}, but must be at least 2")
    if loader not in (None, *LOADERS):
        raise ValueError(f"loader is {loader!r}, but must be 'transformers' or 'nibblas'")
    if device not in (None, *DEVICES):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'cuda'")
    documents: list[Document] = [default_text()] if text is None else read_documents(text)
    models = [_open("an output", name, loader, device) for name in names]
    original = _open("against", against, None, device)  # last, since it may be a long download
    for model in models:
        require_same_vocabulary(model, original)

    length = min([window, *(model.context for model in (original, *models) if model.context > 1)])
    with original.tokenizing() as tokenizer:
        windows = choose_windows(documents, tokenizer, tokens, length)
    highest = max(map(max, windows))
    for model in original, *models:
        if highest >= model.width:
            raise ValueError(
                f"the text has token {highest}, but {model.name!r} has only {model.width}"
            )

    kept = None if cache is None else _cached_file(cache, original, windows)
    is_known = kept is not None and kept.exists()
    reader = _Reader(windows, len(models) + (not is_known), progress)
    with _original_predictions(original, reader, kept) as file:
        scores: list[Score] = []
        for model in models:
            file.seek(0)
            found = reader.run(model, _predictions.compare, file)
            scores = [*scores, _score(model, found)]
            perplexity = geometric_mean([window.original_loss for window in found])
            read = None if text is None else os.fsdecode(text), reader.tokens, len(windows)
            yield Evaluation(original.name, _size(original), perplexity, *read, scores)


class _Reader:
    """Takes models through the windows."""

    def __init__(self, windows: list[list[int]], models: int, progress: Progress | None) -> None:
        self.tokens = sum(map(len, windows))
        self._windows, self._progress = windows, progress or (lambda done, total: None)
        self._done, self._total = 0, self.tokens * models

    def run(self, model: Model, use: Callable[..., Result], file: IO[bytes]) -> list[Result]:
        results = []
        self._progress(self._done, self._total)
        with model.running(max(map(len, self._windows))) as predict:
            for ids in self._windows:
                try:
                    results.append(use(file, predict(ids)[:-1], ids[1:]))
                except FloatingPointError:
                    raise ValueError(
                        f"{model.name!r} predicts NaN or infinity: check it with nibblas inspect"
                    ) from None
                self._done += len(ids)
                self._progress(self._done, self._total)
        return results


def _open(role: str, model: PathName, loader: str | None, device: str | None) -> Model:
    path, name = Path(os.fsdecode(file_path(role, find_model(model)))), os.fsdecode(model)
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {name!r}")
    if not path.is_dir():
        return GgufModel(name, path, device)
    for package in "torch", "transformers":
        require_package(package, name, "'nibblas[transformers]'")
        require(package)
    from ._transformers_model import TransformersModel

    return TransformersModel(name, path, loader, device)


def _size(model: Model) -> int:
    return sum(file.stat().st_size for file in model.files)


def _cached_file(cache: PathName, original: Model, windows: list[list[int]]) -> Path:
    """Its name changes with the tokens, and when any file of the model does."""
    files = [*original.files, *(file.with_name("config.json") for file in original.files[:1])]
    stamps = [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()]
    key = repr((VERSION, original.loader, stamps, windows)).encode(errors="backslashreplace")
    folder = Path(os.fsdecode(file_path("cache", cache)))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{hashlib.sha256(key).hexdigest()[:32]}.predictions"


@contextmanager
def _original_predictions(
    original: Model, reader: _Reader, kept: Path | None
) -> Iterator[IO[bytes]]:
    if kept is None:
        folder = Path(os.environ.get("TMPDIR") or "/var/tmp")  # /tmp may be in memory
        _require_room(folder, original, reader.tokens)
        with tempfile.TemporaryFile(dir=folder) as file:
            reader.run(original, _predictions.save, file)
            yield file
        return
    if not kept.exists():
        _require_room(kept.parent, original, reader.tokens)
        with tempfile.TemporaryDirectory(dir=kept.parent) as unfinished:
            with Path(unfinished, kept.name).open("wb") as new:
                reader.run(original, _predictions.save, new)
            Path(unfinished, kept.name).rename(kept)
    with kept.open("rb") as known:
        yield known


def _require_room(folder: Path, original: Model, tokens: int) -> None:
    needed = tokens * original.width * _predictions.BYTES_A_LOGIT
    if needed > (free := shutil.disk_usage(folder).free):
        raise ValueError(
            f"the original's predictions take {needed / 1e9:.1f} GB, but {str(folder)!r} has "
            f"{free / 1e9:.1f} GB free: ask for fewer tokens, or name a folder for the cache"
        )


def _score(model: Model, found: list[_predictions.Comparison]) -> Score:
    divergences = [window.divergence for window in found]
    return Score(
        model.name,
        model.loader,
        _size(model),
        mean(divergences),
        quantile(divergences, 0.99),
        mean([window.agrees for window in found]),
        geometric_mean([window.loss for window in found]),
        geometric_mean([window.loss - window.original_loss for window in found]),
    )
