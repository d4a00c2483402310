"""Time beside `cp`, and memory, on large synthetic models in the page cache."""

import argparse
import json
import math
import re
import shutil
import statistics
import struct
import subprocess
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from .runs import quantize, row, seconds, table, verdict

ROUNDS = 3
MOST_COPIES = 2
Shapes = dict[str, tuple[int, ...]]


def dense(weights: float) -> Shapes:
    """Blocks of Llama-3.1-8B."""
    block = {f"self_attn.{p}_proj": (4096, 4096) for p in "qo"}
    block |= {f"self_attn.{p}_proj": (1024, 4096) for p in "kv"}
    block |= {f"mlp.{p}_proj": (14336, 4096) for p in ("gate", "up")}
    block["mlp.down_proj"] = (4096, 14336)
    count = math.ceil(weights / sum(map(math.prod, block.values())))
    return {f"model.layers.{i}.{n}.weight": s for i in range(count) for n, s in block.items()}


def stacked(weights: float) -> Shapes:
    """One block of DeepSeek-V3's experts, in two tensors."""
    experts = math.ceil(weights / (3 * 2048 * 7168))
    return {
        "model.layers.0.mlp.experts.gate_up_proj": (experts, 4096, 7168),
        "model.layers.0.mlp.experts.down_proj": (experts, 7168, 2048),
    }


def write_model(folder: Path, shapes: Shapes, model_type: str) -> int:
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 24).astype(ml_dtypes.bfloat16).tobytes()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for done in range(0, end, len(values)):
            file.write(values[: end - done])
    return end


def peak_megabytes(words: list[str]) -> float:
    """Resident memory, mapped input included."""
    peak = 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) if found else peak
            time.sleep(0.01)
    return peak * 1024 / 1e6


def report(options: argparse.Namespace, work: Path) -> None:
    model, out = work / "synthetic", work / "out"

    def words_for(format: str, rounding: str) -> list[str]:
        # NVFP4 experts are refused for transformers, which misreads them.
        return quantize(options.command, model, out, format, rounding, "--loader", "vllm")

    for shapes, model_type in (dense, "llama"), (stacked, "deepseek_v3"):
        size = write_model(model, shapes(options.gigabytes * 1e9 / 2), model_type)
        runs = {"cp": ["cp", "-r", "--reflink=never", str(model), str(out)]}
        runs |= {f: words_for(f, "default") for f in options.formats}
        rounds = [
            {name: seconds(words, out) for name, words in runs.items()} for _ in range(ROUNDS)
        ]
        median = {name: statistics.median(times[name] for times in rounds) for name in runs}
        table(
            f"{size / 1e9:.1f} GB, {shapes.__name__}. cp takes {median['cp']:.2f} s.",
            *["format", "plain rounding", "of cp's time", "search", "peak memory"],
        )
        for format in options.formats:
            searched = seconds(words_for(format, "search"), out)
            copies = median[format] / median["cp"]
            row(
                format,
                f"{median[format]:.2f} s",
                verdict(f"{copies:.2f}x", copies <= MOST_COPIES),
                f"{searched:.2f} s",
                f"{peak_megabytes([*runs[format], '--force']):.0f} MB",
            )
        shutil.rmtree(model)
