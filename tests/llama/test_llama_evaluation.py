"""`nibblas.evaluate` on GGUF files, beside PyTorch and beside llama-perplexity."""

import importlib
import json
import re
import signal
from pydoc_data.topics import topics

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf_files import read_gguf, write_gguf
from judging import TEMPLATE, TEXT, WINDOW, WORDS, figures, load, save_model
from test_llama_programs import STOCK, floats, quantized, run  # noqa: F401
from test_llama_quantizing import for_stress

import nibblas
from nibblas.evaluation import _predictions

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


def paired(name, rows):
    """llama.cpp rotates neighbouring rows, and transformers a head's two halves."""
    is_rotated = re.search("[qk]_proj", name)
    return np.arange(rows).reshape(2, 2, -1).swapaxes(1, 2).ravel() if is_rotated else slice(None)


def convert(folder, path, words=WORDS, architecture="llama"):
    sizes = {"block_count": 2, "context_length": WINDOW, "attention.head_count": 2}
    sizes |= {"embedding_length": 64, "feed_forward_length": 64}
    keys = [(f"{architecture}.{name}", value, "UINT32") for name, value in sizes.items()]
    keys += [
        ("llama.attention.layer_norm_rms_epsilon", 1e-6, "FLOAT32"),
        ("tokenizer.ggml.model", "gpt2", "STRING"),
        ("tokenizer.ggml.pre", "gpt-2", "STRING"),
        ("tokenizer.ggml.tokens", words, "ARRAY", "STRING"),
        ("tokenizer.ggml.token_type", [3] + [1] * (len(words) - 1), "ARRAY", "INT32"),
        ("tokenizer.ggml.merges", ["t h"], "ARRAY", "STRING"),
        ("tokenizer.ggml.bos_token_id", 0, "UINT32"),
        ("tokenizer.ggml.add_bos_token", True, "BOOL"),
        ("tokenizer.chat_template", TEMPLATE, "STRING"),
    ]
    tensors = {
        NAMES.get_name(name, (".weight",)): tensor.numpy()[paired(name, len(tensor))]
        for name, tensor in load(folder).state_dict().items()
    }
    return write_gguf(path, tensors, keys, architecture=architecture)


@pytest.fixture
def original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT)
    convert(save_model("float"), "f32.gguf")
    return "f32.gguf"


def test_a_split_file_is_as_far_from_either_original_as_in_pytorch(original, tmp_path, capfd):
    nibblas.quantize_checkpoint(original, "whole.gguf", "q4_0")
    nibblas.quantize_checkpoint(original, "split.gguf", "q4_0", shard_bytes=30_000)
    parts = sorted(tmp_path.glob("split-*"))
    expanded, stored = load("float"), read_gguf("whole.gguf")[1]
    for name, tensor in expanded.state_dict().items():
        values = gguf.dequantize(*stored[NAMES.get_name(name, (".weight",))])
        tensor[paired(name, len(tensor))] = torch.tensor(values)
    divergence, _, loss, original_loss = figures(expanded, load("float"), "float")

    for against in original, "float":
        found = nibblas.evaluate(parts[1], against=against, text="text")
        (score,) = found.scores
        assert found.tokens - found.windows == len(loss)
        assert found.perplexity.value == pytest.approx(np.exp(original_loss.mean()), rel=2e-3)
        assert score.kl.value == pytest.approx(divergence.mean(), rel=0.05)  # 8-bit activations
        assert score.nbytes == sum(part.stat().st_size for part in parts)
    assert "llama_" not in capfd.readouterr().err


def test_both_tokenizers_read_chats_alike(original, tmp_path):
    chats = [[{"role": "user", "content": f"thé {'x' * n}"}] for n in (1, 20, 70)]
    (tmp_path / "chats").write_text("\n".join(map(json.dumps, chats)))
    ours = nibblas.evaluate("float", against=original, text="chats")
    theirs = nibblas.evaluate(original, against="float", text="chats")
    assert (ours.tokens, ours.windows) == (theirs.tokens, 4)
    assert ours.perplexity.value == pytest.approx(theirs.perplexity.value, rel=2e-3)
    assert max(ours.scores[0].kl.value, theirs.scores[0].kl.value) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"words": [*WORDS[:-1], "ht"]}, "Token 257 is 'ht' in one, and 'th' in the other"),
        ({"words": WORDS[:-1]}, "They have 257 and 258 tokens"),
        ({"architecture": "newer"}, "cannot run 'other.gguf': .*unknown model architecture"),
    ],
)
def test_a_refusal_names_its_cause(original, changes, message):
    other = convert("float", "other.gguf", **changes)
    with pytest.raises(ValueError, match=message):
        nibblas.evaluate(other, against="float", progress=lambda *_: pytest.fail("a model ran"))


def test_a_file_may_be_on_the_hub(original, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: ".")
    (score,) = nibblas.evaluate(f"owner/name/{original}", against=original, text="text").scores
    assert (score.loader, score.top_1.value) == ("llama.cpp", 1)


@pytest.mark.parametrize("kind", ["llama_log_callback", "ggml_abort_callback"])
def test_an_interrupt_inside_llama_cpp_ends_the_window(original, kind, monkeypatch):
    def interrupted(function):
        return callback(
            lambda *words: signal.raise_signal(signals.pop()) if signals else function(*words)
        )

    callback, signals = getattr(importlib.import_module("llama_cpp"), kind), [signal.SIGINT]
    monkeypatch.setattr(f"llama_cpp.{kind}", interrupted)
    monkeypatch.setattr(_predictions, "save", lambda *_: pytest.fail("the window was finished"))
    with pytest.raises(KeyboardInterrupt):
        nibblas.evaluate(original, against=original, text="text")


@for_stress
def test_a_real_model_gets_the_figures_of_llama_perplexity(floats, tmp_path, monkeypatch):  # noqa: F811
    def second_half(*arguments):
        """llama-perplexity scores only these."""
        return _predictions.Comparison(*(values[256:] for values in compare(*arguments)))

    compare, text = _predictions.compare, tmp_path / "text"
    monkeypatch.setattr(_predictions, "compare", second_half)
    text.write_text("".join(topics.values())[:10_000])
    model = quantized(floats, "Q4_K_M", tmp_path)
    program = STOCK / "llama-perplexity", "--kl-divergence-base", tmp_path / "logits", "-b", "512"
    run(*program, "-m", floats, "-f", text)
    log = run(*program, "-m", model, "--kl-divergence")
    chunks = int(re.search(r"over (\d+) chunks", log)[1])
    (score,) = nibblas.evaluate(model, against=floats, text=text, tokens=512 * chunks).scores
    for label, figure in {
        "Mean +KLD": score.kl.value,
        "99.0% +KLD": score.kl_99.value,
        "Same top p": 100 * score.top_1.value,
        r"Mean PPL\(Q\) +": score.perplexity.value,
    }.items():
        expected = float(re.search(rf"{label}: +(\S+)", log)[1])
        print(f"{label}: {figure} against {expected}")
        assert figure == pytest.approx(expected, rel=0.005)
