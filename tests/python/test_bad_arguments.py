"""A bad argument raises ValueError, names the cause, and leaves the output alone."""

import re

import numpy as np
import pytest

import nibblas
from nibblas import Quantized, matmul, matmul_experts, moe, pack, quantize, route


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


W, X, LOGITS = ones(8, 64), ones(2, 64), ones(2, 12)
IDS, P = ones(2, 3, dtype=int), ones(2, 3)
Q = quantize(W, "mxfp4")
STACK = quantize(ones(4, 32, 64), "mxfp4")
DENSE, GATE_UP, DOWN = pack(Q), pack(STACK), pack(quantize(ones(4, 64, 16), "mxfp4"))


def integers(format="uint4-g32", shape=(8, 64), **changes):
    arrays = {"codes": ones(8, 32, dtype=np.uint8), "scales": ones(8, 2), "zeros": 8}
    return Quantized(format, shape, **arrays | changes)


def layer(x=X, gate_up=GATE_UP, down=DOWN, ids=IDS, weights=P, **options):
    return moe(x, gate_up, down, ids, weights, **options)


CASES = [
    (lambda: quantize(W, "mxfp5"), "mxfp5"),
    (lambda: quantize(W, "int4-g24"), "24"),
    (lambda: quantize(W, "int4-g0"), "g0"),
    (lambda: quantize(W, "int4-g32-offset"), "int4-g32-offset"),
    (lambda: quantize(W, "int4-g" + "16" * 30), "int4-g16"),
    (lambda: quantize(W, "mxfp4\0"), "null"),
    (lambda: quantize(W, None), "format is None"),
    (lambda: quantize(W, "mxfp4", rounding="nearest"), "nearest"),
    (lambda: quantize(W, "mxfp4", rounding=4), "4"),
    (lambda: quantize(W, "mxfp4", rounding=-1), "-1"),
    (lambda: quantize(W, "mxfp4", rounding=2**32), "4294967296"),
    (lambda: quantize(W, "mxfp4", rounding=1.0), "rounding is 1.0"),
    (lambda: quantize(W, "nvfp4", rounding="floor"), "floor"),
    (lambda: quantize(W, "mxfp4", scale_dtype=np.float16), "scale_dtype"),
    (lambda: quantize(W, "int4-g32", scale_dtype="double-ish"), "double-ish"),
    (lambda: quantize(W, "mxfp4", global_scale=1), "global_scale"),
    (lambda: quantize(W, "nvfp4", global_scale=0), "0"),
    (lambda: quantize(W, "nvfp4", global_scale=-2), "-2"),
    (lambda: quantize(W, "nvfp4", global_scale=np.nan), "nan"),
    (lambda: quantize(W, "nvfp4", global_scale=[1, 2]), "shape (2,)"),
    (lambda: quantize(W.astype(np.float64), "mxfp4"), "float64"),
    (lambda: quantize(W[0], "mxfp4"), "(64,)"),
    (lambda: quantize(W[:0], "mxfp4"), "(0, 64)"),
    (lambda: quantize(W[None, None], "mxfp4"), "(1, 1, 8, 64)"),
    (lambda: integers(shape=(8, -64)), "-64"),
    (lambda: integers(shape=64), "shape is 64"),
    (lambda: integers(shape=(8, 2**70)), str(2**70)),
    (lambda: integers(shape=(2**40, 2**40)), str(2**40)),
    (lambda: integers(origin=(-1, 0)), "-1"),
    (lambda: integers(codes=ones(8, 64, dtype=np.uint8)), "codes has shape (8, 64)"),
    (lambda: integers(codes=ones(8, 32, dtype=np.int8)), "codes has dtype int8"),
    (lambda: integers(scales=ones(2, 8)), "scales has shape (2, 8), but must have (8, 2)"),
    (lambda: integers(scales=ones(8, 1)), "scales has shape (8, 1)"),
    (lambda: integers(scales=ones(8, 2, dtype=np.uint8)), "scales has dtype uint8"),
    (lambda: integers(scales=None), "needs scales"),
    (lambda: integers(zeros=None), "needs zeros"),
    (lambda: integers(zeros=16), "16"),
    (lambda: integers(zeros=256), "zeros holds 256"),
    (lambda: integers(zeros=-1), "zeros holds -1"),
    (lambda: integers(zeros=0.5), "zeros has dtype float64"),
    (lambda: integers(offsets=0.5), "takes no offsets"),
    (lambda: integers("int4-g32"), "takes no zeros"),
    (lambda: integers("mxfp4", zeros=None), "scales has dtype float32"),
    (lambda: integers(global_scale=2), "takes no global_scale"),
    (lambda: integers(g_idx=np.full(64, 2)), "2"),
    (lambda: integers(g_idx=np.full(64, -1)), "-1"),
    (lambda: integers(g_idx=np.full(64, 2**32)), "g_idx holds 4294967296"),
    (lambda: integers(g_idx=np.zeros(63, int)), "g_idx has shape (63,)"),
    (lambda: integers("mxfp4", scales=Q.scales, zeros=None, g_idx=np.zeros(64, int)), "g_idx"),
    (lambda: Q[::2], "step"),
    (lambda: Q[3], "by 3"),
    (lambda: Q[5:5], "leaves nothing"),
    (lambda: Q[:, :, :], "2 axes"),
    (lambda: Q[:, 0.5:], "0.5"),
    (lambda: Q.dequantize(out=ones(8, 63)), "(8, 63)"),
    (lambda: pack(W), "ndarray"),
    (lambda: pack([]), "0"),
    (lambda: pack([Q, quantize(W, "nvfp4")]), "nvfp4"),
    (lambda: pack([Q, Q[:, :32]]), "32"),
    (lambda: pack([Q, STACK]), "4"),
    (lambda: pack([integers(), integers(scales=ones(8, 2, dtype=np.float16))]), "dtype"),
    (lambda: matmul(X, Q), "nibblas.pack"),
    (lambda: matmul(X, GATE_UP), "4"),
    (lambda: matmul(X[:, :63], DENSE), "63"),
    (lambda: matmul(X[:0, :63], DENSE), "63"),
    (lambda: matmul(X.astype(np.int32), DENSE), "int32"),
    (lambda: matmul(np.float32(1), DENSE), "shape ()"),
    (lambda: matmul(X, DENSE, ones(9)), "9"),
    (lambda: matmul(X, DENSE, ones(0)), "bias"),
    (lambda: matmul(X, DENSE, ones(2, 8)), "bias"),
    (lambda: matmul(X, DENSE, precision="exact"), "'exact', but must be one of: accurate, fast"),
    (lambda: matmul(X, DENSE, precision=1), "precision is 1"),
    (lambda: matmul(X, DENSE, out=ones(8, 2)), "(8, 2)"),
    (lambda: matmul(X, DENSE, out=[0] * 8), "list"),
    (lambda: matmul(X, DENSE, out=ones(2, 8, dtype=np.float64)), "float64"),
    (lambda: matmul(X, DENSE, out=np.broadcast_to(ones(8), (2, 8))), "read-only"),
    (lambda: matmul(X, DENSE, out=X[:, :8]), "overlap"),
    (lambda: matmul(X, DENSE, out=ones(2, 8), out_dtype=np.float16), "float16"),
    (lambda: matmul(X, DENSE, out_dtype=np.int8), "int8"),
    (lambda: matmul_experts(ones(6, 64), GATE_UP, IDS), "(6, 64)"),
    (lambda: matmul_experts(X, GATE_UP, P), "ids has dtype float32"),
    (lambda: matmul_experts(X, GATE_UP, IDS, ones(32)), "bias"),
    (lambda: route(LOGITS, 0), "top_k is 0"),
    (lambda: route(LOGITS, 13), "top_k is 13"),
    (lambda: route(LOGITS, 2, scoring="tanh"), "tanh"),
    (lambda: route(LOGITS, 2, correction_bias=ones(11)), "(11,)"),
    (lambda: route(LOGITS, 2, groups=5, top_groups=1), "5"),
    (lambda: route(LOGITS, 2, groups=4, top_groups=7), "7"),
    (lambda: route(LOGITS, 5, groups=4, top_groups=1), "5"),
    (lambda: route(LOGITS, 2, scaling_factor=0), "scaling_factor is 0"),
    (lambda: layer(x=ones(2, 63)), "63"),
    (lambda: layer(ids=IDS[:1]), "ids has shape (1, 3)"),
    (lambda: layer(weights=P[:, :2]), "weights has shape (2, 2)"),
    (lambda: layer(down=GATE_UP), "32"),
    (lambda: layer(gate_up=pack(STACK[:3])), "3"),
    (lambda: layer(activation="relu2"), "32"),
    (lambda: layer(activation="swish"), "swish"),
    (lambda: layer(limit=7), "limit"),
    (lambda: layer(activation="clamped_swiglu", limit=-3), "-3"),
    (lambda: layer(activation="clamped_swiglu", alpha="1"), "alpha is '1'"),
    (lambda: layer(gate_up_bias=ones(4, 31)), "31"),
    (lambda: layer(down_bias=ones(3, 64)), "down_bias"),
    (lambda: layer(expert_map=[0, 1, 9]), "9"),
    (lambda: layer(expert_map=[[0, 1]]), "(1, 2)"),
    (lambda: nibblas.repeat_heads(X, 4, "shuffled"), "shuffled"),
    (lambda: nibblas.repeat_heads(X.astype(object), 4), "object"),
    (lambda: nibblas.repeat_heads(X, 4, out=ones(4, 64, dtype=np.int32)), "int32"),
    (lambda: nibblas.matmul_scratch_size(DENSE, -1), "-1"),
    (lambda: nibblas.set_threads(-1), "-1"),
    (lambda: nibblas.set_threads(2.5), "2.5"),
    (lambda: nibblas.set_threads(2**31), "2147483648"),
    (lambda: nibblas.set_isa("z80"), "z80"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
def test_is_refused(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_a_refused_call_writes_nothing():
    out = np.full((2, 64), 7, np.float32)
    with pytest.raises(ValueError, match="expert_map"):
        layer(expert_map=[0, 1, 9], out=out)
    assert (out == 7).all()
    assert (layer(out=out) != 7).all()


def test_arrays_that_change_after_they_were_checked():
    g_idx = np.zeros(64, np.int32)
    q = integers(g_idx=g_idx)
    g_idx[5] = 12345
    for call in [q.dequantize, lambda: pack(q)]:
        with pytest.raises(ValueError, match="12345"):
            call()
