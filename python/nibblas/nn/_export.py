"""Tells `torch.export` from `torch.compile`. Importing this imports PyTorch's compiler."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Runs outside the trace, within which torch 2.11 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()
