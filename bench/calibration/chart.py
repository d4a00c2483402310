"""Draws loss against size from the cache: `python -m bench.calibration.chart FOLDER out.svg`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.calibration import NAMES, RECIPES
from bench.calibration.outputs import folder_of
from bench.chart import save

TOOLS = {
    "llama-quantize": ("llama-quantize with an imatrix", "#8a8a8a"),
    "nibblas": ("nibblas quantize --size --calibrate", "#0b5cad"),
}


def _points(folder: Path, tool: str) -> list[tuple[float, float, str]]:
    """Each judged file's megabytes, its mean loss over the texts, and its recipe."""
    points = []
    for recipe in RECIPES:
        path = folder / f"{tool}.{recipe}.gguf.json"
        if path.exists() and "kl" in (record := json.loads(path.read_text())):
            loss = statistics.mean(value for value, _ in record["kl"].values())
            points.append((record["bytes"] / 1e6, loss, recipe.upper()))
    return sorted(points)


def _draw(axes: Axes, folder: Path) -> None:
    for tool, (label, colour) in TOOLS.items():
        points = _points(folder, tool)
        axes.plot([p[0] for p in points], [p[1] for p in points], "o-", color=colour, label=label)
        for size, loss, recipe in points if tool != "nibblas" else ():
            axes.annotate(recipe, (size, loss), (5, 5), textcoords="offset points", size="small")
    axes.margins(0.12)
    axes.set_ylim(bottom=0)
    axes.set_xlabel("file size, MB")
    axes.spines[["top", "right"]].set_visible(False)


def draw(cache: Path, path: Path) -> None:
    """Leaves out a model that has no curve yet."""
    texts = (text for name in NAMES if (text := cache / f"{name}.txt").exists())
    models = [text.stem for text in texts if len(_points(folder_of(text), "nibblas")) > 1]
    if not models:
        return
    figure = Figure(figsize=(3 + 4 * len(models), 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        _draw(axes, folder_of(cache / f"{name}.txt"))
        axes.set_title(name, fontsize="medium")
    figure.supylabel("KL divergence from the original", fontsize="medium")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.suptitle("GGUF files in stock llama.cpp, on text that calibration never saw")
    save(figure, path)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
