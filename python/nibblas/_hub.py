"""From a hub id to a model's files."""

import glob
import os
import re
from pathlib import Path

from ._scalars import PathName

# Repositories often hold the same weights in several forms.
_OTHER_VERSIONS = [
    "*.gguf",
    "*.onnx*",
    "onnx/*",
    "openvino*",
    "original/*",
    "coreml/*",
    "metal/*",
    "runs/*",
    "consolidated*",
    "pytorch_model*.bin",
    "*.h5",
    "*.msgpack",
    "*.ot",
    "*.tflite",
    "*.ckpt",
    "model.pt",
    "model.pth",
    "optimizer*",
]


def find_model(model: PathName) -> PathName:
    """Download "owner/name" or "owner/name/file.gguf", and return its path. A path stays as it is.

    What begins with the name of something here is a path, so that a slip is not sent to the hub.
    """
    parts = isinstance(model, str) and re.fullmatch(r"((\w[\w.-]*)/[\w.-]+)(?:/(.+\.gguf))?", model)
    if not parts or os.path.lexists(parts[2]) or parts[1].endswith((".gguf", ".safetensors")):
        return model
    repository, file = parts[1], parts[3]
    missing = f"{parts[0]}: there is no such file or folder here"
    try:
        import huggingface_hub
    except ImportError as error:
        raise FileNotFoundError(
            f"{missing}; to download it from the hub, run: pip install huggingface_hub"
        ) from error
    every_part = file and re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository,
            allow_patterns=every_part,
            ignore_patterns=None if file else _OTHER_VERSIONS,
        )
    except Exception as error:  # its HTTP client's errors have no common base
        cause = " ".join(str(error).split())
        raise FileNotFoundError(f"{missing}, and the hub does not give it: {cause}") from error
    folder = Path(str(snapshot))
    if not ((folder / file).exists() if file else any(folder.glob("*.safetensors"))):
        way_out = f"name a GGUF file as {repository}/NAME.gguf"
        raise FileNotFoundError(f"{repository} has no {file or 'safetensors'}; {way_out}")
    return folder / (file or "")
