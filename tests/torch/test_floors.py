"""The oldest versions of torch and transformers: declared, enforced and tested alike."""

import importlib
import os
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
DECLARED = {
    extra: need.removeprefix(f"{extra}>=")
    for extra, needs in PROJECT["optional-dependencies"].items()
    for need in needs
    if need.startswith(f"{extra}>=")
}


def import_with(module, package, found, monkeypatch):
    """Runs the module's top level again, beside another version of the package."""
    spec = importlib.import_module(module).__spec__
    monkeypatch.setattr(sys.modules[package], "__version__", found)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("nibblas._tensors", "torch"),
        ("nibblas.ops", "torch"),
        ("nibblas.hf", "torch"),
        ("nibblas.hf", "transformers"),
    ],
)
def test_only_versions_below_the_declared_floor_are_refused(module, package, monkeypatch):
    floor = DECLARED[package]
    major, minor = map(int, floor.split("."))
    for found in f"{floor}.0", f"{floor}.0a0+git1", f"{major}.100.0", f"{major + 1}.0.0.dev0":
        import_with(module, package, found, monkeypatch)
    for found in f"{major}.{minor - 1}.9", f"{major}.8.0+cu128", f"{major - 1}.57.1":
        with pytest.raises(ImportError, match=f"needs {package} {floor} or later, but {found[:3]}"):
            import_with(module, package, found, monkeypatch)


@pytest.mark.skipif(not os.environ.get("NIBBLAS_FLOORS"), reason="make test-floors runs it")
@pytest.mark.parametrize("package", DECLARED)
def test_the_floor_is_what_is_installed(package):
    assert version(package).startswith(f"{DECLARED[package]}.0")
