"""transformers' own way in, with a `NibblasConfig`, and quantizing a model in memory."""

import copy
import json
import re

import pytest
import torch
import transformers
from tiny_conventions import AWQ, FP8, GPTQ, INT4, MLX
from tiny_models import PROMPT, formats_of, logits_error, published, quantized, reference, write
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import nibblas
from nibblas.hf import NibblasConfig


def from_pretrained(folder, config=None, auto=AutoModelForCausalLM, **options):
    options = {"quantization_config": config or NibblasConfig(), "dtype": torch.float32} | options
    return auto.from_pretrained(folder, **options)


@pytest.mark.parametrize("convention", [INT4, GPTQ, AWQ, FP8, MLX], ids=range(5))
def test_a_checkpoint_that_names_another_quantizer(convention, tmp_path):
    config, tensors, expected = quantized("llama", convention)
    write(tmp_path, config, tensors)
    model = from_pretrained(tmp_path, device_map="cpu", trust_remote_code=False)
    assert isinstance(model.model.layers[0].self_attn.k_proj, nibblas.nn.Linear)
    assert logits_error(model, expected) < 1e-3


@pytest.mark.parametrize(
    "way", ["dict", "auto", "shards", "variant", "pickle", "pipeline", "load", "config"]
)
def test_the_usual_arguments(way, tmp_path):
    expected = nibblas.hf.load(write(tmp_path / "plain", *published("mixtral")), "int4-g32")
    original, config = reference(*published("mixtral")).bfloat16(), NibblasConfig("int4-g32")
    saving = {
        "shards": {"max_shard_size": "100KB"},
        "variant": {"variant": "b", "max_shard_size": "100KB"},
    }
    original.save_pretrained(folder := tmp_path / "model", **saving.get(way, {}))
    if way == "pickle":
        (folder / "model.safetensors").unlink()
        torch.save(published("mixtral")[1], folder / "pytorch_model.bin")

    if way == "pipeline":
        options = {"dtype": "float32", "model_kwargs": {"quantization_config": config}}
        tokenizer = transformers.ByT5Tokenizer()
        model = transformers.pipeline(
            "text-generation", str(folder), tokenizer=tokenizer, **options
        ).model
    elif way == "config":  # lm-eval keeps the name quantization_config for itself
        settings = transformers.AutoConfig.from_pretrained(folder)
        settings.quantization_config = config
        options = {"config": settings, "quantization_config": None, "dtype": torch.float32}
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
    elif way == "load":
        options = {"device_map": "cpu", "torch_dtype": "float32", "trust_remote_code": False}
        model = nibblas.hf.load(folder, "int4-g32", **options)
    else:
        options = {"auto": {"device_map": "auto"}, "variant": {"variant": "b"}}.get(way, {})
        model = from_pretrained(folder, config.to_dict() if way == "dict" else config, **options)
    assert formats_of(model.model.layers) == formats_of(expected.model.layers)
    assert logits_error(model, expected) < 1e-5


def test_the_dtype_is_the_checkpoints_as_ever(tmp_path):
    write(tmp_path, *published("llama"))
    model = from_pretrained(tmp_path, NibblasConfig("int8-g32"), dtype="auto")
    assert model.dtype == model(PROMPT).logits.dtype == torch.bfloat16
    assert json.loads(model.config.to_json_string())["quantization_config"]["format"] == "int8-g32"


def test_formats_by_pattern(tmp_path):
    formats = {
        "experts": "mxfp4",
        "layers.1.*.down_proj": "int8-g32",
        r"re:.*0\.self_attn\.[qo]": None,
    }
    formats |= {"k_proj": "nvfp4", "embed_tokens": "int8-channel"}
    write(tmp_path, *published("qwen3_moe"))
    found = formats_of(from_pretrained(tmp_path, NibblasConfig("int4-g32", formats=formats)))
    expected = {"model.embed_tokens.weight": "int8-channel", "lm_head.weight": "bf16"}
    for index, (plain, down) in enumerate([("bf16", "mxfp4"), ("int4-g32", "int8-g32")]):
        roles = {"q": plain, "k": "nvfp4", "v": "int4-g32", "o": plain}
        layer = f"model.layers.{index}"
        expected |= {f"{layer}.self_attn.{role}_proj.weight": f for role, f in roles.items()}
        expected |= {
            f"{layer}.mlp.experts.gate_up_proj": "mxfp4",
            f"{layer}.mlp.experts.down_proj": down,
        }
    assert found == expected

    found = formats_of(from_pretrained(tmp_path, NibblasConfig(formats={"*": "mxfp4"})))
    assert found["model.embed_tokens.weight"] == found["lm_head.weight"] == "bf16"
    for pattern, message in ("q_prog", "matches none"), ("re:(", "bad regular expression"):
        with pytest.raises(ValueError, match=message):
            from_pretrained(tmp_path, NibblasConfig(formats={pattern: "mxfp4"}))


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "nvfp4"), ("mixtral", "int4-g32"), ("gpt_oss", "mxfp4"), ("gpt2", "int8-g32")],
)
def test_a_model_in_memory_gets_the_values_that_loading_gives(kind, format, tmp_path):
    expected = nibblas.hf.load(write(tmp_path, *published(kind)), format)
    model = reference(*published(kind))
    assert nibblas.hf.quantize(model, format) is model
    assert {*formats_of(model).values()} >= {format}
    assert logits_error(model, expected) < 1e-3

    floats = copy.deepcopy(model).dequantize()
    assert not formats_of(floats)
    assert [*map(type, floats.modules())] == [*map(type, reference(*published(kind)).modules())]
    assert logits_error(floats, expected) < 1e-3


def test_a_damaged_model_in_memory_is_left_as_it_was():
    model = reference(*published("llama"))
    model.model.layers[1].mlp.down_proj.weight.data[3, 4] = float("nan")
    with pytest.raises(ValueError, match=re.escape("'model.layers.1.mlp.down_proj' holds NaN")):
        nibblas.hf.quantize(model, "int4-g32")
    assert not formats_of(model)
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("load", [from_pretrained, nibblas.hf.load])
def test_a_new_head_is_float_and_learns(load, tmp_path):
    config, tensors, expected = quantized("qwen2", INT4)
    option = "auto" if load is from_pretrained else "model_class"
    options = {option: AutoModelForSequenceClassification, "output_loading_info": True}
    model, report = load(write(tmp_path / "base", config, tensors), num_labels=3, **options)
    assert (report["missing_keys"], report["unexpected_keys"]) == (
        {"score.weight"},
        {"lm_head.weight"},
    )

    result = model(PROMPT, labels=torch.tensor([0, 2]))
    hidden = expected.model(PROMPT).last_hidden_state[:, -1]
    torch.testing.assert_close(result.logits, hidden @ model.score.weight.T, atol=1e-3, rtol=0)
    result.loss.backward()
    assert model.score.weight.grad.any()

    model.save_pretrained(tmp_path / "tuned")
    assert load(tmp_path / "tuned", **options)[0](PROMPT).logits.equal(result.logits)
    with pytest.raises(ValueError, match="'score' has shape"):
        load(tmp_path / "tuned", num_labels=5, **options)
    model, _ = load(tmp_path / "tuned", num_labels=5, ignore_mismatched_sizes=True, **options)
    assert model.score.weight.requires_grad
    assert model(PROMPT).logits.shape == (2, 5)


def test_an_encoder_that_lacks_its_pooler(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    original = transformers.BertForMaskedLM(
        transformers.BertConfig(vocab_size=160, num_hidden_layers=1, **sizes)
    )
    original.bfloat16().save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, auto=transformers.AutoModel)
    assert model.pooler.dense.weight.requires_grad
    expected = original.float().eval().bert(PROMPT)[0]
    torch.testing.assert_close(model(PROMPT)[0], expected, atol=1e-3, rtol=0)


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    config, tensors, expected = quantized("llama", INT4)
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    folder = write(tmp_path / "model", config, tensors)
    (folder / "own.py").write_text(
        "import transformers\nclass Own(transformers.LlamaForCausalLM): ..."
    )
    assert type(nibblas.hf.load(folder)) is transformers.LlamaForCausalLM
    monkeypatch.setattr(AutoModelForCausalLM, "register", lambda *_, **__: None)  # for other tests
    model = nibblas.hf.load(folder, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert logits_error(model, expected) < 1e-3


@pytest.mark.parametrize(
    ("device_map", "message"),
    [
        ({"": "cpu", "lm_head": "disk"}, "must be in memory"),
        ({"": "cpu", "exprts": "cpu"}, "'exprts'"),
    ],
)
def test_a_device_map_that_cannot_be_followed(device_map, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        from_pretrained(write(tmp_path, *published("mixtral")), device_map=device_map)
