from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from ._arrays import Array, CompactMatrix, Matrix, Shape
from ._conventions import Description
from ._devices import Arguments, Result
from ._planes import View
from ._rewrite import Progress
from ._stored import Borrowed, Part

_Handle: TypeAlias = object
_Routing: TypeAlias = tuple[Array, Array | None]

VERSION: str
F32: int
F16: int
BF16: int
ENTRY_UNSIGNED: int
ENTRY_E2M1: int
ENTRY_E4M3: int
ENTRY_E8M0: int
ENTRY_F32: int
ENTRY_F16: int
ENTRY_BF16: int
ENTRY_FLOAT: int
ENTRY_SIGNED: int
ENTRY_IQ4: int
ENTRY_NF4: int
ENTRY_BNB_FP4: int
SCALE_NONE: int
SCALE_E8M0: int
SCALE_E4M3: int
SCALE_FLOAT: int
ZERO_POINT: int
ZERO_OFFSET: int
BIAS: int
CODES: int
ROLES: int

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
def format_describe(name: str, /) -> tuple[int, int, int, int, int, bool, list[int]]: ...
def quantized_sizes(view: View, /) -> tuple[list[tuple[int, int, int]], int]: ...
def quantized_check(view: View, /) -> None: ...
def shard(
    view: View, rows: tuple[int, int], columns: tuple[int, int], /
) -> tuple[tuple[int, int, int], tuple[int, int], int, list[tuple[int, int]]]: ...
def quantize(
    weights: Matrix,
    view: View,
    rounding: str | int | None,
    global_scale: Array | None,
    importance: Matrix | None = None,
    hessian: Matrix | None = None,
    /,
) -> None: ...
def dequantize(view: View, weights: Matrix, /) -> None: ...
def dequantize_rows(view: View, ids: Array, y: Matrix, /) -> None: ...
def gather_rows(weight: _Handle, ids: Array, y: Matrix, /) -> None: ...
def packed_size(views: tuple[View, ...], /) -> int: ...
def pack(views: tuple[View, ...], memory: Array | None, /) -> _Handle: ...
def weight_source(
    weight: _Handle, first_row: int, g_idx: Array, /
) -> tuple[int, int, int, bool]: ...
def weight_read(weight: _Handle, piece: View, first_expert: int, first_row: int, /) -> None: ...
def weight_describe(weight: _Handle, /) -> tuple[str, str, int, int, int]: ...
def matmul(
    weight: _Handle,
    x: Matrix | CompactMatrix,
    y: Matrix | CompactMatrix,
    bias: Matrix | CompactMatrix | None,
    precision: str,
    routing: _Routing = ...,
    /,
) -> None: ...
def matmul_backward(
    weight: _Handle, expert: int, x: Matrix, y: Matrix, precision: str, /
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
def mlp(
    gate: _Handle | None,
    up: _Handle,
    down: _Handle,
    x: Matrix | CompactMatrix,
    y: Matrix | CompactMatrix,
    precision: str,
    activation: str,
    swiglu: Array | None,
    gate_bias: Matrix | CompactMatrix | None,
    up_bias: Matrix | CompactMatrix | None,
    down_bias: Matrix | CompactMatrix | None,
    /,
) -> None: ...
def mlp_scratch_size(gate: _Handle | None, up: _Handle, down: _Handle, tokens: int, /) -> int: ...
def moe(
    gate_up: _Handle,
    down: _Handle,
    x: Matrix | CompactMatrix,
    routing: _Routing,
    y: Matrix | CompactMatrix,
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

# layouts.h

_Extent: TypeAlias = tuple[Shape, int]
_Linears: TypeAlias = tuple[tuple[Any, ...], ...]

def layout_at(index: int, /) -> str | None: ...
def rearranged_shape(back: bool, layout: str, extent: _Extent, /) -> _Extent: ...
def rearrange(
    back: bool, layout: str, source: Array, target: Array, perm: Array | None, /
) -> None: ...
def quantize_arranged(
    weights: Matrix,
    view: View,
    codes: str | None,
    scales: str | None,
    rounding: str | int | None,
    global_scale: Array | None,
    /,
) -> None: ...
def pad(source: Array, target: Array, parts: int, /) -> None: ...
def marlin_prepare(
    plain: _Linears, marlin: _Linears, dtype: int, interleaved: bool, /
) -> list[tuple[Any, Any]]: ...
def marlin_import(plain: _Linears, marlin: _Linears, /) -> list[tuple[Any, int, int | None]]: ...
def marlin_padded_shape(n: int, k: int, group: int, /) -> tuple[int, int]: ...
def marlin_repacked_shape(codes: _Extent, bits: int, /) -> tuple[int, int]: ...
def marlin_padded_intermediate(intermediate: int, group: int, /) -> int: ...
def marlin_supports_dense(n: int, k: int, whole_k: int, group: int, padding: bool, /) -> bool: ...
def marlin_supports_moe(
    hidden: int, intermediate: int, group: int, padding: bool, weight_on_input: bool, /
) -> bool: ...
def marlin_fp8_scales(back: bool, scales: Array, dtype: int, /) -> None: ...
def marlin_nvfp4_scales(back: bool, scales: Array, global_scale: Array, dtype: int, /) -> None: ...

# checkpoint.h

_Entry: TypeAlias = tuple[_Handle, str]
_Names: TypeAlias = list[str | None]

def checkpoint_open(path: bytes, /) -> _Handle: ...
def checkpoint_describe(
    checkpoint: _Handle, /
) -> tuple[bytes, str, bytes | None, bytes | None, bytes | None, int, int, bool]: ...
def metadata_at(checkpoint: _Handle, index: int, /) -> tuple[str, str, bool, bytes] | None: ...
def tensor_name_at(checkpoint: _Handle, index: int, /) -> str: ...
def tensor_describe(tensor: _Entry, /) -> tuple[str, int, list[int], Any] | None: ...
def release(entry: _Entry, /) -> bool: ...
def layer_name_at(checkpoint: _Handle, index: int, /) -> str: ...
def layer_describe(
    layer: _Entry, /
) -> (
    tuple[
        str,
        str,
        tuple[int, int, int],
        int,
        int,
        _Names,
        _Names,
        list[str],
        str | None,
        int,
        bool,
        bool,
        list[str],
        str | None,
    ]
    | None
): ...
def layer_read(layer: _Entry, part: Part, /) -> Borrowed: ...
def layer_expand(layer: _Entry, part: Part, weights: Matrix, /) -> None: ...
def layer_quantize(
    layer: _Entry, first_expert: int, view: View, rounding: str | int | None, axes: int, /
) -> None: ...
def layers_pack(
    layers: tuple[tuple[_Entry, Part], ...],
    format: str | None,
    rounding: str | int | None,
    axes: int,
    /,
) -> _Handle: ...

# conventions.h

def convention_at(index: int, /) -> str | None: ...
def suffix_role(convention: str, suffix: str, /) -> int: ...
def stored_plan(
    layer: Description, /
) -> tuple[str, int, list[tuple[str, str, list[int]] | None]]: ...
def import_part(layer: Description, part: Part, /) -> Borrowed: ...
def export_whole(view: View, layer: Description, /) -> None: ...

# rewrite.h

def inspect_checkpoint(
    path: bytes, against: bytes | None, progress: Progress | None, /
) -> tuple[Any, ...]: ...
def quantize_checkpoint(
    path: bytes,
    output: bytes | None,
    goal: str | None,
    force: bool,
    shard_bytes: int,
    progress: Progress | None,
    loader: str | None,
    rounding: str | None,
    ignore: tuple[str, ...],
    imatrix: bytes | None = ...,
    formats: tuple[tuple[str, str], ...] = ...,
    bits: float = ...,
    file_bytes: int = ...,
    importance: tuple[tuple[bytes, Matrix], ...] = ...,
    layers: tuple[tuple[bytes, View], ...] = ...,
    /,
) -> tuple[Any, ...]: ...

plan_checkpoint = quantize_checkpoint

def convert_checkpoint(
    path: bytes,
    output: bytes,
    goal: str,
    force: bool,
    shard_bytes: int,
    progress: Progress | None,
    loader: str | None,
    rounding: None,
    ignore: tuple[()],
    /,
) -> tuple[Any, ...]: ...

# The steps of a decoder take host addresses. Vectors are (address, dtype, shape, strides).
_Vectors: TypeAlias = tuple[Any, ...]

def rms_norm(
    x: int, dtype: int, rows: int, columns: int, gains: int, epsilon: float, y: int, /
) -> None: ...
def rotate(
    x: _Vectors, cosines: _Vectors, sines: _Vectors, gains: int = 0, epsilon: float = 0, /
) -> None: ...
def attend(
    q: _Vectors,
    k: _Vectors,
    v: _Vectors,
    y: _Vectors,
    mask: _Vectors | None,
    sinks: int,
    scale: float,
    /,
) -> None: ...
