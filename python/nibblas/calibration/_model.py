"""A float model that runs from its files, so that it takes no memory of its own."""

import mmap
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from .. import Checkpoint, open_checkpoint
from .._tensors import NUMPY_DTYPES, from_numpy
from . import _gguf, _safetensors
from ._conversions import Conversion, Place, find_places, join_experts
from ._skeleton import assign

__all__ = ["FloatModel", "Place", "open_model"]

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
_ALIGNMENT = 64
_CHECKED_ROWS = 8


@torch.inference_mode(False)  # or the model could be used in that mode only
def open_model(path: Path, work: Path) -> "FloatModel":
    """Open a float checkpoint, safetensors or GGUF, as a transformers model.

    Args:
        path: As for `open_checkpoint`.
        work: A folder for the tensors that the model holds otherwise than the checkpoint, such as
            stacked experts. Their file has no name, and goes when the model does.
    """
    return FloatModel(open_checkpoint(path), work)


class FloatModel:
    """A causal language model whose parameters are read-only views of files.

    Attributes:
        checkpoint: The source.
        model: The transformers model. Each parameter has its stored dtype, and must be copied
            before it is written to.
        in_f32: The parameters that its code needs in f32, whatever the others' dtype. They are.
    """

    def __init__(self, checkpoint: Checkpoint, work: Path) -> None:
        self.checkpoint = checkpoint
        self._container = _gguf if checkpoint.is_gguf else _safetensors
        self.model, conversions = self._container.build(checkpoint, _main_dtype(checkpoint))
        self._conversions = {name: each for each in conversions for name in each.sources}
        self._places: dict[Conversion, dict[str, Place]] = {}
        self._scratch: mmap.mmap | None = None

        is_multimodal = self.model.config.get_text_config(decoder=True) is not self.model.config
        decoder = self.model.get_decoder() if is_multimodal else self.model
        self._lists = [each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList)]

        self._load(conversions, work)
        self.in_f32 = _widen_strict(self.model)
        parts = decoder, self.model.get_output_embeddings() or decoder
        used = {id(parameter) for part in parts for parameter in part.parameters()}
        named = self.model.named_parameters(remove_duplicate=False)
        self._for_text = dict.fromkeys(name for name, each in named if id(each) in used)
        if lacking := [name for name in self._for_text if self.model.get_parameter(name).is_meta]:
            raise self._refusal(f"it has no tensor for {lacking[0]!r}")
        _reconcile_dtypes(self.model, self.in_f32)
        self.release()

    @cached_property
    def blocks(self) -> torch.nn.ModuleList:
        """Its decoder blocks: the list with the most weights for text, as a tower may have more."""
        places = filter(None, map(self.locate, self.checkpoint.layers))
        text = {id(self.model.get_parameter(place.parameter)) for place in places}
        return max(
            self._lists, key=lambda each: sum(p.numel() for p in each.parameters() if id(p) in text)
        )

    @cached_property
    def tokenizer(self) -> Any:
        try:
            tokenizer = self._container.load_tokenizer(self.checkpoint)
            # Without its files, transformers makes one that has only special tokens.
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
                raise ValueError("there is no vocabulary, such as a tokenizer.json")
        except Exception as error:  # each of transformers' many readers has errors of its own
            reason = " ".join(str(error).split()).rstrip(".")
            raise self._refusal(f"its tokenizer cannot be loaded ({reason})") from error
        return tokenizer

    def locate(self, layer: str) -> Place | None:
        """Return where a layer of the checkpoint is in the model.

        It is None if the model does not use the layer for text, or if no one parameter holds it:
        for a stack whose experts are modules of their own, locate its members.
        """
        described = self.checkpoint.layers[layer]
        if described.members:
            place = join_experts([self.locate(member) for member in described.members])
            count = place and len(self.model.get_parameter(place.parameter))
            return place if count == len(described.members) else None
        conversion = self._conversions.get(described.tensors[0])
        if conversion is None or described.in_tower:
            return None
        if conversion not in self._places:
            places = find_places(self.checkpoint, conversion).items()
            self._places[conversion] = {k: v for k, v in places if self._holds(k, v)}
        return self._places[conversion].get(layer)

    def release(self) -> None:
        """Take the weights' pages out of resident memory. They stay readable."""
        for name in self._conversions:
            self.checkpoint.release(name)
        if self._scratch is not None:
            self._scratch.madvise(mmap.MADV_DONTNEED)

    def _load(self, conversions: list[Conversion], work: Path) -> None:
        wanted = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        missing = set(wanted)
        for name, values in self._file_backed(conversions, work):
            if name not in wanted:
                continue
            if values.shape != wanted[name]:
                shapes = f"{tuple(values.shape)}, but its settings ask for {tuple(wanted[name])}"
                raise self._refusal(f"{name!r} has the shape {shapes}")
            assign(self.model, name, values)
            missing.discard(name)
        self.model.tie_weights(missing_keys=missing, recompute_mapping=False)

    def _file_backed(
        self, conversions: list[Conversion], work: Path
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's tensors. Those that are no view of the source pass through a file."""
        written = []
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=work) as file:
            for conversion in conversions:
                stored = conversion.read(self.checkpoint)
                storages = {tensor.untyped_storage().data_ptr() for tensor in stored}
                for name, values in self._convert(conversion, stored).items():
                    is_view = values.untyped_storage().data_ptr() in storages
                    if is_view and values.data_ptr() % values.itemsize == 0:
                        yield name, values
                    else:
                        written.append((name, values.dtype, values.shape, _append(file, values)))
                    del values
                for source in conversion.sources:
                    self.checkpoint.release(source)
            if file.tell():
                self._scratch = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for name, dtype, shape, offset in written:
            array = np.ndarray(shape, NUMPY_DTYPES[dtype], self._scratch, offset)
            yield name, from_numpy(array)

    def _convert(self, conversion: Conversion, stored: list[Tensor]) -> dict[str, Tensor]:
        try:
            return conversion.apply(stored)
        except (RuntimeError, ValueError) as error:
            name = conversion.sources[0]
            raise self._refusal(f"{name!r} and its kin do not fit together ({error})") from error

    def _holds(self, layer: str, place: Place) -> bool:
        """Numbering the rows misses a conversion that changes values, or the order of columns."""
        if place.parameter not in self._for_text:
            return False
        described = self.checkpoint.layers[layer]
        stored = from_numpy(self.checkpoint.tensors[described.tensors[0]])
        stored = stored.mT if described.axes == "transposed" else stored
        some = torch.linspace(0, stored.shape[-2] - 1, _CHECKED_ROWS).long()
        rows = place.rows
        rows = torch.arange(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else rows
        held = place._replace(rows=rows[some]).select(self.model.get_parameter(place.parameter))
        return held.float().allclose(stored[..., some, :].float(), 0, 0, equal_nan=True)

    def _refusal(self, reason: str) -> ValueError:
        error: ValueError = self._container.refusal(self.checkpoint, reason)
        return error


def _main_dtype(checkpoint: Checkpoint) -> torch.dtype:
    sizes: Counter[str] = Counter()
    for layer in checkpoint.layers.values():
        if layer.convention != "float":
            raise ValueError(
                f"{layer.name!r} is quantized already, to {layer.format}: calibrate from the "
                "model's float weights"
            )
        sizes[layer.format] += layer.nbytes
    return _DTYPES.get(max(sizes, key=sizes.__getitem__, default=""), torch.float32)


def _append(file: IO[bytes], values: Tensor) -> int:
    """Write the values, and return their offset."""
    try:
        offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        file.write(values.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
    except OSError as error:
        reason = f"cannot write a copy of the model's rearranged weights: {error.strerror}"
        raise OSError(error.errno, reason) from error
    return offset


def _widen_strict(model: Any) -> set[Tensor]:
    """Such as routers and the states' decay rates, which transformers' loader widens too."""
    patterns = [each.replace("*", ".*") for each in model._keep_in_fp32_modules_strict or ()]
    named = model.named_parameters()
    strict = {each for name, each in named if any(re.search(p, name) for p in patterns)}
    for each in strict:
        each.data = each.data.float()
    return strict


def _reconcile_dtypes(model: Any, in_f32: set[Tensor]) -> None:
    """Let modules run whose dtype is not the embedding's, such as GGUF's f32 norms and biases."""
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if any(each.dtype != dtype for each in set(module.parameters(recurse=False)) - in_f32):
            module.register_forward_pre_hook(_cast_parameters, with_kwargs=True)
            module.register_forward_hook(_restore_parameters, always_call=True)


def _cast_parameters(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For one call, give a module's own parameters the dtype of its input."""
    x = next(iter([*args, *kwargs.values()]), None)
    module._uncast = {}
    if isinstance(x, Tensor) and x.is_floating_point():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_floating_point() and parameter.dtype != x.dtype:
                module._uncast[name], module._parameters[name] = parameter, parameter.to(x.dtype)


def _restore_parameters(module: Any, args: object, output: object) -> None:
    module._parameters.update(vars(module).pop("_uncast", {}))
