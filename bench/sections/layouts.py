"""Other libraries' layouts: converting to and from them, and quantizing straight into them."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np

import nibblas
from bench import targets
from bench.engines import ours
from bench.plan import SQUARE, Plan
from bench.sections.loading import LARGE, beside_memcpy
from bench.targets import Result
from bench.timing import Call, Contender, race, rotation
from bench.workloads import Array, gaussian_weights
from nibblas import _core, layouts

LAYER_FORMATS = "int4-g128", "uint4-g32", "int8-channel", "fp8-block", "mxfp4", "nvfp4"
FUSED = (
    ("mxfp4", None, "aiter-scales"),
    ("mxfp4", "aiter-weight", "aiter-scales"),
    ("mxfp4", "a16w4-weight-gate-up", "a16w4-scales-gate-up"),
    ("nvfp4", None, "nvidia-scales"),
)


def _require_same(name: str, got: Array, expected: Array) -> None:
    if not np.array_equal(got, expected):
        raise SystemExit(f"{name} gave the wrong bytes")


def _last_call(name: str, public_call: Call) -> Call:
    """As `ours.prepared`, for a public call that first asks the extension for shapes."""
    with mock.patch.object(_core, name, wraps=getattr(_core, name)) as spy:
        public_call()
    return partial(getattr(_core, name), *spy.call_args.args)


def _plain_array(layout: str) -> Array:
    """The codes of a large weight, or the scales of 32 experts with groups of 32."""
    outputs, inputs = LARGE
    experts, rows, groups = 32, 5760, 90
    shape, dtype = {
        "aiter-weight": ((outputs, inputs // 2), "u1"),
        "a16w4-weight-gate-up": ((outputs, inputs // 2), "u1"),
        "marlin-4bit": ((inputs // 8, outputs), "u4"),
        "marlin-8bit": ((inputs // 4, outputs), "u4"),
        "marlin-group-scales": ((experts, groups, rows), "u2"),
        "marlin-zeros-4bit": ((experts, groups, rows), "u1"),
    }.get(layout, ((experts, rows, groups), "u1"))
    top = 15 if "zeros" in layout else np.iinfo(dtype).max
    return np.random.default_rng(0).integers(top, size=shape, dtype=np.dtype(dtype))


def _arrays(plan: Plan) -> Iterator[Result]:
    for layout in (
        *("aiter-weight", "a16w4-weight-gate-up", "marlin-4bit", "marlin-8bit", "aiter-scales"),
        *("nvidia-scales", "marlin-group-scales", "marlin-byte-scales", "marlin-zeros-4bit"),
    ):
        plain = _plain_array(layout)
        arranged = layouts.arrange(plain, layout)
        restored = layouts.restore(arranged, layout, plain.shape[-2:])
        _require_same(layout, restored, plain)
        size = max(plain.nbytes, arranged.nbytes)
        copy = np.ones(size, np.uint8)
        for work, call in (
            ("arrange", partial(layouts.arrange, plain, layout, out=arranged)),
            ("restore", partial(layouts.restore, arranged, layout, plain.shape[-2:], out=restored)),
        ):
            yield beside_memcpy(plan, {"layout": layout, "work": work}, call, None, size, copy)


def _weights(plan: Plan) -> Iterator[tuple[str, nibblas.Quantized]]:
    floats = gaussian_weights(*LARGE)
    for format in plan.formats or LAYER_FORMATS:
        if "offset" in format or format in ("bf16", "f16"):
            continue
        q = nibblas.quantize(floats, format)
        yield format, q
        if format == "int4-g128":
            g_idx = np.random.default_rng(0).permutation(LARGE[1]) // 128
            yield (
                f"{format}, act-order",
                nibblas.Quantized(format, q.shape, codes=q.codes, scales=q.scales, g_idx=g_idx),
            )


def convert(plan: Plan) -> Iterator[Result]:
    """Layouts of single arrays and whole Marlin layers, beside a memcpy of the larger side."""
    yield from _arrays(plan)
    for name, q in _weights(plan):
        marlin = layouts.to_marlin(q)
        _require_same(name, layouts.from_marlin(marlin).weight.codes, q.codes)
        copy = np.ones(q.nbytes, np.uint8)
        for work, call in (
            ("prepare", _last_call("marlin_prepare", partial(layouts.to_marlin, q))),
            ("import", _last_call("marlin_import", partial(layouts.from_marlin, marlin))),
        ):
            case: dict[str, object] = {"layout": f"Marlin, {name}", "work": work}
            yield beside_memcpy(plan, case, call, None, q.nbytes, copy)


def fused(plan: Plan) -> Iterator[Result]:
    """Quantizing bf16 straight into a layout, beside quantizing plainly."""
    floats = gaussian_weights(*SQUARE)
    for format, codes, scales in FUSED:
        plain = partial(nibblas.quantize, floats, format)
        direct = partial(layouts.quantize_arranged, floats, format, codes=codes, scales=scales)
        q, made = plain(), direct()
        _require_same(scales, made.scales, layouts.arrange(q.scales, scales))
        _require_same(format, made.codes, layouts.arrange(q.codes, codes) if codes else q.codes)
        calls = ours.prepared("quantize_arranged", direct), ours.prepared("quantize", plain)
        for call in calls:
            call()
        contenders = [
            Contender("nibblas", rotation(calls[:1])),
            Contender("plain", rotation(calls[1:])),
        ]
        timing, plainly = race(contenders, plan.rounds)
        case: dict[str, object] = {"format": format, "codes": codes or "plain", "scales": scales}
        yield Result(case, timing, [plainly], [targets.FUSED_LAYOUT], floats.size, "G/s")
