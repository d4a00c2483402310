"""Layers that are split across the ranks of a `torch.distributed` process group.

Every rank makes the same layer from the same arguments, and reads and packs only its own shard.
"""

from ._experts import ExpertParallelExperts, TensorParallelExperts
from ._linear import ColumnParallelLinear, RowParallelLinear
from ._shards import shard

__all__ = [
    "ColumnParallelLinear",
    "ExpertParallelExperts",
    "RowParallelLinear",
    "TensorParallelExperts",
    "shard",
]
