"""Windows of tokens, drawn evenly from documents."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._texts import Document, token_ids

_FEWEST_TOKENS = 128
_CHARACTERS = 8  # for each token wanted; a token is seldom more than half as long
_LONGEST_WORD = 64


def draw_windows(
    documents: list[Document],
    tokenizer: Any,
    opening: list[int],
    count: int,
    length: int,
    random: torch.Generator,
) -> Tensor:
    """Return up to `count` windows, one from each equal part of the documents."""
    corpus = _Corpus(documents, tokenizer, opening, length)
    draws = torch.rand(count, dtype=torch.float64, generator=random).tolist()
    part = corpus.size // count
    if part >= 2 * corpus.reach:
        starts = (
            row * corpus.size // count + int(draw * (part - corpus.reach))
            for row, draw in enumerate(draws)
        )
        found = [corpus.window_at(start, part) for start in starts]
        if all(found):
            return torch.tensor(found)

    *windows, rest = corpus.windows(0, corpus.size)
    if not windows and len(rest) < _FEWEST_TOKENS:
        raise ValueError(
            f"the text has only {len(rest)} tokens, too few to calibrate on: give some hundred "
            "kilobytes of it, or none, so that the model writes its own"
        )
    if len(windows) > count:
        edges = [row * len(windows) // count for row in range(count + 1)]
        parts = zip(edges, edges[1:], draws, strict=False)
        windows = [windows[first + int(draw * (end - first))] for first, end, draw in parts]
    return torch.tensor(windows or [rest])


class _Corpus:
    """Documents end to end, measured in characters, which needs no tokenizer."""

    def __init__(
        self, documents: list[Document], tokenizer: Any, opening: list[int], length: int
    ) -> None:
        self._documents, self._tokenizer = documents, tokenizer
        self._opening, self._length = opening, length
        self.reach = _CHARACTERS * length
        self._starts = list(accumulate(map(self._size, documents), initial=0))
        self.size = self._starts[-1]

    def _size(self, document: Document) -> int:
        if isinstance(document, str):
            return len(document)
        # A chat gives one window at most.
        return min(sum(len(message["content"]) + 1 for message in document), self.reach)

    def window_at(self, start: int, most: int) -> list[int] | None:
        """The window that begins here, unless `most` characters have too few tokens."""
        reach = self.reach
        while len(window := next(self.windows(start, start + reach))) < self._length:
            if reach >= most:
                return None
            reach *= 2
            start = max(0, min(start, self.size - reach))
        return window

    def windows(self, start: int, end: int) -> Iterator[list[int]]:
        """Yield the full windows of a range of characters, and then what is left over.

        A short document is followed by the next. A long text goes on in the next window, but the
        rest of a chat is dropped, since it would lack its start.
        """
        window: list[int] = []
        for ids, is_chat in self._tokens(start, end):
            done = 0
            while done < len(ids):
                window += [] if is_chat else self._opening
                room = max(0, self._length - len(window))
                window, done = window + ids[done : done + room], done + room
                if len(window) >= self._length:
                    yield window[: self._length]
                    window, done = [], len(ids) if is_chat else done
        yield window

    def _tokens(self, start: int, end: int) -> Iterable[tuple[list[int], bool]]:
        for index in range(bisect_right(self._starts, start) - 1, len(self._documents)):
            document, offset = self._documents[index], self._starts[index]
            if offset >= end:
                return
            if isinstance(document, str):
                excerpt = document[_next_word(document, start - offset) : end - offset]
                yield self._text_tokens(excerpt, end - offset >= len(document)), False
            else:
                yield self._chat_tokens(document, index), True

    def _text_tokens(self, text: str, is_finished: bool) -> list[int]:
        (ids,), eos = token_ids([text], self._tokenizer), self._tokenizer.eos_token_id
        ids = ids[len(self._opening) :] if ids[: len(self._opening)] == self._opening else ids
        return [*ids, eos] if is_finished and eos is not None and ids[-1:] != [eos] else ids

    def _chat_tokens(self, chat: Document, index: int) -> list[int]:
        try:
            return token_ids([chat], self._tokenizer)[0]
        except ValueError as error:
            raise ValueError(str(error).replace("chat 1:", f"chat {index + 1}:", 1)) from error


def _next_word(text: str, start: int) -> int:
    """Where a word begins at `start` or soon after. Some scripts have no spaces."""
    if start <= 0:
        return 0
    near = range(start, min(start + _LONGEST_WORD, len(text)))
    return next((i for i in near if text[i - 1].isspace() and not text[i].isspace()), start)
