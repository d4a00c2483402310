"""The float model that calibration runs: against transformers' loader, and against llama.cpp."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from source_checks import in_f32, unlocated
from tiny_sources import GGUF_MODELS, PROSE, tokenizer, write_folder, write_gguf

import nibblas
from nibblas.calibration._model import open_model

KINDS = "llama", "gpt2", "mixtral", "gpt_oss", "mamba"


def mappings():
    """Each mapped file's range of addresses, and how many kilobytes of it are resident."""
    pattern = r"^(\w+)-(\w+) \S+ \S+ \S+ \d+ +(/.*)\n(?:.*\n)*?Rss: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M)
    return [(range(int(a, 16), int(b, 16)), path, int(rss)) for a, b, path, rss in found]


def assert_in_files(source, folder):
    ranges = [addresses for addresses, path, _ in mappings() if path.startswith(str(folder))]
    for name, parameter in source.model.named_parameters():
        assert not parameter.requires_grad
        assert any(parameter.data_ptr() in addresses for addresses in ranges), name


def assert_located(source, unused=()):
    names = source.checkpoint.layers
    assert unlocated(source) == {name for name in names if any(part in name for part in unused)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_gives_the_model_of_transformers(kind, tmp_path):
    config, tensors = tiny_models.published(kind)
    source = open_model(tiny_models.write(tmp_path / "model", config, tensors), tmp_path / "work")
    assert tiny_models.logits_error(in_f32(source), tiny_models.reference(config, tensors)) < 1e-4
    assert source.model(tiny_models.PROMPT).logits.isfinite().all()
    assert (len(source.blocks), source.model.training) == (2, False)
    assert {each.dtype for each in source.model.parameters()} == {torch.bfloat16}
    assert_in_files(source, tmp_path)
    assert_located(source)
    assert not list((tmp_path / "work").iterdir())


def test_the_text_model_of_a_multimodal_one(tmp_path):
    vision = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 3, "image_size": 28, "model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=dict(tiny_models.COMMON))
    expected = transformers.LlavaForConditionalGeneration(config).eval()
    expected.save_pretrained(tmp_path)
    source = open_model(tmp_path, tmp_path)
    assert source.blocks is source.model.model.language_model.layers
    assert tiny_models.logits_error(source.model, expected) < 1e-5
    assert_located(source, unused=("vision_tower", "projector"))


def test_equal_experts_keep_their_own_places(tmp_path):
    config, tensors = tiny_models.published("qwen3_moe")
    tensors = {k: torch.zeros_like(v) if "experts" in k else v for k, v in tensors.items()}
    source = open_model(tiny_models.write(tmp_path, config, tensors), tmp_path)
    stack = "model.layers.1.mlp.experts"
    for name, expert, rows in ("11.up_proj", 11, 32), ("2.gate_proj", 2, 0), ("up_proj", None, 32):
        expected = f"{stack}.gate_up_proj", expert, slice(rows, rows + 32, 1), False
        assert source.locate(f"{stack}.{name}") == expected


def test_release_leaves_next_to_nothing_resident(tmp_path):
    source = open_model(write_folder(tmp_path, "mixtral", intermediate_size=2048), tmp_path)

    def resident():
        return sum(rss for _, path, rss in mappings() if path.startswith(str(tmp_path)))

    assert resident() < 500
    before = [each.clone() for each in source.model.parameters()]
    assert resident() > 6000
    source.release()
    assert resident() < 500
    assert all(map(torch.equal, before, source.model.parameters()))


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        ({}, "layers.1.mlp.up_proj", "no tensor for 'model.layers.1.mlp.up_proj.weight'"),
        ({"intermediate_size": 64}, None, r"shape \(64, 96\), but its settings ask for \(64, 64\)"),
        ({"model_type": "novel"}, None, "does not know its model_type, 'novel'"),
        ({"model_type": "t5"}, None, "not a decoder"),
    ],
)
def test_a_folder_that_cannot_run_is_refused(settings, dropped, message, tmp_path):
    config, tensors = tiny_models.published("llama")
    tensors.pop(f"model.{dropped}.weight", None)
    with pytest.raises(ValueError, match=message + ".*without --calibrate"):
        open_model(tiny_models.write(tmp_path, config | settings, tensors), tmp_path)


def test_quantized_weights_are_refused(tmp_path):
    nibblas.quantize_checkpoint(write_gguf(tmp_path / "a.gguf"), tmp_path / "b.gguf", "q8_0")
    with pytest.raises(ValueError, match="quantized already"):
        open_model(tmp_path / "b.gguf", tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gemma", "qwen2", "gpt2"])
def test_a_missing_tokenizer_is_named(kind, tmp_path):
    source = open_model(tiny_models.write(tmp_path, *tiny_models.published(kind)), tmp_path)
    with pytest.raises(ValueError, match="its tokenizer cannot be loaded"):
        _ = source.tokenizer


def test_a_split_gguf_file_with_mixed_dtypes(tmp_path):
    first = write_gguf(tmp_path / "model.gguf", "qwen2moe", split_max_tensors=16)
    source = open_model(first.with_name(first.name.replace("1-of", "2-of")), tmp_path)
    assert tiny_models.logits_error(source.model, in_f32(source)) < 0.02
    attention = source.blocks[0].self_attn
    assert (attention.q_proj.weight.dtype, attention.q_proj.bias.dtype) == (torch.half, torch.float)
    assert_in_files(source, tmp_path)
    assert_located(source)
    chat = [{"role": "user", "content": PROSE[:500]}]
    assert source.tokenizer.encode(PROSE[:500]) == tokenizer().encode(PROSE[:500])
    assert source.tokenizer.apply_chat_template(chat) == tokenizer().apply_chat_template(chat)


LLAMA = GGUF_MODELS["llama"][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "rwkv7"}, "its architecture is 'rwkv7'"),
        ({"blocks": [LLAMA.blocks[0] | {"attn_sinks.weight": (4,)}]}, "no place for 'blk.0.attn_s"),
        ({"settings": {}}, "lacks the setting llama.attention.head_count"),
        ({"settings": LLAMA.settings | {"block_count": 1 << 30}}, "lacks the tensor"),
        ({"settings": LLAMA.settings | {"feed_forward_length": 8}}, "has the shape"),
    ],
)
def test_a_gguf_file_that_cannot_run_points_to_imatrix(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message + ".*--imatrix"):
        open_model(write_gguf(tmp_path / "a.gguf", model=replace(LLAMA, **changes)), tmp_path)
