"""The C library's format table."""

from typing import NamedTuple

from . import _core
from ._scalars import text
from ._settings import listed


class Format(NamedTuple):
    """A nib_format."""

    bits: int
    scale: int
    zero: int
    block_rows: int
    block_columns: int
    has_global_scale: bool
    entries: list[int]  # of each plane, by its role; 0 where there is none

    @property
    def is_integer(self) -> bool:
        return self.entries[0] == _core.ENTRY_UNSIGNED


def describe(name: str) -> Format:
    return Format(*_core.format_describe(text("format", name)))


def formats() -> list[str]:
    """Return the names of the common formats, which include every kind.

    An integer format takes any group size that is a multiple of 16, as in "int4-g48".
    """
    return listed(_core.format_at)
