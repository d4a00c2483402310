"""Parts of a block in fewer calls: projections of one input, gated MLPs, attention and norms."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import DynamicCache, StaticCache

from .. import _core, nn
from ..nn import functional
from ..ops._attention import vectors
from ..ops._direct import FLOATS
from . import _activations, _attention, _classes
from ._attention import is_direct

_QKV, _GATE_AND_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_SETS = _QKV, ("query", "key", "value"), _GATE_AND_UP
_NORMS = {"q_norm", "k_norm"}
_GLOBAL_HOOKS = (
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
)


def find_set(module: torch.nn.Module, path: str) -> tuple[str, ...]:
    """The names of the module's layers that take the same input, if it has some."""
    if any(
        word in f"{path} {type(module).__name__}".lower()
        for word in ("cross", "encdec", "encoder_attn")
    ):
        return ()  # queries and keys come from different sequences
    return next((names for names in _SETS if module._modules.keys() >= {*names}), ())


class _Shared:
    """What a set of layers knows while their parent runs, when no input of theirs is written."""

    def __init__(self) -> None:
        self.layers: tuple[nn.Linear, ...] = ()
        self.last: tuple[Tensor, tuple[Tensor, ...]] | None = None  # an input, and every output


class Linear(nn.Linear):
    """One of a set. The first to be given an input multiplies for all."""

    _shared: _Shared
    _index: int

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        layers, last = self._shared.layers, self._shared.last
        if not layers or out_dtype is not None:
            return super().forward(input, out_dtype)
        if last is None or last[0] is not input:
            weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
            outputs = functional.projections(input, weights, biases, self.precision)
            last = self._shared.last = input, outputs
        y = last[1][self._index]
        # Models reshape it, and some write to it, which autograd forbids for a view.
        return y.clone(memory_format=torch.contiguous_format) if y.requires_grad else y.contiguous()


class _Sharing(torch.nn.Module):
    """The parent of a set."""

    _shared: _Shared
    _layers: tuple[nn.Linear, ...]

    def forward(self, *arguments: Any, **options: Any) -> Any:
        # A checkpointed graph may change no state, and training's compiler merges equal products.
        if self.training and torch.compiler.is_compiling():
            return super().forward(*arguments, **options)
        self._shared.layers = self._layers
        try:
            return super().forward(*arguments, **options)
        finally:
            self._shared.layers, self._shared.last = (), None


class _Whole(_Sharing):
    """It runs without calling its parts, unless they matter: for a hook or an adapter."""

    _parts: dict[str, Any]  # its children when it was fused

    def _is_untouched(self) -> bool:
        if self.training or len(self._modules) != len(self._parts) or any(_GLOBAL_HOOKS):
            return False
        for name, part in self._parts.items():
            if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks:
                return False
            if "forward" in part.__dict__ or self._modules[name] is not part:
                return False
        return True


class _Mlp(_Whole):
    """A gated MLP."""

    _options: dict[str, Any]

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if len(arguments) != 1 or options or not self._is_untouched():
            return super().forward(*arguments, **options)
        gate, down = self._parts.get("gate_proj"), self._parts["down_proj"]
        up = self._parts["gate_up_proj" if gate is None else "up_proj"]
        return functional.mlp(
            arguments[0],
            None if gate is None else gate.weight,
            up.weight,
            down.weight,
            precision=down.precision,
            gate_bias=None if gate is None else gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            **self._options,
        )


def _suits(tensor: Tensor, x: Tensor) -> bool:
    """Whether the steps in C can take a tensor together with x."""
    return (
        type(tensor) in (Tensor, Parameter)
        and tensor.is_cpu
        and tensor.dtype is x.dtype is not torch.float16
        and tensor.is_contiguous()
    )


class _Norm(torch.nn.Module):
    """An RMS norm, which is one call on the CPU."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Any:
        x, gains = hidden_states, self.weight
        if not (
            is_direct(x) and _suits(gains, x) and x.is_contiguous() and x.shape[-1:] == gains.shape
        ):
            return super().forward(x)
        y, size = torch.empty_like(x), gains.numel()
        rows = x.data_ptr(), FLOATS[x.dtype], x.numel() // size, size
        _core.rms_norm(*rows, gains.data_ptr(), self.variance_epsilon, y.data_ptr())
        return y


class _Attention(_Whole):
    """Llama's, with Qwen's norms and gpt-oss's sinks. On the CPU, its rotation is one call."""

    config: Any
    head_dim: int
    layer_idx: int
    scaling: float

    def forward(self, *arguments: Any, **options: Any) -> Any:
        x, angles = options.get("hidden_states"), options.get("position_embeddings")
        cache = options.get("cache", options.get("past_key_values"))  # the older name
        if arguments or x is None or not angles or not self._can_run(x, angles, cache):
            return super().forward(*arguments, **options)
        parts, (batch, tokens, _) = self._parts, x.shape
        layers, out = [parts[name] for name in _QKV], parts["o_proj"]
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        q, k, v = (
            y.view(batch, tokens, -1, self.head_dim).transpose(1, 2)
            for y in functional.projections(x, weights, biases, layers[0].precision)
        )
        tables = [vectors(table.unsqueeze(1)) for table in angles]
        for heads, norm in (q, parts.get("q_norm")), (k, parts.get("k_norm")):
            gains = () if norm is None else (norm.weight.data_ptr(), norm.variance_epsilon)
            _core.rotate(vectors(heads), tables[0], tables[1], *gains)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        options["s_aux"] = self._parameters.get("sinks")
        mask = options.pop("attention_mask", None)
        y, scores = _attention.attend(self, q, k, v, mask, self.scaling, **options)
        return out.forward(y.reshape(batch, tokens, -1)), scores

    def _can_run(self, x: Tensor, angles: Any, cache: object) -> bool:
        if not (is_direct(x) and x.ndim == 3 and x.numel() and self._is_untouched()):
            return False
        size, norms = (
            self.head_dim,
            [self._parts[name].weight for name in _NORMS & self._parts.keys()],
        )
        return (
            (cache is None or type(cache) in (DynamicCache, StaticCache))
            and self.config._attn_implementation == _attention.NAME
            and all(_suits(gains, x) and gains.shape == (size,) for gains in norms)
            and all(
                _suits(table, x)
                and table.shape[0] in (1, x.shape[0])
                and table.shape[1:] in ((x.shape[1], size), (x.shape[1], size // 2))
                for table in angles
            )
        )


def _is_norm(module: torch.nn.Module) -> bool:
    return _attention.is_known(module) and hasattr(module, "variance_epsilon")


def _is_attention(module: torch.nn.Module) -> bool:
    children, names = module._modules, {*_QKV, "o_proj"}
    return (
        _attention.is_known(module)
        and children.keys() - _NORMS == names
        and all(isinstance(children[name], nn.Linear) for name in names)
    )


def _mlp_options(module: torch.nn.Module) -> dict[str, Any] | None:
    """If the module is a plain gated MLP on packed weights, return the options of `mlp` for it."""
    children = module._modules
    names = (*(_GATE_AND_UP if "gate_proj" in children else ["gate_up_proj"]), "down_proj")
    if not all(isinstance(children.get(name), nn.Linear) for name in names):
        return None
    if any(name.partition(".")[0] not in names for name in module.state_dict(keep_vars=True)):
        return None

    # With projections that pass their input on, what remains of the module is its activation.
    shell = copy.copy(module)
    shell._modules = {name: child for name, child in children.items() if name not in names}
    vars(shell).update(
        gate_proj=lambda x: x.chunk(2, -1)[0],
        up_proj=lambda x: x.chunk(2, -1)[1],
        gate_up_proj=lambda x: x,
        down_proj=lambda x: x,
    )
    return _activations.gated(shell.forward, module)


def unfuse(module: Any) -> None:
    if isinstance(module, _Sharing | _Norm):
        _classes.unmix(module)
        for name in "_shared", "_layers", "_parts", "_options":
            vars(module).pop(name, None)


def fuse(module: Any, path: str) -> None:
    """Have a module use its layers' shared weight, and run in fewer calls if it can."""
    unfuse(module)
    if _is_norm(module):
        _classes.mix(module, _Norm)
    layers = tuple(module._modules[name] for name in find_set(module, path))
    weights = [getattr(layer, "weight", None) for layer in layers]
    if not all(
        type(layer) in (nn.Linear, Linear)
        and isinstance(weight, nn.PackedTensor)
        and weight.packed is layers[0].weight.packed
        for layer, weight in zip(layers, weights, strict=True)
    ):
        layers = ()
    options = _mlp_options(module) if "down_proj" in module._modules else None
    if options is not None:
        _classes.mix(module, _Mlp)
        vars(module).update(_parts=dict(module._modules), _options=options)
    elif _is_attention(module):
        _classes.mix(module, _Attention)
        vars(module).update(_parts=dict(module._modules))
    elif layers:
        _classes.mix(module, _Sharing)
    else:
        return
    vars(module).update(_shared=_Shared(), _layers=layers)
    for index, layer in enumerate(layers):
        layer.__class__, layer._shared, layer._index = Linear, module._shared, index
