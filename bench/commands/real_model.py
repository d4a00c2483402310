"""Perplexity and time on a real model. Both tools' outputs are run by transformers alone."""

import argparse
import json
import math
import platform
import statistics
import subprocess
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from .runs import quantize, row, seconds, table, verdict

WINDOW = 512
SPEEDUP = 10


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["model*.safetensors", "*.json", "*.txt"]))


def run_peer(options: argparse.Namespace, way: str, model: Path, folder: Path) -> dict[str, float]:
    script = Path(__file__).with_name("peer.py")
    words = [options.peer, "-P", script, way, model, folder, *options.formats]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{done.stderr}\nllmcompressor failed; --peer names a Python that has it")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def load(folder: Path) -> Any:
    """In f32, after the first pass has decompressed the weights as any user's would."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(torch.zeros(1, 1, dtype=torch.long))
    return torch.nn.Module.float(model)  # transformers' own method refuses a quantized model


def score(
    model: Any, windows: torch.Tensor, original: Any, states: list[torch.Tensor]
) -> tuple[float, float]:
    """The perplexity, and the mean KL divergence from the original's predictions."""
    loss = divergence = 0.0
    for window, state in zip(windows, states, strict=True):
        logs = model(window[None]).logits[0, :-1].log_softmax(-1)
        expected = original.lm_head(state).log_softmax(-1)
        loss += float(torch.nn.functional.nll_loss(logs, window[1:]))
        divergence += float(
            torch.nn.functional.kl_div(logs, expected, reduction="batchmean", log_target=True)
        )
    return math.exp(loss / len(windows)), divergence / len(windows)


def quality(options: argparse.Namespace, work: Path) -> None:
    torch.set_grad_enabled(False)
    model = find(options.model)
    name = options.text or f"the language reference in Python {platform.python_version()}"
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids[
        0
    ]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    if not len(windows):
        raise SystemExit(f"{name} has fewer than {WINDOW} tokens")
    count = max(options.tokens // WINDOW, 1)
    windows = windows[:: max(len(windows) // count, 1)][:count]

    original = load(model)
    states = [original.model(window[None]).last_hidden_state[0, :-1] for window in windows]
    run_peer(options, "oneshot", model, work / "peer")
    table(
        f"Perplexity (and KL divergence) on {windows.numel()} tokens of {name}. "
        f"The original has {score(original, windows, original, states)[0]:.3f}.",
        *["format", "nibblas", "llmcompressor"],
    )
    for format in options.formats:
        words = quantize(options.command, model, work / "ours", format, options.rounding)
        seconds(words, work / "ours")
        ours, theirs = (
            score(load(folder), windows, original, states)
            for folder in (work / "ours", work / "peer" / format)
        )
        cells = ["{:.3f} ({:.4f})".format(*figures) for figures in (ours, theirs)]
        row(format, verdict(cells[0], ours[0] <= theirs[0]), cells[1])


def speed(options: argparse.Namespace, work: Path) -> None:
    model = find(options.model)
    ways = [run_peer(options, way, model, work / way) for way in ("oneshot", "model_free")]
    table(
        "Time, without llmcompressor's imports.",
        "format",
        "nibblas",
        "oneshot",
        "model_free_ptq",
        "over the faster",
    )
    for format in options.formats:
        words = quantize(options.command, model, work / "ours", format, "search")
        ours = statistics.median(seconds(words, work / "ours") for _ in range(5))
        theirs = [way[format] for way in ways]
        ratio = min(theirs) / ours
        row(
            format,
            *[f"{t:.3f} s" for t in (ours, *theirs)],
            verdict(f"{ratio:.1f}x", ratio >= SPEEDUP),
        )
