"""Choosing formats for a size, or for a number of bits."""

import itertools
import math
import re

import gguf
import numpy as np
import pytest
from checkpoints import gaussian, llama, save
from cli_support import USAGE, refusal, run_json
from gguf_files import read_gguf, types_of, write_gguf

import nibblas

KINDS = ["attn_q", "attn_v", "ffn_gate", "ffn_down"]
PROJECTIONS = [f"self_attn.{p}_proj" for p in "qkvo"] + ["mlp.up_proj", "mlp.down_proj"]


@pytest.fixture(scope="module")
def gguf_model(tmp_path_factory):
    shapes = {"token_embd.weight": (64, 256), "output.weight": (64, 256), "norm.weight": (256,)}
    for i, kind in itertools.product(range(4), KINDS):
        shapes[f"blk.{i}.{kind}.weight"] = 15 + i, 96 if kind == "ffn_down" else 256
    shapes["blk.0.ffn_up_exps.weight"] = 3, 16, 256
    path = tmp_path_factory.mktemp("sizes") / "in.gguf"
    return write_gguf(path, gaussian(shapes, np.float16), [("padding", "x" * 5000, "STRING")])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    names = [f"model.layers.{i}.{name}.weight" for i in range(6) for name in PROJECTIONS]
    shapes = dict.fromkeys([*names, "lm_head.weight", "model.embed_tokens.weight"], (32, 128))
    folder = tmp_path_factory.mktemp("sizes") / "in"
    return save(folder, gaussian(shapes), tie_word_embeddings=False)


@pytest.mark.parametrize(("size", "shards"), [(55000, []), (90000, ["--shard-size", "20kB"])])
def test_gguf_files_come_close_to_the_size_and_do_not_pass_it(gguf_model, tmp_path, size, shards):
    arguments = (
        "--size",
        f"{size / 1000}kB",
        "--set",
        "blk.1.attn_q=q8_0",
        "--ignore",
        "blk.2.attn_v",
    )
    report = run_json("quantize", gguf_model, "-o", tmp_path / "out.gguf", *arguments, *shards)
    files = list(tmp_path.iterdir())
    assert 0.99 * size < sum(file.stat().st_size for file in files) == report["file_bytes"] <= size
    types = {name: kind for file in files for name, kind in types_of(read_gguf(file)[1]).items()}
    assert (types["blk.1.attn_q"], types["blk.2.attn_v"]) == ("q8_0", "f16")
    assert "f16" not in (types["token_embd"], types["output"], types["blk.0.ffn_down"])


@pytest.mark.parametrize("size", ["60KiB", "61.44 kb", "0.06144MB", "61440"])
def test_units_of_size(gguf_model, tmp_path, size):
    report = run_json("quantize", gguf_model, "-o", tmp_path / "out.gguf", "--size", size)
    assert 61000 < report["file_bytes"] <= 61440
    assert nibblas.plan_checkpoint(gguf_model, size=size).nbytes == report["file_bytes"]


def test_bits_in_gguf_count_all_tensors_as_llama_cpp_does(gguf_model, tmp_path):
    nibblas.quantize_checkpoint(gguf_model, tmp_path / "out.gguf", bits=4.5)
    tensors = gguf.GGUFReader(tmp_path / "out.gguf").tensors
    assert 4.47 < 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors) <= 4.5


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        (None, r"int\d-g\d+"),
        ("int4-g128", r"int[48]-g\d+"),
        ("nvfp4", "nvfp4|fp8-channel"),
        ("mxfp4", "mxfp4|fp8-channel"),
    ],
)
def test_safetensors_take_the_formats_of_a_family(model, tmp_path, family, formats):
    report = nibblas.quantize_checkpoint(model, tmp_path / "out", family, size="135kB")
    assert 0.98 * 135000 < (tmp_path / "out/model.safetensors").stat().st_size <= 135000
    chosen = {layer.name: layer.format for layer in report.layers}
    assert chosen.pop("model.embed_tokens") == "bf16"
    assert all(re.fullmatch(formats, format) for format in chosen.values())
    assert any(format.startswith(("int5", "int6")) for format in chosen.values()) == (not family)
    for block in range(6):
        assert len({chosen[f"model.layers.{block}.{name}"] for name in PROJECTIONS[:3]}) == 1

    layers = nibblas.plan_checkpoint(model, family, bits=5.5, loader="vllm").layers
    bits = 8 * sum(each.nbytes for each in layers) / sum(math.prod(each.shape) for each in layers)
    assert 5.35 < bits <= 5.5
    assert ("model.embed_tokens" in [each.name for each in layers]) == (
        family == "int4-g128" or not family
    )


def test_the_loss_is_near_the_least_of_all_choices(tmp_path):
    shapes = {"blk.0.attn_q.weight": (9, 64), "blk.0.ffn_up_exps.weight": (4, 8, 64)}
    shapes |= {"blk.0.attn_v.weight": (20, 64), "output.weight": (60, 64)}
    tensors = gaussian(shapes, np.float16)
    model = write_gguf(tmp_path / "in.gguf", tensors)
    rng = np.random.default_rng(1)
    weights = {name.removesuffix(".weight"): values for name, values in tensors.items()}
    importance = {
        name: (rng.lognormal(size=64) * factor).astype("f4")
        for name, factor in zip(weights, (1e3, 10, 0.1, 30), strict=True)
    }

    def cost(name, format):
        rounded = nibblas.quantize(weights[name], format, importance=importance[name])
        errors = rounded.dequantize() - weights[name]
        return rounded.nbytes, float((errors**2 * importance[name]).sum())

    formats = ["mxfp4", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
    costs = {name: {format: cost(name, format) for format in formats} for name in weights}
    every = np.array(list(itertools.product(*(each.values() for each in costs.values())))).sum(1)
    for bits in 4.6, 5.2, 6, 7, 8:
        plan = nibblas.plan_checkpoint(model, bits=bits, importance=importance)
        room = bits * sum(values.size for values in weights.values()) / 8
        nbytes, loss = np.sum([costs[layer.name][layer.format] for layer in plan.layers], 0)
        assert nbytes <= room
        assert loss < 1.1 * every[every[:, 0] <= room, 1].min()


def test_without_importance_the_scale_of_a_layer_does_not_matter(gguf_model, tmp_path):
    tensors = {name: data.copy() for name, (data, _) in read_gguf(gguf_model)[1].items()}
    tensors["blk.1.attn_v.weight"] *= 64
    plans = [
        {layer.name: layer.format for layer in nibblas.plan_checkpoint(path, bits=4.5).layers}
        for path in (gguf_model, write_gguf(tmp_path / "scaled.gguf", tensors))
    ]
    assert plans[0] == plans[1]
    assert plans[0]["output"] in ("q5_k", "q6_k", "q8_0")


def test_transformers_gets_all_experts_in_one_format(tmp_path):
    shapes = {"gate_up_proj": (3, 64, 64), "down_proj": (3, 64, 32)}
    shapes = {f"model.layers.{i}.mlp.experts.{k}": v for i in range(8) for k, v in shapes.items()}
    model = save(tmp_path / "in", gaussian(shapes), model_type="qwen3_moe")
    both, vllm = (nibblas.plan_checkpoint(model, bits=7, loader=each) for each in (None, "vllm"))
    assert len({layer.format for layer in both.layers}) == 1
    assert len({layer.format for layer in vllm.layers}) > 1
    assert "has only" in both.notes[0].message


@pytest.mark.parametrize(
    ("option", "small", "large"), [("--size", "1kB", "1TB"), ("--bits", 1, 12)]
)
def test_sizes_out_of_reach(gguf_model, tmp_path, option, small, large):
    arguments = "quantize", gguf_model, "-o", tmp_path / "out.gguf", "--force", option
    least = re.search(r"smallest output has (\S+)", refusal(*arguments, small, status=USAGE))[1]
    assert "has only" not in str(run_json(*arguments, least)["notes"])
    report = run_json(*arguments, large)
    assert "has only" in str(report["notes"])
    assert list(report["formats"]) == ["q8_0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4, "size": 10**5}, "not both"),
        ({"bits": float("nan")}, "above 0"),
        ({"size": 0}, "above 0"),
        ({"size": "5 gallons"}, "such as '500MB'"),
        ({"bits": 4, "format": "q4_k_m"}, "leave out the format"),
        ({}, "neither bits nor a size"),
    ],
)
def test_a_request_that_makes_no_sense(gguf_model, options, message):
    with pytest.raises(ValueError, match=message):
        nibblas.plan_checkpoint(gguf_model, **options)


def test_a_family_that_the_output_cannot_hold_is_refused(model):
    with pytest.raises(ValueError, match="no quantized format like nf4"):
        nibblas.plan_checkpoint(model, "nf4", bits=5)


def test_nan_is_refused_before_it_can_sway_the_choice(tmp_path):
    tensors = llama()
    tensors["model.layers.0.mlp.down_proj.weight"][:, 3] = np.nan
    with pytest.raises(ValueError, match="down_proj: the weights hold NaN"):
        nibblas.plan_checkpoint(save(tmp_path / "in", tensors), bits=6)
