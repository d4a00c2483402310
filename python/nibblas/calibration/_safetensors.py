"""The model of a safetensors checkpoint, by transformers' own rules for loading one."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .. import Checkpoint
from .._decoders import decoder_class
from ._conversions import Conversion, renaming
from ._skeleton import skeleton


def refusal(checkpoint: Checkpoint, reason: str) -> ValueError:
    return ValueError(
        f"cannot run the model in {str(checkpoint.folder)!r} to calibrate it: {reason}. "
        "Quantize it without --calibrate"
    )


def build(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[Any, list[Conversion]]:
    """Return the model without weights, and the conversions that make them."""
    if not checkpoint.config:
        raise refusal(checkpoint, "there is no config.json")
    if (kind := checkpoint.config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise refusal(
            checkpoint,
            f"transformers {transformers.__version__} does not know its model_type, {kind!r}, "
            "and nibblas runs no code from a checkpoint",
        )
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if (auto_class := decoder_class(config)) is None:
        raise refusal(checkpoint, f"this {kind!r} is not a decoder that predicts the next token")
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0  # or RWKV would divide its weights in place, in a read-only file
    model = skeleton(auto_class, config, dtype)
    return model, _conversions(model, sorted(checkpoint.tensors, key=dot_natural_key))


def _conversions(model: Any, names: list[str]) -> list[Conversion]:
    rules, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    groups: dict[str, dict[str, str | None]] = {}  # by target: each source, and the pattern it met
    for name in names:
        for choice in (renamings, converters), ([], []):
            target, pattern = rename_source_key(name, *choice, model.base_model_prefix, wanted)
            if target in wanted or name not in wanted:
                break
        if target in wanted:
            groups.setdefault(target, {})[name] = pattern

    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    result = []
    for target, sources in groups.items():
        name, pattern = next(iter(sources.items()))
        if pattern is None:
            result.append(renaming(name, target))
        else:
            convert = partial(_convert, model, by_pattern[pattern], target, sources)
            result.append(Conversion(list(sources), convert))
    return result


def _convert(
    model: Any, rule: Any, target: str, sources: dict[str, str | None], tensors: Sequence[Tensor]
) -> dict[str, Tensor]:
    rule = copy.deepcopy(rule)  # it collects its inputs
    for (name, pattern), tensor in zip(sources.items(), tensors, strict=True):
        rule.add_tensor(target, name, pattern, tensor.detach)  # it calls what it is given
    results = rule.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    return transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
