"""The folder that holds finished steps, so that an interrupted run goes on from them."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Work:
    """Tensors by name. Runs whose `settings` differ share none."""

    def __init__(self, parent: Path, *settings: object) -> None:
        self.folder = parent / _digest(settings)
        self.folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, name: object) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: object) -> Any:
        """The tensors are views of their file, and take no memory."""
        return torch.load(self._path(name), mmap=True, weights_only=True)

    def get(self, name: object) -> Any:
        return self[name] if self._path(name).exists() else None

    def __setitem__(self, name: object, value: Any) -> None:
        partial = self._path(name).with_suffix(f".{os.getpid()}")
        with partial.open("wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path(name))

    def once(self, name: object, make: Callable[[], T]) -> T:
        if name not in self:
            self[name] = make()
        value: T = self[name]
        return value

    def _path(self, name: object) -> Path:
        return self.folder / f"{_digest(name)}.pt"


def identity(*files: Path) -> list[tuple[str, int, int]]:
    """What changes when the files do."""
    states = ((file.name, file.stat()) for file in sorted(files))
    return [(name, state.st_size, state.st_mtime_ns) for name, state in states]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
