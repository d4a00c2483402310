"""The oldest versions of the optional packages that give right results."""

import importlib
import re

# pyproject.toml's extras ask for the same, but nothing makes a user install those.
FLOORS = {"torch": "2.11", "transformers": "5.11"}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def require(package: str) -> None:
    """Import a package, and refuse a version of it that is too old."""
    found, floor = importlib.import_module(package).__version__, FLOORS[package]
    if _release(found) < _release(floor):
        raise ImportError(
            f"nibblas needs {package} {floor} or later, but {found} is installed: "
            f"run pip install '{package}>={floor}'",
            name=package,
        )
