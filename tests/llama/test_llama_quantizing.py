"""The GGUF files that nibblas writes, in stock llama.cpp and beside those of llama-quantize."""

import os
import re
from pydoc_data.topics import topics

import pytest
from gguf_files import RECIPES, deep_model, read_gguf, types_of
from llama_support import MODELS, error, logits
from test_llama_programs import STOCK, floats, quantized, run  # noqa: F401

import nibblas
from bench.llama import files

MEAN = r"Mean +KLD: +(\S+) +\S+ +(\S+)"

for_stress = pytest.mark.skipif(not os.environ.get("NIBBLAS_STRESS"), reason="for `make stress`")
each_family = pytest.mark.parametrize(
    "name", ["llama", "qwen3-moe", "gpt-oss", "gemma", "deepseek"]
)


def in_f16(name, folder):
    return files.write(folder / "f16.gguf", MODELS[name][0], lambda name, block: "F16")


@each_family
def test_llama_cpp_runs_a_split_output(name, tmp_path):
    model = in_f16(name, tmp_path)
    report = nibblas.quantize_checkpoint(model, tmp_path / "a.gguf", "q6_k", shard_bytes=300_000)
    first = tmp_path / report.notes[-1].name
    assert 0 < error(logits(first), logits(model)) < 0.15


def assert_same_types(model, recipe, folder):
    nibblas.quantize_checkpoint(model, folder / "ours.gguf", recipe, force=True)
    ours, theirs = read_gguf(folder / "ours.gguf"), read_gguf(quantized(model, recipe, folder))
    assert (ours[0], types_of(ours[1])) == (theirs[0], types_of(theirs[1])), recipe


@for_stress
@each_family
def test_each_family_gets_the_types_of_llama_quantize(name, tmp_path):
    for recipe in "q2_k", "q4_k_m", "mxfp4_moe":
        assert_same_types(in_f16(name, tmp_path), recipe, tmp_path)


@for_stress
@pytest.mark.parametrize(
    ("blocks", "settings"),
    [
        (22, {}),
        (32, {"head_count_kv": 2}),
        (80, {"head_count_kv": 1}),
        (32, {"expert_count": 8, "expert_used_count": 2}),
    ],
)
def test_each_recipe_gives_the_types_of_llama_quantize(tmp_path, blocks, settings):
    model = deep_model(tmp_path / "f16.gguf", blocks, **settings)
    for recipe in RECIPES:
        assert_same_types(model, recipe, tmp_path)


@for_stress
def test_a_real_model_loses_no_more_than_through_llama_quantize(floats, tmp_path):  # noqa: F811
    def judge(model, *arguments):
        logits = "--kl-divergence-base", tmp_path / "logits"
        return run(STOCK / "llama-perplexity", "-m", model, *logits, *arguments)

    (tmp_path / "text").write_text("".join(topics.values())[:40_000])
    judge(floats, "-f", tmp_path / "text", "--chunks", "8")
    for recipe in "q3_k_m", "iq4_xs", "q4_0", "q4_k_m", "q5_k_m":
        nibblas.quantize_checkpoint(floats, tmp_path / "ours.gguf", recipe, force=True)
        (ours, _), (theirs, standard_error) = (
            map(float, re.search(MEAN, judge(model, "--kl-divergence")).groups())
            for model in (tmp_path / "ours.gguf", quantized(floats, recipe, tmp_path))
        )
        print(f"{recipe}: a KL divergence of {ours} against {theirs}")
        assert ours <= theirs + standard_error, recipe
