"""Run a transformers model on packed weights: `nibblas.hf.load(folder_or_hub_id)`."""

from ._load import load

__all__ = ["load"]
