"""`load`: plan, have transformers build the model around stand-ins, then pack."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, logging

from .. import nn, open_checkpoint, pack, quantize
from .._matmul import Precision
from . import _attention, _hub
from ._adapter import Adapter
from ._architecture import Architecture, config_for, find_class, read_config
from ._experts import weights_of
from ._modules import Installer, Step
from ._plan import Plan, some
from ._stand_in import StandIn
from ._stored import Packer, StoredMatrix, read_tensor, require_finite

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@torch.inference_mode(False)  # or the model could be used in that mode only
def load(
    model: str | os.PathLike[str],
    format: str | None = None,
    *,
    precision: Precision = "accurate",
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype | None = None,
    head_format: str | None = None,
    rounding: str = "search",
    fuse: bool = True,
    adapter: bool = True,
    model_class: type | None = None,
    unused: Sequence[str] = (),
    **options: Any,
) -> PreTrainedModel:
    """Return a transformers model whose linear layers and experts run on packed weights.

    The model is for inference, and its weights are read-only. Its embeddings are read from the
    checkpoint's files, which must not change while it is in use.

    Args:
        model: A folder, or a hub id such as "openai/gpt-oss-20b".
        format: Quantizes the linear layers and experts that are still float, but for routers
            and heads. Those that are quantized already keep their format. It is an error if no
            layer would then be in this one.
        precision: As for `nibblas.matmul`.
        device: "cpu" or a CUDA device. The model cannot move afterwards.
        dtype: Of activations and the KV cache. By default float32 on the CPU; on a GPU, float16
            if the checkpoint says so, and otherwise bfloat16.
        head_format: Quantizes the output head too, which must be float, or in this format.
        rounding: For `format` and `head_format`, as for `nibblas.quantize`.
        fuse: Whether, on the CPU, a gated MLP runs as one call. Hooks, adapters and gradients
            work either way, but are quicker without.
        adapter: Whether to apply a PEFT adapter that the folder holds, which needs `peft`. If
            it holds nothing else, the base model is the one that the adapter names.
        model_class: A model class or an Auto class; by default, the one in config.json.
        unused: Glob patterns of stored tensors that the model may leave out.
        options: `revision`, `subfolder`, `cache_dir`, `token`, `local_files_only` and
            `force_download` go to the hub. Any other, such as `attn_implementation`, changes the
            model's configuration.

    Raises:
        ValueError: If the checkpoint and the model do not match, or nibblas cannot run them.
    """
    device = torch.empty(0, device=device).device
    _check_arguments(format, head_format, rounding, precision, device)
    hub_options = {name: options.pop(name) for name in _hub.OPTIONS if name in options}
    folder = _hub.find_folder(model, adapter, **hub_options)
    tuned = Adapter(folder) if adapter and (folder / _hub.ADAPTER_CONFIG).exists() else None
    folder = tuned.find_base(model, hub_options) if tuned else folder
    checkpoint = open_checkpoint(_hub.find_weights(folder))
    if checkpoint.is_gguf:
        raise ValueError(
            f"{str(folder)!r} holds GGUF: run it in llama.cpp, or load its safetensors"
        )
    config = read_config(folder, checkpoint.config, options)
    model_class = find_class(config, model_class)
    config = config_for(model_class, config)
    dtype = _choose_dtype(dtype, device, config)
    on_cpu = device.type == "cpu"
    if on_cpu and config.model_type in _attention.MODEL_TYPES and not config._attn_implementation:
        config._attn_implementation = _attention.NAME

    architecture, quantizes = Architecture(model_class, config), format is not None
    unused = [unused] if isinstance(unused, str) else unused
    plan = Plan(architecture, checkpoint, quantizes, quantizes or dtype != torch.float32, unused)
    packer = Packer(checkpoint, format, head_format, rounding, precision, dtype, device)
    result = _build(architecture, config, plan, packer)

    installer = Installer(result, plan, packer, tuned.overwritten() if tuned else ())
    steps = list(installer.steps(fuse and on_cpu and not tuned))
    body = [step for step in steps if not step.is_head or format == head_format]
    _require_use("format", format, "linear layers and experts", body)
    _require_use("head_format", head_format, "output head", [s for s in steps if s.is_head])
    for name in plan.used if format or head_format else ():
        if not architecture.is_buffer(name):  # which may be a mask, or an open limit
            require_finite(checkpoint, name)
    sizes = [sum(checkpoint.layers[name].nbytes for name in step.layers) for step in steps]
    with logging.tqdm(desc="Packing weights", total=sum(sizes), unit="B", unit_scale=True) as bar:
        for step, size in zip(steps, sizes, strict=True):
            step.run()
            bar.update(size)
    if tuned:
        tuned.apply(result)  # while the model still tells which of its weights are tied
    _finish(result, os.fspath(model), folder, device)
    return result


def _require_use(option: str, format: str | None, layers: str, steps: list[Step]) -> None:
    """Refuse a format that nothing in the model would have."""
    found = {name for step in steps for name in step.formats if name}
    if format is None or format in found:
        return
    if not (quantized := found - {"bf16", "f16"}):
        raise ValueError(f"{option} is {format!r}, but the model has no {layers} to quantize")
    raise ValueError(
        f"{option} is {format!r}, but the checkpoint holds its {layers} in {some(quantized)} "
        f"already. Leave {option} out. To change the format, load the float model, or else the "
        "output of `nibblas convert --to bf16`, which adds the second error to the first"
    )


def _check_arguments(
    format: str | None,
    head_format: str | None,
    rounding: str,
    precision: Precision,
    device: torch.device,
) -> None:
    """Let the library refuse what it would, before anything is downloaded."""
    sample = np.zeros((1, 1), np.float32)
    for name in {format, head_format} - {None, "bf16", "f16"}:
        quantize(sample, str(name), rounding=rounding)
    weight = pack(quantize(sample, "bf16"), device=str(device))
    nn.Linear(weight, precision=precision, dtype=torch.float16)


def _choose_dtype(given: object, device: torch.device, config: PreTrainedConfig) -> torch.dtype:
    if given in (None, "auto"):
        if device.type == "cpu":  # PyTorch's 16-bit norms and attention are no faster, and round
            return torch.float32
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    allowed = [name for name in _DTYPES if device.type == "cpu" or name != "float32"]
    if (name := str(given).removeprefix("torch.")) not in allowed:
        raise ValueError(f"dtype is {given!r}, but on {device} must be {' or '.join(allowed)}")
    return _DTYPES[name]


def _build(
    architecture: Architecture, config: PreTrainedConfig, plan: Plan, packer: Packer
) -> PreTrainedModel:
    """Have transformers load all but the weights to be packed, which take no memory yet."""
    checkpoint, ties = packer.checkpoint, architecture.model.all_tied_weights_keys
    state = {name: read_tensor(checkpoint, name) for name in plan.plain}
    state |= {name: state[name].mT.contiguous() for name in plan.misread}
    state |= {key: StoredMatrix(checkpoint, name).whole() for key, name in plan.expanded.items()}
    pending = {f"{path}.weight": name for path, name in plan.matrices.items()}
    for path, stack in plan.stacks.items():
        pending |= {f"{path}.{name}": stack.layers["down"] for name in weights_of(stack.module)}
    for key, name in pending.items():
        if ties.get(key) not in pending:  # given both, transformers would compare their values
            shape, values = architecture.tensors[key].shape, StoredMatrix(checkpoint, name)
            state[key] = StandIn(shape, packer.dtype, torch.device("cpu"), values)

    model: PreTrainedModel
    model, report = type(architecture.model).from_pretrained(
        None, config=config, state_dict=state, dtype=packer.dtype, output_loading_info=True
    )
    if unmatched := {*report["missing_keys"], *report["unexpected_keys"]}:
        raise ValueError(f"transformers could not load {some(unmatched)} of {architecture.name}")
    model.requires_grad_(False)
    return model


class _Packed(HfQuantizer):  # type: ignore[misc]
    """Tells transformers that the model can be neither saved nor trained."""

    is_trainable = False

    def is_serializable(self, *_: object, **__: object) -> bool:
        logging.get_logger("transformers.nibblas").warning(
            "Packed weights cannot be saved. Keep the checkpoint that they came from, or write a "
            "quantized one with `nibblas quantize`."
        )
        return False


def _stay_tied(*_: object, **__: object) -> None:
    """Tied weights hold the same values already, and tying again would replace the packed head."""


def _finish(model: PreTrainedModel, name: str, folder: Path, device: torch.device) -> None:
    model.to(device).eval()
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.tie_weights = _stay_tied
    model.name_or_path = model.config.name_or_path = name
    model.hf_quantizer = _Packed(SimpleNamespace(quant_method="nibblas"))
    if torch.accelerator.is_available():
        model.hf_device_map = {"": device}  # or a pipeline would move the model to the first GPU
    if model.can_generate():
        kind = model.generation_config_class
        if (folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = kind.from_pretrained(folder)
        else:  # older checkpoints keep these settings among the model's
            model.generation_config = kind.from_pretrained(
                folder, config_file_name=CONFIG_NAME, _from_model_config=True
            )
