"""The product of two float32 tensors. PyTorch gives it to MKL, which is slow on AMD's CPUs."""

import torch
from torch import Tensor
from torch.backends import mkl, mkldnn

HAS_ONEDNN = mkl.is_available() and mkldnn.is_available()  # type: ignore[no-untyped-call]


def float_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x W^T, with no gradient."""
    if not (HAS_ONEDNN and x.is_cpu and x.numel()):
        return x @ weight.T
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return y
