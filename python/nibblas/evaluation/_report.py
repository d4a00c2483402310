"""An evaluation as a table, and as JSON."""

import json
import math
from typing import Any

from ._evaluate import Evaluation
from ._statistics import Estimate

_FEW_WINDOWS = 8


def printable(text: str) -> str:
    """A name or a message may come from a file, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def size(nbytes: float) -> str:
    scale, unit = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    return f"{nbytes / scale:.4g} {unit}"


def text_read(evaluation: Evaluation) -> str:
    name = evaluation.text or "Python's reference"
    return f"{evaluation.tokens} tokens of {name}"


def _figure(estimate: Estimate, scale: float = 1, shift: float = 0, sign: str = "") -> str:
    """With as many decimals as give the error two digits."""
    value, error = (estimate.value - shift) * scale, estimate.error * scale
    if not (0 < error < 1e6):
        return f"{value:{sign}.4g}"
    decimals = min(max(1 - math.floor(math.log10(error)), 0), 6)
    return f"{value:{sign}.{decimals}f} +- {error:.{decimals}f}"


def table(evaluation: Evaluation) -> str:
    rows = [("", "size", "mean KL", "99% KL", "same top-1, %", "perplexity", "rise, %", "run by")]
    rows += [
        (
            printable(score.name),
            size(score.nbytes),
            _figure(score.kl),
            _figure(score.kl_99),
            _figure(score.top_1, 100),
            _figure(score.perplexity),
            _figure(score.perplexity_ratio, 100, 1, "+"),
            score.loader,
        )
        for score in evaluation.scores
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    windows = f"{evaluation.windows} windows, +- the standard error"
    if evaluation.windows < _FEW_WINDOWS:
        windows += ", which is rough from so few"
    if evaluation.windows == 1:
        windows = "1 window, which is too few for standard errors"
    return "\n".join(
        [
            f"against {printable(evaluation.against)}: {size(evaluation.nbytes)}, "
            f"perplexity {_figure(evaluation.perplexity)}",
            f"{printable(text_read(evaluation))}, in {windows}",
            "",
            *lines,
        ]
    )


def as_json(evaluation: Evaluation) -> str:
    def members(**fields: Any) -> dict[str, Any]:
        return {"bytes" if key == "nbytes" else key: plain(value) for key, value in fields.items()}

    def plain(value: Any) -> Any:
        if isinstance(value, Estimate):
            return members(**value._asdict())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    whole = {
        "against": members(
            name=evaluation.against, nbytes=evaluation.nbytes, perplexity=evaluation.perplexity
        ),
        "text": evaluation.text,
        "tokens": evaluation.tokens,
        "windows": evaluation.windows,
        "scores": [members(**score._asdict()) for score in evaluation.scores],
    }
    return json.dumps(whole, indent=2)
