"""The attention that `load` installs, against transformers' eager one."""

import pytest
import torch
from tiny_models import COMMON, PROMPT, logits_error, published, reference, write

import nibblas


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 19])
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_prompt_in_two_parts_and_its_next_tokens(kind, padding, cache, tmp_path):
    config, tensors = published(kind)
    prompt = torch.randint(3, COMMON["vocab_size"], (2, 45), generator=torch.Generator())
    mask = torch.ones_like(prompt)
    mask[1, :padding] = 0

    def logits(model, **options):
        return model.generate(
            prompt,
            attention_mask=mask,
            min_new_tokens=3,
            max_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        ).logits

    model = nibblas.hf.load(write(tmp_path, config, tensors))
    ours = logits(model, cache_implementation=cache, prefill_chunk_size=27)
    torch.testing.assert_close(ours, logits(reference(config, tensors)), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "inputs",
    [
        {"is_causal": False},
        {"attention_mask": torch.linspace(-3, 3, 162).view(2, 1, 9, 9).bfloat16()},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]] * 2), "use_cache": False},
    ],
    ids=["bidirectional", "a mask of floats", "packed sequences"],
)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_other_masks(kind, inputs, tmp_path):
    config, tensors = published(kind)
    models = nibblas.hf.load(write(tmp_path, config, tensors)), reference(config, tensors)
    for gradients in False, True:  # which leave it to PyTorch
        with torch.set_grad_enabled(gradients):
            found, expected = (model(PROMPT, **inputs).logits for model in models)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", "gemma"])
def test_a_long_prompt_on_two_threads(kind, dtype, tmp_path):
    config, tensors = published(kind, head_dim=24, num_hidden_layers=1)
    model = nibblas.hf.load(write(tmp_path, config, tensors), dtype=dtype)
    prompt = torch.randint(3, COMMON["vocab_size"], (2, 530), generator=torch.Generator())
    expected = reference(config, tensors)
    bound = 1e-3 + 1.5 * logits_error(reference(config, tensors).to(dtype), expected, prompt)
    nibblas.set_threads(2)
    try:
        assert logits_error(model, expected, prompt) < bound
    finally:
        nibblas.set_threads(None)


def test_a_step_leaves_pytorch_few_operations(tmp_path):
    model, names = nibblas.hf.load(write(tmp_path, *published("qwen3_moe")), "int4-g32"), set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.add(function.__name__)
            return function(*args, **kwargs or {})

    with torch.no_grad(), Watch():
        model(PROMPT)
    assert "cos" in names
    assert not names & {"rsqrt", "neg", "scaled_dot_product_attention"}


@pytest.mark.parametrize("part", ["q_proj", "k_norm", "o_proj"])
def test_a_hook_inside_attention_is_heeded(part, tmp_path):
    config, tensors = published("qwen3_moe")
    models = nibblas.hf.load(write(tmp_path, config, tensors)), reference(config, tensors)
    for model in models:
        module = model.model.layers[1].self_attn.get_submodule(part)
        module.register_forward_hook(lambda module, inputs, output: -output)
    assert logits_error(*models) < 1e-3
