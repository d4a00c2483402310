"""Torch tensors give the bits that NumPy arrays do, as tensors, without being copied."""

import pickle
import re

import numpy as np
import pytest
import torch
from reference import BF16, E4M3, E8M0, FLOATS
from samples import FORMATS, arrays_of, assert_same_bits, gaussian, random_arrays, random_weight
from tensors import assert_holds, tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import nibblas
from nibblas import Quantized


def negated_view(values):
    """The same values, stored negated behind torch's negative bit."""
    return torch._neg_view(-values)


@pytest.fixture
def weight(rng):
    return nibblas.pack(random_weight(rng, "mxfp4", (40, 96)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_x_in_any_shape_and_layout(rng, weight, dtype):
    whole, bias = gaussian(rng, (4, 6, 192), dtype), gaussian(rng, (80,), dtype)
    cuts = [np.s_[..., :96], np.s_[0, 0, 96:], np.s_[:, 2, 5:101], np.s_[:, :3, :96]]
    cuts += [np.s_[..., ::2], np.s_[None, ::2, None, :, :96]]
    views = [(tensor(whole)[cut], whole[cut]) for cut in cuts]
    x, array = views[0]
    views += [(x.transpose(0, 1), array.swapaxes(0, 1)), (negated_view(x), array)]
    views += [(x[0, 0].expand(5, 96), np.broadcast_to(array[0, 0], (5, 96)))]
    for x, array in views:
        expected = nibblas.matmul(array, weight, bias[::2])
        assert_holds(nibblas.matmul(x, weight, tensor(bias)[::2]), expected)
    assert nibblas.matmul(x[:0], weight).shape == (0, 40)


@pytest.mark.parametrize("rows", [3, 2000])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_results_are_ordinary_tensors(rng, weight, dtype, rows):
    x = gaussian(rng, (rows, 96))
    y = nibblas.matmul(tensor(x), weight, out_dtype=getattr(torch, dtype.name))
    other = nibblas.matmul(tensor(-x), weight, out_dtype=dtype)
    assert_holds(y, nibblas.matmul(x, weight, out_dtype=dtype))
    assert (y._base, y.is_contiguous()) == (None, True)
    assert y.data_ptr() != other.data_ptr()


def test_out_in_any_layout(rng, weight):
    x = gaussian(rng, (2, 3, 96))
    expected = nibblas.matmul(x, weight, out_dtype=BF16)
    for cut in [np.s_[:2, :3, :40], np.s_[:2, ::2, 5:45], np.s_[::2, 1:4, ::2]]:
        for view in [lambda out: out, torch._neg_view]:
            canvas = torch.zeros(4, 6, 80, dtype=torch.bfloat16)
            out = view(canvas[cut])
            assert nibblas.matmul(tensor(x), weight, out=out) is out
            assert_holds(out, expected)
            canvas[cut] = 0
            assert not canvas.any()


def test_arrays_and_tensors_mix_on_the_cpu(rng, weight):
    x, bias = gaussian(rng, (3, 96)), gaussian(rng, (40,))
    expected = nibblas.matmul(x, weight, bias)
    assert_same_bits(nibblas.matmul(x, weight, tensor(bias)), expected)
    assert_holds(nibblas.matmul(x, weight, bias, out=torch.empty(3, 40)), expected)
    assert_same_bits(nibblas.matmul(tensor(x), weight, bias, out=np.empty_like(expected)), expected)


def test_row_strides_need_no_copy(weight, monkeypatch):
    x, out = torch.ones(2, 50, 200)[..., :96], torch.zeros(2, 50, 60)[..., 9:49]
    calls = []
    monkeypatch.setattr(nibblas._core, "matmul", lambda *arguments: calls.append(arguments))
    nibblas.matmul(x, weight, out=out)
    addresses = [array.layout()[0] for array, _ in calls[0][1:3]]
    assert addresses == [x.data_ptr(), out.data_ptr()]


def test_experts(rng):
    gate_up, down = (nibblas.pack(random_weight(rng, "nvfp4", (4, n, 32))) for n in (64, 32))
    x, logits, bias = (gaussian(rng, shape, BF16) for shape in [(2, 3, 32), (2, 3, 6), (4, 32)])
    ids, weights = nibblas.route(logits, 2, correction_bias=logits[0, 0])
    routing = nibblas.route(tensor(logits), 2, correction_bias=tensor(logits)[0, 0])
    assert_holds(routing[0], ids)
    assert_holds(routing[1], weights)

    ids, weights = ids.astype(np.int64), weights.astype(BF16)
    ids[0, 0] = 2**32 + 1, 1 - 2**32
    wide = tensor(ids.T.copy()).permute(2, 1, 0)
    assert_holds(
        nibblas.matmul_experts(tensor(x), down, wide, tensor(bias)),
        nibblas.matmul_experts(x, down, ids, bias),
    )
    options = {"down_bias": bias, "expert_map": np.array([3, -1, 0, 1, -1, 2])}
    as_tensors = {name: tensor(array) for name, array in options.items()}
    assert_holds(
        nibblas.moe(tensor(x), gate_up, down, wide, tensor(weights), **as_tensors),
        nibblas.moe(x, gate_up, down, ids, weights, **options),
    )


@pytest.mark.parametrize("dtype", [BF16, E4M3, np.bool_, np.int64, np.complex64], ids=str)
def test_repeat_heads(rng, dtype):
    x = rng.integers(2, size=(3, 5, 2)).astype(dtype)
    expected = np.repeat(x.swapaxes(1, 2), 3, axis=1)
    assert_holds(nibblas.repeat_heads(tensor(x).mT, 6, "interleaved"), expected)


def test_repeat_heads_with_the_conjugate_bit():
    x = torch.randn(3, 2, 4, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(nibblas.repeat_heads(x.conj(), 4), x.conj().repeat(1, 2, 1))
    out = nibblas.repeat_heads(x, 4, out=torch.empty(3, 4, 4, dtype=x.dtype).conj())
    assert torch.equal(out, x.repeat(1, 2, 1))


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_gives_tensors(rng, format):
    values = gaussian(rng, (2, 130, 96), BF16)
    expected = nibblas.quantize(values, format)
    q = nibblas.quantize(torch.nn.Parameter(tensor(values.swapaxes(1, 2)).mT), format)
    for name, array in arrays_of(expected).items():
        assert_holds(getattr(q, name), array)
    shard = pickle.loads(pickle.dumps(q[1, 3:, 5:]))
    assert_holds(shard.dequantize(), expected[1, 3:, 5:].dequantize())
    assert (q.nbytes, q.device) == (expected.nbytes, "cpu")


@pytest.mark.parametrize("format", FORMATS)
def test_quantized_borrows_tensors(rng, format):
    arrays = random_arrays(rng, format, (2, 130, 256))
    tensors = {name: tensor(array) for name, array in arrays.items()}
    q, expected = (Quantized(format, (2, 130, 256), **given) for given in (tensors, arrays))
    for name, given in tensors.items():
        assert getattr(q, name).data_ptr() == given.data_ptr()
        given.share_memory_()  # which moves its storage
    x = gaussian(rng, (3, 256))
    assert_same_bits(*(nibblas.matmul(x, nibblas.pack(each[1])) for each in (q, expected)))


@pytest.mark.parametrize(
    ("format", "name", "convert"),
    [
        ("mxfp8", "codes", lambda codes: tensor(codes.view(E4M3))),
        ("mxfp4", "codes", lambda codes: tensor(codes).view(torch.float4_e2m1fn_x2)),
        ("mxfp4", "scales", lambda scales: tensor(scales.view(E8M0))),
        ("nvfp4", "scales", lambda scales: tensor(scales.view(E4M3).T).T),
        ("nvfp4", "global_scale", float),
        ("bf16", "codes", lambda codes: tensor(codes.view(BF16))),
        ("int8-g32", "codes", lambda codes: tensor((codes.astype(int) - 128).astype(np.int8))),
        ("fp8-tensor", "scales", lambda scales: torch.tensor(scales.item())),
        ("int4-g32", "scales", lambda scales: negated_view(tensor(scales).double())),
        ("uint4-g32", "zeros", lambda zeros: tensor(zeros).long()),
    ],
)
def test_other_spellings_of_a_tensor(rng, format, name, convert):
    q = random_weight(rng, format, (10, 64), np.float32)
    tensors = {name: tensor(array) for name, array in arrays_of(q).items()}
    other = Quantized(format, q.shape, **tensors | {name: convert(getattr(q, name))})
    assert_holds(getattr(other, name), getattr(q, name))


def test_act_order_from_tensors(rng):
    q = random_weight(rng, "uint4-g32", (10, 64), act_order=True)
    other = Quantized(q.format, q.shape, **{k: tensor(v) for k, v in arrays_of(q).items()})
    assert_holds(other[:, 7:].dequantize(), q[:, 7:].dequantize())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_no_gradient_is_lost_silently(weight):
    x, bias = torch.ones(2, 96), torch.zeros(40)
    for name, given in [("x", x), ("bias", bias), ("out", torch.empty(2, 40))]:
        arguments = {"x": x, "weight": weight, name: torch.nn.Parameter(given)}
        with pytest.raises(ValueError, match=f"{name} requires a gradient"):
            nibblas.matmul(**arguments)
        with torch.no_grad():
            assert torch.equal(nibblas.matmul(**arguments), nibblas.matmul(x, weight))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x requires a gradient"):
        nibblas.matmul(forward_ad.make_dual(x, x), weight)


def test_autograd_notices_that_out_was_overwritten(weight):
    out = torch.ones(2, 40)
    loss = (out * torch.ones(40, requires_grad=True)).sum()
    nibblas.matmul(torch.ones(2, 96), weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_empty_batches_and_empty_arguments(rng):
    stack, x = nibblas.pack(random_weight(rng, "mxfp4", (4, 32, 32))), torch.ones(0, 32)
    ids, weights = nibblas.route(torch.ones(0, 4), 2)
    assert nibblas.matmul_experts(x, stack, ids).shape == (0, 2, 32)
    assert nibblas.moe(x, stack, stack, ids, weights, "relu2").shape == (0, 32)
    with pytest.raises(ValueError, match="bias"):
        nibblas.matmul_experts(x, stack, ids, bias=torch.ones(0))


def test_tracing_is_refused(weight):
    with pytest.raises(ValueError, match="x is being traced"):
        make_fx(lambda x: nibblas.matmul(x, weight))(torch.ones(2, 96))


def freed(x):
    x.untyped_storage().resize_(0)
    return x


def fake(x):
    return torch._subclasses.FakeTensorMode().from_tensor(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"x": x.double()}, "x has dtype float64"),
        (lambda x: {"x": x.to("meta")}, "x is on meta"),
        (lambda x: {"x": x.to_sparse()}, "x is a sparse"),
        (lambda x: {"x": freed(x[1:])}, "(1, 96) has no memory"),
        (lambda x: {"x": x, "bias": freed(torch.ones(40))}, "(40,) has no memory"),
        (lambda x: {"x": fake(x)}, "x is a FakeTensor"),
        (lambda x: {"x": x, "out": torch.empty(40).expand(2, 40)}, "out has strides (0, 1)"),
        (lambda x: {"x": x, "out": x[:, :40]}, "overlap"),
        (lambda x: {"x": x, "out_dtype": torch.int8}, "int8"),
    ],
)
def test_is_refused(weight, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        nibblas.matmul(weight=weight, **arguments(torch.ones(2, 96)))


def test_a_shape_comes_from_a_meta_tensor():
    for shape, bits in ((24, 512), 4), ((3, 24, 1024), 8):
        codes = torch.empty(shape, dtype=torch.int32, device="meta")
        assert nibblas.layouts.marlin_repacked_shape(codes, bits) == (256, 384)
    with pytest.raises(ValueError, match="1 to 3 axes"):
        nibblas.layouts.marlin_repacked_shape(codes[:0], 8)
