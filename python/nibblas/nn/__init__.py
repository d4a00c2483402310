"""PyTorch modules on packed weights."""

from ._experts import Experts
from ._linear import Linear
from ._tensor import PackedTensor

__all__ = ["Experts", "Linear", "PackedTensor"]
