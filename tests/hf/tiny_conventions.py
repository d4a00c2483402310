"""The conventions, in a few lines of PyTorch each: from a weight to its tensors and its values."""

from collections.abc import Callable
from typing import NamedTuple

import torch

GROUP = 32


class Convention(NamedTuple):
    config: dict
    encode: Callable


def words(codes):
    """Eight 4-bit codes to an int32, along the last axis, the first in the lowest bits."""
    codes = codes.to(torch.uint8)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def groups(weight):
    return weight.unflatten(-1, (-1, GROUP))


def symmetric(weight, dtype):
    scales = (groups(weight).abs().amax(-1, keepdim=True) / 7).to(dtype)
    codes = (groups(weight) / scales).round().clamp(-8, 7)
    return (codes + 8).flatten(-2), scales[..., 0], (codes * scales).flatten(-2)


def _compressed_tensors(weight):
    codes, scales, values = symmetric(weight, torch.bfloat16)
    shape = torch.tensor(weight.shape)
    return {".weight_packed": words(codes), ".weight_scale": scales, ".weight_shape": shape}, values


def _gptq(weight):
    """With act-order. Only layers that begin alike share an order, so no two of these do."""
    order = weight[0].argsort()
    codes, scales, values = symmetric(weight[:, order], torch.float16)
    back = order.argsort()
    tensors = {
        ".qweight": words(codes[:, back]).T,
        ".scales": scales.T,
        ".qzeros": words(torch.full(scales.T.shape, 7)),
        ".g_idx": (back // GROUP).int(),
    }
    return tensors, values[:, back]


def _awq(weight):
    def packed(codes):  # even outputs first, in each eight
        return words(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1))

    codes, scales, values = symmetric(weight, torch.float16)
    zeros = torch.full(scales.shape, 8)
    return {".qweight": packed(codes), ".scales": scales.T, ".qzeros": packed(zeros)}, values


def _block_fp8(weight):
    rows, columns = weight.shape
    scales = torch.linspace(0.002, 0.01, -(-rows // 128) * -(-columns // 128))
    scales = scales.view(-(-rows // 128), -1)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale_inv": scales}, codes.float() * spread


def _gpt_oss(weight):
    """From [E, K, N], as transformers holds these experts."""
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks = groups(weight.mT)
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponents).abs()[..., None] - grid).abs().argmin(-1)
    tensors = {
        "_blocks": words(codes + 8 * (blocks < 0)).view(torch.uint8),
        "_scales": (exponents[..., 0] + 127).to(torch.uint8),
    }
    return tensors, (grid[codes] * blocks.sign() * 2**exponents).flatten(-2).mT


def _mlx(weight):
    low, high = groups(weight).aminmax(dim=-1, keepdim=True)
    scales, biases = ((high - low) / 15).bfloat16(), low.bfloat16()
    codes = ((groups(weight) - biases) / scales).round().clamp(0, 15)
    tensors = {
        ".weight": words(codes.flatten(-2)).view(torch.uint32),
        ".scales": scales[..., 0],
        ".biases": biases[..., 0],
    }
    return tensors, (codes * scales + biases).flatten(-2)


def _described(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": True}
INT4 = Convention(
    _described(
        "compressed-tensors",
        format="pack-quantized",
        quantization_status="compressed",
        config_groups={"group_0": {"targets": ["Linear"], "weights": _INT4}},
        ignore=["lm_head", "re:.*\\.gate$"],
    ),
    _compressed_tensors,
)
GPTQ = Convention(_described("gptq", bits=4, group_size=GROUP, sym=True, desc_act=True), _gptq)
AWQ = Convention(_described("awq", bits=4, group_size=GROUP, version="gemm"), _awq)
FP8 = Convention(_described("fp8", fmt="e4m3", weight_block_size=[128, 128]), _block_fp8)
GPT_OSS = Convention(_described("mxfp4"), _gpt_oss)
MLX = Convention({"quantization": {"group_size": GROUP, "bits": 4}}, _mlx)
