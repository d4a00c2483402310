"""A checkpoint, as transformers runs it: alone, or on nibblas' packed weights."""

import gc
import importlib.util
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers

from .. import _cuda
from .._checkpoint import open_checkpoint
from .._decoders import decoder_class
from .._host import host_memory
from ._model import Predict
from ._predictions import Floats
from ._widening import compute_in_f32

_WEIGHTS_SHARE = 0.6  # of the memory
_TOKENIZER_FILES = "tokenizer*", "vocab.*", "tekken.json"


class TransformersModel:
    def __init__(self, name: str, folder: Path, loader: str | None, device: str | None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ValueError("device is 'cuda', but PyTorch finds no GPU")
        if not (folder / "config.json").exists():
            raise ValueError(f"{name!r} has no config.json: give a model's folder or a GGUF file")
        self.name, self._folder, self._device = name, folder, device
        with self._explaining():
            self._config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._tokenizer: Any = None
            # With no files, transformers would give an empty tokenizer.
            if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                    folder, trust_remote_code=False
                )
        settings = self._config.get_text_config()
        self._class = decoder_class(self._config)
        if self._class is None or not hasattr(settings, "vocab_size"):
            raise ValueError(f"{name!r} is not a model that predicts the next token")
        self.context = getattr(settings, "max_position_embeddings", None) or 0
        self.width = settings.vocab_size
        self.words: dict[int, str] = {}
        if self._tokenizer is not None:
            added = self._tokenizer.added_tokens_decoder
            self.words = {i: w for w, i in self._tokenizer.get_vocab().items() if i not in added}
        with self._explaining():
            self.files = _weight_files(folder)
            usual = self._usual_loader()
        self.loader = loader or usual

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
            with self._explaining("run"):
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
        """transformers alone, unless that would take a GPU, a missing package or too much memory.

        It also finds a file that was cut short, before any model has run.
        """
        if self.files[0].suffix != ".safetensors":
            return "transformers"
        try:
            with open_checkpoint(self._folder) as checkpoint:
                convention, layers = checkpoint.convention, checkpoint.layers.values()
                expanded = sum(2 * math.prod(each.shape) for each in layers if not each.members)
        except ValueError:  # transformers may know the convention
            for file in self.files:
                safetensors.safe_open(file, "pt")
            return "transformers"
        is_stock = (
            convention == "compressed-tensors"
            and importlib.util.find_spec("compressed_tensors")
            and expanded < _WEIGHTS_SHARE * host_memory()
        )
        return "transformers" if convention == "float" or is_stock else "nibblas"

    def _packed(self, device: torch.device) -> Any:
        from .. import hf

        return hf.load(self._folder, device=device)

    def _stock(self, device: torch.device) -> Any:
        model, found = self._class.from_pretrained(
            self._folder, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):
            raise ValueError(
                f"transformers would leave {len(missing)} tensors random, such as {missing[0]!r}. "
                "If the checkpoint is quantized, try the loader nibblas"
            )
        # Some quantized layers are expanded as the first pass begins. That may be to another dtype
        # than the model's, which fails until all are widened. Any other failure will come again.
        if getattr(model, "is_quantized", False):
            with torch.no_grad(), suppress(RuntimeError):
                model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        compute_in_f32(model, device)
        return model

    @contextmanager
    def _explaining(self, action: str = "loaded") -> Iterator[None]:
        """transformers raises many kinds of error, and few of them name the model."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(f"{self.name!r} cannot be {action}: {error}") from error


def _weight_files(folder: Path) -> list[Path]:
    """Those that the loaders read, for a folder may hold another copy of the weights too."""
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return sorted(
                {folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()}
            )
        if files := sorted(folder.glob("*.safetensors")):
            return files
    raise ValueError("it has no safetensors")
