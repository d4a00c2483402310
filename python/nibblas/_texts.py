"""The text that calibrates or judges a model: from a file to documents, and then to tokens."""

import codecs
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from ._scalars import PathName, file_path

Document: TypeAlias = str | list[dict[str, str]]  # text, or a chat's messages

_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = '{"messages": [{"role": ..., "content": ...}]}, a list of such messages, or {"text": ...}'


def read_documents(path: PathName) -> list[Document]:
    """Return plain text as one document, or a document for each record of JSON or JSON lines."""
    file = Path(os.fsdecode(file_path("text", path)))
    text, name = _decode(file), repr(str(file))
    documents: list[Document] = [text]
    if file.suffix.lower() in _JSON_SUFFIXES or _begins_with_record(text):
        documents = []
        for place, record in _records(text, name):
            try:
                documents.append(_document(record))
            except ValueError as error:
                raise ValueError(f"{name}, {place}: {error}") from None
    documents = [d for d in documents if (d.strip() if isinstance(d, str) else d)]
    if not documents:
        raise ValueError(f"{name} holds no text")
    return documents


def token_ids(documents: Iterable[Document], tokenizer: Any) -> list[list[int]]:
    """Return each document's tokens, as a transformers tokenizer gives them to its model."""
    result = []
    for number, document in enumerate(documents, 1):
        text = document if isinstance(document, str) else _render(document, tokenizer, number)
        # A template writes the special tokens itself, and so may text that was saved from one.
        is_opened = tokenizer.bos_token and text.startswith(tokenizer.bos_token)
        is_bare = isinstance(document, str) and not is_opened
        result.append(tokenizer.encode(text, add_special_tokens=is_bare, verbose=False))
    return result


def _render(messages: Document, tokenizer: Any, number: int) -> Any:
    if not tokenizer.chat_template:
        raise ValueError(
            "the text holds chat messages, but the model has no chat template: give plain text, "
            'or lines of {"text": ...}'
        )
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the model's chat template refuses chat {number}: {error}") from error


def _decode(file: Path) -> str:
    data = file.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
        flaw = text.count("\n", 0, text.index("\0")) if "\0" in text else None
    except UnicodeDecodeError as error:
        flaw = error.object.count(b"\n", 0, error.start)
    if flaw is not None:
        raise ValueError(
            f"{str(file)!r}, line {flaw + 1}: this is not UTF-8 text. "
            "Save it as plain text or JSON lines, in UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _begins_with_record(text: str) -> bool:
    try:
        first = json.loads(text.lstrip().partition("\n")[0])
        return not isinstance(first, str) and bool(_document(first))
    except (ValueError, RecursionError):
        return False


def _records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place. A record may span lines, and an array may hold many."""
    decoder, start, line, counted = json.JSONDecoder(), 0, 1, 0
    while start < len(text):
        if text[start].isspace() or text[start] == "\ufeff":  # joined files keep their marks
            start += 1
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = "" if error.lineno == line else f" on line {error.lineno}"
            raise ValueError(f"{name}, line {line}: this is not JSON: {error.msg}{where}") from None
        except RecursionError:
            raise ValueError(f"{name}, line {line}: this JSON is nested too deeply") from None
        if isinstance(value, list) and not any(map(_is_message, value)):
            yield from ((f"line {line}, item {i}", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _document(record: Any) -> Document:
    if isinstance(record, dict):
        record = next(
            (record[k] for k in ("messages", "conversations", "text") if record.get(k) is not None),
            None,
        )
    if isinstance(record, str):
        return _text(record)
    if not isinstance(record, list) or not all(map(_is_message, record)):
        raise ValueError(f"each record must be {_FORMS}")
    return list(map(_message, record))


def _message(message: dict[str, Any]) -> dict[str, str]:
    """Other keys, such as tool calls, stay for the template."""
    if "role" not in message:
        speaker = _text(message["from"])
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        content = "".join(_text(p.get("text", p) if isinstance(p, dict) else p) for p in content)
    return message | {"role": _text(message["role"]), "content": _text(content)}


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a message's role and content must be text, but one is {value!r:.60}")
    # Text that was cut inside a surrogate pair is valid JSON, but no tokenizer takes it.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
