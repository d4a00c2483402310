"""Lets vLLM's GPU wheel build its models and load their weights on a machine with no GPU.

vLLM chooses its schemes and kernels as on an H100, and its tensors lie in host memory. Its compiled
code is left out, so nothing can be repacked or run.
"""

import os
import sys
import tempfile
from functools import cache
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

COMPILED = ["_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"]
# Those that are looked up, or asked what the card supports, while a model is built.
OPERATORS = """
    cutlass_scaled_mm_supports_fp8 cutlass_scaled_mm_supports_block_fp8 cutlass_group_gemm_supported
    silu_and_mul mul_and_silu gelu_and_mul gelu_tanh_and_mul fatrelu_and_mul silu_and_mul_with_clamp
    gelu_new gelu_fast gelu_quick relu_squared rotary_embedding
"""
UNSET = 0x6B
H100 = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132
)


@cache
def _start():
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR", "DO_NOT_TRACK": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton, though it finds no driver
    sys.modules |= {f"vllm.{name}": MagicMock() for name in COMPILED}
    torch.cuda.get_device_properties = lambda *_, **__: H100
    torch.cuda.get_device_capability = lambda *_, **__: (H100.major, H100.minor)
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: "cpu"
    for name in OPERATORS.split():
        setattr(torch.ops._C, name, lambda *_: True)

    import humming.device
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    humming.device.DeviceInfo.sm_version = 10 * H100.major

    class Hopper(NonNvmlCudaPlatform):
        device_type = device_name = "cpu"
        dist_backend = "gloo"
        device_count = classmethod(lambda cls: 1)
        is_pin_memory_available = classmethod(lambda cls: False)
        import_kernels = classmethod(lambda cls: None)

        @classmethod
        def get_attn_backend_cls(cls, _, attn_selector_config, **__):
            # Attention has no weights, and most of its kernels refuse tiny heads.
            name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
            return AttentionBackendEnum[name].get_path()

    vllm.platforms.current_platform = Hopper()

    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.attention.backends.mla.prefill import selector

    selector._auto_select_mla_prefill_backend = lambda _: MagicMock()
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()


def architectures():
    _start()
    from vllm.model_executor.models import ModelRegistry

    return ModelRegistry.models


def gptq_override(rules, module):
    _start()
    from vllm.model_executor.layers.quantization.utils.gptq_utils import match_dynamic_override

    return match_dynamic_override(rules, module)


def model_classes():
    """The class of each architecture that vLLM can import here."""
    _start()
    from vllm.model_executor.models import ModelRegistry

    found = {name: ModelRegistry._try_load_model_cls(name) for name in architectures()}
    return {name: each for name, each in found.items() if each}


def load(folder):
    """vLLM's own model for the checkpoint."""
    _start()
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry
    from vllm.model_executor.models.interfaces import SupportsLoRA
    from vllm.utils.torch_utils import set_default_torch_dtype

    # Models that run on transformers' code note their fused sets in a table that they all share.
    SupportsLoRA.packed_modules_mapping.clear()
    registry._run_in_subprocess = lambda inspect: inspect()
    config = EngineArgs(
        str(folder),
        model_impl="vllm",
        skip_tokenizer_init=True,
        enforce_eager=True,
        language_model_only=True,
        use_tqdm_on_load=False,
    ).create_engine_config()
    with set_default_torch_dtype(config.model_config.dtype), set_current_vllm_config(config):
        model = initialize_model(config)
        weights = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        for each in model.parameters():
            each.data.reshape(-1).view(torch.uint8).fill_(UNSET)
        model.load_weights(weights)
    return model


def is_unset(parameter):
    """Whether loading left the parameter, or as much as one of its rows, as it was."""
    rows = parameter.data.reshape(-1).view(torch.uint8)
    rows = rows.view(-1, parameter.shape[-1] * parameter.itemsize) if parameter.ndim > 1 else rows
    return bool((rows == UNSET).all(-1).any())
