"""Time one int4-g128 kernel as measure.c would: python -m bench.gpu.peers NAME N K ROWS..."""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from bench.gpu.report import Timing

GROUP, MIDDLE, COLD_BYTES, ROUNDS = 128, 8, 500 << 20, 7
WORST_ERROR = 3e-2  # far below what a misread layout gives

Layer = Callable[[Any], Any]


def torch_layer(codes: Any, scales: Any) -> Layer:
    inner_k_tiles = 8
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_k_tiles)
    affine = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, affine)


def gemlite_layer(codes: Any, scales: Any) -> Layer:
    from gemlite import DType, GemLiteLinear

    outputs, inputs = codes.shape
    layer = GemLiteLinear(4, GROUP, inputs, outputs, DType.BF16, DType.BF16)
    layer.pack(codes, scales.clone(), torch.full_like(scales, MIDDLE))
    return lambda x: layer(x)


def seconds_per_call(layers: list[Layer], x: Any) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x)
    graph.replay()
    milliseconds = []
    for _ in range(ROUNDS):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(float(start.elapsed_time(end)))
    return statistics.median(milliseconds) / 1e3 / len(layers)


def main(name: str, outputs: int, inputs: int, *row_counts: int) -> None:
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device="cuda")
    scales = (0.01 + 0.01 * torch.rand(outputs, inputs // GROUP, device="cuda")).bfloat16()
    weights = (codes.double() - MIDDLE) * scales.double().repeat_interleave(GROUP, dim=1)
    make = {"torch": torch_layer, "gemlite": gemlite_layer}[name]
    layers = [make(codes, scales) for _ in range(2 * COLD_BYTES // codes.numel() + 1)]
    for rows in row_counts:
        x = torch.randn(rows, inputs, device="cuda").bfloat16()
        wanted = x.double() @ weights.T
        error = max(float((layer(x) - wanted).norm() / wanted.norm()) for layer in layers)
        if not error < WORST_ERROR:
            sys.exit(f"{name} is off by {error:.2g} at {rows} rows")
        seconds = seconds_per_call(layers, x)
        timing = Timing("matmul", name, "int4-g128", rows, outputs, inputs, seconds, error)
        print(json.dumps(asdict(timing)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
