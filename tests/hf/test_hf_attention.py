"""The attention that `load` installs, against transformers' eager one."""

import pytest
import torch
from tiny_models import COMMON, PROMPT, published, reference, write

import nibblas
from nibblas.hf import _attention


@pytest.mark.parametrize("in_strips", [False, True], ids=["fused", "in strips"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 19])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "deepseek_v3"])
def test_a_prompt_in_two_parts_and_its_next_tokens(
    kind, padding, cache, in_strips, tmp_path, monkeypatch
):
    if in_strips:
        monkeypatch.setattr(_attention, "_STRIP_TOKENS", 8)
        monkeypatch.setattr(_attention, "_LEAST_STRIP_WORK", 0)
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
    torch.testing.assert_close(*(m(PROMPT, **inputs).logits for m in models), atol=2e-3, rtol=0)
