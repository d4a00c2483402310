"""A packed weight in a state_dict: its plain arrays, and one more that describes them.

    weight.format    JSON as uint8: the format's name, and each part's shape and origin
    weight.codes     and so on, as `Quantized` names them; weight.0.codes if there are several parts

Callers often take a whole model's state_dict to keep a few entries, as PEFT does. So nothing is
read back until one of a weight's tensors is used.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .._formats import describe
from .._planes import View, extents
from .._quantized import Quantized, keywords
from .._tensors import TORCH_DTYPES
from .._weight import Weight, describe_pieces
from ._contents import Contents

# What a tensor can answer without its values.
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_meta")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size),
}


class Deferred(Tensor):
    """Stands for the plain tensor that a function gives, and is saved or copied as that."""

    _get: Callable[[], Tensor]

    def __new__(
        cls, get: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: str
    ) -> Self:
        self = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        self._get = get
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = map_aggregate((args, kwargs or {}), _plain)
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._get().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._get().clone()


def _plain(value: Any) -> Any:
    return value._get() if isinstance(value, Deferred) else value


def _prefixes(key: str, parts: int) -> list[str]:
    return [f"{key}."] if parts == 1 else [f"{key}.{index}." for index in range(parts)]


def _views(contents: Contents) -> list[View]:
    if isinstance(contents.packed, Weight):
        return [view for view, _ in describe_pieces(contents.packed, contents.rows)]
    return [contents.packed._view.holding()]


def entries(key: str, contents: Contents) -> dict[str, Tensor]:
    views, axes, parts = _views(contents), len(contents.shape), functools.cache(contents.unpack)
    places = [{"shape": view.shape[-axes:], "origin": view.origin} for view in views]
    text = json.dumps({"format": contents.packed.format, "parts": places}).encode()
    state = {f"{key}.format": torch.tensor(list(text), dtype=torch.uint8, device="cpu")}

    def array(index: int, name: str) -> Any:
        return getattr(parts()[index], name)

    for index, (prefix, view) in enumerate(zip(_prefixes(key, len(views)), views, strict=True)):
        names = {plane: name for name, (plane, _) in keywords(describe(view.format)).items()}
        for plane, (shape, dtype) in extents(view).items():
            get = functools.partial(array, index, names[plane])
            state[prefix + names[plane]] = Deferred(
                get, shape[3 - axes :], TORCH_DTYPES[dtype], contents.packed.device
            )
        if view.g_idx is not None:
            state[prefix + "g_idx"] = torch.from_numpy(np.array(view.g_idx))
    return state


def take_parts(key: str, state: dict[str, Any]) -> list[Quantized]:
    """Remove a weight's entries from a state_dict, or raise ValueError."""
    try:
        described = json.loads(bytes(state.pop(f"{key}.format").tolist()))
        format, places = (
            described["format"],
            [(p["shape"], p["origin"]) for p in described["parts"]],
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"its format is not one that nibblas wrote ({error!r})") from None
    parts = []
    for prefix, (shape, origin) in zip(_prefixes(key, len(places)), places, strict=True):
        names = list(keywords(describe(format)))
        if missing := [prefix + name for name in names if prefix + name not in state]:
            raise ValueError(f"{format} needs {' and '.join(missing)} too")
        given = [name for name in (*names, "g_idx") if prefix + name in state]
        arrays = {name: _plain(state.pop(prefix + name)) for name in given}
        parts.append(Quantized(format, shape, origin=origin, **arrays))
    return parts
