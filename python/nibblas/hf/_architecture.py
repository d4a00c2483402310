"""What a transformers model calls the tensors of a checkpoint."""

import re
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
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

# Parts of a base model that pretraining leaves out.
_ADDED_FOR_TASKS = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$)")


class Architecture:
    """A model on the meta device, with transformers' rules for renaming stored tensors."""

    def __init__(self, model: PreTrainedModel, rules: list[Any]) -> None:
        self.model, self.name, config = model, type(model).__name__, model.config
        self.modules = dict(self.model.named_modules(remove_duplicate=False))
        self.tensors = self.model.state_dict()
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

    def is_new_head(self, key: str) -> bool:
        """Whether a tensor is of a head for a task, which transformers draws at random."""
        model, path = self.model, key.rpartition(".")[0]
        if model.can_generate() and self.modules[path] is model.get_output_embeddings():
            return False
        is_outside = not key.startswith(f"{model.base_model_prefix}.")
        return (is_outside and model.base_model is not model) or bool(_ADDED_FOR_TASKS.search(key))

    def is_for_another_class(self, stored: str) -> bool:
        """Whether a stored tensor is of a part, such as a head, that only its own class has."""
        top = self.renamed(stored).removeprefix(f"{self.model.base_model_prefix}.").split(".")[0]
        is_own = self.name in (self.model.config.architectures or ())
        return not is_own and self.module_path(top) is None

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
