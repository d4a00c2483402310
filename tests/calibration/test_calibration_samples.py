"""The windows of tokens that calibration runs on."""

import json
import re
from collections import Counter

import pytest
import torch
from source_checks import distance_when_writing
from tiny_sources import BOS, EOS, PROSE, SPECIAL, VOCABULARY, write_folder, write_gguf

from nibblas.calibration import _generation, _replica
from nibblas.calibration._model import open_model
from nibblas.calibration._samples import samples

CPU = torch.device("cpu")
USER = SPECIAL.index("<user>")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("llama"))
    return open_model(folder, folder)


def from_text(source, folder, text, count, length=32, seed=0):
    (folder / "text").write_text(text)
    return samples(source, folder / "text", count * length, length, seed, CPU, None)


def lines(records):
    return "\n".join(map(json.dumps, records))


def chat(number, words):
    answer = {"role": "assistant", "content": "the " * words}
    return [{"role": "user", "content": f"[{number}]"}, answer]


@pytest.mark.parametrize("numbers", [600, 100_000])
def test_windows_come_evenly_from_the_whole_text(llama, numbers, tmp_path, monkeypatch):
    text, tokenized = " ".join(f"{n:06}" for n in range(numbers)), []
    encode = llama.tokenizer.encode
    monkeypatch.setattr(
        llama.tokenizer, "encode", lambda t, **o: tokenized.append(len(t)) or encode(t, **o)
    )
    windows = from_text(llama, tmp_path, text, 10)
    assert (windows.shape, windows.dtype) == ((10, 32), torch.long)
    assert (windows[:, 0] == BOS).all()
    assert sum(tokenized) < 6000
    places = [text.index(llama.tokenizer.decode(window[1:])) for window in windows]
    assert all(-0.2 < 10 * place / len(text) - row < 1.1 for row, place in enumerate(places))
    assert torch.equal(windows, from_text(llama, tmp_path, text, 10))
    assert not torch.equal(windows, from_text(llama, tmp_path, text, 10, seed=1))


@pytest.mark.parametrize(("chats", "words"), [(12, 100), (500, 100), (500, 2)])
def test_chats_keep_their_start(llama, chats, words, tmp_path):
    windows = from_text(llama, tmp_path, lines(chat(n, words) for n in range(chats)), 8)
    texts = llama.tokenizer.batch_decode(windows)
    numbers = [int(re.match(r"<s><user>\[(\d+)\]</s><assistant>the", t)[1]) for t in texts]
    assert len(set(numbers)) == 8
    assert numbers[0] <= chats / 8 < chats * 7 // 8 <= numbers[-1]


def test_short_documents_share_a_window(llama, tmp_path):
    (window,) = from_text(llama, tmp_path, lines([{"text": "x y"}] * 500), 1)
    assert llama.tokenizer.decode(window).startswith(("<s>x y</s><s>x y", "<s>y</s><s>x y"))


def test_a_short_text_gives_what_it_has(llama, tmp_path):
    ids = [*llama.tokenizer.encode(PROSE[:600]), EOS]
    windows = from_text(llama, tmp_path, PROSE[:600], 100)
    assert len(windows) == (len(ids) - 1) // 31
    assert windows[:, 1:].flatten().tolist() == ids[1 : 1 + 31 * len(windows)]
    assert from_text(llama, tmp_path, PROSE[:600], 4, length=1024).tolist() == [ids]
    with pytest.raises(ValueError, match=r"only \d+ tokens, too few"):
        from_text(llama, tmp_path, "Hello there.", 100)


@pytest.mark.parametrize(
    ("template", "opens"),
    [
        (None, False),
        ("<s>{% for m in messages %}{{ m.content }}{% endfor %}", True),
        ("{% for m in messages %}<s>{{ m.content }}{% endfor %}", False),
    ],
)
def test_bos_that_only_the_template_adds(template, opens, tmp_path):
    source = open_model(write_folder(tmp_path, bos=False, template=template), tmp_path)
    assert (from_text(source, tmp_path, PROSE, 4)[:, 0] == BOS).tolist() == [opens] * 4


def test_another_model_s_tokenizer_is_refused(tmp_path):
    source = open_model(write_folder(tmp_path, vocab_size=160), tmp_path)
    with pytest.raises(ValueError, match="knows only 160 tokens"):
        from_text(source, tmp_path, PROSE, 4)


def test_the_model_writes_text_and_chats(llama):
    calls = []
    windows = samples(llama, None, 16 * 24 - 5, 24, 0, CPU, lambda *call: calls.append(call))
    assert windows.shape == (16, 24)
    assert (calls[0], calls[-1], calls) == ((0, 384), (384, 384), sorted(calls))
    assert (windows[:, 0] == BOS).all()
    assert (windows[3::4, 1] == USER).all()
    assert len({token for token in windows[:, 1].tolist() if token >= len(SPECIAL)}) == 12
    assert not torch.equal(windows, samples(llama, None, 16 * 24, 24, 1, CPU, None))
    assert torch.equal(windows, samples(llama, None, 16 * 24, 24, 0, CPU, None))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss", "mamba", "gemma3.gguf"])
def test_each_kind_of_model_writes_from_its_own_predictions(kind, tmp_path, monkeypatch):
    name, _, is_gguf = kind.partition(".")
    path = write_gguf(tmp_path / kind, name) if is_gguf else write_folder(tmp_path, name)
    packed, pack = [], _replica.pack
    monkeypatch.setattr(_replica, "pack", lambda q: packed.append(q.format) or pack(q))
    assert distance_when_writing(open_model(path, tmp_path)) < 0.1
    assert set(packed) == {"int8-g128"}
    assert 5 <= len(packed) < 60


def test_little_memory_means_fewer_bits_and_smaller_batches(llama, monkeypatch):
    packed, pack, calls = [], _replica.pack, []
    monkeypatch.setattr(_replica, "pack", lambda q: packed.append(q) or pack(q))
    monkeypatch.setattr(_replica, "host_memory", lambda: 30_000)
    windows = samples(llama, None, 3 * 6, 6, 0, CPU, lambda done, _: calls.append(done))
    assert {each.format for each in packed} == {"int4-g32"}
    assert len(packed) < 8
    assert calls == list(range(19))
    assert windows.min() >= 0


def test_a_plain_copy_serves_a_gpu(llama, monkeypatch):
    copied = _replica._on_device(llama, CPU), CPU, 1 << 30
    monkeypatch.setattr(_generation, "replicate", lambda *_: copied)
    assert distance_when_writing(llama) < 0.1


@pytest.mark.parametrize("size", [7, 512, VOCABULARY])
def test_sampling_follows_the_probabilities_to_the_tail(size):
    logits = torch.randn(size, generator=torch.Generator().manual_seed(0))
    logits[[0, 3]] = -torch.inf
    draws = torch.arange(8000, dtype=torch.float64) / 8000
    counts = Counter(_generation.sample(logits.expand(8000, -1), draws).tolist())
    expected = 8000 * logits.softmax(-1)
    assert not counts.keys() & {0, 3}
    assert all(abs(counts[token] - expected[token]) <= 1.01 for token in range(size))
    with pytest.raises(ValueError, match="predicts NaN"):
        _generation.sample(logits[None] * torch.nan, draws[:1])
