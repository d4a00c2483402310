"""A transformers model without its weights."""

from typing import Any

import torch
from torch import Tensor


def skeleton(auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Return the model with its parameters on the meta device, and its buffers computed."""
    with torch.device("meta"):
        # PyTorch's grouped product wants an alignment that files do not promise.
        model = auto_class.from_config(
            config, dtype=dtype, trust_remote_code=False, experts_implementation="eager"
        )
    for name, buffer in model.named_buffers(remove_duplicate=False):
        assign(model, name, torch.zeros_like(buffer, device="cpu"))
    with torch.random.fork_rng([]):
        model.initialize_weights()
    return model.eval()


def assign(model: torch.nn.Module, name: str, values: Tensor) -> None:
    """Make a parameter a view of the values, or a buffer a copy, which a model may write to."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    is_buffer = leaf in module._buffers
    setattr(module, leaf, values.clone() if is_buffer else torch.nn.Parameter(values, False))
