"""The files of a checkpoint that transformers does not look for."""

import glob
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from .. import Checkpoint, open_checkpoint

# Where some producers describe their quantization.
_SETTINGS = "hf_quant_config.json", "quant_config.json", "quantize_config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} does not hold a JSON object: {error}") from error


def fetch(model: str | os.PathLike[str], name: str, options: dict[str, Any]) -> Path | None:
    """Return a file of a folder or a hub repository, if it has one of that name."""
    lenient = {"_raise_exceptions_for_missing_entries": False}
    lenient["_raise_exceptions_for_connection_errors"] = False
    found = cached_file(model, name, **options | lenient)
    return Path(found) if found else None


def open_weights(files: list[str], settings: Any) -> Checkpoint | None:
    """Open the files that transformers chose, unless they are not safetensors."""
    path = Path(files[0])
    if path.suffix != ".safetensors":
        return None
    for name in _SETTINGS:
        fetch(settings.pretrained_model_name_or_path, name, dict(settings.download_kwargs))
    if settings.sharded_metadata:
        shards = settings.sharded_metadata["weight_map"]
        folder = path.parents[min(shards.values()).count("/")]
        indexes = sorted(folder.glob("*.index*.json"))
        path = next(index for index in indexes if read_json(index).get("weight_map") == shards)
    return open_checkpoint(path)


def read_extras(files: list[str], settings: Any) -> dict[str, Any]:
    """The tensors of the files that some models keep beside their weights."""
    count = (
        len({*settings.sharded_metadata["weight_map"].values()}) if settings.sharded_metadata else 1
    )
    return {
        name: tensor for file in files[count:] for name, tensor in load_state_dict(file).items()
    }


def find_odd_weights(model: str, options: dict[str, Any]) -> str | None:
    """Return the name of a model's one safetensors file, if it is not the usual one."""
    if any(fetch(model, name, options) for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)):
        return None
    options = dict(options)
    subfolder = options.pop("subfolder", "")
    if not os.path.isdir(model):
        prefix = glob.escape(os.path.join(subfolder, ""))
        wanted = {"allow_patterns": f"{prefix}*.safetensors", "ignore_patterns": f"{prefix}*/*"}
        model = str(huggingface_hub.snapshot_download(model, **options | wanted))
    names = {path.name for path in Path(model, subfolder).glob("*.safetensors")}
    names.discard("adapter_model.safetensors")
    return names.pop() if len(names) == 1 else None
