"""Activations that a real model gives its linear layers."""

from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from bench.models.quality import MODEL, WINDOW_TOKENS
from bench.workloads import Array


def _repeated(inputs: Array, rows: int, columns: int) -> Array:
    """The last tokens' inputs, repeated to fill the shape."""
    return inputs.take(range(-rows, 0), 0, mode="wrap").take(range(columns), 1, mode="wrap")


def record() -> dict[str, Callable[[int, int], Array]]:
    """What two projections receive, with every block's inputs side by side."""
    transformers.logging.disable_progress_bar()
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
        model: Any = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        print(f"no real activations, since {MODEL} cannot be downloaded: {error}")
        return {}
    seen: dict[str, list[torch.Tensor]] = {"q_proj": [], "down_proj": []}
    for name, module in model.named_modules():
        if (found := seen.get(name.rpartition(".")[2])) is not None:
            module.register_forward_pre_hook(lambda _, inputs, to=found: to.append(inputs[0][0]))
    with torch.no_grad():
        model(torch.tensor([tokenizer.encode(topics["objects"])[:WINDOW_TOKENS]]))
    return {
        f"real {name}": partial(_repeated, torch.cat(inputs, -1).numpy())
        for name, inputs in seen.items()
    }
