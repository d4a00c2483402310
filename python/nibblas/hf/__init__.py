"""Run transformers' models on packed weights.

Give `from_pretrained` a `quantization_config=NibblasConfig(...)`, or call `load`. `quantize` packs
a model that is already in memory.
"""

from .._floors import require

require("torch")
require("transformers")

from . import _hooks  # noqa: E402, F401  (installs them)
from ._config import NibblasConfig  # noqa: E402
from ._load import load  # noqa: E402
from ._quantizer import quantize  # noqa: E402

__all__ = ["NibblasConfig", "load", "quantize"]
