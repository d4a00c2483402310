"""Every architecture that llama.cpp's own tests can make a random model of."""

import os
import subprocess
from pathlib import Path

import pytest
from llama_support import PROMPT, context_of, counting, decode, error, loaded, logits

from bench.llama.switch import back_end

FOLDER = Path(__file__).parents[2] / "build/llama/src"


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
    for path in paths:
        for run in logits, unfused:
            stock = run(path)
            with back_end(), counting() as steps:
                assert error(run(path), stock) < 2e-3, path.name
            assert steps["product"], path.name
        path.unlink()
    assert len(paths) > 100
