"""These tests run on the llama.cpp that `make test` builds, or the one in LLAMA_CPP_LIB_PATH."""

import os
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "build/llama"
BINARIES = Path(os.environ.get("LLAMA_CPP_LIB_PATH", FOLDER / "quick/bin"))


@pytest.fixture(scope="module", autouse=True)
def llama_cpp():
    if not (BINARIES / "libllama.so").exists():
        pytest.skip("`make test` builds llama.cpp for these tests")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_CPP_LIB_PATH", str(BINARIES))
        patch.setenv("PYTHONPATH", os.pathsep.join([str(FOLDER / "python"), *sys.path]))
        patch.delenv("NIBBLAS_PRECISION", raising=False)
        patch.syspath_prepend(FOLDER / "python")
        yield


@pytest.fixture
def binaries():
    return BINARIES
