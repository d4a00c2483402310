"""What a run covers. A filter that is left empty gives each section its own usual choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import nibblas
from bench.native import Ceilings
from nibblas._matmul import Precision

ROWS = 1, 4, 16, 64, 512
SQUARE = 4096, 4096

# One for each way in which the kernels decode and scale a weight.
KERNEL_KINDS = "mxfp4", "nvfp4", "uint4-g128", "int8-g32", "fp8-block", "bf16"


@dataclass(frozen=True)
class Plan:
    formats: Sequence[str]
    rows: Sequence[int]
    shapes: Sequence[tuple[int, int]]
    models: Sequence[str]
    precisions: Sequence[Precision]
    peers: dict[str, ModuleType]
    rounds: int
    seed: int
    ceilings: Ceilings
    cache: Path

    def formats_or(self, usual: Sequence[str] = ()) -> Sequence[str]:
        return self.formats or usual or nibblas.formats()
