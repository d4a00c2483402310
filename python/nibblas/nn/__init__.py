"""PyTorch modules on packed weights."""

from . import functional
from ._embedding import Embedding
from ._experts import Experts
from ._linear import Linear
from ._projections import Projections
from ._tensor import PackedTensor

__all__ = ["Embedding", "Experts", "Linear", "PackedTensor", "Projections", "functional"]
