"""PEFT and Trainer on a packed model, with the same on its expansion as the reference."""

import pytest
import torch
import transformers
from tiny_conventions import GPT_OSS, INT4
from tiny_models import PROMPT, formats_of, logits_error, quantized, write

import nibblas

peft = pytest.importorskip("peft")

LLAMA, MOE = ("llama", INT4), ("qwen3_moe", INT4)
STACKS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
CASES = {
    "dense": (LLAMA, {"target_modules": "all-linear"}),
    "DoRA": (LLAMA, {"target_modules": ["q_proj", "up_proj"], "use_dora": True}),
    "a whole head": (
        ("qwen2", INT4),
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ),
    "through experts": (MOE, {"target_modules": ["q_proj", "v_proj"]}),
    "on experts": (MOE, {"target_modules": [], **STACKS}),
    "on transposed experts": (
        ("gpt_oss", GPT_OSS, r"experts\.(gate_up|down)_proj$"),
        {"target_modules": ["k_proj"], **STACKS},
    ),
}


def pair(case, settings, folder):
    """A packed model and its expansion, with the same random adapter."""
    config, tensors, expected = quantized(*case)
    models = nibblas.hf.load(write(folder, config, tensors)), expected
    models = [peft.get_peft_model(model, peft.LoraConfig(r=4, **settings)) for model in models]
    for model in models:
        random = torch.Generator().manual_seed(0)
        for _, weight in sorted(trainable(model).items()):
            weight.data = 0.1 * torch.randn(weight.shape, generator=random) + (weight.ndim == 1)
    return models


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:.*wrong values")
@pytest.mark.parametrize(("case", "settings"), CASES.values(), ids=CASES)
def test_an_adapter_trains_and_merges(case, settings, tmp_path):
    model, expected = pair(case, settings, tmp_path / "base")
    packed = formats_of(model)
    model.gradient_checkpointing_enable()
    for each in model, expected:
        each.train()(PROMPT, labels=PROMPT).loss.backward()
    assert trainable(model).keys() == trainable(expected).keys()
    for name, weight in trainable(expected).items():
        assert (trainable(model)[name].grad - weight.grad).norm() < 2e-3 * weight.grad.norm(), name
    assert formats_of(model) == packed

    model.eval().save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(nibblas.hf.load(tmp_path / "base"), tmp_path / "adapter")
    assert logits_error(again, expected.eval()) < 1e-3
    merged = model.merge_and_unload()
    assert logits_error(merged, expected) < 1e-3
    merged.save_pretrained(tmp_path / "merged")
    assert logits_error(nibblas.hf.load(tmp_path / "merged"), expected) < 1e-3


def test_a_merged_model_can_be_quantized_again(tmp_path):
    model, expected = pair(MOE, {"target_modules": ["q_proj"], **STACKS}, tmp_path)
    merged = nibblas.hf.quantize(model.merge_and_unload(), "int8-g32")
    attention = merged.model.layers[0].self_attn
    assert (attention.q_proj.weight.format, attention.k_proj.weight.format) == (
        "int8-g32",
        "int4-g32",
    )
    assert merged.model.layers[0].mlp.experts.down.format == "int8-g32"
    assert logits_error(merged, expected) < 0.1


def test_experts_stay_packed_under_an_adapter(tmp_path, monkeypatch):
    model, _ = pair(*CASES["on experts"], tmp_path)
    monkeypatch.setattr(nibblas.nn.PackedTensor, "dequantize", None)
    model(PROMPT, labels=PROMPT).loss.backward()
    assert all(weight.grad.any() for weight in trainable(model).values())


def test_the_trainer_runs_a_model_that_was_prepared_as_for_bitsandbytes(tmp_path):
    config, tensors, _ = quantized(*MOE)
    options = {"quantization_config": nibblas.hf.NibblasConfig(), "dtype": torch.bfloat16}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        write(tmp_path, config, tensors), **options
    )
    packed = formats_of(model)
    model = peft.prepare_model_for_kbit_training(model)
    assert formats_of(model) == packed
    assert model.dtype == torch.float32

    torch.manual_seed(0)  # for the adapter's first values
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    before = model(PROMPT, labels=PROMPT).loss.item()
    settings = {"max_steps": 8, "learning_rate": 1e-2, "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(
        tmp_path / "run", use_cpu=True, report_to=[], **settings
    )
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in PROMPT]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    assert model.eval()(PROMPT, labels=PROMPT).loss < 0.9 * before
    assert (tmp_path / "run/checkpoint-8/adapter_model.safetensors").exists()
