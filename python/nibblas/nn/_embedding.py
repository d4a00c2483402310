"""The embedding."""

import torch

from ._module import Packable, PackedModule, format_of
from ._tensor import PackedTensor


class Embedding(PackedModule, torch.nn.Embedding):
    """A `torch.nn.Embedding` whose rows are quantized, and expanded as they are looked up.

    Args:
        weight: [N, K]. A Quantized is not copied, so a checkpoint's stays in its file. A tied
            head's `weight` is shared.
        padding_idx: As for `torch.nn.Embedding`.
        dtype: That of the result; by default, PyTorch's default dtype.
    """

    weight: PackedTensor
    _packs = False

    def __init__(
        self, weight: Packable, padding_idx: int | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self._hold("weight", weight, "NK", dtype)
        self.num_embeddings, self.embedding_dim = rows, _ = self.weight.shape
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise ValueError(f"padding_idx is {padding_idx}, but there are {rows} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.max_norm, self.norm_type = None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={format_of(self.weight)}"
