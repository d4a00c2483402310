"""Draws the benchmark's `llama` section: `python -m bench.llama.chart out.json out.svg`."""

import json
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.chart import Record, save
from bench.llama import STOCK, UNREPACKED

WORKS = "prompt of 512", "prompt of 16", "generating"
COLOURS = {STOCK: "#8a8a8a", UNREPACKED: "#cfcfcf"}
HEIGHT = 0.27


def _draw(axes: Axes, records: list[Record]) -> None:
    places, ours = range(len(records)), [record["rate"] for record in records]
    for slot, (name, colour) in enumerate(COLOURS.items(), -1):
        rates = [record["rate"] / record["against"][name]["speedup"] for record in records]
        axes.barh([y + slot * HEIGHT for y in places], rates, HEIGHT, color=colour, label=name)
    label = "with nibblas, and its gain over the default"
    bars = axes.barh([y + HEIGHT for y in places], ours, HEIGHT, color="#0b5cad", label=label)
    gains = [f"{record['against'][STOCK]['speedup']:.1f}x" for record in records]
    axes.bar_label(bars, gains, padding=3, weight="bold")
    axes.set_yticks(places, [f"{record['model']}\n{record['type']}" for record in records])
    axes.set_xlim(0, 1.22 * max(ours))
    axes.set_xlabel("tokens/s")
    axes.spines[["top", "right"]].set_visible(False)


def draw(report: Record, path: Path) -> None:
    records = [r for r in report["results"] if r["section"] == "llama" and r["targets"]]
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(WORKS), sharey=True), WORKS, strict=True):
        _draw(axes, [record for record in records if record["work"] == work])
        axes.set_title(work + " tokens" * work[-1].isdigit(), fontsize="medium")
    axes.invert_yaxis()
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(f"Four blocks of each model on {report['setting']['machine']}")
    save(figure, path)


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    draw(json.loads(source.read_text()), target)
