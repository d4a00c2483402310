"""The tokens that the models read: windows that are spread evenly over the text."""

import math
from typing import Any

from .._texts import Document, token_ids

_PIECE = 1 << 16  # characters
_CHARACTERS_A_TOKEN = 64  # far more than any text has


def default_text() -> str:
    """Python's language reference, which every installation has."""
    from pydoc_data.topics import topics

    return "".join(dict.fromkeys(topics.values()))


def choose_windows(
    documents: list[Document], tokenizer: Any, tokens: int, length: int
) -> list[list[int]]:
    """Return at most `tokens` tokens. No window runs from one document into the next."""
    windows = []
    for ids in token_ids(_thin(documents, tokens), tokenizer):
        # A model that expects an opening token predicts badly without it.
        opening = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
        step = length - len(opening)
        windows += [opening + ids[at : at + step] for at in range(len(opening), len(ids), step)]
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise ValueError("the text is too short: no document has two tokens")

    count = min(math.ceil(tokens / sum(map(len, windows)) * len(windows)), len(windows))
    chosen = []
    for index in range(count):
        if tokens > 1:
            chosen.append(windows[index * len(windows) // count][:tokens])
            tokens -= len(chosen[-1])
    return chosen


def _thin(documents: list[Document], tokens: int) -> list[Document]:
    """Keep only some of a long text, since a tokenizer needs a hundred times its size in memory."""
    size = sum(len(d if isinstance(d, str) else str(d)) for d in documents)
    stride = size // max(tokens * _CHARACTERS_A_TOKEN, 16 * _PIECE)
    if stride < 2:
        return documents
    pieces: list[Document] = []
    for document in documents:
        if isinstance(document, str):
            pieces += (document[at : at + _PIECE] for at in range(0, len(document), _PIECE))
        else:
            pieces.append(document)
    return pieces[::stride]
