"""Random layers, beside their values as the reference decodes them."""

import numpy as np
import reference
import torch
from samples import random_routing, random_weight

import nibblas


def quantized(format, shape, seed=0, **options):
    return random_weight(np.random.default_rng(seed), format, shape, **options)


def values(q):
    return torch.from_numpy(reference.decode(q))


def linear(format="int4-g32", shape=(70, 96), seed=0):
    """A layer with a bias, and a float64 one that equals it."""
    q = quantized(format, shape, seed)
    bias = torch.randn(shape[0])
    exact = torch.nn.Linear(*shape[::-1], dtype=torch.float64)
    exact.load_state_dict({"weight": values(q), "bias": bias})
    return nibblas.nn.Linear(q, bias), exact


def expert_weights(format="mxfp4", experts=5, hidden=96, intermediate=80, projections=2, **options):
    shapes = (experts, projections * intermediate, hidden), (experts, hidden, intermediate)
    return [quantized(format, shape, seed, **options) for seed, shape in enumerate(shapes)]


def routing(tokens, experts=5, top_k=2):
    ids, weights = random_routing(np.random.default_rng(tokens), tokens, experts, top_k)
    return torch.tensor(ids), torch.tensor(weights)


def exact_moe(x, gate_up, down, ids, weights, **options):
    def plain(value):
        return value.detach().double().numpy() if isinstance(value, torch.Tensor) else value

    options = {name: plain(value) for name, value in options.items()}
    decoded = (
        plain(w) if isinstance(w, torch.Tensor) else reference.decode(w) for w in (gate_up, down)
    )
    expected = reference.moe(plain(x), *decoded, ids.numpy(), plain(weights), **options)
    return torch.from_numpy(expected.rows)


def assert_near(actual, expected, bound=1e-4):
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm() / expected.norm()
    assert error <= bound, f"the error is {error:.3g}, above {bound:.3g}"
