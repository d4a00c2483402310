"""Time what a module's call costs the host, which is what bounds eager generation.

The layers are so small that the card keeps up. `python -m bench.gpu.host cpu` rehearses it.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.timing import Contender, race
from nibblas import nn

SIZE, CALLS, ROUNDS = 256, 200, 21  # more calls could fill the card's queue
FORMAT = "int4-g128"

Call = Callable[[Tensor], object]


def _seconds(call: Call, x: Tensor) -> float:
    x.cpu()  # waits for the card
    start = time.perf_counter()
    for _ in range(CALLS):
        call(x)
    return (time.perf_counter() - start) / CALLS


def _cases(device: str, bias: bool) -> dict[str, tuple[Call, Call]]:
    new = partial(torch.nn.Linear, SIZE, SIZE, bias, device, torch.bfloat16)
    dense = [new() for _ in range(3)]
    q, k, v, gate, up, down, alone = (nn.Linear.from_linear(new(), FORMAT) for _ in range(7))
    nn.Projections(gate, up)
    mlp = partial(nn.functional.mlp, gate_bias=gate.bias, up_bias=up.bias, down_bias=down.bias)
    return {
        "a layer": (alone, dense[0]),
        "q, k and v": (nn.Projections(q, k, v), lambda x: [layer(x) for layer in dense]),
        "a gated MLP": (
            lambda x: mlp(x, gate.weight, up.weight, down.weight),
            lambda x: dense[2](torch.nn.functional.silu(dense[0](x)) * dense[1](x)),
        ),
    }


@torch.no_grad()
def main(device: str = "cuda") -> None:
    x = torch.randn(1, 1, SIZE, dtype=torch.bfloat16, device=device)
    print("The host's microseconds for a call, which should be under torch.nn.Linear's in bf16")
    for bias in False, True:
        for name, calls in _cases(device, bias).items():
            contenders = [Contender(name, partial(_seconds, call, x)) for call in calls]
            for contender in contenders:
                contender.sample()
            ours, theirs = (1e6 * timing.seconds for timing in race(contenders, ROUNDS))
            case, verdict = name + " with bias" * bias, "met" if ours < theirs else "missed"
            print(f"{case:<22} {ours:5.1f} against {theirs:5.1f}  {verdict}")


if __name__ == "__main__":
    main(*sys.argv[1:])
