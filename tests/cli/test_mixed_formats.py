"""A format for each layer: by pattern, by nearness and as given; and the plan that tells them."""

import os

import numpy as np
import pytest
from checkpoints import BLOCK, contents, decode, error, gaussian, llama, save
from cli_support import USAGE, refusal, run
from gguf_files import read_gguf, types_of, write_gguf

import nibblas

EXPERTS = f"{BLOCK}.mlp.experts"
UNTIED = {"tie_word_embeddings": False}
GGUF_SHAPES = {
    "token_embd.weight": (40, 256),
    "blk.0.attn_q.weight": (20, 96),
    "blk.0.ffn_gate_inp.weight": (3, 256),
    "blk.0.ffn_up_exps.weight": (3, 17, 256),
    "output.weight": (40, 256),
}


def short(name):
    return name.rpartition(".")[2]


def formats_in(path):
    return {short(each.name): each.format for each in nibblas.inspect_checkpoint(path).layers}


def moe(folder, stacked):
    shapes = {f"{BLOCK}.self_attn.{p}_proj.weight": (32, 64) for p in "qkvo"}
    if stacked:
        shapes |= {f"{EXPERTS}.gate_up_proj": (3, 64, 64), f"{EXPERTS}.down_proj": (3, 64, 32)}
    for expert in range(0 if stacked else 3):
        shapes |= {f"{EXPERTS}.{expert}.{p}_proj.weight": (32, 64) for p in ("gate", "up")}
        shapes[f"{EXPERTS}.{expert}.down_proj.weight"] = 64, 32
    return save(folder, gaussian(shapes), model_type="qwen3_moe")


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "in", llama())


@pytest.fixture
def gguf_model(tmp_path):
    return write_gguf(tmp_path / "in.gguf", gaussian(GGUF_SHAPES, np.float16))


def test_the_last_pattern_counts_and_fused_layers_follow(model, tmp_path):
    formats = {"self_attn": "nvfp4", "v_proj": "int8-g32", "re:.*down_proj": "fp8-tensor"}
    report = nibblas.quantize_checkpoint(model, tmp_path / "out", "int4-g64", formats=formats)
    assert formats_in(tmp_path / "out") == {
        **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "int8-g32"),
        **dict.fromkeys(["gate_proj", "up_proj"], "int4-g64"),
        **dict.fromkeys(["lm_head", "embed_tokens"], "bf16"),
        "o_proj": "nvfp4",
        "down_proj": "fp8-tensor",
    }
    assert "fused with: 2" in report.notes[0].message
    measured = nibblas.inspect_checkpoint(tmp_path / "out", against=model)
    errors = {short(layer.name): layer.error for layer in measured.layers}
    assert errors["k_proj"] < 0.01 < errors["down_proj"] < 0.03 < errors["o_proj"] < 0.09


def test_any_layer_of_gguf_takes_any_format(gguf_model, tmp_path):
    formats = {"token_embd": "Q3_K", "output": "f32", "blk.0": "q2_k"}
    nibblas.quantize_checkpoint(gguf_model, tmp_path / "out.gguf", "q8_0", formats=formats)
    types = types_of(read_gguf(tmp_path / "out.gguf")[1])
    assert list(types.values()) == ["q3_k", "q4_0", "f16", "q2_k", "f32"]


@pytest.mark.parametrize(
    ("is_gguf", "formats", "message"),
    [
        (False, {"dwon_proj": "int8-g32"}, "matches no layer"),
        (False, {"down_proj": "q4_k"}, "convert_hf_to_gguf"),
        (False, {"down_proj": "bf16"}, "--ignore"),
        (False, {"re:(": "nvfp4"}, "bad regular expression"),
        (False, ["down_proj"], "must be a dict"),
        (True, {"attn_q": "q4_k_m"}, "only as one of: q2_k"),
        (True, {"ffn_gate_inp": "q8_0"}, "stays float.*a router"),
    ],
)
def test_a_pattern_that_cannot_be_followed(model, gguf_model, is_gguf, formats, message):
    with pytest.raises(ValueError, match=message):
        nibblas.plan_checkpoint(gguf_model if is_gguf else model, "mxfp4", formats=formats)


@pytest.mark.parametrize(
    ("format", "hidden", "options", "nearest"),
    [
        ("int4-g128", 192, {}, "int4-g64"),
        ("uint4-g64", 96, {}, "uint4-g32"),
        ("int4-g32", 48, {}, "int8-channel"),
        ("int4-g32", 48, {"loader": "transformers"}, "int4-g16"),
        ("mxfp4", 48, {}, "nvfp4"),
        ("nvfp4", 40, {}, "fp8-channel"),
    ],
)
def test_a_layer_that_does_not_fit_takes_the_nearest(tmp_path, format, hidden, options, nearest):
    model = save(tmp_path / "in", llama(hidden))
    report = nibblas.quantize_checkpoint(model, tmp_path / "out", format, **options)
    written = formats_in(tmp_path / "out")
    assert (written["down_proj"], written["up_proj"]) == (format, nearest)
    assert "nearest format" in report.notes[0].message


def test_a_model_that_loads_only_in_one_format_takes_one_that_fits_all(tmp_path):
    model = save(tmp_path / "in", llama(192), model_type="falcon")
    plan = nibblas.plan_checkpoint(model, "int4-g128")
    assert [layer.format for layer in plan.layers] == ["int4-g64"] * 7


@pytest.mark.parametrize("kind", ["stacked", "apart", "gguf"])
def test_a_plan_tells_what_is_written_and_its_layers_can_be_given(tmp_path, gguf_model, kind):
    is_gguf = kind == "gguf"
    model = gguf_model if is_gguf else moe(tmp_path / "in", kind == "stacked")
    format, formats = ("q4_k_m", None) if is_gguf else ("int4-channel", {"q_proj": "nvfp4"})
    before = contents(tmp_path)
    plan = nibblas.plan_checkpoint(model, format, formats=formats)
    assert contents(tmp_path) == before

    # Other weights than the input's, and with gaps between their rows and their experts.
    floats, given = nibblas.open_checkpoint(model), {}
    for layer in plan.layers:
        weights = -floats[layer.name].dequantize()
        assert weights.shape == layer.shape
        options = {"global_scale": 2**-9} if layer.format == "nvfp4" else {}
        doubled = np.concatenate([weights, weights], -2)
        whole = nibblas.quantize(doubled, layer.format, scale_dtype=layer.scale_dtype, **options)
        given[layer.name] = whole[..., layer.shape[-2] :, :]
    out = tmp_path / ("out.gguf" if is_gguf else "out")
    report = nibblas.quantize_checkpoint(model, out, layers=given)

    assert report.error == pytest.approx(2, 0.02)
    assert plan.nbytes == os.path.getsize(out if is_gguf else out / "model.safetensors")
    quantized = [layer for layer in report.layers if not layer.reason]
    assert sum(layer.nbytes for layer in plan.layers) == sum(layer.nbytes for layer in quantized)
    written = nibblas.open_checkpoint(out)
    for name, weight in given.items():
        parts = [name.replace("gate_up", half) for half in ("gate", "up")]
        values = [written[part].dequantize() for part in dict.fromkeys(parts)]
        np.testing.assert_array_equal(np.concatenate(values, -2), weight.dequantize())
    sets = {}
    for layer in plan.layers:
        sets.setdefault(layer.fused, []).append(layer.name.removeprefix(BLOCK))
    attention = [f".self_attn.{p}_proj" for p in "kqv"]
    experts = [".mlp.experts.gate_proj", ".mlp.experts.up_proj"]
    fused = {"gguf": [], "stacked": [attention], "apart": [experts, attention]}[kind]
    assert [names for names in sets.values() if len(names) > 1] == fused


def ones(format, shape=(128, 128), **options):
    return nibblas.quantize(np.ones(shape, "f4"), format, **options)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"nothing": ones("mxfp4")}, "no such layer"),
        ({"mlp.down_proj": ones("mxfp4")}, r"given as \[1, 128, 128\], but is \[1, 128, 256\]"),
        ({"self_attn.q_proj": ones("nvfp4")}, "give both layers or neither"),
        ({"self_attn.q_proj": ones("mxfp4"), "self_attn.k_proj": ones("mxfp8")}, "in one format"),
        (
            {f"self_attn.{p}_proj": ones("nvfp4", global_scale=ord(p)) for p in "qkv"},
            "global scale differs",
        ),
        ({"self_attn.o_proj": ones("int4-g48")}, "must stay float: 128 inputs"),
        ({"self_attn.o_proj": ones("fp8-channel")}, "a scale would be rounded"),
        ({"self_attn.o_proj": np.ones((128, 128))}, "takes Quantized"),
    ],
)
def test_a_given_layer_is_written_as_it_is_or_refused(model, tmp_path, layers, message):
    layers = {f"{BLOCK}.{name}": weight for name, weight in layers.items()}
    with pytest.raises(ValueError, match=message):
        nibblas.quantize_checkpoint(model, tmp_path / "out", "mxfp4", layers=layers)
    assert not (tmp_path / "out").exists()


def test_importance_guides_the_rounding_of_each_expert(tmp_path):
    model = moe(tmp_path / "in", stacked=False)
    importance = np.full((3, 32), 1e-4, "f4")
    importance[range(3), range(3)] = 1
    options = {"importance": {f"{EXPERTS}.down_proj": importance}}
    nibblas.quantize_checkpoint(model, tmp_path / "out", "int4-g32", **options)
    decoded, floats = decode(tmp_path / "out"), nibblas.open_checkpoint(model)
    for expert in range(3):
        name = f"{EXPERTS}.{expert}.down_proj"
        errors = [error(decoded[name][:, k], floats[name].dequantize()[:, k]) for k in range(3)]
        assert errors[expert] < 0.6 * np.median(errors)

    for bad, message in (importance[:2], "once or for each"), (-importance, "not negative"):
        with pytest.raises(ValueError, match=message):
            nibblas.plan_checkpoint(model, "mxfp4", importance={f"{EXPERTS}.down_proj": bad})


@pytest.mark.parametrize(
    ("config", "formats", "loader", "message"),
    [
        ({}, {"lm_head": "int8-g32"}, "nibblas", "tie_word_embeddings"),
        ({}, {"embed_tokens": "int4-g32"}, None, "vLLM takes this model's embedding only as"),
        (UNTIED | {"model_type": "opt"}, {"lm_head": "mxfp4"}, None, "not known to take it"),
        (UNTIED, {"embed_tokens": "int8-g32"}, None, "unless all layers.*--loader vllm"),
        (UNTIED, {"embed_tokens": "uint4-g32"}, "vllm", "an embedding in uint4-g32"),
    ],
)
def test_a_head_or_an_embedding_that_would_not_load(tmp_path, config, formats, loader, message):
    model = save(tmp_path / "in", llama(), **config)
    with pytest.raises(ValueError, match=message):
        nibblas.plan_checkpoint(model, "int4-g32", formats=formats, loader=loader)


def test_the_command_takes_lists_of_patterns(model, tmp_path):
    arguments = "quantize", model, "-o", tmp_path / "out"
    run(*arguments, "--set", "mlp,o_proj=mxfp4", "--set", "re:.*(?=down).*=int8-g32")
    found = formats_in(tmp_path / "out")
    expected = {"q_proj": "bf16", "o_proj": "mxfp4", "up_proj": "mxfp4", "down_proj": "int8-g32"}
    assert found.items() >= expected.items()
    for rule in "mlp", "mlp=", "=mxfp4", "mlp=mxfp4,o_proj=mxfp4":
        assert f'not "{rule}"' in refusal(*arguments, "--set", rule, status=USAGE)
