"""The products as `torch.library` operators, also reachable as `torch.ops.nibblas.*`.

They take the arguments of their namesakes in `nibblas`, with a `handle` in place of each packed
weight, and work under autograd and `torch.compile`.
"""

from .._floors import require

require("torch")

from . import _gradients  # noqa: E402, F401  (registers the derivatives)
from ._handles import handle  # noqa: E402
from ._operators import gather_rows, matmul, matmul_experts, moe, repeat_heads, route  # noqa: E402

__all__ = ["gather_rows", "handle", "matmul", "matmul_experts", "moe", "repeat_heads", "route"]
