"""An adapter in a model's folder is applied, with PEFT on the float model as the reference."""

import copy
import importlib.util
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_conventions import INT4
from tiny_models import in_hub_cache, logits_error, published, quantized, reference, write

import nibblas

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def llama():
    return quantized("llama", INT4)


def tune(model, folder, base=None, **settings):
    """Save a random adapter, and return the model with it."""
    torch.manual_seed(0)
    model = copy.deepcopy(model)
    model.name_or_path = base and str(base)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    tuned = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, save_embedding_layers="embed_tokens" in config.target_modules)
    return tuned


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["embed_tokens", "up_proj"], "use_rslora": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "embed_tokens", "down_proj"]},
        {"trainable_token_indices": [1, 17]},
        {"use_dora": True},
    ],
    ids=["all linear layers", "embeddings", "whole modules", "tied tokens", "DoRA"],
)
def test_an_adapter_beside_the_weights(llama, settings, tmp_path):
    tuned = tune(llama[2], write(tmp_path, *llama[:2]), "someone/else", **settings)
    assert logits_error(tuned, llama[2]) > 0.1
    assert logits_error(nibblas.hf.load(tmp_path, adapter=False), llama[2]) < 1e-3
    if copy.deepcopy(llama[2]).load_adapter(str(tmp_path)).missing_keys:
        with pytest.raises(ValueError, match="do not both have"):  # an older transformers' fault
            nibblas.hf.load(tmp_path)
    else:
        assert logits_error(nibblas.hf.load(tmp_path), tuned) < 1e-3
        options = {"quantization_config": nibblas.hf.NibblasConfig(), "dtype": torch.float32}
        assert logits_error(type(llama[2]).from_pretrained(tmp_path, **options), tuned) < 1e-3


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_alone_names_its_base(llama, has_config, tmp_path):
    tuned = tune(llama[2], tmp_path / "adapter", write(tmp_path / "base", *llama[:2]))
    if has_config:
        (tmp_path / "adapter/config.json").write_text(json.dumps(llama[0]))
    assert logits_error(nibblas.hf.load(tmp_path / "adapter"), tuned) < 1e-3


def test_a_hub_adapter_goes_on_its_base_and_not_on_merged_weights(llama, tmp_path):
    write(in_hub_cache(tmp_path, "someone/base"), *llama[:2])
    folder = in_hub_cache(tmp_path, "someone/tuned", "v2")
    tuned = tune(llama[2], folder, "someone/base")
    write(folder, *published("llama"))

    options = {"revision": "v2", "cache_dir": tmp_path, "local_files_only": True}
    assert logits_error(nibblas.hf.load("someone/tuned", **options), tuned) < 1e-3
    merged = nibblas.hf.load("someone/tuned", adapter=False, **options)
    assert logits_error(merged, reference(*published("llama"))) < 1e-3


@pytest.mark.parametrize("fault", ["a tensor less", "a tensor more", "no peft"])
def test_an_adapter_that_cannot_be_applied_whole_is_refused(llama, fault, tmp_path, monkeypatch):
    tune(llama[2], write(tmp_path, *llama[:2]))
    path = tmp_path / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if fault == "a tensor less":
        tensors.popitem()
    elif fault == "a tensor more":
        tensors["base_model.model.lm_head.lora_A.weight"] = torch.ones(4, 64)
    elif fault == "no peft":
        monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"(?s)cannot apply the adapter.*adapter=False"):
        nibblas.hf.load(tmp_path)
