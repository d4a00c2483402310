"""An input that changes during a call is an error, and the program's own SIGBUS stays its own."""

import faulthandler
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nibblas

MODEL = Path(__file__).parents[2] / "tests" / "stored" / "float"


def cut_to_nothing(file):
    os.truncate(file, 0)


def cut_by_a_byte(file):
    os.truncate(file, file.stat().st_size - 1)


def write_over(file):
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))


@pytest.mark.parametrize("change", [cut_to_nothing, cut_by_a_byte, write_over])
@pytest.mark.parametrize("call", ["quantize", "expand", "copy", "inspect", "against"])
def test_a_change_is_an_error_that_names_the_file(tmp_path, call, change):
    floats, packed, out = shutil.copytree(MODEL, tmp_path / "in"), tmp_path / "q", tmp_path / "out"
    nibblas.quantize_checkpoint(floats, packed, "mxfp4")
    file = (floats if call in ("quantize", "against") else packed) / "model.safetensors"
    function, arguments, options = {
        "quantize": (nibblas.quantize_checkpoint, [floats, out, "nvfp4"], {}),
        "expand": (nibblas.convert_checkpoint, [packed, out, "bf16"], {}),
        "copy": (nibblas.convert_checkpoint, [packed, out, "compressed-tensors"], {}),
        "inspect": (nibblas.inspect_checkpoint, [packed], {}),
        "against": (nibblas.inspect_checkpoint, [packed], {"against": floats}),
    }[call]
    os.utime(file, (0, 0))
    with pytest.raises(OSError, match=f"{file.parent.name}/{file.name}: the file was truncated"):
        function(*arguments, **options, progress=lambda done, _: done or change(file))
    assert sorted(os.listdir(tmp_path)) == ["in", "q"]


def test_an_input_that_is_replaced_by_another_file_is_read_as_it_was(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "in")
    (tmp_path / "other").write_text("")

    def replace(done, _):
        if not done:
            (tmp_path / "other").replace(model / "model.safetensors")

    report = nibblas.quantize_checkpoint(model, tmp_path / "a", "mxfp4", progress=replace)
    assert report.error == nibblas.quantize_checkpoint(MODEL, tmp_path / "b", "mxfp4").error


OWN_FAULT = """
import mmap, sys, nibblas
with open(sys.argv[2], "wb+") as file:
    file.truncate(1)
    mapped = mmap.mmap(file.fileno(), 1)
    file.truncate(0)
nibblas.inspect_checkpoint(sys.argv[1], progress=lambda *_: mapped[0])
"""


@pytest.mark.parametrize("options", [[], ["-X", "faulthandler"]])
def test_a_fault_elsewhere_goes_where_it_would_have_gone(tmp_path, options):
    words = [sys.executable, *options, "-c", OWN_FAULT, MODEL, tmp_path / "file"]
    done = subprocess.run(words, capture_output=True, text=True, check=False, timeout=60)
    assert done.returncode == -signal.SIGBUS
    assert ("Bus error" in done.stderr) == bool(options)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_handler_lasts_only_for_the_call():
    def is_caught():
        caught = Path("/proc/self/status").read_text().split("SigCgt:")[1].split()[0]
        return bool(int(caught, 16) >> signal.SIGBUS - 1 & 1)

    during, had_handler = [], faulthandler.disable()
    try:
        nibblas.inspect_checkpoint(MODEL, progress=lambda *_: during.append(is_caught()))
        assert all(during)
        assert not is_caught()
    finally:
        if had_handler:
            faulthandler.enable(sys.__stderr__)
