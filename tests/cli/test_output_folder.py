"""An output appears whole or not at all, and never costs the user anything."""

import contextlib
import fcntl
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import termios

import pytest
from checkpoints import BLOCK, contents, decode, llama, save
from cli_support import TROUBLE, USAGE, assemble, refusal, run


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "in", llama())


def arguments(model, out, *options):
    return ["quantize", model, "-o", out, "--format", "mxfp4", *options]


@contextlib.contextmanager
def held_at_its_first_progress(*words):
    """Runs the command on a terminal whose output is suspended, so that its bar blocks it."""
    ours, theirs = pty.openpty()
    termios.tcflow(theirs, termios.TCOOFF)
    command = [os.environ["NIBBLAS_COMMAND"], *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs) as process:
        try:
            while not any("config.json.partial" in step[2] for step in os.walk(words[3].parent)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    pytest.fail(f"it ended with {process.wait(0.005)}")
            yield process, lambda: termios.tcflow(theirs, termios.TCOON), ours
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_an_output_is_replaced_only_with_force(model, tmp_path):
    out = tmp_path / "new" / "folders" / "out"
    run("quantize", model, "-o", f"{out}/", "--format", "nvfp4", "--shard-size", "40kB")
    before = contents(out)
    assert "--force replaces it" in refusal(*arguments(model, out), status=USAGE)
    assert contents(out) == before
    out.chmod(0o700)
    run(*arguments(model, out, "--force"))
    assert sorted(contents(out.parent)) == ["out", "out/config.json", "out/model.safetensors"]
    assert out.stat().st_mode & 0o777 == 0o700


def test_an_empty_folder_behind_a_link_is_filled(model, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    run(*arguments(model, tmp_path / "link"))
    assert len(decode(tmp_path / "real")) == 7


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("in", "in", "would be the input"),
        ("in", "alias", "would be the input"),
        ("in", "in/more/out", "inside it"),
        ("in", ".", "holds the input"),
        ("in/model.safetensors", "in", "holds the input"),
        ("links", "in", "holds the input"),
        ("links to links", "links", "holds the input"),
        ("in", "photos", "not a checkpoint"),
        ("in", "photos/cat.png", "not a folder"),
    ],
)
def test_force_never_destroys_the_input_or_other_data(model, tmp_path, source, out, message):
    (tmp_path / "alias").symlink_to("in")
    for folder, target in ("links", "in"), ("links to links", "links"):
        (tmp_path / folder).mkdir()
        for file in model.iterdir():
            (tmp_path / folder / file.name).symlink_to(f"../{target}/{file.name}")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.png").write_text("cat")

    before = contents(tmp_path)
    words = arguments(tmp_path / source, tmp_path / out, "--force")
    assert message in refusal(*words, status=USAGE)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("room", [0, 20_000])
def test_running_out_of_room_leaves_the_old_output(model, tmp_path, room):
    out = save(tmp_path / "out", llama())
    before = contents(tmp_path)
    done = run(
        *arguments(model, out, "--force"),
        status=TROUBLE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert "cannot write model.safetensors" in done.stderr
    assert contents(tmp_path) == before


def test_a_failure_leaves_no_new_parents(tmp_path):
    tensors = llama()
    tensors["model.norm.weight"][0] = float("nan")
    model = save(tmp_path / "in", tensors)
    run(*arguments(model, tmp_path / "new" / "folders" / "out"), status=TROUBLE)
    assert os.listdir(tmp_path) == ["in"]


def test_a_kill_leaves_no_model_and_the_next_run_sweeps_up(model, tmp_path):
    with held_at_its_first_progress(*arguments(model, tmp_path / "out")):
        run(*arguments(model, tmp_path / "beside"))
        [staging] = tmp_path.glob(".*")  # which a run beside a living one must spare
    assert not (tmp_path / "out").exists()
    assert {file.suffix for file in (staging / "new").iterdir()} == {".partial"}
    run(*arguments(model, tmp_path / "other"))
    assert not staging.exists()


def test_two_runs_never_fill_one_folder(model, tmp_path):
    out = save(tmp_path / "out", llama())
    words = arguments(model, out, "--force")
    with held_at_its_first_progress(*words):
        assert "another run is writing" in refusal(*words, status=USAGE)
    run(*words)
    assert sorted(contents(out)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cleans_up(model, tmp_path, number):
    before = contents(tmp_path)
    with held_at_its_first_progress(*arguments(model, tmp_path / "out")) as (process, resume, _):
        process.send_signal(number)
        resume()
        assert process.wait(60) == -number
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("name", "status"), [("results.csv", 0), ("helper.py", USAGE)])
def test_files_that_appear_at_the_output_meanwhile_survive(model, tmp_path, name, status):
    (model / "helper.py").write_text("the model's")
    out = save(tmp_path / "out", llama())
    with held_at_its_first_progress(*arguments(model, out, "--force")) as (process, resume, _):
        (out / name).write_text("mine")
        resume()
        assert process.wait(60) == status
    assert (out / name).read_text() == "mine"


def test_a_folder_that_appears_meanwhile_is_filled(model, tmp_path):
    out = tmp_path / "out"
    with held_at_its_first_progress(*arguments(model, out)) as (process, resume, _):
        out.mkdir()
        inode = out.stat().st_ino
        resume()
        assert process.wait(60) == 0
    assert (out.stat().st_ino, len(decode(out))) == (inode, 7)


def test_an_input_that_is_truncated_meanwhile_is_an_error(model, tmp_path):
    with held_at_its_first_progress(*arguments(model, tmp_path / "out")) as (process, resume, ours):
        os.truncate(model / "model.safetensors", 5000)
        resume()
        assert process.wait(60) == TROUBLE
        assert b"model.safetensors: the file was truncated" in os.read(ours, 1 << 16)
    assert os.listdir(tmp_path) == ["in"]


def test_only_a_terminal_gets_a_progress_bar(model, tmp_path):
    assert run(*arguments(model, tmp_path / "piped")).stderr == ""
    with held_at_its_first_progress(*arguments(model, tmp_path / "out")) as (process, resume, ours):
        resume()
        assert process.wait(60) == 0
        fcntl.fcntl(ours, fcntl.F_SETFL, os.O_NONBLOCK)
        shown = os.read(ours, 1 << 16).decode()
    assert re.search(r"\rquantizing \[#+\] 100% +0:0\d left", shown)
    assert shown.endswith("\r\x1b[K")


def test_memory_does_not_grow_with_a_stack_of_experts(tmp_path):
    shapes = {"gate_up_proj": [4, 8192, 4096], "down_proj": [4, 4096, 4096]}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * shape[0] * shape[1] * shape[2]]
        header[f"{BLOCK}.mlp.experts.{name}"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": offsets,
        }
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    with open(tmp_path / "in" / "model.safetensors", "wb") as file:
        file.truncate(file.write(assemble(header)) + end)

    # A child's peak starts from its parent's, so a small process comes between.
    command = [os.environ["NIBBLAS_COMMAND"], *arguments(tmp_path / "in", tmp_path / "out")]
    measure = "import os, sys; a = sys.argv[1:]; print(os.wait4(os.spawnv(1, a[0], a), 0)[2][2])"
    done = subprocess.run(
        [sys.executable, "-c", measure, *command, "--threads", "2"], capture_output=True, check=True
    )
    assert int(done.stdout.split()[-1]) * 1024 < end / 4
    (tmp_path / "out" / "model.safetensors").unlink()
