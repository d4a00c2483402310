"""Draws the benchmark's `llama` section: `python -m bench.llama.chart out.json out.svg`."""

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.chart import Record, save

WORKS = "prompt of 512", "prompt of 4096", "generating"
OURS, STOCK = "#0b5cad", "#b5b5b5"
HEIGHT = 0.38


def _draw(axes: Axes, records: list[Record]) -> None:
    ours = [record["rate"] for record in records]
    speedups = [record["against"]["llama.cpp"]["speedup"] for record in records]
    stock = [rate / speedup for rate, speedup in zip(ours, speedups, strict=True)]
    places = range(len(records))
    axes.barh([y - HEIGHT / 2 for y in places], stock, HEIGHT, color=STOCK, label="llama.cpp")
    bars = axes.barh(
        [y + HEIGHT / 2 for y in places], ours, HEIGHT, color=OURS, label="with nibblas"
    )
    axes.bar_label(bars, [f"{speedup:.1f}x" for speedup in speedups], padding=3, weight="bold")
    axes.set_yticks(places, [f"{record['model']}\n{record['type']}" for record in records])
    axes.set_xlim(0, 1.22 * max(ours))
    axes.set_xlabel("tokens/s")
    axes.spines[["top", "right"]].set_visible(False)


def draw(report: Record, path: Path) -> None:
    records = [r for r in report["results"] if r["section"] == "llama" and r["targets"]]
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(WORKS), sharey=True), WORKS, strict=True):
        _draw(axes, [record for record in records if record["work"] == work])
        axes.set_title(work + " tokens" * work[-1].isdigit(), fontsize="medium")
    axes.invert_yaxis()
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle(f"Four blocks of each model on {report['setting']['machine']}")
    save(figure, path)


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    draw(json.loads(source.read_text()), target)
