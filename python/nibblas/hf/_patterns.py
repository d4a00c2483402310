"""Patterns of layers' names, as `nibblas quantize` takes them."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    """A shell pattern may match any run of whole parts, such as "layers.0" or "down_proj"."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.weight.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is a bad regular expression: {error}") from error


def some(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, sorted(names)[:3]))
    return listed if len(names) <= 3 else f"{listed} and {len(names) - 3} more"
