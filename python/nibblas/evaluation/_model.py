"""What judging needs to know of a model, whichever program runs it."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from ._predictions import Floats

Predict = Callable[[list[int]], Floats]  # each token's logits, which last until the next call


class Model(Protocol):
    """A model whose weights have not been read."""

    name: str
    loader: str
    files: list[Path]  # those of the weights
    context: int  # the most tokens that it reads at once, or 0 if it does not say
    width: int  # how many logits it gives
    words: dict[int, str]  # its tokens, but for special and added ones; empty without a tokenizer

    def tokenizing(self) -> AbstractContextManager[Any]:
        """Give a transformers tokenizer, or what `choose_windows` needs of one."""

    def running(self, window: int) -> AbstractContextManager[Predict]: ...


def require_package(module: str, model: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"running {model!r} needs `pip install {package}`", name=module)


def require_same_vocabulary(model: Model, original: Model) -> None:
    """Only padding and special tokens may differ, since converters rename those or cut them off."""
    refusal = f"{model.name!r} cannot be compared with {original.name!r}: their vocabularies differ"
    for index, word in model.words.items():
        if (other := original.words.get(index, word)) != word:
            raise ValueError(
                f"{refusal}. Token {index} is {word!r} in one, and {other!r} in the other"
            )
    known = model.words and original.words
    needed = max(model.words | original.words) + 1 if known else max(model.width, original.width)
    if model.width != original.width and min(model.width, original.width) < needed:
        raise ValueError(f"{refusal}. They have {model.width} and {original.width} tokens")
