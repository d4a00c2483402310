"""The products as `torch.library` operators, also reachable as `torch.ops.nibblas.*`.

They take the arguments of their namesakes in `nibblas`, with a `handle` in place of each packed
weight, and work under autograd and `torch.compile`.
"""

from . import _gradients  # noqa: F401  (registers the derivatives)
from ._handles import handle
from ._operators import matmul, matmul_experts, moe, repeat_heads, route

__all__ = ["handle", "matmul", "matmul_experts", "moe", "repeat_heads", "route"]
