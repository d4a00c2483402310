"""Every architecture that llama.cpp's own tests can make a random model of."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import pytest
from llama_support import PROMPT, context_of, counting, decode, error, loaded, logits

from bench.llama import files
from bench.llama.switch import back_end

FOLDER = Path(__file__).parents[2] / "build/llama/src"


def strengthened(path):
    """The model at a trained one's scale. As llama.cpp makes it, its blocks barely move the logits,
    and the small scale beside each weight keeps every layer from being fused."""
    reader, result = gguf.GGUFReader(path), path.with_suffix(".strong")
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(result, fields.pop("general.architecture").contents())
    for key, field in fields.items():
        if field.contents() != []:
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        name, values = tensor.name, tensor.data
        if (
            re.search(r"(attn_|ffn_|ssm_|output).*\.(input_|k_|v_)?scale$", name)
            and values.size <= 16
        ):
            continue
        # Sharp attention would magnify each rounding, so the queries' norms stay small.
        if re.search(r"(?<!_q_)norm.*weight$|scale$", name):
            values = values + 1
        elif values.ndim > 1 and name.endswith("weight") and values.dtype.kind == "f":
            values = values / (values.std() * values.shape[-1] ** 0.5)
        writer.add_tensor(name, values)
    path.unlink()
    return files.finish(writer, result)


def unfused(path):
    """A longer prompt, without flash attention."""
    with loaded(path) as model, context_of(model, flash_attn_type=0) as context:
        return decode(context, PROMPT * 3)


@pytest.mark.skipif(not os.environ.get("NIBBLAS_STRESS"), reason="for `make stress`")
def test_each_gives_the_logits_of_llama_cpp_alone(binaries, tmp_path, monkeypatch):
    includes = [f"-I{FOLDER / name}" for name in ("include", "ggml/include", "common", "vendor")]
    libraries = [
        binaries / f"lib{name}.so" for name in ("llama-common", "llama", "ggml", "ggml-base")
    ]
    source = FOLDER / "tests/test-llama-archs.cpp"
    build = "c++", "-std=c++17", source, *includes, *libraries, f"-Wl,-rpath,{binaries}"
    for command in build, ("./a.out", "--seed", "1", "--out", "."):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    monkeypatch.setenv("NIBBLAS_PRECISION", "accurate")
    paths = sorted(tmp_path.glob("*.gguf"))
    layers = Counter()
    for path in map(strengthened, paths):
        for run in logits, unfused:
            stock = run(path)
            with back_end(), counting() as steps:
                assert error(run(path), stock) < 2e-3, path.name
            assert steps["product"], path.name
        layers.update(step for step in steps if "layer" in step)
        path.unlink()
    assert min(layers["dense layer"], layers["expert layer"]) > 40
