"""Whole models on a GPU: on a card, or on the host emulator through tests/python/emulate.sh."""

import pytest
import test_cuda
import torch
import transformers
from tiny_conventions import GPT_OSS, INT4
from tiny_models import PROMPT, formats_of, quantized, write
from torch.utils._pytree import tree_leaves

from nibblas.hf import NibblasConfig
from nibblas.nn import PackedTensor

gpu = test_cuda.gpu
MODELS = {
    "llama": ("llama", INT4),
    "qwen3_moe": ("qwen3_moe", INT4),
    "gpt_oss": ("gpt_oss", GPT_OSS, r"experts\.(gate_up|down)_proj$"),
}
TOKENS = PROMPT[:1, :4]


class AsOnACard(torch.overrides.TorchFunctionMode):
    """What a model needs besides the emulated GPU. It also refuses operands on two devices."""

    MAY_MIX = "copy_", "to", "__getitem__", "__set__", "_has_compatible_shallow_copy_type"

    def __init__(self, emulated):
        super().__init__()
        self.emulated = emulated

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
        devices = {x.device.type for x in tensors}
        assert len(devices) < 2 or name in self.MAY_MIX, f"{name} has operands on {devices}"
        if function is torch.Tensor.to and PackedTensor not in types and not args[0].is_meta:
            kwargs.pop("copy", None)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            x = args[0].to(dtype) if dtype else args[0]
            return x if device is None or device.type == x.device.type else x.to(device)
        result = function(*args, **kwargs)
        if devices == {"cuda"} and isinstance(result, tuple) and torch.is_tensor(result[0]):
            return type(result)([part if part.is_cuda else part.to("cuda") for part in result])
        return result


@pytest.fixture
def load(gpu, tmp_path, monkeypatch):
    """Gives a packed model, and the logits of its expansion on the CPU."""

    def load(kind, device_map):
        with torch._C.DisableTorchFunction():
            config, tensors, floats = quantized(*MODELS[kind])
            expected = floats(TOKENS).logits.detach()
            write(tmp_path, config, tensors)
        options = {"quantization_config": NibblasConfig(), "dtype": torch.float16}
        options["use_kernels"] = False  # or transformers downloads some for a GPU
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained(tmp_path, device_map=device_map, **options), expected

    if not test_cuda.IS_EMULATED:
        yield load
        return
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads would see no GPU
    monkeypatch.setattr(transformers.modeling_utils, "caching_allocator_warmup", lambda *_: None)
    with AsOnACard(gpu):
        yield load


@pytest.mark.parametrize(
    ("kind", "on_cpu"),
    [("llama", "layers.1"), ("qwen3_moe", "experts"), ("gpt_oss", "layers.0.mlp.experts")],
)
def test_a_part_stays_on_the_cpu(load, kind, on_cpu):
    model, expected = load(kind, {"": torch.cuda.current_device(), on_cpu: "cpu"})
    assert formats_of(model)
    for name, weight in model.named_parameters():
        assert weight.device.type == ("cpu" if f".{on_cpu}." in name else "cuda"), name

    with torch.no_grad():
        logits = model(TOKENS.to("cuda")).logits
    assert logits.is_cuda
    assert (logits.float().cpu() - expected).norm() < 0.03 * expected.norm()
    chosen = model.generate(TOKENS.to("cuda"), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert chosen.cpu()[0, -2] == expected[0, -1].argmax()
