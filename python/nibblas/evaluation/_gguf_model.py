"""A GGUF file, as llama-cpp-python's llama.cpp runs it."""

import ctypes
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._checkpoint import open_checkpoint
from .._settings import threads
from ._model import Predict, require_package
from ._predictions import Floats

_ORDINARY_TOKENS = 1, 6  # normal ones, and bytes
_LOG_ERROR = 4


class GgufModel:
    loader = "llama.cpp"

    def __init__(self, name: str, path: Path, device: str | None) -> None:
        with open_checkpoint(path) as checkpoint:
            if not checkpoint.is_gguf:
                raise ValueError(
                    f"{name!r} is not GGUF: give the folder that holds its config.json"
                )
            self._metadata = metadata = checkpoint.metadata
        require_package("llama_cpp", name, "llama-cpp-python")
        self._llama: Any = importlib.import_module("llama_cpp")
        self._device = device
        self._errors: list[bytes] = []
        self._is_interrupted = False
        self.name, self.files = name, _parts(path)
        architecture = metadata.get("general.architecture")
        self.context = metadata.get(f"{architecture}.context_length", 0)
        tokens = metadata.get("tokenizer.ggml.tokens", [])
        kinds = metadata.get("tokenizer.ggml.token_type", [1] * len(tokens))
        pairs = enumerate(zip(tokens, kinds, strict=False))
        self.words = {i: word for i, (word, kind) in pairs if kind in _ORDINARY_TOKENS}
        self.width = len(tokens) or metadata.get(f"{architecture}.vocab_size", 0)
        with self._loaded(vocab_only=True):
            pass  # an architecture that this llama.cpp lacks is refused before any model has run

    @contextmanager
    def tokenizing(self) -> Iterator[Any]:
        if not self.words:
            raise ValueError(f"{self.name!r} has no tokenizer, so it cannot read the text")
        with self._loaded(vocab_only=True) as model:
            yield _Tokenizer(self._llama, self._llama.llama_model_get_vocab(model), self._metadata)

    @contextmanager
    def running(self, window: int) -> Iterator[Predict]:
        llama = self._llama
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = window
        settings.n_threads = settings.n_threads_batch = threads()
        settings.op_offload = self._device != "cpu"
        # A window may take minutes, and Python sees a signal only while it runs.
        settings.abort_callback = llama.ggml_abort_callback(lambda _: self._is_interrupted)
        with ExitStack() as stack:
            model = stack.enter_context(self._loaded())
            context = self._require(llama.llama_init_from_model(model, settings))
            stack.callback(llama.llama_free, context)
            memory = llama.llama_get_memory(context)
            if not memory or llama.llama_model_has_encoder(model):
                raise ValueError(f"{self.name!r} is not a model that predicts the next token")
            batch = llama.llama_batch_init(window, 0, 1)
            stack.callback(llama.llama_batch_free, batch)

            def predict(ids: list[int]) -> Floats:
                self._obey_interrupt()
                batch.n_tokens = len(ids)
                for i, token in enumerate(ids):
                    batch.token[i], batch.pos[i], batch.logits[i] = token, i, True
                    batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
                llama.llama_memory_clear(memory, False)
                self._require(llama.llama_decode(context, batch) == 0)
                logits = self._require(llama.llama_get_logits(context))
                return np.ctypeslib.as_array(logits, (len(ids), self.width))

            yield predict

    @contextmanager
    def _loaded(self, vocab_only: bool = False) -> Iterator[Any]:
        """Meanwhile llama.cpp's log is silent, and its errors are kept."""
        llama = self._llama
        self._errors.clear()
        log = llama.llama_log_callback(
            lambda level, text, _: self._errors.append(text) if level == _LOG_ERROR else None
        )
        with ExitStack() as stack:
            stack.callback(self._obey_interrupt)
            stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = partial(self._note_interrupt, sys.unraisablehook)
            llama.llama_log_set(log, None)
            stack.callback(llama.llama_log_set, llama._logger.llama_log_callback, None)
            llama.llama_backend_init()
            if self._device == "cuda" and not llama.llama_supports_gpu_offload():
                raise ValueError("device is 'cuda', but llama-cpp-python finds no GPU")
            settings = llama.llama_model_default_params()
            settings.vocab_only = vocab_only
            settings.n_gpu_layers = 0 if self._device == "cpu" else -1
            path = os.fsencode(self.files[0])
            model = self._require(llama.llama_model_load_from_file(path, settings))
            stack.callback(llama.llama_model_free, model)
            yield model

    def _note_interrupt(self, report: Callable[[Any], object], unraisable: Any) -> None:
        """While llama.cpp works, Ctrl-C is raised inside a callback, and ctypes drops it."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._is_interrupted = True
        else:
            report(unraisable)

    def _obey_interrupt(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _require(self, result: Any) -> Any:
        if not result:
            cause = b"".join(self._errors[:1]).decode(errors="replace").strip()
            raise ValueError(f"llama.cpp cannot run {self.name!r}: {cause}")
        return result


class _Tokenizer:
    """llama.cpp's, under the names that transformers' has."""

    def __init__(self, llama: Any, vocab: Any, metadata: dict[str, Any]) -> None:
        self._llama, self._vocab = llama, vocab
        self.chat_template = metadata.get("tokenizer.chat_template")
        self.bos_token_id, eos_token_id = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        words = dict(enumerate(metadata["tokenizer.ggml.tokens"]))
        self.bos_token, self._eos_token = words.get(self.bos_token_id), words.get(eos_token_id)

    def encode(self, text: str, add_special_tokens: bool, verbose: bool) -> list[int]:
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # a space may become the bytes of U+2581
        count = self._llama.llama_tokenize(
            self._vocab, data, len(data), ids, len(ids), add_special_tokens, True
        )
        return list(ids[:count])

    def apply_chat_template(self, messages: list[dict[str, str]], tokenize: bool) -> Any:
        formatter = self._llama.llama_chat_format.Jinja2ChatFormatter(
            self.chat_template,
            self._eos_token or "",
            self.bos_token or "",
            add_generation_prompt=False,
        )
        return formatter(messages=messages).prompt


def _parts(path: Path) -> list[Path]:
    """Return every part of a split model, given any of them."""
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    numbers = range(1, int(split[2]) + 1)
    return [path.with_name(f"{split[1]}-{n:05}-of-{split[2]}.gguf") for n in numbers]
