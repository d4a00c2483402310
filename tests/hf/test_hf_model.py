"""What a loaded model does, and the options of `load`."""

import copy
import json
import sys

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from tiny_conventions import INT4
from tiny_models import COMMON, PROMPT, logits_error, published, quantized, reference, write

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


def test_embeddings_refuse_a_gradient(folder):
    with pytest.raises(RuntimeError, match="has no gradient"):
        nibblas.hf.load(folder).requires_grad_()(PROMPT)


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


def test_a_copy_and_a_compiled_model_give_the_same_logits(folder):
    model = nibblas.hf.load(folder)
    expected = model(PROMPT).logits
    assert copy.deepcopy(model)(PROMPT).logits.equal(expected)
    compiled = torch.compile(model, backend="eager")
    assert compiled(PROMPT).logits.equal(expected)


def test_embeddings_can_be_read_but_not_written(llama, folder):
    before = (folder / "model.safetensors").read_bytes()
    model = nibblas.hf.load(folder)
    weight, expected = model.get_input_embeddings().weight, llama[2].get_input_embeddings().weight

    assert torch.equal(weight, expected)
    for index in 3, -1, (5, slice(2, 9)), torch.tensor([[4], [-2]]), slice(1, 4):
        assert weight[index].equal(expected[index])
    for change in (
        weight.zero_,
        weight.data.zero_,
        lambda: weight.__setitem__(0, 1.0),
        lambda: torch.add(expected.detach(), 1, out=weight),
        lambda: model.resize_token_embeddings(200, mean_resizing=False),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            change()
    weight[3].zero_()
    weight.view(-1).zero_()
    for parameter in model.model.norm.parameters():
        parameter.mul_(2).div_(2)
    assert (folder / "model.safetensors").read_bytes() == before
    assert logits_error(model, llama[2]) < 1e-3


@pytest.mark.parametrize(
    ("token", "message"), [(-1, "-1 is outside"), (160, "160 is outside"), (True, "torch.bool")]
)
def test_a_token_outside_the_vocabulary_is_refused(folder, token, message):
    with pytest.raises(IndexError, match=message):
        nibblas.hf.load(folder)(torch.tensor([[token]]))


def test_saving_is_refused_and_touches_nothing(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="nibblas and is not serializable"):
        nibblas.hf.load(folder).save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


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


def test_a_hub_id_fetches_only_what_it_needs_from_one_commit(llama, tmp_path, monkeypatch):
    commit = "5" * 40
    remote = write(tmp_path / "remote", *llama[:2])
    (remote / "model.safetensors").rename(remote / "shard[1].safetensors")
    index = {"weight_map": dict.fromkeys(llama[1], "shard[1].safetensors")}
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    needed = {path.name for path in remote.iterdir()}
    for name in "consolidated.safetensors", "pytorch_model.bin", "model.gguf":
        (remote / name).write_bytes(b"the same weights again")
    snapshot, revisions = tmp_path / commit, []
    snapshot.mkdir()

    def download(repository, *, revision, token, allow_patterns):
        assert (repository, token) == ("someone/tiny", "secret")
        revisions.append(revision)
        names = [path.name for path in remote.iterdir()]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot / name).symlink_to(remote / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = nibblas.hf.load("someone/tiny", revision="v2", token="secret")

    assert {path.name for path in snapshot.iterdir()} == needed
    assert revisions == ["v2", commit, commit]
    assert model.name_or_path == "someone/tiny"
    assert logits_error(model, llama[2]) < 1e-3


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
