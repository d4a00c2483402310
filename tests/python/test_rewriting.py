"""Whole checkpoints from Python. tests/cli checks what the same calls write."""

import _thread
import functools
import operator
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from samples import assert_same_bits

import nibblas

MODEL = Path(__file__).parents[1] / "producers" / "fixtures" / "float-llama"


def test_quantize_convert_and_inspect(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    written = nibblas.quantize_checkpoint(
        MODEL, ours, "int4-g32", ignore="*.o_proj", shard_bytes=9999
    )
    assert (written.convention, written.problems) == ("compressed-tensors", [])
    assert written.nbytes < written.original_nbytes
    assert len(list(ours.glob("*.safetensors"))) > 1
    left = {layer.name.split(".")[-1] for layer in written.layers if layer.reason}
    assert "o_proj" in left
    assert "q_proj" not in left

    assert nibblas.convert_checkpoint(ours, theirs, "bf16").convention == "float"
    report = nibblas.inspect_checkpoint(ours, against=MODEL)
    worst, (original, quantized, expanded) = (
        report.layers[0],
        map(nibblas.open_checkpoint, [MODEL, ours, theirs]),
    )
    exact, decoded = original.expand(worst.name), quantized.expand(worst.name)
    assert worst.error == pytest.approx(
        np.linalg.norm(decoded - exact) / np.linalg.norm(exact), 1e-4
    )
    assert (worst.format, worst.shape) == ("int4-g32", exact.shape)
    assert_same_bits(
        *(each.expand(worst.name, out_dtype="bfloat16") for each in (quantized, expanded))
    )
    assert sum(kind.weights for kind in report.formats) == sum(
        np.prod(a.shape) for a in report.layers
    )
    assert nibblas.inspect_checkpoint(ours).error is None


def test_problems_are_reported(tmp_path):
    nibblas.quantize_checkpoint(MODEL, tmp_path / "model", "fp8-channel")
    name = "model.layers.0.mlp.up_proj"
    with nibblas.open_checkpoint(tmp_path / "model") as checkpoint:
        scales = checkpoint[name].scales.copy()
    file = tmp_path / "model" / "model.safetensors"
    file.write_bytes(
        file.read_bytes().replace(
            scales.tobytes(), (scales * np.nan).astype(scales.dtype).tobytes()
        )
    )
    (problem,) = nibblas.inspect_checkpoint(file.parent).problems
    assert problem.name.startswith(name)


def test_progress_may_call_nibblas(tmp_path):
    seen = []

    def progress(done, total):
        nibblas.set_threads(len(seen) % 2 + 1)  # which replaces this thread's context
        nibblas.quantize(np.ones((4, 32), np.float32), "mxfp4")
        seen.append((done, total))

    nibblas.quantize_checkpoint(MODEL, tmp_path / "out", "mxfp4", progress=progress)
    assert seen == sorted(seen)
    assert 0 < seen[-1][0] == seen[-1][1]


def test_an_exception_from_progress_leaves_no_output(tmp_path):
    with pytest.raises(ZeroDivisionError):
        nibblas.quantize_checkpoint(MODEL, tmp_path / "out", "mxfp4", progress=lambda *_: 1 / 0)
    assert not os.listdir(tmp_path)


def test_ctrl_c_leaves_no_output(tmp_path):
    # Only C lies between the signal and the call, so it is the call that has to notice.
    arguments = bytes(MODEL), bytes(tmp_path / "out"), "mxfp4", False, 0, None, None, None, ()
    steps = _thread.interrupt_main, functools.partial(nibblas._core.quantize_checkpoint, *arguments)
    with pytest.raises(KeyboardInterrupt):
        list(map(operator.call, steps))
    assert not os.listdir(tmp_path)


def test_an_output_is_replaced_only_by_force(tmp_path):
    output = shutil.copytree(MODEL, tmp_path / "out")
    with pytest.raises(FileExistsError, match="exists"):
        nibblas.quantize_checkpoint(MODEL, output, "mxfp4")
    assert nibblas.open_checkpoint(output).convention == "float"
    nibblas.quantize_checkpoint(MODEL, output, "mxfp4", force=True)
    assert nibblas.open_checkpoint(output).convention == "compressed-tensors"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"path": MODEL / "missing"}, FileNotFoundError, "missing"),
        ({"format": "int3"}, ValueError, "int3"),
        ({"rounding": "up"}, ValueError, "up"),
        ({"loader": "ollama"}, ValueError, "ollama"),
        ({"ignore": [3]}, ValueError, "ignore is 3"),
        ({"progress": True}, ValueError, "progress is True"),
    ],
)
def test_is_refused(tmp_path, options, error, message):
    arguments = {"path": MODEL, "output": tmp_path / "out", "format": "mxfp4"}
    with pytest.raises(error, match=message):
        nibblas.quantize_checkpoint(**arguments | options)
    assert not os.listdir(tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(MODEL, tmp_path / "in"))
    nibblas.quantize_checkpoint("~/in", "~/q", "mxfp4")
    nibblas.convert_checkpoint(b"~/q", Path("~/b"), "bf16")
    assert nibblas.inspect_checkpoint("~/b", against="~/q").problems == []
    assert nibblas.open_checkpoint("~/q").folder == tmp_path / "q"


def test_a_sampled_error_is_marked_as_an_estimate(tmp_path):
    weight = np.random.default_rng(0).standard_normal((512, 128), np.float32)
    save_file({"model.layers.0.mlp.up_proj.weight": weight}, tmp_path / "in.safetensors")
    model, output = tmp_path / "in.safetensors", tmp_path / "out"
    assert nibblas.quantize_checkpoint(model, output, "mxfp4").error_is_estimate is True
    assert nibblas.inspect_checkpoint(output, against=model).error_is_estimate is False
