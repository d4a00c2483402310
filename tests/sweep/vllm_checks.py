"""Holds the outputs against the parsers and the models in vLLM's own wheel.

This needs vLLM installed, so `make stress` names this file, and nothing else collects it.
"""

import json
import re

import outputs
import pretend_hopper
import pytest
import tiny
import torch
from in_vllm import Original, complete_config
from outputs import Output
from safetensors.torch import load_file, save_file

EVERY_OUTPUT = [
    *outputs.COMPRESSED,
    *outputs.FLOAT,
    *outputs.GPTQ_AND_AWQ,
    *outputs.MODELOPT,
    *map(Output, ["int4-g16", "int4-channel", "uint4-channel", "int8-g64", "uint8-g64"]),
]
# Blocks of 128 x 128 would span the parts of many tiny models' joined projections.
USUAL_OUTPUTS = [
    *map(Output, ["int4-g32", "mxfp4", "nvfp4", "fp8-channel"]),
    *(output for output in EVERY_OUTPUT if output.through or output.ignore),
]
USUAL_OUTPUTS = [output for output in USUAL_OUTPUTS if output.format != "fp8-block"]
WEIGHTS = "model.safetensors"
FAMILIES = ["deepseek_v3", "gpt_oss", "llama", "llama4_text", "llava", "mixtral", "qwen3_moe"]


def test_what_is_written_loads(kind, scratch, request):
    if tiny.model_class(kind) not in pretend_hopper.architectures():
        pytest.skip("vLLM has no such model")
    model = request.getfixturevalue("model")
    complete_config(model)
    try:
        original = Original(model)
    except Exception as error:  # most want settings or files that a tiny model lacks
        assert kind not in FAMILIES
        pytest.skip(f"vLLM does not load the float model: {error}")
    for output in EVERY_OUTPUT if kind in FAMILIES else USUAL_OUTPUTS:
        folder, refusal = output.attempt(model, scratch / "outputs", "vllm")
        if refusal:
            assert re.search("no layer can be|none of its layers|--loader", refusal)
            assert kind not in FAMILIES or output.name != "int4-g32"
            continue
        try:
            original.check(folder, output.bound)
        except Exception as error:
            raise AssertionError(f"in {output.name}") from error


def fused_sets():
    """Each architecture with the name of a module of its, and the projections that it joins."""
    for architecture, model in pretend_hopper.model_classes().items():
        sets = dict(getattr(model, "packed_modules_mapping", None) or {})
        mapper, stacked = getattr(model, "hf_to_vllm_mapper", None), {}
        for part, (module, _) in getattr(mapper, "orig_to_new_stacked", {}).items():
            stacked.setdefault(module, []).append(part)
        for module, parts in [*sets.items(), *stacked.items()]:
            module, *parts = (own_name(name) for name in [module, *parts])
            if len(set(parts)) > 1 and module != "experts" and "conv1d" not in module:
                yield architecture, module, sorted(set(parts))


def own_name(name):
    return name.strip(".").removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def test_projections_that_it_fuses_stay_together(scratch):
    """They are quantized all or none, under one global scale, and overridden by their module."""
    torch.manual_seed(0)
    block, found = "model.layers.0.block", sorted({(*each[:2], *each[2]) for each in fused_sets()})
    assert len(found) > 400
    for architecture, module, *parts in found:
        names = [f"{block}.{part}" for part in parts] + ["model.layers.0.other.o_proj"]
        tensors = {f"{name}.weight": torch.randn(32, 32) * (1 + i) for i, name in enumerate(names)}
        model = scratch / "model"
        model.mkdir(exist_ok=True)
        save_file(tensors, model / "model.safetensors")
        (model / "config.json").write_text(json.dumps({"architectures": [architecture]}))

        written = load_file(Output("nvfp4").write(model, scratch / "out", "vllm") / WEIGHTS)
        scales = {float(written.get(f"{name}.weight_global_scale", 0)) for name in names[:-1]}
        assert len(scales) == 1, (architecture, parts)
        if scales == {0}:
            continue
        ignoring = Output("nvfp4", ignore=parts[0]).write(model, scratch / "out", "vllm")
        assert all(f"{name}.weight" in load_file(ignoring / WEIGHTS) for name in names[:-1])

        # The first layer by name gives the usual format, from which the set then differs.
        tensors["model.aaa.1.o_proj.weight"] = torch.randn(32, 32)
        save_file(tensors, model / "model.safetensors")
        mixed = Output("int4-g32", ("gptq",), beside="int8-g32").write(
            model, scratch / "out", "vllm"
        )
        rules = json.loads((mixed / "quantize_config.json").read_text())["dynamic"]
        assert pretend_hopper.gptq_override(rules, f"{block}.{module}")["bits"] == 8, module
