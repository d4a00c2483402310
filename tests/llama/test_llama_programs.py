"""A real model through the programs of `make llama`."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import pytest

pytestmark = pytest.mark.skipif(not os.environ.get("NIBBLAS_STRESS"), reason="for `make stress`")

FOLDER = Path(__file__).parents[2] / "build/llama"
OURS, STOCK = FOLDER / "bin", FOLDER / "build/bin"
PACKED = re.compile(r"nibblas model buffer size = +(\d+)")


def run(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def floats():
    path = FOLDER / "smollm2-f16.gguf"
    if not path.exists():
        from huggingface_hub import snapshot_download

        wanted = ["*.json", "*.safetensors", "*.txt"]
        source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted)
        script, partial = FOLDER / "src/convert_hf_to_gguf.py", path.with_suffix(".partial")
        run(sys.executable, script, source, "--outtype", "f16", "--outfile", partial)
        partial.rename(path)
    return path


def quantized(floats, kind, folder):
    run(STOCK / "llama-quantize", floats, folder / "model.gguf", kind)
    return folder / "model.gguf"


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q4_0", "Q8_0"])
def test_perplexity_is_within_half_a_percent_of_stocks(floats, kind, tmp_path):
    # Rounding alone moves the score of 8 chunks by a quarter of a percent, so it takes more.
    (tmp_path / "text").write_text("".join(topics.values())[:150_000])
    model, scores = quantized(floats, kind, tmp_path), {}
    for programs in STOCK, OURS:
        arguments = "-m", model, "-f", tmp_path / "text", "--chunks", "32", "-lv", "4"
        log = run(programs / "llama-perplexity", *arguments)
        assert bool(PACKED.search(log)) == (programs == OURS)
        scores[programs] = float(re.search(r"Final estimate: PPL = (\S+)", log)[1])
    print(f"{kind}: {scores[OURS]} against {scores[STOCK]}")
    assert scores[OURS] < 1.005 * scores[STOCK]


def test_llama_bench_takes_the_back_end_by_its_path(floats):
    path = str(OURS / "libggml-nibblas.so")
    arguments = "-m", floats, "-p", "16", "-n", "2", "-r", "1", "-v"
    assert (
        int(PACKED.search(run(STOCK / "llama-bench", *arguments, GGML_BACKEND_PATH=path))[1]) > 200
    )


def test_the_cli_answers(floats):
    arguments = "-p", "What is the capital of France?", "--single-turn", "--temp", "0", "-n", "16"
    assert "Paris" in run(OURS / "llama-cli", "-m", floats, *arguments)


def test_the_server_answers_a_chat_request(floats, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, address = quantized(floats, "Q4_K_M", tmp_path), f"http://127.0.0.1:{port}"
    command = OURS / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "temperature": 0, "max_tokens": 16}).encode()
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen([*command, "-lv", "4"], stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(OSError):
                    opener.open(f"{address}/health").close()
                    break
                time.sleep(0.1)
            with opener.open(f"{address}/v1/chat/completions", body, timeout=300) as response:
                answer = json.load(response)["choices"][0]["message"]["content"]
        finally:
            server.terminate()
    text = (tmp_path / "log").read_text()
    assert "Paris" in answer
    assert PACKED.search(text)
    assert "set to disabled" not in text  # as flash attention would be, if we claimed it too soon
