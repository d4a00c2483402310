"""The work around a product: quantizing, packing, dequantizing and repeating heads."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np

import nibblas
from bench import native, targets
from bench.engines import ggml, ours
from bench.plan import SQUARE, Plan
from bench.targets import Goal, Result
from bench.timing import Call, Contender, Timing, race, rotation
from bench.workloads import Array, Layer, checked_error, checked_outputs, gaussian, gaussian_weights

# A 4-bit weight of this shape passes 32 MiB, above which malloc always returns fresh pages.
LARGE = 8448, 8192
WEIGHT_TOLERANCE = 0.35  # a 2-bit weight is about three tenths away from its floats


def _weight_error(name: str, decoded: Array, floats: Array) -> float:
    expected = floats[checked_outputs(len(floats))].astype(np.float64)
    return checked_error(name, decoded.ravel(), expected.ravel(), WEIGHT_TOLERANCE)


def _quantizer(floats: Array, format: str, rounding: str) -> Contender:
    call = partial(nibblas.quantize, floats, format, rounding=rounding)
    error = _weight_error("nibblas", Layer(floats, call()).decoded, floats)
    into_same_arrays = ours.prepared("quantize", call)
    into_same_arrays()
    return Contender("nibblas", rotation([into_same_arrays]), error)


def _require_no_more_error(format: str, mine: Contender, peer: Contender) -> None:
    if (mine.error or 0) > (peer.error or 0):
        raise SystemExit(f"{format} has an error of {mine.error}, above ggml's {peer.error}")


def quantize(plan: Plan) -> Iterator[Result]:
    """From bf16, plainly and with a search for scales, beside ggml's plain quantizer from f32."""
    threads, floats = nibblas.threads(), gaussian_weights(*SQUARE)
    limit = Timing("limit", [floats.size / targets.QUANTIZE_RATE / threads])
    for format in plan.formats_or():
        roundings = ["default"] if format in ("bf16", "f16", "f32") else ["default", "search"]
        contenders = [_quantizer(floats, format, rounding) for rounding in roundings]
        if format in ggml.TYPES and "ggml" in plan.peers:
            blocks = ggml.Blocks(format, floats, threads)
            decoded = blocks.decode(blocks.data[checked_outputs(len(floats))])
            contenders.append(
                Contender(
                    "ggml", rotation([blocks.quantize]), _weight_error("ggml", decoded, floats)
                )
            )
            if format in ggml.GGUF_FORMATS:
                _require_no_more_error(format, contenders[0], contenders[-1])
        timings = race(contenders, plan.rounds)
        for rounding, timing in zip(roundings, timings, strict=False):
            others = timings[len(roundings) :]
            if rounding == "search":
                goals = [targets.SEARCH] if format in ggml.TYPES else []
            elif format in ggml.GGUF_FORMATS:
                goals = [targets.QUANTIZE_GGUF]
            else:
                others.append(limit)
                goals = [Goal(1, limit.name)] + [targets.QUANTIZE_MXFP4] * (format == "mxfp4")
            yield Result(
                {"format": format, "rounding": rounding}, timing, others, goals, floats.size, "G/s"
            )


def beside_memcpy(
    plan: Plan,
    case: dict[str, object],
    call: Call,
    error: float | None,
    size: int,
    into: Array | None,
) -> Result:
    """Race `call` with a copy into the same array, or into fresh pages if it takes those."""
    source = np.ones(size, np.uint8)

    def copy() -> None:
        native.memcpy(np.empty_like(source) if into is None else into, source)

    contenders = [
        Contender("nibblas", rotation([call]), error),
        Contender("memcpy", rotation([copy])),
    ]
    timing, memcpy = race(contenders, plan.rounds)
    return Result(case, timing, [memcpy], [targets.MOVE], size, "GB/s")


def pack(plan: Plan) -> Iterator[Result]:
    """Packing and dequantizing, beside a memcpy of the larger side."""
    for format in plan.formats_or():
        layer = Layer.random(format, LARGE)
        weight, packed = layer.quantized, partial(nibblas.pack, layer.quantized)
        product = ours.load(layer, cold=False)["accurate"].contender(
            gaussian(1, LARGE[1]), ours.TOLERANCES["accurate"]
        )
        size = max(weight.nbytes, packed().nbytes)
        yield beside_memcpy(
            plan, {"format": format, "work": "pack"}, packed, product.error, size, None
        )

        for dtype in np.dtype(np.float32), layer.floats.dtype:
            out = weight.dequantize(out_dtype=dtype)
            error = _weight_error("nibblas", out[checked_outputs(len(out))], layer.floats)
            case: dict[str, object] = {"format": format, "work": f"dequantize to {dtype}"}
            yield beside_memcpy(
                plan, case, partial(weight.dequantize, out=out), error, out.nbytes, out
            )


def heads(plan: Plan) -> Iterator[Result]:
    """Repeating 8 bf16 heads to 32, beside a memcpy of the result."""
    orders: tuple[Literal["tiled", "interleaved"], ...] = "tiled", "interleaved"
    for tokens, width in (512, 128), (8192, 128), (8192, 64):
        x = gaussian_weights(tokens, 8, width)
        for order in orders:
            expected = np.tile(x, (1, 4, 1)) if order == "tiled" else x.repeat(4, axis=1)
            out = np.empty_like(expected)
            call = partial(nibblas.repeat_heads, x, 32, order, out=out)
            error = checked_error("nibblas", call(), expected.astype(np.float64), tolerance=0)
            case: dict[str, object] = {"order": order, "tokens": tokens, "width": width}
            yield beside_memcpy(plan, case, call, error, out.nbytes, out)
