"""What lies beside an input's weights is carried over, named in a note, or refused."""

import json

import pytest
from checkpoints import contents, gaussian, llama, load, put, save
from cli_support import TROUBLE, USAGE, refusal, run, run_json
from safetensors.numpy import save_file

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 17209920\n"


@pytest.fixture(params=["quantize", "convert"])
def command(request, tmp_path):
    """An input folder, and the words that rewrite it as "out"."""
    model = save(tmp_path / "in", llama(32, 32), codec="./codec", _name_or_path="onnx")
    if request.param == "quantize":
        return model, ["quantize", model, "-o", tmp_path / "out", "--format", "mxfp4"]
    run("quantize", model, "-o", tmp_path / "q", "--format", "mxfp4")
    return tmp_path / "q", ["convert", tmp_path / "q", "-o", tmp_path / "out", "--to", "bf16"]


def modules(*paths):
    return {"modules.json": json.dumps([{"path": path} for path in ("", *paths)])}


def side_files(folder):
    found = {name: data for name, data in contents(folder).items() if data is not True}
    del found["config.json"], found["model.safetensors"]
    return found


def test_every_file_is_carried_or_noted(command, tmp_path):
    model, words = command
    carried = [
        *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"),
        *("heads/a/deep/pytorch_model.bin", "speech_tokenizer/model.safetensors", "codec/x.bin"),
        *("colbert_linear.pt", "code/__init__.py", "code/layers/rope.py", "README.md"),
    ]
    files = {name: name for name in carried} | {"voices.npy": "0123456" * 1_000_000}
    files |= modules("1_Pooling", "./2_Dense/", "3_Normalize", "heads/a", "heads/a/deep")
    noted = ["consolidated.00.pth", "model.gguf", "optimizer.pt", "params.json", "plot.png"]
    put(model, files | dict.fromkeys([*noted, "onnx/model.onnx", ".env", "2_Dense/.secret"], ""))
    notes = run_json(*words)["notes"]
    assert side_files(tmp_path / "out") == {name: text.encode() for name, text in files.items()}
    assert sorted(note["name"] for note in notes) == sorted([*noted, "onnx"])
    assert run_json(*words, "--force")["notes"] == notes


def test_further_weights_are_carried_but_not_a_second_version(command, tmp_path):
    model, words = command
    save_file(gaussian({"mtp.fc.weight": (4, 4)}), model / "model_mtp.safetensors")
    save_file(llama(32, 32), model / "model.fp16.safetensors")
    for options in [], ["--force"]:
        assert [n["name"] for n in run_json(*words, *options)["notes"]] == [
            "model.fp16.safetensors"
        ]
    assert "mtp.fc.weight" in load(tmp_path / "out")
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_an_adapter_is_refused_with_the_way_out(command, tmp_path):
    model, words = command
    put(model, {"adapter_config.json": '{"peft_type": "LORA"}'})
    save_file(gaussian({"lora_A.weight": (4, 32)}), model / "adapter_model.safetensors")
    assert "merge_and_unload" in refusal(*words, status=USAGE)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "2_Dense/model.safetensors", "head.safetensors", "modules.json"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_git_lfs_pointer_is_refused(command, tmp_path, name, line_end):
    model, words = command
    put(model, modules("2_Dense") | {name: POINTER.replace("\n", line_end)})
    assert f"{name}: it is a Git LFS pointer" in refusal(*words, status=TROUBLE)
    assert not (tmp_path / "out").exists()


def test_a_pointer_to_what_is_not_needed_does_no_harm(command):
    model, words = command
    put(model, dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors"], POINTER))
    assert [note["name"] for note in run_json(*words)["notes"]] == ["consolidated.safetensors"]


@pytest.mark.parametrize("path", ["../private", "/etc", "a/../../private", None])
def test_a_module_must_be_a_subfolder(command, path):
    model, words = command
    put(model, modules(path))
    assert "modules.json: " in refusal(*words, status=TROUBLE)


def test_a_module_that_links_out_of_the_folder_is_refused(command, tmp_path):
    model, words = command
    (put(model, modules("2_Dense")) / "2_Dense").symlink_to(put(tmp_path / "private", {"key": ""}))
    assert "put a copy in its place" in refusal(*words, status=USAGE)


def test_a_folder_of_links_to_a_model_gives_the_same_output(tmp_path):
    files = modules("1_Pooling") | {"1_Pooling/config.json": "{}"}
    real, links = put(save(tmp_path / "real", llama(32, 32)), files), tmp_path / "links"
    (links / "1_Pooling").mkdir(parents=True)
    for name in [*files, "config.json", "model.safetensors"]:
        (links / name).symlink_to(real / name)
    run("quantize", links, "-o", tmp_path / "out", "--format", "mxfp4")
    assert side_files(tmp_path / "out") == side_files(real)
