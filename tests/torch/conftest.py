import functools

import pytest
import torch
from ranks import Ranks


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.close()


@pytest.fixture(params=[2, 3])
def on_ranks(request, ranks):
    """Runs a function on every rank of a group of 2, and again of 3."""
    return functools.partial(ranks.run, request.param)
