"""Quantizing with statistics of the inputs: an importance, or second moments for error feedback."""

import numpy as np
import pytest
from reference import BF16, GGUF_FORMATS, decode, spec, wide
from samples import assert_same_arrays, gaussian

import nibblas

SEARCHED = [
    *["mxfp4", "nvfp4", "fp8-channel", "int4-g32", "int4-channel", "uint4-g128", "int8-g32"],
    *["uint4-g64-offset", "nf4", *GGUF_FORMATS],
]
SCALED = [*SEARCHED, "mxfp8", "fp8-block", "fp8-tensor"]


def inputs(rng, samples, columns):
    """Correlated, and of uneven sizes, as a real layer's are."""
    mixing = gaussian(rng, (columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.6
    sizes = np.exp(rng.standard_normal(columns) * 0.7)
    return (gaussian(rng, (samples, columns)) @ (mixing * sizes)).astype(np.float32)


def output_error(values, weights, x):
    return np.sum((x @ (values - weights).T) ** 2)


def searched(weights, format):
    return nibblas.quantize(weights, format, rounding="search")


# ---- Importance ----------------------------------------------------------------------------------


@pytest.mark.parametrize("format", SEARCHED)
def test_importance_lowers_the_weighted_error(rng, format):
    weights, importance = gaussian(rng, (40, 300)), np.exp(2 * rng.standard_normal(300))
    plain, weighted = (
        np.sum((decode(q) - weights) ** 2 * importance)
        for q in (
            searched(weights, format),
            nibblas.quantize(weights, format, importance=importance),
        )
    )
    assert weighted < plain * (0.99 if format == "mxfp4" else 0.9)


# The weighted mean square error of llama.cpp's quantizers with the same imatrix, for importances
# whose logarithms have each spread. The weights are Student's t, with the seed 0.
SPREADS = 0.25, 1, 3
LLAMA_CPP_ERRORS = {
    "q4_0": [5.794e-06, 5.206e-06, 2.042e-06],
    "q4_1": [3.642e-06, 3.017e-06, 5.135e-07],
    "q5_0": [1.444e-06, 1.313e-06, 5.861e-07],
    "q5_1": [8.504e-07, 7.004e-07, 1.224e-07],
    "q8_0": [2.458e-08, 2.445e-08, 2.258e-08],
    "iq4_nl": [4.199e-06, 3.707e-06, 1.008e-06],
    "q2_k": [4.925e-05, 3.805e-05, 6.953e-06],
    "q3_k": [1.613e-05, 1.404e-05, 5.365e-06],
    "q4_k": [3.758e-06, 3.143e-06, 6.246e-07],
    "q5_k": [9.525e-07, 8.313e-07, 2.348e-07],
    "q6_k": [2.400e-07, 2.143e-07, 8.663e-08],
    "iq4_xs": [4.294e-06, 3.818e-06, 1.134e-06],
}


def uneven_layer(spread):
    rng = np.random.default_rng(0)
    weights = (rng.standard_t(6, (64, 512)) * 0.02).astype(np.float32)
    return weights, np.exp(spread * rng.standard_normal(512)).astype(np.float32)


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_the_weighted_error_is_below_that_of_llama_cpp(format):
    for spread, theirs in zip(SPREADS, LLAMA_CPP_ERRORS[format], strict=True):
        weights, importance = uneven_layer(spread)
        errors = (decode(nibblas.quantize(weights, format, importance=importance)) - weights) ** 2
        assert np.average(errors.mean(0), weights=importance) < theirs, spread


# ---- Error feedback ------------------------------------------------------------------------------


def gptq(weights, hessian, steps):
    """The paper's loop, on a given int4 grid, and with nibblas's damping and order."""
    diagonal = hessian.diagonal()
    damped = hessian + np.diag(diagonal + diagonal.mean()) / 100
    groups = np.arange(len(diagonal)) // 32
    order = np.lexsort((-diagonal, [-diagonal[groups == each].max() for each in groups]))
    upper = np.linalg.cholesky(np.linalg.inv(damped[np.ix_(order, order)])).T
    rest, steps = weights[:, order], steps[:, order]
    for k in range(len(order)):
        rounded = np.clip(np.rint(rest[:, k] / steps[:, k]), -8, 7) * steps[:, k]
        rest[:, k:] -= np.outer((rest[:, k] - rounded) / upper[k, k], upper[k, k:])
    return rest[:, np.argsort(order)]


@pytest.mark.parametrize("columns", [3, 48, 203])
def test_the_codes_are_those_of_gptq(isa, rng, columns):
    weights, x = gaussian(rng, (53, columns)), inputs(rng, 2000, columns)
    q = nibblas.quantize(weights, "int4-g32", hessian=x.T @ x)
    assert q.g_idx is None
    steps = wide(q.scales).repeat(32, axis=1)[:, :columns]
    same = np.isclose(decode(q), gptq(wide(weights), wide(x.T @ x), steps), atol=1e-6)
    assert same.all(axis=1).mean() > 0.95  # a tie that goes the other way changes the rest of a row


@pytest.mark.parametrize("format", SCALED)
def test_feedback_lowers_the_error_on_other_inputs(rng, format):
    weights, (x, unseen) = gaussian(rng, (20, 300), BF16), np.split(inputs(rng, 3000, 300), 2)
    weighted, fed = (
        output_error(decode(nibblas.quantize(weights, format, **given)), wide(weights), unseen)
        for given in ({"importance": (x * x).sum(0)}, {"hessian": x.T @ x})
    )
    assert fed < 0.4 * weighted


@pytest.mark.parametrize("format", ["int4-g32", "nvfp4", "q4_0", "q4_1"])
def test_a_grid_follows_its_group_to_where_errors_have_moved_it(rng, format):
    """The second group's inputs echo the first's, so it can hold all that the first one misses."""
    weights, x = gaussian(rng, (20, 64)), gaussian(rng, (2000, 32))
    weights[:, 32:] *= 0.01
    x = np.hstack([x, (x + gaussian(rng, x.shape) / 10) * 0.7])
    fed = decode(nibblas.quantize(weights, format, hessian=x.T @ x))
    plain = decode(searched(weights, format))
    assert output_error(fed, weights, x) < 0.1 * output_error(plain, weights, x)


@pytest.mark.parametrize("samples", [16, 64, 128])
def test_few_samples_still_help(rng, samples):
    x = inputs(rng, 2000, 256) + gaussian(rng, (2000, 256)) * 2
    weights, seen = gaussian(rng, (48, 256)), x[:samples]
    fed = decode(nibblas.quantize(weights, "int4-g32", hessian=seen.T @ seen))
    plain = decode(searched(weights, "int4-g32"))
    assert output_error(fed, weights, x[samples:]) < output_error(plain, weights, x[samples:])


# ---- What both promise ---------------------------------------------------------------------------


@pytest.mark.parametrize("format", SCALED)
def test_the_bytes_are_the_same_on_every_tier_and_thread_count(rng, format):
    weights, x = gaussian(rng, (2, 131, 133)), inputs(rng, 300, 133)
    weights[0, 1, :32], weights[0, 2], weights[1, 3, 70] = 0, weights[0, 2] * 1e-38, np.nan
    hessian = np.stack([x.T @ x, x[:40].T @ x[:40]])
    for given in {"hessian": hessian}, {"importance": hessian.diagonal(0, 1, 2)}:
        results = []
        for turn, isa in enumerate(nibblas.available_isas()):
            nibblas.set_isa(isa)
            nibblas.set_threads(1 + turn % 3)
            results.append(nibblas.quantize(weights, format, **given))
            assert_same_arrays(results[-1], results[0])


def test_threads_share_a_large_factor(rng):
    weights, x = gaussian(rng, (100, 1100)), gaussian(rng, (1500, 1100))
    results = []
    for threads in 1, 3:
        nibblas.set_threads(threads)
        results.append(nibblas.quantize(weights, "q4_k", hessian=x.T @ x))
    assert_same_arrays(*results)


@pytest.mark.parametrize("name", ["importance", "hessian"])
def test_experts_take_their_own_statistics_or_share_them(rng, name):
    weights, x = gaussian(rng, (3, 20, 70)), [inputs(rng, 200, 70) for _ in range(3)]
    each = np.stack([one.T @ one if name == "hessian" else (one * one).sum(0) for one in x])
    own, shared = (decode(nibblas.quantize(weights, "nvfp4", **{name: s})) for s in (each, each[0]))
    for i, expert in enumerate(weights):
        assert (own[i] == decode(nibblas.quantize(expert, "nvfp4", **{name: each[i]}))).all()
        assert (shared[i] == decode(nibblas.quantize(expert, "nvfp4", **{name: each[0]}))).all()


@pytest.mark.parametrize("factor", [2.0**-90, 2.0**90])
def test_the_unit_of_the_statistics_does_not_matter(rng, factor):
    weights, x = gaussian(rng, (20, 70)), wide(inputs(rng, 200, 70))
    for name, given in ("hessian", x.T @ x), ("importance", (x * x).sum(0)):
        assert_same_arrays(
            *(nibblas.quantize(weights, "q4_1", **{name: given * f}) for f in (1, factor))
        )


@pytest.mark.parametrize("format", ["int4-g32", "q4_k", "nvfp4", "fp8-block", "bf16"])
def test_statistics_that_tell_nothing_give_a_plain_search(rng, format):
    weights, x = gaussian(rng, (60, 100)), gaussian(rng, (2, 100))
    for given in [
        {"importance": np.zeros(100)},
        {"importance": np.full(100, 7.0)},
        {"hessian": np.zeros((100, 100))},
        {"hessian": x.T @ x},
        {"hessian": 9 - 8 * np.eye(100)},  # which no inputs could give
    ]:
        assert_same_arrays(nibblas.quantize(weights, format, **given), searched(weights, format))


@pytest.mark.parametrize("format", ["int4-g32", "uint4-g32-offset", "q4_k", "q4_1", "nvfp4"])
def test_dead_and_repeated_inputs_are_still_rounded_well(rng, format):
    weights, x = gaussian(rng, (20, 256)), inputs(rng, 1000, 256)
    x[:, :32], x[:, 40::9], x[:, 33], x[:, 50] = 0, 0, x[:, 34], x[:, 50] * 1e4
    plain = decode(searched(weights, format))
    for given in {"hessian": x.T @ x}, {"importance": (x * x).sum(0)}:
        values = decode(nibblas.quantize(weights, format, **given))
        assert output_error(values, weights, x) < output_error(plain, weights, x)
        assert np.std((values - weights)[:, :32]) < 1.1 * np.std((plain - weights)[:, :32])
        assert np.std(values - weights) < 0.3


@pytest.mark.parametrize("format", ["int4-g32", "q4_0", "mxfp4", "nvfp4"])
def test_a_weight_that_is_not_finite_spoils_only_its_block(rng, format):
    weights, x = gaussian(rng, (4, 96)), inputs(rng, 300, 96)
    weights[0, 32], weights[1, 32] = np.nan, np.inf
    values = nibblas.quantize(weights, format, hessian=x.T @ x).dequantize()
    spoilt = np.zeros(weights.shape, bool)
    spoilt[:2, 32 : 32 + spec(format).block[1]] = True
    assert (np.isnan(values) == spoilt).all()
    assert abs(values - weights)[~spoilt].max() < 1.5


@pytest.mark.parametrize("format", [f for f in SCALED if f not in GGUF_FORMATS])
def test_finite_weights_stay_finite(rng, format):
    sizes, x = np.float32([3.4e38, 2e38, 8e37, 1e20, 1e-42]).repeat(8), inputs(rng, 300, 64)
    weights = rng.uniform(-1, 1, (40, 64)).astype(np.float32) * sizes[:, None]
    for given in {"hessian": x.T @ x}, {"importance": (x * x).sum(0)}:
        assert np.isfinite(nibblas.quantize(weights, format, **given).dequantize()).all()


def changed(array, index, value):
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"importance": np.ones(31)}, r"importance has shape \(31,\), but must have \(32,\) or"),
        ({"importance": np.ones((3, 32))}, r"must have \(32,\) or \(2, 32\)"),
        ({"hessian": np.ones((64, 32))}, r"must have \(32, 32\) or \(2, 32, 32\)"),
        ({"importance": changed(np.ones((2, 32)), (1, 5), -1)}, "is -1 for input 5 of expert 1"),
        ({"importance": changed(np.ones(32), 5, np.nan)}, "importance is nan for input 5"),
        ({"hessian": changed(np.eye(32), (5, 5), np.inf)}, "hessian is inf for input 5"),
        ({"hessian": changed(np.eye(32), (5, 31), np.nan)}, "finite and symmetric"),
        ({"hessian": np.tril(np.ones((32, 32)))}, r"has 1 at \[1, 0\] of expert 0, and 0 across"),
        ({"hessian": np.eye(32), "importance": np.ones(32)}, "both given"),
        ({"hessian": np.eye(32), "rounding": "floor"}, 'rounding must be "search"'),
    ],
)
def test_bad_statistics_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        nibblas.quantize(np.ones((2, 4, 32), np.float32), "mxfp4", **given)
