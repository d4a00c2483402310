"""Time other libraries on the cases that measure.c timed, by the method that it printed.

python -m bench.gpu.peers NAME... reads a JSON list of timings, and prints one line for each of its
own.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from bench.gpu.report import Timing

GROUPS = {"int4-g128": 128, "mxfp4": 32}
MIDDLE = 8  # the int4 code of zero
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E8M0_BIAS = 127
TILE = 256  # divides both sides of every shape that the peers take without padding
MOST_TORCH_ROWS = 128
WORST_ERROR = 1e-2  # far below what a misread layout gives


@dataclass(frozen=True, eq=False)
class Weights:
    """Random codes and scales, [experts, N, ...], in which a dense layer is one expert."""

    format: str
    codes: Any
    scales: Any
    is_dense: bool
    copies: int

    def exact(self, expert: int) -> Any:
        codes, scales = self.codes[expert].long(), self.scales[expert].double()
        if self.format == "mxfp4":
            values = torch.tensor([*E2M1, *(-value for value in E2M1)]).double()[codes]
            scales = (scales - E8M0_BIAS).exp2()
        else:
            values = codes.double() - MIDDLE
        return values * scales.repeat_interleave(GROUPS[self.format], dim=1)


@cache
def new_weights(format: str, experts: int, outputs: int, inputs: int, copies: int) -> Weights:
    # Codes are spread as a Gaussian's are, since a card's power and speed depend on the data.
    shape = max(experts, 1), outputs, inputs
    values = torch.randn(shape, dtype=torch.float16)
    groups = *shape[:2], inputs // GROUPS[format]
    if format == "mxfp4":
        codes = (3 * values.abs()).round().clamp(0, 7) + 8 * (values < 0)
        scales = torch.randint(E8M0_BIAS - 7, E8M0_BIAS - 5, groups, dtype=torch.uint8)
    else:
        codes = (3 * values + MIDDLE).round().clamp(0, 15)
        scales = (0.01 + 0.01 * torch.rand(groups)).bfloat16()
    return Weights(format, codes.to(torch.uint8), scales, not experts, copies)


@dataclass(frozen=True)
class Product:
    """One way in which a peer runs a case."""

    timing: Timing
    call: Callable[[int], Any]  # takes the index of the call in the graph
    weights: Weights
    x: Any  # of the first call, with a row for each row of the output
    experts: Any  # of each of those rows

    def error(self) -> float:
        """Of the outputs of the first and the last expert that the first call uses."""
        y, errors = self.call(0), []
        for expert in {int(self.experts.min()), int(self.experts.max())}:
            rows = self.experts == expert
            wanted = self.x[rows].double() @ self.weights.exact(expert).T
            errors.append((y[rows] - wanted).norm() / wanted.norm())
        return float(torch.stack(errors).max())


def activations(case: Timing) -> Any:
    return torch.randn(case.rows, case.inputs, dtype=torch.bfloat16)


# ---- PyTorch -----------------------------------------------------------------------------------


@cache
def torch_layers(weights: Weights) -> list[tuple[Any, Any]]:
    inner_k_tiles = 8
    codes, scales = weights.codes[0], weights.scales[0].T
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], inner_k_tiles)
    affine = torch.stack([scales, torch.zeros_like(scales)], dim=-1).contiguous()
    return [(packed.clone(), affine.clone()) for _ in range(weights.copies)]


def torch_products(case: Timing, weights: Weights) -> list[Product]:
    if not weights.is_dense or case.rows > MOST_TORCH_ROWS or case.is_isolated:
        return []
    layers, x = torch_layers(weights), activations(case)

    def call(index: int) -> Any:
        packed, affine = layers[index % case.copies]
        return torch._weight_int4pack_mm(x, packed, GROUPS[case.format], affine)

    return [Product(case, call, weights, x, torch.zeros(case.rows))]


# ---- Humming -----------------------------------------------------------------------------------


@cache
def humming_layers(weights: Weights) -> tuple[Any, list[dict[str, Any]]]:
    """Its description of the layer, and the tensors of each copy."""
    from humming.layer import HummingLayer

    experts, outputs, inputs = weights.codes.shape
    config = {"dtype": "uint4", "group_size": GROUPS[weights.format]}
    codes = (weights.codes[..., ::2] | weights.codes[..., 1::2] << 4).view(torch.int32)
    scales = weights.scales
    if weights.format == "mxfp4":
        config |= {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}
        scales = scales.view(torch.float8_e8m0fnu)
    layer = HummingLayer(
        outputs,
        inputs,
        config,
        num_experts=None if weights.is_dense else experts,
        torch_dtype=torch.bfloat16,
    )
    layer.load_from_tensors({"weight": codes.squeeze(0), "weight_scale": scales.squeeze(0)})
    layer.transform()
    tensors = layer.state_dict().items()
    copies = [{name: tensor.clone() for name, tensor in tensors} for _ in range(weights.copies)]
    return layer.humming_config, copies


def humming_product(case: Timing, weights: Weights, way: str) -> Product:
    """Runs it with the tuning that vLLM would take. Sorting rows by expert is not timed."""
    from humming.forward import humming_forward
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    config, layers = humming_layers(weights)
    # For one count of rows only, since it would otherwise compile the kernels of all counts.
    slots = case.rows * max(case.top_k, 1)
    tuning = get_heuristics_config(config, shape_m=slots, gemm_type=way)
    forward = partial(
        humming_forward,
        config,
        compute_config=json.dumps({"gemm_type": way}),
        tuning_config=json.dumps(tuning),
        top_k=case.top_k if way == "indexed" else 1,
    )
    x = checked = activations(case)
    experts = torch.zeros(case.rows)
    routings: list[dict[str, Any]] = [{}]
    if way != "dense":
        ids = torch.randn(case.calls, case.rows, case.experts).topk(case.top_k).indices.int()
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        made = (generate_moe_tensors(i, case.experts, way, tuning["block_shape"][0]) for i in ids)
        routings = [dict(zip(names, each[1:], strict=True)) for each in made]
        checked, experts = x.repeat_interleave(case.top_k, dim=0), ids[0].flatten()
    if way == "grouped_contiguous":
        experts, order = experts.sort()
        x = checked = checked[order]

    def call(index: int) -> Any:
        return forward(x, **layers[index % case.copies], **routings[index % len(routings)])

    return Product(replace(case, tuning=way), call, weights, checked, experts)


def humming_products(case: Timing, weights: Weights) -> list[Product]:
    ways = ["dense"] if weights.is_dense else ["indexed", "grouped_contiguous"]
    return [humming_product(case, weights, way) for way in ways]


# ---- Timing ------------------------------------------------------------------------------------


def seconds_per_call(product: Product) -> float:
    """As time_calls of timing.c."""
    method, foreign = product.timing, torch.zeros(1)
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would collect garbage and empty the allocator's cache for every case.
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        for index in range(method.calls):
            product.call(index)
            if method.is_isolated:
                foreign.neg_()
        graph.capture_end()
    torch.cuda.synchronize()
    time.sleep(method.rest)
    graph.replay()
    milliseconds = []
    for _ in range(method.rounds):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        milliseconds.append(float(start.elapsed_time(end)))
    return statistics.median(milliseconds) / 1e3 / method.calls


def is_for_peers(case: Timing) -> bool:
    return (
        (case.operation, case.format) in (("matmul", "int4-g128"), ("experts", "mxfp4"))
        and not case.tuning
        and case.outputs % TILE == case.inputs % TILE == 0
    )


def main(names: Sequence[str]) -> None:
    cases = [case for record in json.load(sys.stdin) if is_for_peers(case := Timing(**record))]
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    torch.set_default_device("cuda")
    torch.zeros(1).neg_()  # loads the kernel before any capture
    products = [
        product
        for name in names
        for case in cases
        for product in {"humming": humming_products, "torch": torch_products}[name](
            replace(case, engine=name),
            new_weights(case.format, case.experts, case.outputs, case.inputs, case.copies),
        )
    ]
    # A first call compiles its kernel, in a process of its own.
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.timing.is_isolated or each.call(0).shape, products))
    for product in products:
        timing, error = product.timing, product.error()
        if not error < WORST_ERROR:
            sys.exit(f"{timing.engine} is off by {error:.2g} on {timing.case}")
        timing = replace(timing, seconds=seconds_per_call(product), error=error)
        print(json.dumps(asdict(timing)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
