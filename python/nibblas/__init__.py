"""Multiply by quantized LLM weights while they stay packed.

    floats --quantize--> Quantized --pack--> Weight --> matmul, matmul_experts, moe

A weight has N rows (outputs) and K columns (inputs). Bad arguments raise ValueError. Arrays are
NumPy's or torch's. The submodules, such as hf, nn and llama_cpp, load when first named.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core
from ._catalog import Layer
from ._checkpoint import Checkpoint, open_checkpoint
from ._conventions import Stored, conventions, export_layer, import_layer
from ._formats import formats
from ._heads import repeat_heads
from ._matmul import matmul, matmul_scratch_size
from ._moe import matmul_experts, matmul_experts_scratch_size, moe, moe_scratch_size, route
from ._quantize import quantize
from ._quantized import Quantized
from ._quantizing import Plan, plan_checkpoint, quantize_checkpoint
from ._rewrite import Report, convert_checkpoint, inspect_checkpoint
from ._rows import gather_rows
from ._settings import available_isas, isa, set_isa, set_threads, threads
from ._weight import Weight, pack, unpack
from .evaluation import Evaluation, evaluate

if TYPE_CHECKING:
    from . import distributed as distributed
    from . import hf as hf
    from . import layouts as layouts
    from . import llama_cpp as llama_cpp
    from . import nn as nn
    from . import ops as ops

_SUBMODULES = ("distributed", "hf", "layouts", "llama_cpp", "nn", "ops")

__version__ = _core.VERSION

__all__ = [
    "Checkpoint",
    "Evaluation",
    "Layer",
    "Plan",
    "Quantized",
    "Report",
    "Stored",
    "Weight",
    "available_isas",
    "conventions",
    "convert_checkpoint",
    "evaluate",
    "export_layer",
    "formats",
    "gather_rows",
    "import_layer",
    "inspect_checkpoint",
    "isa",
    "matmul",
    "matmul_experts",
    "matmul_experts_scratch_size",
    "matmul_scratch_size",
    "moe",
    "moe_scratch_size",
    "open_checkpoint",
    "pack",
    "plan_checkpoint",
    "quantize",
    "quantize_checkpoint",
    "repeat_heads",
    "route",
    "set_isa",
    "set_threads",
    "threads",
    "unpack",
]


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'nibblas' has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)
