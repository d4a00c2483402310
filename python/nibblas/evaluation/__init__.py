"""What quantizing cost a model: `nibblas.evaluate`, and the command `nibblas eval`."""

from ._command import main
from ._evaluate import Evaluation, Score, evaluate
from ._statistics import Estimate

__all__ = ["Estimate", "Evaluation", "Score", "evaluate", "main"]
