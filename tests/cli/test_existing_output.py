"""A folder that exists stays the same folder, and loses only the checkpoint that is replaced."""

import ctypes
import itertools
import os
import shutil
import signal
import subprocess

import pytest
from checkpoints import contents, decode, llama, put, save
from cli_support import TROUBLE, USAGE, refusal, run, run_json

MODULES = '[{"path": ""}, {"path": "1_Pooling"}]'


@pytest.fixture
def model(tmp_path):
    return put(save(tmp_path / "in", llama(32, 32)), {"tokenizer.json": "new"})


def arguments(model, out, *options):
    return ["quantize", model, "-o", out, "--format", "mxfp4", *options]


def without_privileges():
    """Root would write anywhere, so it starts the command with no capabilities."""
    set_secure_bits, no_root = 28, 1
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(set_secure_bits, no_root, 0, 0, 0) == 0


def test_force_removes_the_old_checkpoint_and_nothing_else(model, tmp_path):
    out, fresh = tmp_path / "out", tmp_path / "fresh"
    run("quantize", model, "-o", out, "--format", "nvfp4", "--shard-size", "2kB")
    old = ["tokenizer.json", "merges.txt", "chat_template.jinja", "hf_quant_config.json"]
    old += ["additional_chat_templates/tools.jinja", "1_Pooling/config.json"]
    put(out, dict.fromkeys(old, "old") | {"modules.json": MODULES})
    mine = ["train.py", "notes.md", "results.json", "tokenizer_notes.txt", "optimizer.pt"]
    mine += [".git/HEAD", "lora/adapter_model.safetensors", "1_Pooling/why.txt", "eval/config.json"]
    put(out, dict.fromkeys(mine, "mine"))
    run(*arguments(model, out, "--force"))
    run(*arguments(model, fresh))
    assert contents(out) == contents(put(fresh, dict.fromkeys(mine, "mine")))


def test_an_edited_model_card_stays(model, tmp_path):
    out = tmp_path / "out"
    run(*arguments(put(model, {"README.md": "theirs", "modeling_x.py": "code"}), out))
    put(out, {"README.md": "mine"})
    [note] = run_json(*arguments(model, out, "--force"))["notes"]
    assert (note["name"], (out / "README.md").read_text()) == ("README.md", "mine")


def test_a_later_step_of_training_replaces_an_earlier_one(model, tmp_path):
    out = tmp_path / "out"
    run(*arguments(put(model, {"trainer_state.json": "1", "head.pt": "weights"}), out))
    (model / "head.pt").unlink()
    report = run_json(*arguments(put(model, {"trainer_state.json": "2"}), out, "--force"))
    notes = {note["name"]: note["message"] for note in report["notes"]}
    assert "the new model does not have it" in notes["head.pt"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("adapter_config.json", "loaders would take"),
        ("adapter_model.safetensors", "loaders would take"),
        ("consolidated.safetensors", "loaders would take"),
        ("modeling_x.py", "would overwrite"),
        ("LICENSE", "would overwrite"),
        ("additional_chat_templates", "would overwrite"),
    ],
)
def test_a_file_that_could_not_stay_is_a_refusal(model, tmp_path, name, message):
    put(model, dict.fromkeys(["modeling_x.py", "LICENSE", "additional_chat_templates/a.jinja"], ""))
    out = put(save(tmp_path / "out", llama(32, 32)), {name: "mine"})
    before = contents(tmp_path)
    text = refusal(*arguments(model, out, "--force"), status=USAGE)
    assert f'"{name}"' in text
    assert message in text
    assert contents(tmp_path) == before


def test_nothing_behind_a_link_in_the_output_is_removed(model, tmp_path):
    shared = put(tmp_path / "shared", {"tools.jinja": "mine", "config.json": "mine"})
    out = put(save(tmp_path / "out", llama(32, 32)), {"modules.json": MODULES})
    (out / "additional_chat_templates").symlink_to(shared)
    (out / "1_Pooling").symlink_to(shared)
    (out / "tokenizer.json").symlink_to(shared / "config.json")
    run(*arguments(model, out, "--force"))
    assert contents(shared) == {"tools.jinja": b"mine", "config.json": b"mine"}


def test_the_current_folder_keeps_its_identity_under_a_read_only_parent(model, tmp_path):
    out = tmp_path / "parent" / "out"
    (out / "lost+found").mkdir(parents=True)
    out.chmod(0o750)
    out.parent.chmod(0o555)
    before = out.stat()[:3]
    for options in [], ["--force"]:
        run(*arguments(model, ".", *options), cwd=out, preexec_fn=without_privileges)
        assert out.stat()[:3] == before
        assert len(decode(out)) == 7
    out.parent.chmod(0o755)


def test_a_mount_point_is_filled(model, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    alone = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs none "$0"'
    if not shutil.which("unshare") or subprocess.run([*alone, mount, out], check=False).returncode:
        pytest.skip("this user cannot have mounts of their own")
    words = [os.environ["NIBBLAS_COMMAND"], *arguments(model, out)]
    script = f'{mount} && "$@" >&2 && "$@" --force >&2 && ls -A "$0"'
    done = subprocess.run([*alone, script, out, *words], capture_output=True, check=True)
    assert done.stdout.split() == [b"config.json", b"model.safetensors", b"tokenizer.json"]


@pytest.mark.parametrize(
    ("out", "protected"),
    [("empty", "empty"), ("empty/new", "empty"), ("old", "old"), ("old", "old/1_Pooling")],
)
def test_a_write_protected_output_fails_at_the_start(tmp_path, out, protected):
    tensors = llama(32, 32)
    tensors["model.norm.weight"][0] = float("nan")  # which a run that got further would report
    model = save(tmp_path / "in", tensors)
    (tmp_path / "empty").mkdir()
    put(save(tmp_path / "old", tensors), {"modules.json": MODULES, "1_Pooling/config.json": ""})
    (tmp_path / protected).chmod(0o555)
    before = contents(tmp_path)
    words = arguments(model, tmp_path / out, "--force")
    assert "Permission denied" in run(*words, status=TROUBLE, preexec_fn=without_privileges).stderr
    assert contents(tmp_path) == before
    (tmp_path / protected).chmod(0o755)


@pytest.mark.parametrize("fault", ["signal=KILL", "error=EIO"])
def test_a_fault_at_any_rename_leaves_one_whole_model(model, tmp_path, fault):
    trace = ["strace", "-qq", "-o", os.devnull, "-e", "trace=/^rename"]
    if not shutil.which("strace") or subprocess.run([*trace, "true"], check=False).returncode:
        pytest.skip("it needs strace")
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    run("quantize", model, "-o", old, "--format", "int4-g32", "--shard-size", "6kB")
    put(old, {"tokenizer.json": "old", "additional_chat_templates/tools.jinja": "old"})
    run(*arguments(model, new, "--shard-size", "6kB"))
    words = [os.environ["NIBBLAS_COMMAND"], *arguments(model, out, "--shard-size", "6kB")]
    for step in itertools.count(2):  # the first only names the lock
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(old, out)
        inject = ["-e", f"inject=/^rename:{fault}:when={step}"]
        done = subprocess.run(
            [*trace, *inject, *words, "--force"], capture_output=True, check=False
        )
        if done.returncode == 0:
            break
        if fault == "error=EIO":
            assert (done.returncode, contents(out)) == (TROUBLE, contents(old))
            continue
        assert done.returncode == -signal.SIGKILL
        visible = {name: data for name, data in contents(out).items() if name[0] != "."}
        if visible != contents(old):
            run("inspect", out, status=TROUBLE)
        assert "--force replaces it" in refusal(*words[1:], status=USAGE)
        assert contents(out) in (contents(old), contents(new))
    assert step > len(contents(old)) + len(contents(new))
    assert contents(out) == contents(new)
