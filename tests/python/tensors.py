"""Between NumPy and torch, for the tests."""

import numpy as np
import torch


def tensor(array):
    """A copy that owes nothing to the package's own conversions."""
    raw = torch.tensor(np.frombuffer(array.tobytes(), np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def assert_holds(result, array):
    assert type(result) is torch.Tensor
    assert (result.dtype, result.shape) == (getattr(torch, array.dtype.name), array.shape)
    flat = result.resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    assert flat.view(torch.uint8).numpy().tobytes() == array.tobytes()
