"""Draws the README's chart from the benchmark's JSON: `python -m bench.chart out.json out.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FORMATS = "mxfp4", "nvfp4", "int4-g128", "int8-g32", "fp8-channel"
ROWS = 1, 16, 512
PEERS = {"ggml": "ggml", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "PyTorch"}
COLOURS = "#0b5cad", "#7db3e8", "#c75b12", "#e8b02e", "#6b6b6b", "#b5b5b5"
LABELS = "nibblas, fast", "nibblas, accurate", *PEERS.values()

Record = dict[str, Any]


def _rates(records: list[Record]) -> dict[str, float]:
    """Each library's best GOP/s in one format. A peer's stand-in format counts as its own."""
    rates = {f"nibblas, {record['precision']}": record["rate"] for record in records}
    for name, other in records[0]["against"].items():
        if label := PEERS.get(name.split()[0]):
            rates[label] = max(rates.get(label, 0), records[0]["rate"] / other["speedup"])
    return rates


def _draw(axes: Axes, records: list[Record]) -> None:
    height = 1 / (len(LABELS) + 1)
    for place, format in enumerate(FORMATS):
        rates = _rates([record for record in records if record["format"] == format])
        for slot, label in enumerate(label for label in LABELS if label in rates):
            y = place + (slot - (len(rates) - 1) / 2) * height
            axes.barh(y, rates[label], height, color=COLOURS[LABELS.index(label)], label=label)
    axes.set_yticks(range(len(FORMATS)), FORMATS)
    axes.set_xlabel("GOP/s")
    axes.spines[["top", "right"]].set_visible(False)


def draw(report: Record, path: Path) -> None:
    dense = [record for record in report["results"] if record["section"] == "dense"]
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    for axes, rows in zip(figure.subplots(1, len(ROWS), sharey=True), ROWS, strict=True):
        _draw(axes, [record for record in dense if record["rows"] == rows])
        axes.set_title(f"{rows} row{'s' * (rows > 1)}", fontsize="medium")
    axes.invert_yaxis()
    bars = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    shown = [label for label in LABELS if label in bars]
    figure.legend(
        [bars[label] for label in shown], shown, loc="outside lower center", ncols=6, frameon=False
    )
    figure.suptitle(f"{dense[0]['shape']} weights on {report['setting']['machine']}")
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    """The same figure always gives the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nibblas"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    draw(json.loads(source.read_text()), target)
