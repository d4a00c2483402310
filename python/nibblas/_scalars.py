"""Checks for arguments that are not arrays, so that a wrong type is a ValueError too."""

import os
from typing import TypeAlias

import numpy as np

PathName: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def integer(name: str, value: object, *, bits: int = 64) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ValueError(f"{name} is {value!r}, but must be an integer")
    if int(value).bit_length() >= bits:
        raise ValueError(f"{name} is {value}, which does not fit in {bits} bits")
    return int(value)


def integers(name: str, values: object, lengths: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or len(values) not in lengths:
        counts = " or ".join(map(str, lengths))
        raise ValueError(f"{name} is {values!r}, but must hold {counts} integers")
    return tuple(integer(f"{name}[{axis}]", value) for axis, value in enumerate(values))


def real(name: str, value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ValueError(f"{name} is {value!r}, but must be a number")
    return float(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} is {value!r}, but must be a string")
    return value


def file_path(name: str, value: object) -> bytes:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ValueError(f"{name} is {value!r}, but must be a path")
    return os.path.expanduser(os.fsencode(value))
