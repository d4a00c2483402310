"""A packed model as the tensors and settings of a standard checkpoint."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from .. import Quantized, Stored, nn
from .._formats import describe
from . import _conventions
from ._architecture import Architecture
from ._config import FLOAT_FORMATS
from ._conventions import Convention
from ._experts import Experts, exact_values
from ._install import FromConv1D
from ._patterns import some
from ._scaled import ScaledActivation
from ._sources import narrowest
from ._stacks import takes_every_token

# The formats of experts, stored one each, to which transformers gives the right values.
_READABLE_EXPERTS = re.compile(r"int\d.*|mxfp4|fp8-(channel|tensor)")

_MOST_TRIES = 16  # of one format, in a convention that has taken nothing yet


class _Matrix(NamedTuple):
    """What one parameter of the model's own modules has become."""

    key: str
    weights: list[Any]  # a gate and an up projection may be apart
    floats: Callable[[], Tensor]
    layers: Callable[[], dict[str, Quantized]]  # by stored name; ValueError if there are none
    is_conv1d: bool = False

    @property
    def formats(self) -> tuple[str, ...]:
        return tuple(getattr(weight, "format", "f32") for weight in self.weights)


def _stored_names(model: Any, key: str, probe: Tensor) -> dict[str, list[float]]:
    """Find what transformers does to a parameter while saving it, with numbers for its rows."""
    try:
        stored = revert_weight_conversion(model, {key: probe})
    except Exception as error:  # its conversions raise whatever they like on the wrong shape
        raise ValueError(f"transformers rearranges {key!r}") from error
    endings = (".weight", "_proj") if probe.ndim == 3 else ".weight"
    if not all(name.endswith(endings) for name in stored):
        raise ValueError(f"transformers gives {key!r} a name that no quantized layer has")
    return {name.removesuffix(".weight"): rows.flatten().tolist() for name, rows in stored.items()}


def _dense_layers(architecture: Architecture, key: str, weight: Any) -> dict[str, Quantized]:
    probe = torch.arange(16.0).view(8, 2)
    names = _stored_names(architecture.model, key, probe)
    is_converted = any(architecture.target(f"{name}.weight")[1] for name in names)
    if (
        is_converted
        or [*names.values()] != [probe.flatten().tolist()]
        or not key.endswith(".weight")
    ):
        raise ValueError(f"transformers rearranges {key!r}")
    (quantized,) = weight.unpack()
    return dict.fromkeys(names, quantized)


def _joined(parts: list[Quantized], is_concatenated: bool) -> Quantized:
    """Stacks of gate and up as one, if each of their rows has all its own scales."""
    first = parts[0]
    if len(parts) == 1:
        return first
    kind = describe(first.format)
    is_alike = first.format == parts[1].format and all(part.g_idx is None for part in parts)
    if not is_alike or kind.block_rows != 1 or kind.has_global_scale:
        raise ValueError("gate and up have scales that one stack cannot hold")
    planes: dict[str, Any] = {
        name: torch.stack([getattr(part, name) for part in parts], 2 - is_concatenated).flatten(
            1, 2
        )
        for name in ("codes", "high_bits", "scales", "zeros", "offsets", "sub_scales", "minimums")
        if getattr(first, name) is not None
    }
    return Quantized(first.format, (*planes["codes"].shape[:2], first.shape[2]), **planes)


def _expert_layers(
    model: Any, path: str, module: Experts, roles: tuple[str, ...]
) -> dict[str, Quantized]:
    whole, count = "_".join(roles), module.num_experts
    parts = [part for role in roles for part in getattr(module, f"{role}_proj").unpack()]
    halves = whole.split("_")
    probe = torch.arange(count * 2.0 * len(halves)).view(count, -1, 1)  # two rows for each half
    names = _stored_names(
        model, f"{path}.{whole}_proj", probe.mT if module.was_transposed else probe
    )
    is_stack = [*names.values()] == [probe.flatten().tolist()]
    if is_stack and not takes_every_token(module):
        return dict.fromkeys(names, _joined(parts, module.is_concatenated))

    rows = parts[0].shape[1] // len(halves)
    parts = parts if len(parts) == len(halves) else [parts[0][:, :rows], parts[0][:, rows:]]
    if is_stack:
        prefix = next(iter(names)).rpartition(".")[0]
        stacks = {f"{half}_proj": part for half, part in zip(halves, parts, strict=True)}
        return {f"{prefix}.{e}.{name}": s[e] for name, s in stacks.items() for e in range(count)}
    if sorted(names.values()) != probe.view(-1, 2).tolist() or module.has_bias:
        raise ValueError(f"transformers rearranges {path!r}")
    places = {name: divmod(int(rows[0]) // 2, len(halves)) for name, rows in names.items()}
    return {name: parts[half][expert] for name, (expert, half) in places.items()}


def _turned(weight: Tensor) -> Tensor:
    return exact_values(weight).T.contiguous()


def _take_matrices(model: Any, state: dict[str, Any]) -> Iterator[_Matrix]:
    """Leave in `state` only what the model's own modules would hold in the same way."""
    architecture = Architecture(model, get_model_conversion_mapping(model, add_legacy=False))
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts):
            for roles in module.roles[:-1], ("down",):
                weights = [state.pop(f"{path}.{role}_proj") for role in roles]
                key, floats = f"{path}.{'_'.join(roles)}_proj", partial(module.as_floats, roles)
                if module.has_bias:
                    for role in roles:
                        del state[f"{path}.{role}_proj_bias"]
                    state[f"{key}_bias"] = floats("_bias")
                yield _Matrix(
                    key, weights, floats, partial(_expert_layers, model, path, module, roles)
                )
            continue
        for name, weight in module.named_parameters(recurse=False):
            is_conv1d = isinstance(module, FromConv1D) and name == "weight"
            if (is_conv1d or isinstance(weight, nn.PackedTensor)) and (
                key := f"{path}.{name}"
            ) in state:
                del state[key]
                floats = partial(_turned if is_conv1d else exact_values, weight)
                yield _Matrix(
                    key,
                    [weight],
                    floats,
                    partial(_dense_layers, architecture, key, weight),
                    is_conv1d,
                )


def _export(matrices: list[_Matrix], convention: Convention) -> dict[str, dict[str, Stored]]:
    """Return the layers of each matrix that the convention holds."""
    exported: dict[str, dict[str, Stored]] = {}
    formats: set[str] = set()
    failures: Counter[object] = Counter()
    for matrix in matrices:
        is_hopeless = failures[matrix.formats] > _MOST_TRIES and not exported
        if is_hopeless or (matrix.is_conv1d and not convention.holds_conv1d):
            continue
        try:
            layers = {name: convention.export(q.to("cpu")) for name, q in matrix.layers().items()}
        except ValueError:
            failures[matrix.formats] += 1
            continue
        found = formats | {layer.format for layer in layers.values()}
        if len(found) == 1 or not convention.has_one_format:
            exported[matrix.key], formats = layers, found
    return exported


def _choose(model: Any, matrices: list[_Matrix]) -> tuple[Convention, dict[str, dict[str, Stored]]]:
    """Return the first convention that holds every matrix, or else the one that holds the most."""
    sizes = {matrix.key: sum(weight.numel() for weight in matrix.weights) for matrix in matrices}
    shares: Counter[object] = Counter()
    for matrix in matrices:
        shares[matrix.formats] += sizes[matrix.key]
    matrices = sorted(matrices, key=lambda matrix: -shares[matrix.formats])

    conventions: tuple[Convention, ...] = _conventions.USUAL
    if any(isinstance(module, ScaledActivation) for module in model.modules()):
        conventions = (_conventions.AWQ,)  # no other has a place for their scales
    elif model.config.model_type == "gpt_oss":
        conventions = _conventions.GPT_OSS, *conventions
    best: tuple[Convention, dict[str, dict[str, Stored]]] = conventions[0], {}
    most = 0
    for convention in conventions:
        exported = _export(matrices, convention)
        if (size := sum(sizes[key] for key in exported)) > most:
            best, most = (convention, exported), size
        if len(exported) == len(matrices):
            break
    return best


def _warn_of_transformers(convention: Convention, layers: dict[str, Stored], model: Any) -> None:
    experts = {n: layer for n, layer in layers.items() if ".experts." in n or len(layer.shape) == 3}
    formats = {layer.format for layer in experts.values()}
    is_readable = convention is _conventions.GPT_OSS or (
        convention is _conventions.COMPRESSED_TENSORS
        and all(len(layer.shape) == 2 for layer in experts.values())
        and len(formats) == 1
        and (_READABLE_EXPERTS.fullmatch(min(formats)) or "llama4" in model.config.model_type)
    )
    if experts and not is_readable:
        warnings.warn(
            f"transformers alone would give wrong values to this model's experts in "
            f"{some(formats)}: load the checkpoint with a nibblas.hf.NibblasConfig",
            stacklevel=5,
        )


def _in_one_dtype(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The narrowest that holds them all. Some of transformers' quantizers load each as stored."""
    wide = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    floats = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.dtype in FLOAT_FORMATS.values() and not any(name in key for name in wide)
    }
    for dtype in sorted(FLOAT_FORMATS.values(), key=lambda d: (d.itemsize, d != model.dtype)):
        if all(t.dtype == dtype or t.equal(t.to(dtype).to(t.dtype)) for t in floats.values()):
            break
    return tensors | {key: tensor.to(dtype) for key, tensor in floats.items()}


@torch.no_grad()
def as_stored(model: PreTrainedModel) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """Return the tensors to store, and a twin of the model that saves them as they are."""
    shell: Any = copy.copy(model)
    for name in "hf_quantizer", "hf_device_map", "_weight_conversions":
        vars(shell).pop(name, None)  # the tensors get the names that this type of model usually has
    if model.config.model_type != type(model.config).model_type:
        shell._weight_conversions = []  # EXAONE, for one, is saved as the Llama that runs it
    state = model.state_dict(keep_vars=True)
    for target, source in model.all_tied_weights_keys.items():
        if state.get(target) is state.get(source):
            state.pop(target, None)
    matrices = list(_take_matrices(shell, state))
    quantized = [m for m in matrices if not FLOAT_FORMATS.keys() & {*m.formats}]
    convention, exported = _choose(shell, quantized)

    tensors = {key: narrowest(tensor.detach()) for key, tensor in state.items()}
    tensors |= {m.key: narrowest(m.floats()) for m in matrices if m.key not in exported}
    tensors = revert_weight_conversion(shell, _in_one_dtype(model, tensors))
    floats = [name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.ndim == 2]
    layers = {name: layer for its in exported.values() for name, layer in its.items()}
    for name, layer in layers.items():
        for suffix, tensor in layer.tensors.items():
            is_parameter = len(layer.shape) == 3 and name.endswith("_proj")
            if is_parameter and convention in (
                _conventions.GPT_OSS,
                _conventions.COMPRESSED_TENSORS,
            ):
                tensors[name + f"_{suffix}".replace("_weight", "")] = tensor
            else:
                tensors[f"{name}.{suffix}"] = tensor

    shell._weight_conversions, shell.config = [], copy.deepcopy(model.config)
    for config in shell.config, shell.config.get_text_config(decoder=True):
        vars(config).pop("quantization_config", None)
        if getattr(config, "tie_word_embeddings", False) and not model.all_tied_weights_keys:
            config.tie_word_embeddings = False
    vars(shell.config).pop("transformers_weights", None)
    if layers:
        floats += [] if "lm_head" in [*layers, *floats] else ["lm_head"]  # which may be tied
        shell.config.quantization_config = convention.settings(_conventions.Written(layers, floats))
        _warn_of_transformers(convention, layers, model)
    if left := [matrix.key for matrix in quantized if matrix.key not in exported]:
        warnings.warn(
            f"no standard checkpoint can hold {some(left)} as they are quantized here, so their "
            "values are saved as floats; int4-g32 and the other standard formats stay small",
            stacklevel=4,
        )
    return shell, tensors
