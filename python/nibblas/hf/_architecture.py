"""Which transformers model a checkpoint is for, and what that model calls its tensors."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# What a checkpoint may hold that cannot change a model's output, besides what the model declares.
_HARMLESS = (
    # Activations stay float.
    r"(\.|_proj_)(activation|input|(prob_)?output|q|k|v|kv|prob)_(global_)?(scale|zero_point)$",
    r"\.input_scale_ub$",
    r"\.[kv]_proj\.[kv]_bias$",  # of a quantized KV cache
    r"\.(inv_freq|position_ids|masked_bias)$",  # computed from the configuration
    r"(^|\.)(pooler|cls\.seq_relationship)\.",  # heads of BERT's pretraining
)

# Options of from_pretrained that a configuration would swallow.
_NOT_SETTINGS = "quantization_config", "torch_dtype", "trust_remote_code"


def read_config(folder: Path, stored: dict[str, Any], changes: dict[str, Any]) -> PreTrainedConfig:
    """Return the configuration of the model as it would be unquantized."""
    if not stored:
        raise ValueError(f"{str(folder)!r} has no config.json, which transformers needs")
    if (kind := stored.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"the model_type in {str(folder)!r} is {kind!r}, which transformers "
            f"{transformers.__version__} does not know; nibblas runs no code from a checkpoint"
        )
    settings = {name: value for name, value in changes.items() if name not in _NOT_SETTINGS}
    config, unused = transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=False, return_unused_kwargs=True, **settings
    )
    if unknown := {*unused, *_NOT_SETTINGS} & set(changes):
        raise TypeError(f"{min(unknown)!r} is neither an option of load nor a setting of {kind!r}")
    for part in config, config.get_text_config(decoder=True):
        for key in "quantization_config", "compression_config", "quantization":
            vars(part).pop(key, None)
    return config


def find_class(config: PreTrainedConfig, given: Any) -> type[PreTrainedModel]:
    """Return the class that `given` stands for: by default, the one that the checkpoint names."""
    auto, names = transformers.AutoModelForCausalLM, config.architectures or ()
    named = next(filter(None, (getattr(transformers, str(name), None) for name in names)), auto)
    # Another type's class would pass over this one's settings, as Llama's does Mistral's window.
    if (
        getattr(named, "__name__", "").endswith("ForCausalLM")
        and type(config) in auto._model_mapping
    ):
        named = named if getattr(named, "config_class", None) is type(config) else auto
    found = given or named
    if hasattr(found, "_model_mapping"):  # an Auto class
        found = found._model_mapping.get(type(config), None)
    if isinstance(found, tuple):
        found = next((each for each in found if each.__name__ in names), found[0])
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise ValueError(
            f"transformers has no model for {given or config.architectures!r} with model_type "
            f"{config.model_type!r}: name one with model_class="
        )
    return found


def config_for(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedConfig:
    """A class for the text of a multimodal model takes that part of the configuration."""
    text = getattr(config, "text_config", None)
    return text if type(text) is model_class.config_class else config


class Architecture:
    """A model on the meta device, with transformers' rules for renaming stored tensors."""

    def __init__(self, model_class: type[PreTrainedModel], config: PreTrainedConfig) -> None:
        with torch.device("meta"):
            self.model = model_class(copy.deepcopy(config))
        self.name = model_class.__name__
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        self.tensors = self.model.state_dict()
        rules = get_model_conversion_mapping(self.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}
        self._buffers = dict(self.model.named_buffers())
        self._harmless = re.compile("|".join(f"(?:{p})" for p in self._harmless_patterns(config)))

    def _harmless_patterns(self, config: PreTrainedConfig) -> list[str]:
        patterns = [*_HARMLESS, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        if drafts := getattr(config, "num_nextn_predict_layers", None):  # they only speculate
            first = config.num_hidden_layers
            patterns += [rf"\.layers\.{index}\." for index in range(first, first + drafts)]
        return patterns

    def is_harmless(self, stored: str) -> bool:
        """Whether the model is right without a stored tensor for which it has no place."""
        return bool(self._harmless.search(stored)) or self.renamed(stored) in self._buffers

    def is_buffer(self, stored: str) -> bool:
        return self.target(stored)[0] in self._buffers

    def is_computed(self, key: str) -> bool:
        """Whether the model can make one of its tensors, when a checkpoint leaves it out."""
        optional = self.model._keys_to_ignore_on_load_missing or ()
        is_frozen = not self.model.get_parameter_or_buffer(key).requires_grad
        return is_frozen and any(re.search(pattern, key) for pattern in optional)

    def renamed(self, stored: str) -> str:
        """The name that renaming alone gives, which the model may not have."""
        key: str = rename_source_key(stored, self._renamings, [])[0]
        return key

    def module_path(self, renamed: str) -> str | None:
        """The path of a module, whether or not the checkpoint has the base model's prefix."""
        prefix = f"{self.model.base_model_prefix}."
        paths = renamed, prefix + renamed, renamed.removeprefix(prefix)
        return next((path for path in paths if path in self.modules), None)

    def target(self, stored: str) -> tuple[str | None, WeightConverter | None]:
        """The model's tensor that a stored one goes to, and what would convert it on the way."""
        place = self.model.base_model_prefix, self.tensors
        key, pattern = rename_source_key(stored, self._renamings, self._converters, *place)
        if key in self.tensors:
            return key, self._by_pattern.get(pattern)
        return stored if stored in self.tensors else None, None
