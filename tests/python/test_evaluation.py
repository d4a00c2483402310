"""`nibblas.evaluate` and `nibblas eval` on checkpoints. tests/llama has those on GGUF files."""

import gc
import io
import json
import math
import os
import shutil
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from gguf_files import write_gguf
from judging import TEXT, WORDS, figures, load, save_model, save_tokenizer
from safetensors.torch import load_file, save_file

import nibblas
from nibblas.evaluation import (
    _predictions,
    _statistics,
    _transformers_model,
    _widening,
    _windows,
    main,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "float")
    for format in "int4-g32", "int8-g32":
        nibblas.quantize_checkpoint(folder / "float", folder / format, format)
    (folder / "text").write_text(TEXT)
    gc.freeze()  # or collecting each model would go through all that other tests have loaded
    yield folder
    gc.unfreeze()


@pytest.fixture(autouse=True)
def workplace(models, tmp_path, monkeypatch):
    shutil.copytree(models, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def evaluate(outputs, **options):
    return nibblas.evaluate(
        outputs, **{"against": "float", "text": "text", "device": "cpu"} | options
    )


def rewrite(folder, change):
    tensors = load_file(f"{folder}/model.safetensors")
    change(tensors)
    save_file({k: v.clone() for k, v in tensors.items()}, "new", {"format": "pt"})
    shutil.move("new", f"{folder}/model.safetensors")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("mixtral", {"num_local_experts": 4}), ("mamba", {"time_step_rank": 32})],
)
def test_the_figures_are_those_of_plain_pytorch(tmp_path, kind, changes):
    original = save_model(tmp_path / kind, kind, **changes)
    nibblas.quantize_checkpoint(original, "out", "int4-g32")
    found = evaluate(["out", original], against=original)
    divergence, agrees, loss, original_loss = figures(load("out"), load(original), original)
    score, same = found.scores
    assert found.tokens - found.windows == len(loss)
    assert score.kl.value == pytest.approx(divergence.mean(), rel=1e-3)
    assert score.kl_99.value == pytest.approx(np.quantile(divergence, 0.99), rel=2e-3)
    assert score.top_1.value == pytest.approx(agrees.mean())
    assert score.perplexity.value == pytest.approx(np.exp(loss.mean()), rel=1e-4)
    assert found.perplexity.value == pytest.approx(np.exp(original_loss.mean()), rel=1e-4)
    ratio = np.exp((loss - original_loss).mean())
    assert score.perplexity_ratio.value == pytest.approx(ratio, rel=1e-4)
    assert score.nbytes == (tmp_path / "out/model.safetensors").stat().st_size
    assert (same.kl.value < 1e-6, same.top_1, same.perplexity_ratio) == (True, (1, 0), (1, 0))


def test_nibblas_runs_the_conventions_that_transformers_needs_more_packages_for():
    nibblas.convert_checkpoint("int4-g32", "gptq", "gptq")
    stock, packed = evaluate(["int4-g32", "gptq"]).scores
    assert (stock.loader, packed.loader) == ("transformers", "nibblas")
    assert packed.kl.value == pytest.approx(stock.kl.value, rel=0.03)


def test_a_model_in_f32_whose_layers_expand_to_bf16():
    nibblas.quantize_checkpoint("float", "nvfp4", "nvfp4")
    (expected,) = evaluate("nvfp4").scores
    config = json.loads(Path("nvfp4/config.json").read_text())
    del config["quantization_config"]["dequantize"]  # which other producers do not write
    Path("nvfp4/config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    assert evaluate("nvfp4").scores[0].kl.value == pytest.approx(expected.kl.value, rel=0.03)


def test_a_model_too_large_to_expand_stays_packed(monkeypatch):
    monkeypatch.setattr(_transformers_model, "host_memory", lambda: 200_000)
    assert [s.loader for s in evaluate(["int4-g32", "float"]).scores] == ["nibblas", "transformers"]


def test_only_the_running_block_and_the_head_are_widened():
    model, seen = transformers.AutoModelForCausalLM.from_pretrained("float"), []

    def look(*_):
        wide = (name for name, each in model.named_parameters() if each.dtype == torch.float32)
        seen.append({".".join(name.split(".")[:3]) for name in wide})

    for block in model.model.layers:
        block.mlp.register_forward_hook(look)
    _widening.compute_in_f32(model, torch.device("cpu"))
    ids = torch.arange(9)[None]
    assert torch.equal(model(ids).logits, load("float")(ids).logits)
    assert seen == [{f"model.layers.{i}", "model.norm.weight", "lm_head.weight"} for i in (0, 1)]


def test_the_size_leaves_out_other_copies_of_the_weights():
    load("float").save_pretrained("shards", max_shard_size=100_000)
    sizes = [file.stat().st_size for file in Path("shards").glob("*.safetensors")]
    for name in "consolidated.safetensors", "model-00001-of-00009.safetensors", "pytorch_model.bin":
        shutil.copy("float/model.safetensors", f"shards/{name}")
    assert (len(sizes) > 1, evaluate("shards").scores[0].nbytes) == (True, sum(sizes))


def test_a_wide_vocabulary_is_compared_in_chunks_on_threads(rng, monkeypatch):
    monkeypatch.setattr(_predictions, "threads", lambda: 3)
    original = 4 * rng.standard_normal((7, 50_000), np.float32)
    other = original + rng.standard_normal(original.shape, np.float32) / 2
    original[:, 9] = other[:, 9] = -np.inf
    file, targets = io.BytesIO(), list(range(7))
    _predictions.save(file, original, targets)
    file.seek(0)
    found = _predictions.compare(file, other, targets)
    p, q = (torch.tensor(logits).double().log_softmax(1) for logits in (original, other))
    assert found.divergence == pytest.approx((p.exp() * (p - q)).nansum(1).numpy(), rel=2e-3)
    assert found.agrees.tolist() == (p.argmax(1) == q.argmax(1)).tolist()
    assert found.loss == pytest.approx(-q.diagonal().numpy(), rel=1e-5)
    assert found.original_loss == pytest.approx(-p.diagonal().numpy(), rel=1e-5)


def test_windows_that_agree_by_chance_do_not_shrink_the_error(rng):
    window = rng.exponential(1, 200)
    assert _statistics.mean([window, window]).error == pytest.approx(window.std() / 20)


@pytest.mark.parametrize(
    "estimate",
    [_statistics.mean, _statistics.geometric_mean, lambda v: _statistics.quantile(v, 0.99)],
)
def test_a_standard_error_is_the_spread_over_texts(estimate, rng):
    def text():
        """Windows of several lengths, each with a level of its own."""
        return [rng.exponential(rng.uniform(0.2, 1), rng.integers(100, 500)) for _ in range(32)]

    values, errors = np.array([estimate(text()) for _ in range(300)]).T
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(values.std(), rel=0.15)
    assert math.isnan(estimate(text()[:1]).error)


def test_windows_come_from_all_over_a_long_text_of_which_little_is_tokenized():
    seen = []

    def encode(text, **options):
        seen.append(len(text))
        return list(text.encode())

    tokenizer = SimpleNamespace(encode=encode, bos_token=None, bos_token_id=None)
    text = "".join(letter * 5_000_000 for letter in "abcd")
    windows = _windows.choose_windows([text], tokenizer, 1000, 128)
    assert [len(window) for window in windows] == [128] * 7 + [104]
    assert {window[0] for window in windows} == set(b"abcd")
    assert sum(seen) < len(text) / 10


def test_memory_does_not_grow_with_the_predictions(tmp_path, monkeypatch):
    monkeypatch.setattr(_predictions, "threads", lambda: 1)  # two chunks overlap only by chance
    wide, peaks = save_model(tmp_path / "wide", vocab_size=4096, num_hidden_layers=1), []
    Path("text").write_text(TEXT * 3)
    for tokens in 96, 480:
        tracemalloc.start()
        evaluate(wide, against=wide, tokens=tokens)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 480 * 4096 / 4


def test_the_cache_serves_only_the_same_text_and_weights():
    def passes(**options):
        calls = []
        found = evaluate("int4-g32", cache="cache", progress=lambda *c: calls.append(c), **options)
        assert calls == sorted(calls)
        assert calls[-1][0] == calls[-1][1]
        return calls[-1][1] / found.tokens, found

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate("int4-g32", cache="cache", progress=interrupt)
    count, found = passes()
    assert (count, passes(), passes(tokens=100)[0]) == (2, (1, found), 2)
    rewrite("float", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert passes()[1].scores[0].kl.value > 2 * found.scores[0].kl.value
    for file in Path("cache").iterdir():
        os.truncate(file, 1000)
    with pytest.raises(ValueError, match=r"predictions' is damaged: delete it"):
        passes()


def test_the_command_prints_a_table_and_draws(capsys, tmp_path):
    name = "a<b>\x1b[2J"
    shutil.move("int8-g32", name)
    words = ["int4-g32", "--against", "float", name, "--text", "text"]
    assert main([*words, "--json", "--chart", "chart.svg"]) == 0
    four, eight = json.loads(capsys.readouterr().out)["scores"]
    assert (eight["name"], eight["bytes"] > four["bytes"]) == (name, True)
    chart = ElementTree.parse("chart.svg")
    (x4, y4), (x8, y8) = (
        (float(dot.get("cx")), float(dot.get("cy"))) for dot in chart.findall("{*}circle")
    )
    assert (x4 < x8, y4 < y8) == (True, True)

    assert main(words) == 0
    printed = capsys.readouterr().out
    cells = next(line for line in printed.splitlines() if line.startswith("int4-g32")).split()
    assert [float(cells[3]), float(cells[5])] == pytest.approx([*four["kl"].values()], rel=0.05)
    assert [line.split("|")[1].strip() for line in printed.splitlines() if "| " in line] == [
        "1",
        "2",
    ]
    assert "\x1b" not in printed

    assert main([*words, "--json", "--tokens", "9"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"][0]["kl"]["error"] is None


def test_what_a_loader_prints_stays_out_of_the_json(capsys, monkeypatch):
    widen = _transformers_model.compute_in_f32
    monkeypatch.setattr(_transformers_model, "compute_in_f32", lambda *a: print("hi") or widen(*a))
    assert main(["float", "--against", "float", "--text", "text", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "text"


def test_the_outputs_before_a_broken_one_are_still_reported(capsys):
    shutil.copytree("float", "broken")
    rewrite("broken", lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    assert main(["int4-g32", "broken", "--against", "float", "--text", "text"]) == 2
    printed = capsys.readouterr()
    assert "int4-g32" in printed.out
    assert "'broken' predicts NaN" in printed.err


def test_padding_does_not_count(tmp_path):
    padded = load("float")
    padded.resize_token_embeddings(300, mean_resizing=False)
    padded.lm_head.weight.data[len(WORDS) :] = 0
    padded.save_pretrained("padded")
    with pytest.raises(ValueError, match="They have 300 and 258 tokens"):
        evaluate("padded")
    save_tokenizer("padded")
    assert evaluate("float", against="padded").scores[0].kl.value < 1e-6


def test_a_model_may_be_a_hub_id(monkeypatch):
    folders = {"owner/name": "float", "owner/name-int4": "int4-g32"}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: folders[name])
    (score,) = evaluate("owner/name-int4", against="owner/name").scores
    assert score == evaluate("int4-g32").scores[0]._replace(name="owner/name-int4")


def other_words():
    save_tokenizer("int4-g32", [WORDS[0], WORDS[2], WORDS[1], *WORDS[3:]])


def no_tokenizer():
    shutil.copytree("float", "bare", ignore=shutil.ignore_patterns("tok*"))


@pytest.mark.parametrize(
    ("prepare", "words", "status", "message"),
    [
        (other_words, "int4-g32", 2, "vocabularies differ. Token"),
        (no_tokenizer, "float --against bare", 2, "'bare' has no tokenizer"),
        (lambda: rewrite("float", lambda t: t.pop("model.norm.weight")), "float", 2, "random"),
        (lambda: transformers.T5Config().save_pretrained("t5"), "t5", 2, "the next token"),
        (lambda: transformers.BertConfig().save_pretrained("bert"), "bert", 2, "the next token"),
        (lambda: write_gguf("a.gguf", {}), "a.gguf", 2, "pip install llama-cpp-python"),
        (None, "./absent", 3, "absent"),
        (None, "absent.gguf", 3, "absent.gguf"),
        (None, ".", 2, "has no config.json"),
        (None, "float/model.safetensors", 2, "give the folder"),
        (None, "float --text absent", 3, "nibblas: absent: No such file"),
        (None, "float --tokens 1", 2, "at least 2"),
        (None, "float --threads 0", 2, "from 1 to 1024"),
        (None, "float --chart a.png", 2, "must end in .svg"),
        (None, "float --chart absent/a.svg", 2, "there is no folder"),
    ],
)
def test_a_refusal_names_its_cause(prepare, words, status, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    if prepare:
        prepare()
    assert main(["--against", "float", "--text", "text", *words.split()]) == status
    assert message in capsys.readouterr().err


def test_too_little_disk_is_refused_before_any_model_runs(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    with pytest.raises(ValueError, match="ask for fewer tokens"):
        evaluate("float", progress=lambda *_: pytest.fail("a model ran"))


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 20_000)])
def test_an_unfinished_download_is_refused_before_any_model_runs(damage):
    damage("int4-g32/model.safetensors")
    with pytest.raises(ValueError, match="'int4-g32' cannot be loaded"):
        evaluate("int4-g32", progress=lambda *_: pytest.fail("a model ran"))
