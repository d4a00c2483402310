"""Every type of model, through each output, and back into plain transformers."""

import os
import re

import outputs
import pytest
import round_trip
from safetensors import safe_open

ALL = {
    "compressed": outputs.COMPRESSED + outputs.FLOAT,
    "gptq": outputs.GPTQ_AND_AWQ,  # which needs GPTQModel, and so an environment of its own
}
QUICK = {"int4-g32", "fp8-channel", "nvfp4+float32"}
CHOSEN = ALL.get(os.environ.get("NIBBLAS_STRESS_OUTPUTS"), ALL["compressed"])
if not os.environ.get("NIBBLAS_STRESS"):
    CHOSEN = [output for output in CHOSEN if output.name in QUICK]

# transformers cannot load any compressed-tensors checkpoint of these, or any with integer experts.
NEVER = re.compile(
    "cannot load this type of model in compressed-tensors[.]|cannot load it so beside"
)
NOTHING = re.compile("no layer can be quantized|no matrix to quantize|none of its layers")


def check_outputs(model, scratch):
    try:
        original = round_trip.Original(model)
    except (OSError, AttributeError) as error:
        pytest.skip(f"transformers does not load the float model: {error}")
    if len(original.unmatched) > 20:
        pytest.skip("transformers does not find the float model's own tensors")
    for output in CHOSEN:
        folder, refusal = output.attempt(model, scratch / "outputs", "transformers")
        if refusal and not NOTHING.search(refusal):
            assert "--loader" in refusal
            assert output.name != "int4-g32" or NEVER.search(refusal)
        if refusal:
            continue
        try:
            original.check(folder, output.bound, **output.load)
        except Exception as error:
            raise AssertionError(f"in {output.name}") from error


def test_what_is_written_loads_with_the_right_values(model, scratch):
    check_outputs(model, scratch)
    with safe_open(model / "model.safetensors", "pt") as file:
        has_single_experts = ".experts.0." in " ".join(file.keys())
    if has_single_experts:  # which transformers can also save as it holds them, in stacks
        round_trip.load(model)[0].save_pretrained(scratch / "stacks", save_original_format=False)
        check_outputs(scratch / "stacks", scratch)
