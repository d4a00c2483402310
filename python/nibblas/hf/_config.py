"""What `from_pretrained` takes as its `quantization_config`."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np
import torch
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import quantize
from .._matmul import Precision
from ._patterns import matches

METHOD = "nibblas"
FLOAT_FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


@register_quantization_config(METHOD)
class NibblasConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Has transformers run a model's linear layers and experts on packed weights.

    Layers that the checkpoint holds quantized keep their format, so it needs no arguments for them.

    Args:
        format: Quantizes the linear layers and experts that are still float, but for routers and
            heads. It is an error if no layer would then be in this format.
        formats: From a pattern to the format of the float layers that it matches, or to None to
            leave them float. A pattern is a part of a name such as "down_proj" or "layers.0", a
            shell pattern, or "re:" and a regular expression. Where several match, the last counts.
            To quantize the head or the embeddings, a pattern must match no ordinary layer.
        head_format: Quantizes the output head, which must be float, or in this format.
        rounding: For all of those, as for `nibblas.quantize`.
        precision: As for `nibblas.matmul`.
        fuse: Whether q, k and v run as one product, and a gated MLP as one call.
        unused: Shell patterns of stored tensors that the model may leave out.
    """

    _device: torch.device | None = None  # for `load`, since a device_map needs accelerate

    def __init__(
        self,
        format: str | None = None,
        *,
        formats: Mapping[str, str | None] | None = None,
        head_format: str | None = None,
        rounding: str = "search",
        precision: Precision = "accurate",
        fuse: bool = True,
        unused: str | Iterable[str] = (),
        quant_method: str = METHOD,
    ) -> None:
        self.quant_method = METHOD
        self.format, self.formats, self.head_format = format, dict(formats or {}), head_format
        self.rounding, self.precision, self.fuse = rounding, precision, fuse
        self.unused = [unused] if isinstance(unused, str) else list(unused)

        # The library refuses what it would, before anything is downloaded.
        for name in format, head_format, *self.formats.values():
            if name is not None:
                quantize(np.zeros((1, 1), np.float32), name, rounding=self.rounding_for(name))
        for pattern in self.formats:
            matches(pattern, "")
        if precision not in get_args(Precision):
            raise ValueError(f"precision is {precision!r}, but must be 'accurate' or 'fast'")
        if quant_method != METHOD:
            raise ValueError(f"quant_method is {quant_method!r}, but must be {METHOD!r}")

    def rounding_for(self, format: str | None) -> str | None:
        return None if format in (None, "bf16", "f16") else self.rounding

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if name != "_device"}
