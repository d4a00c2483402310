"""Run a transformers model on packed weights: `nibblas.hf.load(folder_or_hub_id)`."""

from .._floors import require

require("torch")
require("transformers")

from ._load import load  # noqa: E402

__all__ = ["load"]
