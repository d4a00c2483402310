"""Gives a model's own module another `forward`, while it keeps its name, parts and methods.

A class does that, because a method set on the module would keep it alive after the model is gone.
"""

from functools import cache
from typing import Any

import torch


def _new(mixin: type, original: type) -> Any:
    return object.__new__(_mixed(mixin, original))


def _reduce(module: Any, protocol: object) -> tuple[object, ...]:
    return _new, type(module).__bases__, module.__getstate__()


@cache
def _mixed(mixin: type, original: type) -> type[torch.nn.Module]:
    members = {"__module__": original.__module__, "__reduce_ex__": _reduce, "_own_class": original}
    return type(original.__name__, (mixin, original), members)


def unmix(module: Any) -> None:
    module.__class__ = getattr(module, "_own_class", type(module))


def mix(module: Any, mixin: type) -> None:
    unmix(module)
    module.__class__ = _mixed(mixin, module.__class__)
