"""From a hub id to a folder that holds the model and its tokenizer."""

from pathlib import Path

import huggingface_hub

_BESIDE_WEIGHTS = "*.json", "*.txt", "*.model", "*.jinja"
_OTHER_COPIES = "*/*", "consolidated*"


def download(repository: str) -> Path:
    if repository.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {repository!r}")
    for weights in "*.safetensors", "pytorch_model*.bin":
        try:
            folder = huggingface_hub.snapshot_download(
                repository,
                allow_patterns=[weights, *_BESIDE_WEIGHTS],
                ignore_patterns=[*_OTHER_COPIES],
            )
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"there is no folder {repository!r}, and the hub does not give it: {error}"
            ) from error
        if any(Path(folder).glob(weights)):
            break
    return Path(folder)
