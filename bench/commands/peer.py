"""llmcompressor's round-to-nearest: peer.py WAY MODEL FOLDER FORMAT...

It writes FOLDER/FORMAT, and prints each format's seconds as JSON, with no time for imports.
"""

import importlib
import json
import os
import sys
import time
from typing import Any

llmcompressor = importlib.import_module("llmcompressor")
modifiers = importlib.import_module("llmcompressor.modifiers.quantization")
schemes = importlib.import_module("compressed_tensors.quantization")
models = importlib.import_module("transformers").AutoModelForCausalLM

PRESETS = {
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
    "fp8-channel": "FP8_DYNAMIC",
    "int4-g64": "W4A16",
}


def weight_only(format: str) -> Any:
    scheme = schemes.preset_name_to_scheme(PRESETS[format], ["Linear"])
    scheme.input_activations = None
    if format == "int4-g64":
        scheme.weights.group_size = 64
    return scheme


def oneshot(source: str, out: str, scheme: Any) -> None:
    model = models.from_pretrained(source, dtype="auto")
    recipe = modifiers.QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    llmcompressor.oneshot(model=model, recipe=recipe)
    model.save_pretrained(out, save_compressed=True)


def model_free(source: str, out: str, scheme: Any) -> None:
    ignore = ["lm_head", "re:.*embed_tokens"]
    llmcompressor.model_free_ptq(
        source, out, scheme=scheme, ignore=ignore, max_workers=os.cpu_count(), device="cpu"
    )


def main(way: str, source: str, folder: str, *formats: str) -> None:
    times = {}
    for format in formats:
        start = time.perf_counter()
        {"oneshot": oneshot, "model_free": model_free}[way](
            source, f"{folder}/{format}", weight_only(format)
        )
        times[format] = time.perf_counter() - start
    print(json.dumps(times))


if __name__ == "__main__":
    main(*sys.argv[1:])
