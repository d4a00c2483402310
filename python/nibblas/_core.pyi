from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ._arrays import Array, Matrix
from ._devices import Arguments, Result
from ._planes import View

_Handle: TypeAlias = object
_Routing: TypeAlias = tuple[Array, Array | None]

VERSION: str
F32: int
F16: int
BF16: int
ELEMENT_E2M1: int
ELEMENT_INT8: int
ELEMENT_E4M3: int
ELEMENT_BF16: int
ELEMENT_F16: int
SCALE_NONE: int
SCALE_E8M0: int
SCALE_E4M3: int
SCALE_FLOAT: int
ZERO_POINT: int
ZERO_OFFSET: int

def set_threads(threads: int, /) -> None: ...
def threads() -> int: ...
def set_isa(name: str | None, /) -> None: ...
def cuda_context(library: Path, device: int, stream: int, /) -> _Handle: ...
def call_on(
    context: _Handle, function: Callable[[*Arguments], Result], arguments: tuple[*Arguments], /
) -> Result: ...
def reserve_scratch(nbytes: int, /) -> None: ...
def isa() -> str: ...
def isa_at(index: int, /) -> str | None: ...
def format_at(index: int, /) -> str | None: ...
def format_describe(name: str, /) -> tuple[int, int, int, int, int, int, bool]: ...
def quantized_sizes(view: View, /) -> tuple[int, int, int, int]: ...
def quantized_check(view: View, /) -> None: ...
def quantize(
    weights: Matrix, view: View, rounding: str | int | None, global_scale: Array | None, /
) -> None: ...
def dequantize(view: View, weights: Matrix, /) -> None: ...
def packed_size(views: tuple[View, ...], /) -> int: ...
def pack(views: tuple[View, ...], memory: Array | None, /) -> _Handle: ...
def weight_describe(weight: _Handle, /) -> tuple[str, str, int, int, int]: ...
def matmul(
    weight: _Handle,
    x: Matrix,
    y: Matrix,
    bias: Matrix | None,
    precision: str,
    routing: _Routing = ...,
    /,
) -> None: ...
def route(
    logits: Matrix,
    routing: _Routing,
    scoring: str,
    renormalize: bool,
    correction_bias: Array | None,
    groups: int,
    top_groups: int,
    scaling_factor: float,
    /,
) -> None: ...
def moe(
    gate_up: _Handle,
    down: _Handle,
    x: Matrix,
    routing: _Routing,
    y: Matrix,
    precision: str,
    activation: str,
    swiglu: Array | None,
    interleaved: bool,
    weight_on_input: bool,
    gate_up_bias: Matrix | None,
    down_bias: Matrix | None,
    expert_map: Array | None,
    global_experts: int,
    /,
) -> None: ...
def repeat_heads(x: Array, y: Array, order: str, /) -> None: ...
def matmul_scratch_size(weight: _Handle, rows: int, /) -> int: ...
def matmul_experts_scratch_size(weight: _Handle, tokens: int, top_k: int, /) -> int: ...
def moe_scratch_size(gate_up: _Handle, down: _Handle, tokens: int, top_k: int, /) -> int: ...
