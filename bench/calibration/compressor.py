"""llmcompressor's weight-only GPTQ or AWQ: compressor.py METHOD FORMAT MODEL TEXT OUT.

It runs in llmcompressor's own environment, which has no nibblas.
"""

import importlib
import sys
from pathlib import Path

datasets = importlib.import_module("datasets")
llmcompressor = importlib.import_module("llmcompressor")
awq = importlib.import_module("llmcompressor.modifiers.transform.awq")
gptq = importlib.import_module("llmcompressor.modifiers.gptq")
rounding = importlib.import_module("llmcompressor.modifiers.quantization")
schemes = importlib.import_module("compressed_tensors.quantization")
torch = importlib.import_module("torch")
transformers = importlib.import_module("transformers")

# AWQ pins memory to speed up copies to a GPU, which is an error on a machine without one.
cache = importlib.import_module("llmcompressor.pipelines.cache")
cache.IntermediatesCache.pin_memory = lambda self, batch: None

WINDOW = 512

# These observers search for scales by the inputs' importance. The default takes each group's range.
SETTINGS = {
    "int4-g32": ("W4A16", {"group_size": 32, "observer": "imatrix_mse"}),
    "nvfp4": ("NVFP4A16", {"observer": "nvfp4_expanded_imatrix"}),
    "mxfp4": ("MXFP4A16", {"observer": "imatrix_mse"}),
}


def main(method: str, format: str, source: str, text: str, out: str) -> None:
    preset, changes = SETTINGS[format]
    scheme = schemes.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    layers = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    if method == "GPTQ":
        recipe = [gptq.GPTQModifier(**layers)]
    else:
        recipe = [awq.AWQModifier(duo_scaling="both"), rounding.QuantizationModifier(**layers)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer.encode(Path(text).read_text())
    windows = [ids[first : first + WINDOW] for first in range(0, len(ids), WINDOW)]
    samples = {"input_ids": windows, "attention_mask": [[1] * len(w) for w in windows]}
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "bf16")))
    dtype = "auto" if has_bf16 else "float32"  # in which it is then eight times as fast
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    llmcompressor.oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe,
        dataset=datasets.Dataset.from_dict(samples),
        num_calibration_samples=len(windows),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
