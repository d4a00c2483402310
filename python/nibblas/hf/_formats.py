"""Which format each of a model's matrices takes."""

from functools import cache
from typing import Literal

import torch
from transformers import PreTrainedModel

from .. import quantize
from ._config import FLOAT_FORMATS, NibblasConfig
from ._patterns import matches, some
from ._sources import Source

Kind = Literal["layer", "head", "embedding", "other"]


def _kind_by_place(model: PreTrainedModel, path: str) -> Kind:
    module = model.get_submodule(path)
    if module is model.get_output_embeddings():
        return "head"
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    # Layers outside the base model are heads for a task.
    is_outside = model.base_model is not model and not path.startswith(
        f"{model.base_model_prefix}."
    )
    return "other" if is_outside else "layer"


def kind_of(model: PreTrainedModel, source: Source) -> Kind:
    """A matrix that is tied to an embedding or a head counts as a head, so that the tie holds."""
    if isinstance(source.module, torch.nn.Embedding):
        return "embedding"
    ties, key = getattr(model, "all_tied_weights_keys", {}), f"{source.path}.weight"
    root = ties.get(key, key)
    tied = root, *(target for target in ties if ties[target] == root)
    kinds = {_kind_by_place(model, each.rpartition(".")[0]) for each in tied}
    if kinds & {"head", "embedding"}:
        return "head"
    return "other" if source.is_router or "other" in kinds else "layer"


def choose(
    model: PreTrainedModel, sources: dict[str, Source], config: NibblasConfig
) -> dict[str, str | None]:
    """Return the format that each matrix is asked to take. It counts only if that is float."""
    kinds = {key: kind_of(model, source) for key, source in sources.items()}
    defaults = {"layer": config.format, "head": config.head_format}
    wanted = {key: defaults.get(kind) for key, kind in kinds.items()}

    def require_use(option: str, format: str | None, what: str, keys: list[str]) -> None:
        found = {sources[key].format_as(wanted[key]) for key in keys}
        if format is None or format in found:
            return
        if not (quantized := found - {*FLOAT_FORMATS}):
            raise ValueError(f"{option} is {format!r}, but the model has no {what} to quantize")
        raise ValueError(
            f"{option} is {format!r}, but the checkpoint holds its {what} in {some(quantized)} "
            f"already. Leave {option} out. To change the format, load the float model, or else the "
            "output of `nibblas convert --to bf16`, which adds the second error to the first"
        )

    layers, heads = ([key for key in kinds if kinds[key] == kind] for kind in ("layer", "head"))
    also = heads if config.format == config.head_format else []
    require_use("format", config.format, "linear layers and experts", layers + also)
    require_use("head_format", config.head_format, "output head", heads)
    for pattern, format in config.formats.items():
        keys = [key for key in sources if any(matches(pattern, n) for n in sources[key].names)]
        if not keys:
            raise ValueError(f"formats has {pattern!r}, which matches none of {some(sources)}")
        if format is not None:
            keys = [key for key in keys if kinds[key] == "layer"] or keys
        wanted |= dict.fromkeys(keys, format)
        require_use(f"formats[{pattern!r}]", format, "matching layers", keys)
    return wanted


@cache
def _element_size(format: str) -> float:
    if format in FLOAT_FORMATS:
        return FLOAT_FORMATS[format].itemsize
    sample = torch.zeros(8, 1024, dtype=torch.bfloat16, device="cpu")
    return quantize(sample, format).nbytes / sample.numel()


def element_sizes(
    model: PreTrainedModel, sources: dict[str, Source], config: NibblasConfig
) -> dict[str, float]:
    """Return the bytes that an element of each module with quantized weights will take."""
    sizes: dict[str, float] = {}
    for key, wanted in choose(model, sources, config).items():
        source = sources[key]
        if (format := source.format_as(wanted)) not in FLOAT_FORMATS:
            sizes[source.path] = max(_element_size(format), sizes.get(source.path, 0))
    return sizes
