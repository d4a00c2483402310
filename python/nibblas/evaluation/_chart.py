"""Loss against size, in characters or as SVG. The loss has a logarithmic axis."""

import html
import math

from ._evaluate import Evaluation
from ._report import printable, size, text_read

_TITLE = "mean KL divergence against size"
_LEAST = 1e-6  # a smaller divergence is drawn here


class _Axes:
    """Maps sizes and losses to shares of the width and the height, from the top left."""

    def __init__(self, evaluation: Evaluation) -> None:
        sizes = [score.nbytes for score in evaluation.scores]
        span = max(max(sizes) - min(sizes), max(sizes) / 20, 1)
        step = min(value for value in _round_numbers(span / 4, span) if value >= span / 4)
        first, last = math.ceil(min(sizes) / step) - 1, math.floor(max(sizes) / step) + 1
        self.sizes = [step * i for i in range(first, last + 1)]

        losses = [max(score.kl.value, _LEAST) for score in evaluation.scores]
        marks = _round_numbers(min(losses) / 2, max(losses))
        self._low = max(mark for mark in marks if mark < min(losses))
        self._high = min(mark for mark in marks if mark > max(losses))
        marks = [mark for mark in marks if self._low <= mark <= self._high]
        self.losses = [mark for mark in marks if len(marks) <= 7 or f"{mark:e}"[0] == "1"]

    def x(self, nbytes: float) -> float:
        return (nbytes - self.sizes[0]) / (self.sizes[-1] - self.sizes[0])

    def y(self, loss: float) -> float:
        within = min(max(loss, self._low, _LEAST), self._high)
        return math.log(self._high / within) / math.log(self._high / self._low)


def _round_numbers(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
    return [float(f"{digit}e{power}") for power in powers for digit in (1, 2, 5)]


def in_characters(evaluation: Evaluation) -> str:
    columns, rows, margin = 60, 14, 9
    axes = _Axes(evaluation)
    points: dict[tuple[int, int], list[str]] = {}
    for number, score in enumerate(evaluation.scores, 1):
        place = round(axes.y(score.kl.value) * rows), round(axes.x(score.nbytes) * columns)
        points.setdefault(place, []).append(str(number))
    labels = {round(axes.y(loss) * rows): f"{loss:g}" for loss in axes.losses}

    lines = [_TITLE]
    for row in range(rows + 1):
        cells = [(x, ",".join(marks)) for (y, x), marks in sorted(points.items()) if y == row]
        lines.append(f"{labels.get(row, ''):>{margin - 2}} |{_spread(cells)}")
    ticks = [(round(axes.x(tick) * columns) + margin - 3, size(tick)) for tick in axes.sizes]
    lines += [" " * (margin - 1) + "+" + "-" * (columns + 1), _spread(ticks)]
    lines += [f"{n:>{margin - 2}}  {printable(s.name)}" for n, s in enumerate(evaluation.scores, 1)]
    return "\n".join(lines)


def _spread(cells: list[tuple[int, str]]) -> str:
    """Put each text at its column, or just after the one before."""
    line = ""
    for column, text in cells:
        line = (line + " " * bool(line)).ljust(column) + text
    return line


def as_svg(evaluation: Evaluation) -> str:
    left, top, width, height = 70, 40, 600, 320
    axes, bottom = _Axes(evaluation), top + height

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        escaped = html.escape(printable(words))
        return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}">{escaped}</text>'

    def line(x1: float, y1: float, x2: float, y2: float, colour: str = "#ddd") -> str:
        return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}"/>'

    parts = [text(left + width / 2, top / 2, f"{_TITLE}, with standard errors")]
    for loss in axes.losses:
        y = top + axes.y(loss) * height
        parts += line(left, y, left + width, y), text(left - 8, y, f"{loss:g}", "end")
    for tick in axes.sizes:
        x = left + axes.x(tick) * width
        parts += line(x, top, x, bottom), text(x, bottom + 16, size(tick))
    legend = [f"against {evaluation.against}, on {text_read(evaluation)}"]
    for number, score in enumerate(evaluation.scores, 1):
        x, (loss, error) = left + axes.x(score.nbytes) * width, score.kl
        reach = 0 if math.isnan(error) else error
        high, y, low = (top + axes.y(loss + side * reach) * height for side in (1, 0, -1))
        parts += line(x, high, x, low, "#0b5cad"), text(x + 7, y, str(number), "start")
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="#0b5cad"/>')
        legend.append(f"{number}: {score.name}, {size(score.nbytes)}, {loss:.3g}")
    parts += [text(left, bottom + 44 + 18 * i, words, "start") for i, words in enumerate(legend)]
    frame = f'width="{left + width + 50}" height="{bottom + 44 + 18 * len(legend)}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {frame} style="font: 13px sans-serif">',
            f'<rect {frame} fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
