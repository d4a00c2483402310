"""From a hub id to a folder that holds the files which loading needs."""

import glob
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

OPTIONS = "revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download"

ADAPTER_CONFIG = "adapter_config.json"

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = (
    _INDEX,
    ADAPTER_CONFIG,
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)


def find_folder(
    model: str | os.PathLike[str], adapter: bool, subfolder: str = "", **options: Any
) -> Path:
    """Return the model's folder, downloading it if `model` is a hub id.

    With `adapter`, a repository that has one gives that alone.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        if options.get("revision") is not None:
            raise ValueError(f"revision is {options['revision']!r}, but {str(path)!r} is a folder")
        return path / subfolder
    if path.exists():
        raise ValueError(f"{str(path)!r} is a file: give the folder that holds its config.json")
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {str(path)!r}")
    return _download(model, adapter, subfolder, options)


def find_weights(folder: Path) -> Path:
    """Return the file that config.json names as the weights, or else the folder."""
    path = folder / "config.json"
    name = read_json(path).get("transformers_weights") if path.exists() else None
    if name is None:
        return folder
    if not isinstance(name, str) or Path(name).name != name:
        raise ValueError(
            f"transformers_weights is {name!r}, but must name a file in {str(folder)!r}"
        )
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} does not hold a JSON object: {error}") from error


def _download(repository: str, adapter: bool, subfolder: str, options: dict[str, Any]) -> Path:
    prefix = glob.escape(f"{subfolder.strip('/')}/" if subfolder else "")

    def fetch(*patterns: str, **changes: Any) -> Path:
        wanted = [prefix + pattern for pattern in patterns]
        snapshot = huggingface_hub.snapshot_download(
            repository, allow_patterns=wanted, **options | changes
        )
        return Path(str(snapshot))

    # A repository often holds the same weights in several forms, so it is read in two steps.
    snapshot = fetch(*_DESCRIPTIONS)
    folder, commit = snapshot / subfolder, snapshot.name

    def has(name: str) -> bool:
        return (fetch(glob.escape(name), revision=commit) / subfolder / name).exists()

    if adapter and (folder / ADAPTER_CONFIG).exists():
        if not has("adapter_model.safetensors"):
            has("adapter_model.bin")
    elif (named := find_weights(folder)) != folder:
        if has(named.name) and named.suffix == ".json":
            fetch(*map(glob.escape, _shards(named)), revision=commit)
    elif (folder / _INDEX).exists():
        shards = _shards(folder / _INDEX)
        if _WHOLE in shards or not has(_WHOLE):  # or else the index is a leftover
            fetch(*map(glob.escape, shards), revision=commit)
    elif not has(_WHOLE):
        fetch("*.safetensors", revision=commit, ignore_patterns=prefix + "*/*")
        if not any(folder.glob("*.safetensors")):
            raise ValueError(
                f"{repository!r} has no safetensors, and nibblas.hf loads neither "
                "pytorch_model.bin nor GGUF: load the model in transformers, and write it with "
                "save_pretrained"
            )
    return folder


def _shards(index: Path) -> set[str]:
    try:
        return set(map(str, read_json(index)["weight_map"].values()))
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{str(index)!r} is not an index of shards: {error!r}") from error
