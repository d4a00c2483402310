"""What nibblas does not read is refused by name, and so is what does not add up."""

import numpy as np
import pytest
from dialects import DIALECTS, SPELLINGS
from folders import EXPERTS, LAYER, STACK, assert_reads, example, refusal, save

QUANTIZED = [spelling for spelling in SPELLINGS if spelling[0] != "float"]
WEIGHTS = "config_groups.group_0.weights"
QUARK = "global_quant_config.weight"


def with_setting(config, path, value):
    """`path` is dotted, within the quantization config."""
    *parents, key = path.split(".")
    settings = config["quantization_config"]
    for parent in parents:
        settings = settings[parent]
    settings[key] = value
    return config


@pytest.mark.parametrize(
    ("dialect", "format", "path", "values"),
    [
        ("gptq", "int4-g32", "quant_method", ["aqlm", "hqq", "exl3", "qqq", "gguf", "new"]),
        ("gptq", "int4-g32", "bits", [1, 7, 0, -4, 2**32 + 4, 4.5, "four"]),
        ("gptq", "int4-g32", "group_size", [0, 24, -2, 2**40 + 1]),
        ("gptq", "int4-g32", "checkpoint_format", ["marlin", "bitblas", "gptq_v3"]),
        ("gptq", "int4-g32", "pack_dtype", ["int16", "int64"]),
        ("awq", "uint4-g32", "version", ["gemv", "gemv_fast", "marlin"]),
        ("awq", "uint4-g32", "bits", [3, 8]),
        ("ct-packed", "int4-g32", "format", ["marlin-24", "sparse-24-bitmask", "new-quantized"]),
        ("ct-packed", "int4-g32", f"{WEIGHTS}.num_bits", [1, 7]),
        ("ct-packed", "int4-g32", f"{WEIGHTS}.strategy", ["token", "attn_head"]),
        ("ct-packed", "int4-g32", f"{WEIGHTS}.type", ["codebook"]),
        ("ct-float", "mxfp8", "format", ["mxfp6-pack-quantized"]),
        ("modelopt", "nvfp4", "quant_algo", ["NVFP4_AWQ", "NVFP4_SVD", "Q8_0"]),
        ("modelopt", "fp8-tensor", "quant_algo", ["W4A16_AWQ", "W4A8_AWQ", "IQ2_XS"]),
        ("fp8", "fp8-block", "fmt", ["e5m2"]),
        ("quark", "mxfp4", f"{QUARK}.dtype", ["fp6_e2m3", "int3", "fp8_e5m2", "mx6"]),
        ("quark", "mxfp4", f"{QUARK}.scale_format", ["e5m3"]),
        ("quark", "mxfp4", "export.weight_format", ["fake_quantized"]),
        ("mlx", "uint4-g32-offset", "bits", [1, 7]),
        ("mlx", "uint4-g32-offset", "mode", ["ternary"]),
    ],
)
def test_a_setting_that_is_not_supported(tmp_path, dialect, format, path, values):
    _, tensors, config = example(dialect, format)
    for value in values:
        message = refusal(save(tmp_path, tensors, with_setting(config, path, value)))
        assert str(value) in message
        assert "float weights" in message


@pytest.mark.parametrize(
    ("dialect", "format", "path", "value", "cause"),
    [
        ("gptq", "int4-g32", "is_marlin_format", True, "marlin"),
        ("gptq", "int4-g32", "dynamic", {"+:(": {"bits": 8}}, "("),
        ("gptq", "int4-g32", "dynamic", {".*": {"bits": 7}}, "7"),
        ("awq", "uint4-g32", "format", "llm-awq", "llm-awq"),
        ("ct-packed", "int4-g32", "sparsity_config", {"format": "sparse-bitmask"}, "sparse"),
        ("ct-packed", "int4-g32", "transform_config", {"config_groups": {"u": {}}}, "transform"),
        # With one block in each layer, only the settings tell these from what is supported.
        ("ct-float", "fp8-block", f"{WEIGHTS}.block_structure", [64, 64], "64"),
        ("fp8", "fp8-block", "weight_block_size", [64, 64], "64"),
    ],
)
def test_a_feature_that_is_not_supported(tmp_path, dialect, format, path, value, cause):
    _, tensors, config = example(dialect, format)
    assert cause in refusal(save(tmp_path, tensors, with_setting(config, path, value)))


def test_modelopt_with_a_scale_on_the_inputs(tmp_path):
    _, tensors, config = example("modelopt", "nvfp4")
    tensors[f"{LAYER}.pre_quant_scale"] = np.ones(128, np.float32)
    assert "pre_quant_scale" in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize(
    "strays",
    [
        {"up.codes": np.int16, "up.codebooks": np.float16},
        {"up.W_q": np.uint8},
        {"up.weight_int": np.int32, "up.step_scale": np.float16},
        {"experts.w13": np.uint8},
        {"embed.embedding_quantized": np.int8},
        {"experts.down_proj_packed": np.int32},
    ],
    ids=lambda strays: next(iter(strays)),
)
def test_codes_that_no_layer_claims(tmp_path, strays):
    _, tensors, config = example("ct-packed", "int4-g32")
    tensors |= {name: np.ones((2, 8, 4), dtype) for name, dtype in strays.items()}
    assert next(iter(strays)).removesuffix("_packed") in refusal(save(tmp_path, tensors, config))


def test_integer_tensors_that_are_no_codes(tmp_path):
    q, tensors, config = example("ct-packed", "int4-g32")
    own = {"attn.bias": np.uint8, "gate.tid2eid": np.int32, "position_ids": np.int64}
    tensors |= {name: np.ones((4, 4), dtype) for name, dtype in own.items()}
    assert_reads(save(tmp_path, tensors, config), q)


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name not in ("float", "gpt-oss")])
def test_quantized_tensors_without_their_settings(tmp_path, dialect):
    _, tensors, _ = example(dialect, DIALECTS[dialect].formats[0])
    assert LAYER in refusal(save(tmp_path, tensors, {}))


@pytest.mark.parametrize(("written", "stated"), [("gptq", "awq"), ("awq", "gptq")])
def test_tensors_of_another_convention_with_the_same_names(tmp_path, written, stated):
    tensors, config = example(written, "uint4-g32", (128, 128))[1], example(stated, "uint4-g32")[2]
    assert LAYER in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize(("dialect", "format"), QUANTIZED)
def test_a_missing_tensor(tmp_path, dialect, format):
    act_order = DIALECTS[dialect].act_order and "-g" in format
    _, tensors, config = example(dialect, format, (136, 256), act_order)
    for missing in tensors:
        if missing.endswith("shape") or (missing.endswith("g_idx") and not act_order):
            continue
        rest = {name: array for name, array in tensors.items() if name != missing}
        assert LAYER in refusal(save(tmp_path, rest, config)), missing


@pytest.mark.parametrize(("dialect", "format"), QUANTIZED)
def test_a_tensor_of_the_wrong_shape_or_type(tmp_path, dialect, format):
    act_order = DIALECTS[dialect].act_order and "-g" in format
    _, tensors, config = example(dialect, format, (136, 256), act_order)
    for name, array in tensors.items():
        wrong = [np.zeros(array.shape, np.int16), np.zeros((0,), array.dtype)]
        if len(array.shape) and not name.endswith(("weight", "weight_packed")):
            wrong += [np.concatenate([array] * 3, axis) for axis in range(array.ndim)]
        for replacement in wrong:
            message = refusal(save(tmp_path, tensors | {name: replacement}, config))
            assert LAYER in message, (name, replacement.dtype, replacement.shape)


def test_scales_that_are_transposed(tmp_path):
    _, tensors, config = example("fp8", "fp8-block", (256, 384))
    tensors[f"{LAYER}.weight_scale_inv"] = tensors[f"{LAYER}.weight_scale_inv"].T
    assert "weight_scale_inv" in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize("shape", [[24, 129], [24, 96], [128, 24], [-24, 128], [24, 2**62]])
def test_a_recorded_shape_that_is_wrong(tmp_path, shape):
    _, tensors, config = example("ct-packed", "int4-g32")
    tensors[f"{LAYER}.weight_shape"] = np.int64(shape)
    assert LAYER in refusal(save(tmp_path, tensors, config))


def test_zero_points_that_the_settings_deny(tmp_path):
    _, tensors, config = example("ct-packed", "uint4-g32")
    config = with_setting(config, f"{WEIGHTS}.symmetric", True)
    assert "zero_point" in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize("shapes", [{0: (8, 32), 2: (8, 32)}, {0: (8, 32), 1: (8, 64)}])
def test_experts_that_make_no_stack(tmp_path, shapes):
    """One that is missing or unlike the rest must not shift or spoil the others."""
    tensors = {}
    for expert, shape in shapes.items():
        _, more, config = example("awq", "uint4-g32", shape, name=f"{EXPERTS}.{expert}.down_proj")
        tensors |= more
    assert EXPERTS in refusal(save(tmp_path, tensors, config), STACK)
