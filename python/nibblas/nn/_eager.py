"""When a module may call the library directly. Otherwise it calls an operator."""

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling


def is_unobserved(x: Tensor) -> bool:
    """Whether no part of PyTorch but autograd could want to see an operation on x.

    The call may then skip the dispatcher, which takes longer than a small product.
    """
    return not (
        is_dynamo_compiling()
        or type(x) is not Tensor
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
    )


def wants_gradient(*tensors: Tensor | None) -> bool:
    for tensor in tensors:  # any() would take longer than a small product
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False
