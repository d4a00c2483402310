"""Files of text and of chats, as people save them."""

import json

import pytest
import tokenizers
import transformers

from nibblas._texts import read_documents, token_ids

CHAT = [{"role": "user", "content": "a\u2028é"}, {"role": "assistant", "content": "b"}]
SHAREGPT = [{"from": "human", "value": "a\u2028é"}, {"from": "gpt", "value": "b"}]
IN_PARTS = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
RECORDS = [{"messages": CHAT}, CHAT, {"conversations": SHAREGPT}, IN_PARTS, {"text": "c", "id": 1}]
LINES = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS) + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", '[1] é\n\n{"text": "b"}\n', ['[1] é\n\n{"text": "b"}\n']),
        ("a.txt", '"Yes"\nhe said', ['"Yes"\nhe said']),
        ("a.jsonl", LINES, [CHAT] * 4 + ["c"]),
        ("a.txt", "\n" + LINES, [CHAT] * 4 + ["c"]),
        ("a.json", json.dumps(RECORDS, indent=2), [CHAT] * 4 + ["c"]),
        ("a.json", json.dumps(CHAT, indent=2), [CHAT]),
        ("a.jsonl", '{"text": ""}\n\ufeff{"text": "a\\ud83d"}', ["a\ufffd"]),
    ],
    ids=["plain", "quoted", "lines", "lines as txt", "array", "one chat", "joined and cut"],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, name, text, documents, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_documents(tmp_path / name) == documents


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3: this is not JSON"),
        (b'{"text": "a"}\n{"prompt": "b"}', "line 2: each record must be"),
        (b'[{"text": "a"}, 4]', "line 1, item 2: each record"),
        (b'\n[{"role": "user"}]', "line 2: .* must be text, but one is None"),
        (b'[{"role": "user", "content": [{"type": "image"}]}]', "must be text.*image"),
        (b"a\n\xe9", "line 2: this is not UTF-8"),
        (b"PAR1\0\0", "line 1: this is not UTF-8"),
        (b"[" * 10**5, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_documents(tmp_path / "a.jsonl")


def test_each_document_has_one_opening_token():
    words = {word: i for i, word in enumerate(["<s>", "?", "user", "assistant", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $0", None, [("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    with pytest.raises(ValueError, match="no chat template"):
        token_ids([CHAT], tokenizer)
    tokenizer.chat_template = "<s>{% for m in messages %} {{m.role}} {{m.content}}{% endfor %}"
    assert token_ids(["b", "<s> b", CHAT], tokenizer) == [[0, 4], [0, 4], [0, 2, 1, 3, 4]]
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(ValueError, match="refuses chat 2: roles must alternate"):
        token_ids(["b", CHAT], tokenizer)
