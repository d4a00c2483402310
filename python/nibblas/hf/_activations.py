"""Finds which of nibblas' activations a module computes, by running the module on a probe.

A configuration cannot be trusted with this: gpt-oss says "silu", and several models clamp or scale
in their own code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Gate = Callable[[torch.Tensor], torch.Tensor]


def _probe() -> tuple[torch.Tensor, torch.Tensor]:
    """Gates and ups in every pairing of sign and size, wide enough to meet any clamp."""
    sizes = torch.logspace(-2, 6, 25, dtype=torch.float64)
    values = torch.cat([sizes, -sizes])
    gate, up = torch.meshgrid(values, 1.1 * values, indexing="ij")
    return gate, up


def _agrees(function: Gate, given: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        result = function(given.clone())
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError):
        return False  # it needs something besides its input, so it is no plain activation
    return (
        isinstance(result, torch.Tensor)
        and (result.shape, result.device) == (expected.shape, expected.device)
        and torch.allclose(result.double(), expected, rtol=1e-5, atol=1e-7)
    )


def gated(function: Gate, module: torch.nn.Module) -> dict[str, Any] | None:
    """Return the options of `nibblas.moe` that match `function` of [..., 2I], if any do."""
    gate, up = _probe()
    candidates: list[tuple[dict[str, Any], torch.Tensor]] = [
        ({"activation": "silu"}, functional.silu(gate) * up),
        ({"activation": "gelu"}, functional.gelu(gate) * up),
        ({"activation": "gelu_tanh"}, functional.gelu(gate, approximate="tanh") * up),
    ]
    alpha, limit = (
        getattr(module, name, getattr(module, f"swiglu_{name}", None))
        for name in ("alpha", "limit")
    )
    if isinstance(limit, int | float):
        alpha, clamped = alpha if isinstance(alpha, int | float) else 1, gate.clamp(max=limit)
        candidates += [
            (
                {"activation": "clamped_swiglu", "alpha": alpha, "limit": limit, "beta": beta},
                clamped * torch.sigmoid(alpha * clamped) * (up.clamp(-limit, limit) + beta),
            )
            for beta in (0, 1)
        ]
    orders = {False: torch.cat([gate, up], -1), True: torch.stack([gate, up], -1).flatten(-2)}
    for interleaved, given in orders.items():
        for options, expected in candidates:
            if _agrees(function, given, expected):
                return options | {"interleaved": interleaved}
    return None


def ungated(function: Gate) -> dict[str, Any] | None:
    """Return the options of `nibblas.moe` that match `function` of [..., I], if any do."""
    _, up = _probe()
    return {"activation": "relu2"} if _agrees(function, up, up.relu().square()) else None
