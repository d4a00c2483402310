"""Perplexity and time on a real model. Both tools' outputs are run by transformers alone."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

import nibblas

from .runs import quantize, row, seconds, table, verdict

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


def quality(options: argparse.Namespace, work: Path) -> None:
    model = find(options.model)
    run_peer(options, "oneshot", model, work / "peer")
    outputs: list[Path] = []
    for format in options.formats:
        ours = work / f"ours-{format}"
        seconds(quantize(options.command, model, ours, format, options.rounding), ours)
        outputs += ours, work / "peer" / format
    found = nibblas.evaluate(
        outputs, against=model, text=options.text, tokens=options.tokens, loader="transformers"
    )
    table(
        f"Perplexity (and KL divergence) on {found.tokens} tokens. "
        f"The original has {found.perplexity.value:.3f}.",
        *["format", "nibblas", "llmcompressor"],
    )
    for format, *pair in zip(options.formats, found.scores[::2], found.scores[1::2], strict=True):
        cells = [f"{score.perplexity.value:.3f} ({score.kl.value:.4f})" for score in pair]
        row(format, verdict(cells[0], pair[0].perplexity <= pair[1].perplexity), cells[1])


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
