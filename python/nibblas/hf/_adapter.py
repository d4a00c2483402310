"""A PEFT adapter in a model's folder. transformers applies one, so `load` does too."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from . import _hub
from ._plan import some

_OVERWRITES = re.compile(
    r"(base_model\.model\.)?(?P<path>.*?)\.((base_layer\.)?weight|token_adapter\..*)"
)


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._config = folder, _hub.read_json(folder / _hub.ADAPTER_CONFIG)
        if not importlib.util.find_spec("peft"):
            raise self._refusal("it needs the package peft, so run pip install peft")

    def overwritten(self) -> set[str]:
        """The paths of the modules whose own weights it replaces, wholly or some rows of them."""
        if not any(self._folder.glob("adapter_model.*")):
            raise self._refusal("it has no adapter_model.safetensors")
        names = importlib.import_module("peft").load_peft_weights(str(self._folder), device="cpu")
        return {found["path"] for name in names if (found := _OVERWRITES.fullmatch(name))}

    def find_base(self, model: str | os.PathLike[str], options: dict[str, Any]) -> Path:
        """Return the folder of the model that it adapts.

        As in transformers, that is never its own hub repository, whose weights may be merged.
        """
        weights = {path.name for path in self._folder.glob("*.safetensors")}
        if Path(model).expanduser().is_dir() and weights - {"adapter_model.safetensors"}:
            return self._folder
        if not isinstance(name := self._config.get("base_model_name_or_path"), str) or not name:
            raise self._refusal(f"{_hub.ADAPTER_CONFIG} has no base_model_name_or_path")
        options = options | {"subfolder": "", "revision": self._config.get("revision")}
        if Path(name).expanduser().is_dir():
            del options["revision"]
        try:
            return _hub.find_folder(name, False, **options)
        except OSError as error:
            error.add_note(f"It is the base model of the adapter in {str(self._folder)!r}.")
            raise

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
            f"cannot apply the adapter in {str(self._folder)!r}: {reason}. You can also merge it "
            "into the float model with PEFT's merge_and_unload, or leave it out with adapter=False"
        )
