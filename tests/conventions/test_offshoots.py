"""Methods that borrow a convention's tensors, or depart from it in small ways, open exactly."""

import json

import numpy as np
import pytest
from dialects import (
    AWQ_NIBBLES,
    DIALECTS,
    config_of,
    elements,
    gptq_v2_tensors,
    group_size,
    scales,
    words,
    zero_points,
)
from folders import LAYER, assert_same_values, example, load, refusal, save
from reference import BF16, decode, spec, unpacked_codes
from samples import arrays_of

import nibblas

SHAPE = (136, 256)
BLOCK = [128, 128]


def assert_opens(folder, q, tensors, config, name=LAYER):
    """Whole, and cut inside words and blocks."""
    checkpoint = nibblas.open_checkpoint(save(folder, tensors, config))
    assert_same_values(checkpoint[name], q)
    rows, columns = slice(35, q.shape[-2] - 3), slice(41, q.shape[-1] - 5)
    part = checkpoint.read(name, rows=rows, columns=columns).dequantize()
    np.testing.assert_array_equal(part, q.dequantize()[..., rows, columns])
    return checkpoint


def named(tensors, name=LAYER):
    return {name + suffix: array for suffix, array in tensors.items() if array is not None}


def renamed(tensors, **endings):
    def rename(name):
        module, _, own = name.rpartition(".")
        return f"{module}.{endings.get(own, own)}"

    return {rename(name): array for name, array in tensors.items()}


def auto_round(packing, **fields):
    usual = {"bits": 4, "group_size": 32, "packing_format": packing}
    return config_of("auto-round", **usual | fields)


def quark(weight, pack_method="reorder", **fields):
    export = {"pack_method": pack_method, "weight_format": "real_quantized"}
    return config_of("quark", global_quant_config={"weight": weight}, export=export, **fields)


def torchao(kind, **data):
    return config_of("torchao", quant_type={"default": {"_type": kind, "_data": data}})


def modelopt(algorithm, **fields):
    return config_of("modelopt", quant_algo=algorithm, **fields)


LLMC = "auto_round:llm_compressor"
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "ch_axis": -1}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}
QUARK_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
TORCHAO = {name: f"_{name}" for name in ("weight_scale", "weight_zero_point")}
TORCHAO["weight"] = "_weight_qdata"
INVERSE = {"weight_scale": "weight_scale_inv"}
GROUPS_OF_32 = {"bits": 4, "group_size": 32}

BORROWED = [
    ("gptq", "int4-g32", auto_round("auto_round:auto_gptq"), {}),
    ("gptq", "int4-g32", config_of("intel/auto-round", **GROUPS_OF_32, backend="gptq:marlin"), {}),
    ("gptq-v2", "uint4-g32", auto_round("auto_round", sym=False), {}),
    ("gptq-v2", "uint4-g32", auto_round("auto_round:gptqmodel", sym=False), {}),
    ("awq", "uint4-g32", auto_round("auto_round:auto_awq", sym=False), {}),
    ("ct-float", "mxfp4", auto_round(LLMC, data_type="mx_fp"), {}),
    ("ct-float", "mxfp8", auto_round(LLMC, data_type="mx_fp", bits=8), {}),
    ("ct-float", "nvfp4", auto_round(LLMC, data_type="nv_fp", group_size=16), {}),
    ("ct-float", "fp8-channel", auto_round(None, data_type="fp", bits=8, group_size=-1), {}),
    (
        "fp8",
        "fp8-block",
        auto_round("auto_round:fp8", data_type="fp", bits=8, group_size=BLOCK),
        {},
    ),
    ("gptq", "int4-g32", config_of("gptq_marlin", **GROUPS_OF_32, sym=True), {}),
    ("awq", "uint4-g32", config_of("awq_marlin", **GROUPS_OF_32), {}),
    ("awq", "uint4-g32", config_of("moe_wna16", **GROUPS_OF_32, zero_point=True), {}),
    ("mlx", "uint4-g32-offset", config_of("metal", **GROUPS_OF_32), {"biases": "qbiases"}),
    ("ct-float", "fp8-channel", config_of("fbgemm_fp8", activation_scale_ub=1200.0), {}),
    ("ct-float", "mxfp8", config_of("mxfp8", weight_block_size=[1, 32]), INVERSE),
    ("ct-float", "mxfp8", config_of("fp8", weight_block_size=[1, 32]), {"weight_scale": "scale"}),
    ("fp8", "fp8-tensor", config_of("fp8"), {"weight_scale": "qscale_weight"}),
    ("quark", "mxfp4", config_of("fp8", weight_block_size=BLOCK, store_dtype="mxfp4"), {}),
    ("modelopt", "nvfp4", config_of("fp8", weight_block_size=BLOCK, moe_quant_algo="NVFP4"), {}),
    ("quark", "mxfp4", config_of("mxfp4"), {}),
    ("quark", "mxfp4", modelopt("MXFP4", group_size=32), {}),
    ("quark", "mxfp4", modelopt("W4A8_MXFP4_FP8", group_size=32), {}),
    ("modelopt", "fp8-tensor", modelopt("W8A16_FP8"), {}),
    ("modelopt", "fp8-block", modelopt("fp8_pb_real"), {}),
    ("modelopt", "nvfp4", config_of("modelopt_fp4", quantization={"quant_algo": "NVFP4"}), {}),
    ("ct-int", "int8-channel", modelopt("W8A8_SQ_PER_CHANNEL"), {}),
    ("ct-int", "int8-g32", modelopt("INT8_PB_WO", group_size=32), {}),
    ("ct-float", "fp8-block", quark(QUARK_FP8 | {"qscheme": "per_block", "block_size": BLOCK}), {}),
    ("ct-float", "mxfp8", quark(QUARK_FP8 | QUARK_MX), {}),
    ("modelopt", "nvfp4", quark([QUARK_FP4, QUARK_FP8 | {"is_scale_quant": True}]), {}),
    ("ct-float", "fp8-channel", torchao("Float8WeightOnlyConfig"), TORCHAO),
    ("ct-int", "int8-channel", torchao("Int8WeightOnlyConfig"), TORCHAO),
    ("ct-int", "int8-g32", torchao("Int8WeightOnlyConfig", group_size=32), TORCHAO),
]


def case_name(case):
    return f"{case[2]['quantization_config']['quant_method']}-{case[0]}-{case[1]}"


@pytest.mark.parametrize("case", BORROWED, ids=case_name)
def test_borrowed_tensors(tmp_path, case):
    dialect, format, config, endings = case
    q, tensors, _ = example(dialect, format, SHAPE)
    assert_opens(tmp_path, q, renamed(tensors, **endings), config)


def test_auto_round_overrides_and_converting(tmp_path):
    """The output names GPTQ itself, though its tensors are the input's."""
    formats = {"a.q_proj": "int4-g32", "a.k_proj": "int8-g64", "a.v_proj": "uint4-g32"}
    weights, tensors = {}, {}
    for name, format in formats.items():
        weights[name], more, _ = example("gptq-v2", format, name=name)
        tensors |= more
    overrides = {"a.k_proj": {"bits": 8, "group_size": 64}, "v_pro[j]": {"sym": False}}
    config = auto_round("auto_round", extra_config=overrides | {"a.gate": {"bits": 16}})
    source = save(tmp_path / "in", tensors, config)
    nibblas.convert_checkpoint(source, tmp_path / "out", "gptq", loader="nibblas")
    for folder in ("in", "out"):
        checkpoint = nibblas.open_checkpoint(tmp_path / folder)
        for name, weight in weights.items():
            assert_same_values(checkpoint[name], weight)
    assert checkpoint.quantization["quant_method"] == "gptq"


def quark_integers(q, signed, reorder):
    """Groups have the outputs last, and nibbles are packed along the last axis."""
    bits, grouped = spec(q.format).bits, group_size(q.format) > 0

    def packed(fields):
        fields = fields.astype(int) - signed * 2 ** (bits - 1)
        if bits == 8:
            return fields.astype(np.int8 if signed else np.uint8)
        order = np.arange(fields.shape[-1]).reshape(-1, 8)[:, AWQ_NIBBLES if reorder else np.r_[:8]]
        return words(fields[..., order.ravel()] % 16, 4)

    def by_group(plane):
        return plane.T if grouped else plane[:, 0]

    return {
        ".weight": packed(unpacked_codes(q).T if grouped else unpacked_codes(q)),
        ".weight_scale": by_group(q.scales),
        ".weight_zero_point": packed(by_group(zero_points(q))),
    }


@pytest.mark.parametrize("pack_method", ["reorder", "order"])
@pytest.mark.parametrize("block", ["g32", "channel"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("kind", "dtype"), [("int", "int"), ("uint", "int"), ("uint", "uint")])
def test_quark_integers(tmp_path, kind, dtype, bits, block, pack_method):
    q, _, _ = example("ct-packed", f"{kind}{bits}-{block}", SHAPE)
    scheme = {"qscheme": "per_channel", "ch_axis": 0}
    if block == "g32":
        scheme = {"qscheme": "per_group", "ch_axis": -1, "group_size": 32}
    weight = scheme | {"dtype": f"{dtype}{bits}", "symmetric": kind == "int"}
    tensors = named(quark_integers(q, dtype == "int", pack_method == "reorder"))
    assert_opens(tmp_path, q, tensors, quark(weight, pack_method))
    # Only the name tells this layer from one with the other sign.
    other = weight | {"dtype": f"{'uint' if dtype == 'int' else 'int'}{bits}", "symmetric": False}
    overrides = {"*.[!u]ow?_proj": {"weight": weight}}
    assert_opens(tmp_path, q, tensors, quark(other, pack_method, layer_quant_config=overrides))


@pytest.mark.parametrize("format", ["int4-g32", "uint4-g32"])
def test_quark_writing_awq(tmp_path, format):
    q, _, _ = example("ct-packed", format, SHAPE)
    tensors = named(quark_integers(q, q.zeros is None, reorder=True))
    tensors = renamed(tensors, weight="qweight", weight_scale="scales", weight_zero_point="qzeros")
    config = config_of("awq", **GROUPS_OF_32, zero_point=q.zeros is not None, pack_method="reorder")
    assert_opens(tmp_path, q, tensors, config)


def test_signed_nibbles_beside_block_fp8(tmp_path):
    q, _, _ = example("ct-packed", "int4-g128", SHAPE)
    codes = words((unpacked_codes(q).astype(int) - 8) % 16, 4).view(np.int8)
    tensors = named({".weight": codes, ".weight_scale_inv": q.scales})
    assert_opens(tmp_path, q, tensors, config_of("w4afp8"))


@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_gptqmodel_scales_that_divide(tmp_path, format):
    q, tensors, _ = example("modelopt", format, SHAPE)
    divisors = 1 / q.scales
    tensors = named({".weight": elements(q), ".weight_scale_inv": divisors.squeeze()})
    block = BLOCK if format == "fp8-block" else None
    config = config_of("fp8", weight_scale_semantics="inverse", weight_block_size=block)
    values = decode(nibblas.open_checkpoint(save(tmp_path, tensors, config))[LAYER])
    np.testing.assert_allclose(values, decode(q), rtol=2**-22)


def ct_blocks(kind, block, format):
    weights = {"num_bits": 8, "type": kind, "strategy": "block", "block_structure": block}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return config_of("compressed-tensors", format=format, config_groups=groups)


@pytest.mark.parametrize(
    ("dialect", "format", "repeats", "config"),
    [
        ("ct-float", "mxfp8", (32, 1), config_of("fp8", weight_block_size=[32, 32])),
        ("ct-float", "fp8-block", (2, 3), ct_blocks("float", [256, 384], "float-quantized")),
        ("ct-int", "int8-g32", (64, 1), ct_blocks("int", [64, 32], "int-quantized")),
        ("modelopt", "nvfp4", (1, 2), modelopt("W4A8_NVFP4_FP8", group_size=32)),
    ],
)
def test_scales_that_cover_several_blocks(tmp_path, dialect, format, repeats, config):
    q, _, _ = example(dialect, format, (296, 512))
    (down, across), (rows, columns) = repeats, q.scales.shape
    repeated = q.scales[::down, ::across].repeat(down, 0).repeat(across, 1)[:rows, :columns]
    q = nibblas.Quantized(format, q.shape, **arrays_of(q) | {"scales": repeated})
    tensors = DIALECTS[dialect].tensors(LAYER, q)
    tensors[f"{LAYER}.weight_scale"] = scales(q)[::down, ::across]
    assert_opens(tmp_path, q, tensors, config)


def test_mistrals_own_layout(tmp_path):
    q, tensors, _ = example("fp8", "fp8-block", SHAPE)
    save(tmp_path, renamed(tensors, weight_scale_inv="qscale_weight"), {})
    (tmp_path / "config.json").unlink()
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK"}
    settings |= {"block_size_out": 128, "block_size_in": 128}
    (tmp_path / "params.json").write_text(json.dumps({"quantization": settings}))
    assert_same_values(nibblas.open_checkpoint(tmp_path)[LAYER], q)


def test_a_method_that_engines_apply_while_loading(tmp_path):
    q, tensors, _ = example("float", "bf16", SHAPE)
    assert assert_opens(tmp_path, q, tensors, config_of("experts_int8")).convention == "float"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        (auto_round("auto_round:fake"), "fake"),
        (auto_round(LLMC, data_type="mx_int"), "mx_int"),
        (auto_round("auto_round", rotation_config={"hadamard_type": "random"}), "rotation_config"),
        (auto_round("auto_round", extra_config={LAYER: {"bits": 7}}), "7 bits"),
        (quark([QUARK_FP8, {"dtype": "int4"}]), "fp8_e4m3"),
        (quark({"dtype": "uint4", **QUARK_MX, "zero_point_type": "float32"}), "zero_point_type"),
        (torchao("Int4WeightOnlyConfig"), "Int4WeightOnlyConfig"),
    ],
)
def test_what_is_refused_is_named(tmp_path, config, cause):
    q, _, _ = example("gptq-v2", "int4-g32")
    message = refusal(save(tmp_path, named(gptq_v2_tensors(q)), config))
    assert cause in message
    assert "float weights" in message


def test_awq_scales_for_an_activation(tmp_path):
    q, tensors, config = example("awq", "uint4-g32", SHAPE)
    tensors["model.layers.0.mlp.act.scales"] = np.ones(256, np.float16)
    assert list(assert_opens(tmp_path, q, tensors, config).layers) == [LAYER]


@pytest.mark.parametrize("name", ["activation_scale", "qscale_act"])
@pytest.mark.parametrize("target", ["compressed-tensors", "modelopt", "bf16"])
def test_an_input_scale_under_another_name_is_converted(tmp_path, name, target):
    _, tensors, config = example("fp8", "fp8-tensor")
    tensors[f"{LAYER}.{name}"] = np.array(0.5, BF16)
    nibblas.convert_checkpoint(save(tmp_path / "in", tensors, config), tmp_path / "out", target)
    kept = {
        name: array.item() for name, array in load(tmp_path / "out").items() if "weight" not in name
    }
    assert kept == ({} if target == "bf16" else {f"{LAYER}.input_scale": 0.5})
