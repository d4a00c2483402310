"""The windows of tokens that a model is calibrated on: from a text, or written by the model."""

import datetime
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._texts import read_documents
from ._generation import FREE, generate
from ._model import FloatModel
from ._windows import draw_windows

CHAT_SHARE = 0.25  # of the windows that a model with a chat template writes

_MARK = "\N{SECTION SIGN}turn\N{SECTION SIGN}"
_DAY = datetime.date(2025, 1, 1)  # some templates tell the date, and a seed's text must not change


def samples(
    source: FloatModel,
    text: Path | None,
    tokens: int,
    length: int,
    seed: int,
    device: torch.device,
    progress: Callable[[int, int], object] | None = None,
) -> Tensor:
    """Return windows of tokens, [count, length], on the CPU and without padding.

    Args:
        source: The model.
        text: Plain text or JSON lines. Without it, the model writes its own.
        tokens: How many are wanted in all. A short text gives fewer windows, or one shorter one.
        length: Of a window, unless the model's context is shorter.
        seed: The same seed gives the same windows on the same machine.
        device: Where the model writes, if it fits there.
        progress: Called with the tokens written so far, and their total.
    """
    if tokens < 1 or length < 2:
        raise ValueError(f"cannot calibrate on {tokens} tokens in windows of {length}")
    config = source.model.config.get_text_config(decoder=True)
    context = getattr(config, "max_position_embeddings", None) or 0
    length = min(length, context) if context > 1 else length
    count, random = -(-tokens // length), torch.Generator().manual_seed(seed)
    tokenizer = source.tokenizer
    known = min(len(tokenizer), len(source.model.get_input_embeddings().weight))
    if text is None:
        windows = _prompts(tokenizer, known, count, length, random)
    else:
        opening = _opening(tokenizer)
        windows = draw_windows(read_documents(text), tokenizer, opening, count, length, random)
    if (last := int(windows.max())) >= known:
        raise ValueError(
            f"the tokenizer gives {tokenizer.convert_ids_to_tokens(last)!r} the id {last}, but "
            f"the model knows only {known} tokens: use the model's own tokenizer"
        )
    return windows if text else generate(source, windows, known, random, device, progress)


def _render(tokenizer: Any, *turns: tuple[str, str]) -> str:
    """A chat as the model's template writes it; empty if there is none, or if it refuses."""
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=_DAY.strftime)
        )
    except Exception:  # a template is a program, and may raise anything
        return ""


def _opening(tokenizer: Any) -> list[int]:
    """The tokens that the model's inputs begin with, before any text."""
    whole, bare = (tokenizer.encode("a", add_special_tokens=each) for each in (True, False))
    if start := whole.index(bare[0]) if bare and bare[0] in whole else 0:
        return list(whole[:start])
    # Some tokenizers leave BOS to the template. Others give that name to what opens each turn.
    chat = _render(tokenizer, ("user", "a"), ("assistant", "b"), ("user", "c"))
    bos = tokenizer.bos_token
    return [tokenizer.bos_token_id] if bos and chat.startswith(bos) and chat.count(bos) == 1 else []


def _chat_opening(tokenizer: Any, most: int) -> list[int]:
    """The tokens of a chat up to the user's first word; none if they would be more than `most`."""
    for system in (), [("system", "")]:  # the second, in place of a long default
        before, found, _ = _render(tokenizer, *system, ("user", _MARK)).partition(_MARK)
        # A space belongs to the token that follows it.
        ids: list[int] = tokenizer.encode(before.rstrip(" "), add_special_tokens=False)
        if found and len(ids) <= most:
            return ids
    return []


def _prompts(
    tokenizer: Any, known: int, count: int, length: int, random: torch.Generator
) -> Tensor:
    """Windows that hold their beginnings, and FREE where the model is to write."""
    windows = torch.full((count, length), FREE)
    added, words = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}, []
    for token in torch.randperm(known, generator=random).tolist():
        word = "" if token in added else tokenizer.decode([token])
        if word.strip() and word.isprintable() and "\N{REPLACEMENT CHARACTER}" not in word:
            words.append(token)
            if len(words) == count:
                break
    opening, chat = _opening(tokenizer), _chat_opening(tokenizer, length // 2)
    for row, window in enumerate(windows):
        # Chats are spread out, so that any run of windows has its share.
        is_chat = chat and int((row + 1) * CHAT_SHARE) > int(row * CHAT_SHARE)
        prompt = chat if is_chat else [*opening, words[row % len(words)]][:length]
        window[: len(prompt)] = torch.tensor(prompt)
    return windows
