"""A PEFT adapter in a model's folder. transformers would apply what it can, or pass over it."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from . import _files
from ._patterns import some

CONFIG = "adapter_config.json"

# As `adapter_kwargs`, this has transformers look for an adapter where there is none.
NONE = {"subfolder": "no-adapter", "local_files_only": True}


class Adapter:
    def __init__(self, model: str, config: Path, options: dict[str, Any]) -> None:
        self._model, self._folder, self._config = model, config.parent, _files.read_json(config)
        self._options = options
        if not importlib.util.find_spec("peft"):
            raise self._refusal("it needs the package peft, so run pip install peft")
        names = "adapter_model.safetensors", "adapter_model.bin"
        if not any(_files.fetch(model, name, options) for name in names):
            raise self._refusal(f"it has no {names[0]}")

    def find_base(self) -> tuple[str, dict[str, Any]]:
        """Return the model that it adapts, and the hub's options for that.

        As in transformers, that is never its own hub repository, whose weights may be merged.
        """
        weights = [*self._folder.glob("*.safetensors"), *self._folder.glob("pytorch_model*.bin")]
        if os.path.isdir(self._model) and any(path.stem != "adapter_model" for path in weights):
            return self._model, self._options
        if not isinstance(name := self._config.get("base_model_name_or_path"), str) or not name:
            raise self._refusal(f"{CONFIG} has no base_model_name_or_path")
        return name, self._options | {"subfolder": "", "revision": self._config.get("revision")}

    def apply(self, model: PreTrainedModel) -> None:
        try:
            report = model.load_adapter(str(self._folder))
        except (RuntimeError, TypeError, ValueError, AttributeError) as error:
            raise self._refusal(str(error).rstrip(".")) from error
        # transformers only logs these, and leaves the weights random.
        if unmatched := {*report.missing_keys, *report.unexpected_keys}:
            raise self._refusal(f"it and the model do not both have {some(unmatched)}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"cannot apply the adapter in {self._model!r}: {reason}. You can also merge it "
            "into the float model with PEFT's merge_and_unload, or leave it out with adapter=False"
        )
