"""What a loaded model does, and the options of `load`."""

import copy
import gc
import json
import pickle
import re
import sys
import weakref

import pytest
import tokenizers
import torch
import transformers
from tiny_conventions import GPTQ, INT4
from tiny_models import (
    COMMON,
    PROMPT,
    formats_of,
    in_hub_cache,
    logits_error,
    published,
    quantized,
    reference,
    write,
)

import nibblas


@pytest.fixture(scope="module")
def llama():
    return quantized("llama", INT4)


@pytest.fixture
def folder(llama, tmp_path):
    return write(tmp_path / "model", *llama[:2])


def test_a_pipeline_generates_with_the_stored_settings(llama, folder):
    prompt = torch.tensor([[1, 17, 9]])
    banned = [2, llama[2](prompt).logits[0, -1].argmax().item()]
    transformers.GenerationConfig(suppress_tokens=banned).save_pretrained(folder)
    words = {f"w{index}": index for index in range(COMMON["vocab_size"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    model = nibblas.hf.load(folder)
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    (result,) = generate("w1 w17 w9", do_sample=False, max_new_tokens=5, return_tensors=True)

    expected = llama[2].generate(prompt, max_new_tokens=5, suppress_tokens=banned)
    assert result["generated_token_ids"] == expected[0].tolist()


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"precision": "fast"}, 1e-3, 0.1),
        ({"dtype": "bfloat16"}, 1e-3, 0.1),
        ({"dtype": torch.float16}, 1e-3, 0.02),
        ({"head_format": "int8-g32"}, 1e-3, 0.02),
        ({"fuse": False, "attn_implementation": "eager"}, 0, 1e-3),
    ],
    ids=str,
)
def test_an_option_changes_the_error_as_it_should(llama, folder, options, least, most):
    assert least <= logits_error(nibblas.hf.load(folder, **options), llama[2]) < most


def test_the_dtype_is_float32_until_it_is_changed(llama, folder):
    model = nibblas.hf.load(folder)
    assert model.dtype == model(PROMPT).logits.dtype == torch.float32
    model.to(torch.bfloat16)
    assert model.dtype == model(PROMPT).logits.dtype == torch.bfloat16
    assert logits_error(model, llama[2]) < 0.1


@pytest.mark.parametrize("fuse", [False, True])
def test_gradients_reach_the_inputs(llama, folder, fuse):
    def gradient(model):
        inputs = model.get_input_embeddings()(PROMPT).detach().requires_grad_()
        return torch.autograd.grad(model(inputs_embeds=inputs, labels=PROMPT).loss, inputs)[0]

    ours, theirs = gradient(nibblas.hf.load(folder, fuse=fuse)), gradient(llama[2])
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "gate_proj", torch.nn.Sequential(mlp.gate_proj, torch.nn.Tanh())),
        lambda mlp: mlp.up_proj.register_forward_hook(lambda _, x, y: -y),
        lambda mlp: mlp.down_proj.register_forward_pre_hook(lambda _, x: x[0].abs()),
        lambda mlp: setattr(mlp.act_fn, "forward", torch.tanh),
        lambda mlp: setattr(mlp.down_proj, "bias", torch.nn.Parameter(torch.ones(64))),
    ],
    ids=["adapter", "hook", "pre-hook", "patch", "bias"],
)
def test_a_fused_mlp_heeds_changes_to_its_parts(llama, folder, change):
    models = nibblas.hf.load(folder), copy.deepcopy(llama[2])
    for model in models:
        change(model.model.layers[0].mlp)
    assert logits_error(*models) < 1e-3


def test_inference_mode_and_tying_again_change_nothing(llama, folder):
    with torch.inference_mode():
        model = nibblas.hf.load(folder)
        assert model.state_dict().keys() == llama[2].state_dict().keys()
    model.tie_weights()
    assert logits_error(model, llama[2]) < 1e-3


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_copies_give_the_same_logits(kind, tmp_path):
    model = nibblas.hf.load(write(tmp_path / "a", *published(kind)), "int4-g32")
    config, tensors = published(kind)
    other = nibblas.hf.load(
        write(tmp_path / "b", config, {k: -v for k, v in tensors.items()}), "int4-g32"
    )
    torch.save(model.state_dict(), tmp_path / "state.pt")
    other.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), other:
        assert formats_of(each) == formats_of(model)
        assert each(PROMPT).logits.equal(model(PROMPT).logits)


def test_a_model_is_freed_as_soon_as_it_is_dropped(folder):
    gc.disable()
    try:
        model = nibblas.hf.load(folder)
        model(PROMPT)
        weight = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.packed)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_sizes_count_the_packed_weights(kind, tmp_path):
    config, tensors = published(kind, hidden_size=256, intermediate_size=256, head_dim=64)
    model = nibblas.hf.load(write(tmp_path, config, tensors), "int4-g32")
    assert model.num_parameters() == reference(config, tensors).num_parameters()
    layers = sum(t.numel() for name, t in tensors.items() if re.search(r"proj(.weight)?$", name))
    others = model.num_parameters() - layers
    assert (
        layers * 4.5 / 8 + 2 * others <= model.get_memory_footprint() <= layers * 5 / 8 + 4 * others
    )


@pytest.mark.parametrize(("kind", "products"), [("llama", 9), ("gpt_oss", 7), ("gpt2", 9)])
def test_a_step_compiles_whole_with_fused_products(kind, products, tmp_path):
    model, graphs = nibblas.hf.load(write(tmp_path, *published(kind)), "int4-g32"), []

    def keep(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    settings = transformers.CompileConfig(fullgraph=True, backend=keep, mode=None)
    settings._compile_all_devices = True
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    found = model.generate(
        PROMPT, cache_implementation="static", compile_config=settings, **options
    )
    assert found.equal(model.generate(PROMPT, **options))
    graph = graphs[-1]  # transformers compiles again when a sliding window fills
    assert sum(bool(re.match(r"nibblas\.(matmul|mlp|moe)", name)) for name in graph) in (
        7,
        products,
    )
    assert not {"item", "tolist", "nonzero", "cpu"} & {*graph}


def test_writing_to_embeddings_leaves_their_file_alone(tmp_path):
    config, tensors, expected = quantized("qwen2", INT4)
    before = (write(tmp_path, config, tensors) / "model.safetensors").read_bytes()
    model = nibblas.hf.load(tmp_path)
    for each in model, expected:
        each.get_input_embeddings().weight.data[17] = 1.0
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert logits_error(model, expected) < 1e-3


@pytest.mark.parametrize(("token", "message"), [(-1, "is -1"), (160, "is 160"), (True, "bool")])
def test_a_token_outside_the_vocabulary_is_refused(folder, token, message):
    with pytest.raises(IndexError, match=message):
        nibblas.hf.load(folder)(torch.tensor([[token]]))


@pytest.mark.parametrize("stored", ["the head", "both, and they differ"])
def test_a_tied_head_follows_what_is_stored(stored, tmp_path):
    config, tensors = published("llama")
    if stored == "the head":
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    else:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    model = nibblas.hf.load(write(tmp_path, config, tensors))
    assert logits_error(model, reference(config, tensors)) < 1e-3


def test_another_class_can_take_the_weights(llama, folder):
    model = nibblas.hf.load(folder, model_class=transformers.AutoModel)
    ours, theirs = model(PROMPT).last_hidden_state, llama[2].model(PROMPT).last_hidden_state
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_the_weights_are_those_that_the_configuration_names(tmp_path):
    config, tensors = published("llama")
    write(tmp_path, config, tensors)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    others = {name: -tensor for name, tensor in tensors.items()}
    write(tmp_path, config | {"transformers_weights": "tuned.safetensors"}, others)
    assert logits_error(nibblas.hf.load(tmp_path), reference(config, tensors)) < 1e-3


def test_the_model_type_counts_for_more_than_another_types_class(tmp_path):
    config, tensors = published("mistral", sliding_window=3)
    write(tmp_path, config | {"architectures": ["LlamaForCausalLM"]}, tensors)
    model = nibblas.hf.load(tmp_path)
    assert type(model) is transformers.MistralForCausalLM
    assert logits_error(model, reference(config, tensors)) < 1e-3


def test_loading_shows_its_progress(folder, capsys):
    nibblas.hf.load(folder)
    assert "Packing weights: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("weights", ["model.safetensors", "gptq_model-4bit-32g.safetensors"])
def test_a_hub_id_with_its_settings_in_a_file_of_their_own(weights, tmp_path):
    config, tensors, expected = quantized("llama", GPTQ)
    settings = config.pop("quantization_config")
    folder = write(in_hub_cache(tmp_path, "someone/tiny", "v2"), config, tensors)
    (folder / "model.safetensors").rename(folder / weights)
    (folder / "quantize_config.json").write_text(json.dumps(settings))

    model = nibblas.hf.load(
        "someone/tiny", revision="v2", cache_dir=tmp_path, local_files_only=True
    )
    assert model.name_or_path == "someone/tiny"
    assert logits_error(model, expected) < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_matrix_is_ever_expanded_and_embeddings_stay_in_the_file(tmp_path):
    config, tensors = published("qwen2")
    vocabulary = 1 << 19  # 64 MiB each, and twice that in f32
    for name in "model.embed_tokens.weight", "lm_head.weight":
        tensors[name] = torch.ones(vocabulary, COMMON["hidden_size"], dtype=torch.bfloat16)
    write(tmp_path, config | {"vocab_size": vocabulary}, tensors)

    def mebibytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024

    nibblas.hf.load(tmp_path, head_format="int4-g32")  # whatever is imported on first use
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = mebibytes("VmRSS")
    model = nibblas.hf.load(tmp_path, head_format="int4-g32")
    model(PROMPT[:1, :1])
    assert mebibytes("VmHWM") - before < 50  # the packed head takes 18
