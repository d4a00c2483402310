"""A checkpoint, as transformers runs it: alone, or on nibblas' packed weights."""

import gc
import importlib.util
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import _cuda
from .._checkpoint import open_checkpoint
from ._model import Predict
from ._predictions import Floats

_NARROW = torch.bfloat16, torch.float16
_TOKENIZER_FILES = "tokenizer*", "vocab.*", "tekken.json"


class TransformersModel:
    def __init__(self, name: str, folder: Path, loader: str | None, device: str | None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ValueError("device is 'cuda', but PyTorch finds no GPU")
        if not (folder / "config.json").exists():
            raise ValueError(f"{name!r} has no config.json: give a model's folder or a GGUF file")
        self.name, self._folder, self._device = name, folder, device
        self.files = next(
            (
                files
                for pattern in ("model*.safetensors", "*.safetensors", "*.bin")
                if (files := sorted(folder.glob(pattern)))
            ),
            [],
        )
        with self._explaining():
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._tokenizer: Any = None
            # With no files, transformers would give an empty tokenizer.
            if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                )
        settings = self._config.get_text_config()
        is_masked = type(settings) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = is_masked and not getattr(settings, "is_decoder", False)
        if is_encoder or self._config.is_encoder_decoder or not hasattr(settings, "vocab_size"):
            raise ValueError(f"{name!r} is not a model that predicts the next token")
        self.context = getattr(settings, "max_position_embeddings", None) or 0
        self.width = settings.vocab_size
        self.words: dict[int, str] = {}
        if self._tokenizer is not None:
            added = self._tokenizer.added_tokens_decoder
            self.words = {i: w for w, i in self._tokenizer.get_vocab().items() if i not in added}
        self.loader = loader or self._usual_loader()

    @contextmanager
    def tokenizing(self) -> Iterator[Any]:
        if self._tokenizer is None:
            raise ValueError(f"{self.name!r} has no tokenizer, so it cannot read the text")
        yield self._tokenizer

    @contextmanager
    def running(self, window: int) -> Iterator[Predict]:
        is_packed = self.loader == "nibblas"
        has_gpu = torch.cuda.is_available() and (not is_packed or _cuda.LIBRARY.exists())
        device = torch.device(self._device or ("cuda" if has_gpu else "cpu"))
        model: Any = None

        @torch.no_grad()
        def predict(ids: list[int]) -> Floats:
            logits = model(torch.tensor([ids], device=device), use_cache=False).logits
            return logits[0].float().cpu().numpy()  # type: ignore[no-any-return]

        try:
            with self._explaining():
                model = self._packed(device) if is_packed else self._stock(device)
            yield predict
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                f"{self.name!r} does not fit on the GPU: use the device cpu"
            ) from error
        finally:
            model = None
            gc.collect()
            torch.cuda.empty_cache()

    def _usual_loader(self) -> str:
        """transformers alone, unless that would take a GPU or a package that is missing."""
        if not any(file.suffix == ".safetensors" for file in self.files):
            return "transformers"
        try:
            with open_checkpoint(self._folder) as checkpoint:
                convention = checkpoint.convention
        except ValueError:  # transformers may know the convention, and otherwise says what is wrong
            return "transformers"
        is_stock = convention == "compressed-tensors" and importlib.util.find_spec(
            "compressed_tensors"
        )
        return "transformers" if convention == "float" or is_stock else "nibblas"

    def _packed(self, device: torch.device) -> Any:
        from .. import hf

        return hf.load(self._folder, device=device)

    def _stock(self, device: torch.device) -> Any:
        is_causal = type(self._config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = (
            transformers.AutoModelForCausalLM
            if is_causal
            else transformers.AutoModelForImageTextToText
        )
        model, found = kind.from_pretrained(
            self._folder, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):
            raise ValueError(
                f"transformers would leave {len(missing)} tensors random, such as {missing[0]!r}. "
                "If the checkpoint is quantized, try the loader nibblas"
            )
        with torch.no_grad():  # some quantized layers are expanded by the first pass
            model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        _compute_in_f32(model, device)
        return model

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """transformers raises many kinds of error, and few of them name the model."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(f"{self.name!r} cannot be loaded: {error}") from error


def _compute_in_f32(model: torch.nn.Module, device: torch.device) -> None:
    """16-bit arithmetic would add a divergence of its own, and f32 weights would double the memory.

    So each block is widened while it runs. It waits on the CPU if the GPU is short of room.
    """
    size = sum(tensor.nbytes for tensor in _tensors(model))
    has_room = device.type != "cuda" or 1.5 * size < torch.cuda.mem_get_info(device)[0]
    home = device if has_room else torch.device("cpu")
    stored: dict[torch.Tensor, torch.Tensor] = {}

    def widen(tensor: torch.Tensor) -> None:
        tensor.data = tensor.data.to(device).to(
            torch.float32 if tensor.dtype in _NARROW else tensor.dtype
        )

    def enter(block: torch.nn.Module, *_: Any) -> None:
        for tensor in block.parameters():
            widen(tensor)

    def leave(block: torch.nn.Module, *_: Any) -> None:
        for tensor in block.parameters():
            tensor.data = stored.get(tensor, tensor.data)

    for block in _blocks(model):
        stored |= {tensor: tensor.data.to(home) for tensor in block.parameters()}
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(leave)
    for tensor in _tensors(model):
        if tensor not in stored:
            widen(tensor)


def _tensors(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield child
        else:
            yield from _blocks(child)
