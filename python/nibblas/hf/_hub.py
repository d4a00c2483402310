"""From a hub id to a folder that holds the files which loading needs."""

import glob
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub

OPTIONS = "revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download"

_INDEX = "model.safetensors.index.json"
_DESCRIPTIONS = (
    _INDEX,
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)


def find_folder(model: str | os.PathLike[str], subfolder: str = "", **options: Any) -> Path:
    """Return the model's folder, downloading it if `model` is a hub id."""
    path = Path(model).expanduser()
    if path.is_dir():
        if options.get("revision") is not None:
            raise ValueError(f"revision is {options['revision']!r}, but {str(path)!r} is a folder")
        return path / subfolder
    if path.exists():
        raise ValueError(f"{str(path)!r} is a file: give the folder that holds its config.json")
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {str(path)!r}")
    return _download(model, subfolder, options)


def _download(repository: str, subfolder: str, options: dict[str, Any]) -> Path:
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
    if (folder / _INDEX).exists():
        fetch(*map(glob.escape, _shards(folder / _INDEX)), revision=commit)
    elif not (
        fetch("model.safetensors", revision=commit) / subfolder / "model.safetensors"
    ).exists():
        fetch("*.safetensors", revision=commit, ignore_patterns=prefix + "*/*")
    return folder


def _shards(index: Path) -> set[str]:
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{str(index)!r} is not an index of shards: {error!r}") from error
