"""`load`: `from_pretrained`, with the checkpoint's own class and the quickest dtype."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import check_and_set_device_map

from .._matmul import Precision
from . import _adapter, _devices, _files
from ._config import NibblasConfig

_HUB_OPTIONS = "revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download"
_DTYPES = "float32", "bfloat16", "float16"


@torch.inference_mode(False)  # or the model could be used in that mode only
def load(
    model: str | os.PathLike[str],
    format: str | None = None,
    *,
    formats: Mapping[str, str | None] | None = None,
    precision: Precision = "accurate",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    head_format: str | None = None,
    rounding: str = "search",
    fuse: bool = True,
    adapter: bool = True,
    model_class: Any = None,
    unused: Sequence[str] = (),
    **options: Any,
) -> PreTrainedModel:
    """Return a transformers model whose linear layers and experts run on packed weights.

    All its parameters are frozen, but for a new head that the checkpoint lacks.

    Args:
        model: A folder, or a hub id such as "openai/gpt-oss-20b".
        format, formats, head_format, rounding, precision, fuse, unused: As for `NibblasConfig`.
        device: "cpu", which is the default, or a CUDA device.
        dtype: Of activations and the KV cache. By default float32 on the CPU; on a GPU, float16
            if the checkpoint says so, and otherwise bfloat16.
        adapter: Whether to apply a PEFT adapter that the folder holds, which needs `peft`. If
            it holds nothing else, the base model is the one that the adapter names.
        model_class: A model class or an Auto class; by default, the one in config.json.
        options: Those of `from_pretrained`, such as `device_map`, `revision` and `num_labels`.

    Raises:
        ValueError: If the checkpoint and the model do not match, or nibblas cannot run them.
    """
    packing = NibblasConfig(
        format,
        formats=formats,
        head_format=head_format,
        rounding=rounding,
        precision=precision,
        fuse=fuse,
        unused=unused,
    )
    if "quantization_config" in options:
        raise TypeError("load makes its own quantization_config: give yours to from_pretrained")
    if device is not None and options.get("device_map") is not None:
        raise TypeError("load takes a device or a device_map, but not both")
    packing._device = _devices.main_device({"": device or "cpu"})
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    name, tuned = _checked_name(model, hub), None
    if adapter and (found := _files.fetch(name, _adapter.CONFIG, hub)):
        tuned = _adapter.Adapter(name, found, hub)
        name, hub = tuned.find_base()

    dtype, wants_report = options.pop("torch_dtype", dtype), options.pop("output_loading_info", 0)
    trust = {"trust_remote_code": options.pop("trust_remote_code", False)}
    if not isinstance(config := options.pop("config", None), PreTrainedConfig):
        config, options = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **trust, **options
        )
    if not {"variant", "use_safetensors"} & {*options} and not hasattr(
        config, "transformers_weights"
    ):
        config.transformers_weights = _files.find_odd_weights(name, hub)
    device_map = check_and_set_device_map(options.get("device_map")) or {"": packing._device}
    options |= {"dtype": _choose_dtype(dtype, device_map, config), "output_loading_info": True}
    options |= {"config": config, "quantization_config": packing, "adapter_kwargs": _adapter.NONE}
    model_class = _find_class(config, model_class, *trust.values())
    result: PreTrainedModel
    result, report = model_class.from_pretrained(name, **options | hub | trust)

    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    for key, parameter in result.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and key in new)
    if tuned:
        tuned.apply(result)
    if torch.accelerator.is_available() and "device_map" not in options:
        result.hf_device_map = device_map  # or a pipeline would move the model to the first GPU
    return (result, report) if wants_report else result


def _checked_name(model: str | os.PathLike[str], hub: dict[str, Any]) -> str:
    """transformers would take a mistaken path for a hub id, and pass over a folder's revision."""
    path = Path(model).expanduser()
    if path.is_dir():
        if hub.get("revision") is not None:
            raise ValueError(f"revision is {hub['revision']!r}, but {str(path)!r} is a folder")
        return str(path)
    if path.exists():
        raise ValueError(f"{str(path)!r} is a file: give the folder that holds its config.json")
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {str(path)!r}")
    return model


def _choose_dtype(given: object, device_map: Any, config: PreTrainedConfig) -> str:
    if given not in (None, "auto"):
        if (name := str(given).removeprefix("torch.")) not in _DTYPES:
            raise ValueError(f"dtype is {given!r}, but must be {' or '.join(_DTYPES)}")
        return name
    if isinstance(device_map, str):
        on_gpu = torch.cuda.is_available()
    else:
        on_gpu = _devices.main_device(device_map).type != "cpu"
    if not on_gpu:  # PyTorch's 16-bit norms and attention are no faster, and round
        return "float32"
    return "float16" if config.dtype == torch.float16 else "bfloat16"


def _find_class(config: PreTrainedConfig, given: Any, runs_own_code: bool) -> Any:
    """Return `given`, or else the class that the checkpoint names."""
    if given is not None:
        if not hasattr(given, "from_pretrained"):
            raise ValueError(
                f"model_class is {given!r}, but must be a model class or an Auto class"
            )
        return given
    auto, names = transformers.AutoModelForCausalLM, config.architectures or ()
    for loader, reference in getattr(config, "auto_map", {}).items() if runs_own_code else ():
        if loader.startswith("AutoModel") and reference.rpartition(".")[2] in names:
            return getattr(transformers, loader)
    named = next(filter(None, (getattr(transformers, str(name), None) for name in names)), auto)
    if not (isinstance(named, type) and issubclass(named, PreTrainedModel)):
        return auto
    # Another type's class would pass over this one's settings, as Llama's does Mistral's window.
    is_foreign = getattr(named, "config_class", None) is not type(
        config
    ) and named.__name__.endswith("ForCausalLM")
    return auto if is_foreign else named
