"""What the command hands over to Python: hub ids, calibration and `eval`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkpoints import contents, llama, put, save
from cli_support import TROUBLE, USAGE, refusal, run, run_json
from gguf_files import write_gguf

import nibblas

STAND_INS = Path(__file__).parent / "stand_ins"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Works in a folder whose modules must never be imported."""
    monkeypatch.setenv("NIBBLAS_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", f"{STAND_INS}:{Path(nibblas.__file__).parents[1]}")
    monkeypatch.setenv("HUB", str(tmp_path / "hub"))
    monkeypatch.chdir(
        put(tmp_path, dict.fromkeys(["nibblas.py", "json.py"], "raise SystemExit(9)"))
    )
    return save(tmp_path / "hub/someone/model", llama())


def asked(stderr):
    return json.loads(stderr.partition("asked ")[2].splitlines()[0])


def test_a_calibrated_run_prints_the_usual_report(model, tmp_path):
    common = "--format", "int4-g64", "--set", "mlp=mxfp4", "--ignore", "o_proj,none", "--json"
    plain = json.loads(run("quantize", model, "-o", "plain", *common).stdout)
    put(tmp_path, {"text.txt": "words"})
    more = "--calibrate", "text.txt", "--tokens", 64, "--seed", 7, "--device", "cpu"
    done = run("quantize", model, "-o", "new/out", *more, *common)
    assert asked(done.stderr) == {
        "text": "text.txt", "tokens": 64, "seed": 7, "device": "cpu",
        "mixed": False, "resumed": False,
    }  # fmt: skip
    report = json.loads(done.stdout)
    for each in report, plain, *report["layers"], *plain["layers"]:
        each["error"] = each["error"] and pytest.approx(each["error"], 0.2)
    assert report | {"seconds": 0, "output": "plain"} == plain | {"seconds": 0}
    assert os.listdir("new") == ["out"]
    assert contents(tmp_path / "new/out") != contents(tmp_path / "plain")


def test_calibration_chooses_the_formats_for_a_size(model):
    done = run("quantize", "--calibrate", model, "-o", "out", "--size", "125kB", "--json")
    assert asked(done.stderr).items() >= {"text": None, "mixed": True}.items()
    formats = {
        each["name"].split(".")[-1]: each["format"] for each in json.loads(done.stdout)["layers"]
    }
    assert formats["o_proj"].startswith("int8")
    assert formats["down_proj"].startswith("int")
    assert 115000 < os.path.getsize("out/model.safetensors") <= 125000


def test_an_interrupted_run_keeps_its_work_and_goes_on(model):
    arguments = "quantize", model, "-o", "out", "--format", "mxfp4", "--calibrate"
    command = [os.path.abspath(os.environ["NIBBLAS_COMMAND"]), *arguments]
    waiting = os.environ | {"CALIBRATION_SECONDS": "100"}
    with subprocess.Popen(command, env=waiting, stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline(), process.stderr.readline()
        assert "another run is calibrating" in refusal(*arguments, status=USAGE)
        process.terminate()
        assert "interrupted; the same command goes on" in process.stderr.read()
    assert process.returncode == -signal.SIGTERM
    assert not os.path.exists("out")
    assert asked(run(*arguments).stderr)["resumed"]
    assert not os.path.exists("out.calibration")


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("-o hub --calibrate", USAGE, "the output"),
        ("-o out --calibrate --set nothing=mxfp8", USAGE, "matches no layer"),
        ("-o out --calibrate --rounding floor", USAGE, "takes the place of rounding"),
        ("-o out --calibrate missing.txt", TROUBLE, "missing.txt"),
        ("-o mine --calibrate", USAGE, "move it away"),
        ("-o out --seed 0", USAGE, "needs --calibrate"),
    ],
)
def test_refusals_come_before_the_long_run(model, tmp_path, options, status, message):
    before = contents(put(tmp_path, {"mine.calibration/notes.txt": "mine"}))
    arguments = "quantize", model, "--format", "mxfp4", *options.split()
    assert message in refusal(*arguments, status=status)
    assert contents(tmp_path) == before


def test_a_hub_id_is_downloaded_without_other_versions_of_its_weights(model, tmp_path):
    put(model, {"tokenizer.json": "{}", "pytorch_model.bin": "large"})
    write_gguf(model / "f16.gguf", {"blk.0.attn_q.weight": np.ones((2, 32), "f2")})
    assert "needs -o" in refusal("quantize", "someone/model", "--bits", 4, status=USAGE)
    assert not os.path.exists("hub/snapshot")
    run("quantize", "someone/model", "-o", "out", "--format", "mxfp4")
    assert sorted(os.listdir("hub/snapshot")) == sorted(os.listdir("out"))
    assert len(os.listdir("out")) == 3
    assert 0.1 < run_json("inspect", "out", "--against", "someone/model")["error"] < 0.13
    assert run_json("inspect", "someone/model/f16.gguf")["layers"][0]["name"] == "blk.0.attn_q"
    assert "hub does not give it" in refusal("inspect", "someone/other", status=TROUBLE)
    for path in "hub/other", "other/model.gguf":
        assert "No such file" in refusal("inspect", path, status=TROUBLE)


def test_eval_is_listed_and_has_its_own_options():
    assert "\n  eval " in run("--help").stdout
    assert "--against MODEL" in run("help", "eval").stdout
    assert "--against" in run("eval", "out", status=USAGE).stderr


@pytest.mark.parametrize("has_python", [True, False])
def test_without_the_package_it_says_what_to_install(model, tmp_path, monkeypatch, has_python):
    bare = put(tmp_path, {"bare": f'#!/bin/sh\nexec {sys.executable} -E -S "$@"'}) / "bare"
    bare.chmod(0o755)
    monkeypatch.setenv("NIBBLAS_PYTHON", str(bare) if has_python else "no-such-python")
    for words in (
        f"quantize {model} -o out --bits 5 --calibrate",
        "eval out",
        "inspect someone/model",
    ):
        assert "pip install" in refusal(*words.split(), status=USAGE)
