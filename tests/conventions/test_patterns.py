"""The regular expressions in a configuration choose the layers that Python's `re` would."""

import itertools
import re

import numpy as np
from folders import example, save

import nibblas

NAMES = ["".join(letters) for n in (1, 2, 3) for letters in itertools.product("ab1_", repeat=n)]
ATOMS = [*"ab1_.", r"\d", r"\D", r"\w", r"\.", "[ab]", "[^a]", "[0-9_]", r"[\da]", "[a-]"]
REPEATS = [*[""] * 6, "*", "+", "?", "*?", "+?", "{2}", "{0,2}", "{2,}", "{,1}"]


def random_pattern(rng, depth):
    def piece():
        kind = rng.integers(10 if depth else 7)
        if kind < 6:
            return rng.choice(ATOMS) + rng.choice(REPEATS)
        if kind == 6:
            return rng.choice(["^", "$", "$"])
        if kind == 7:
            return f"({rng.choice(['?=', '?!'])}{random_pattern(rng, depth - 1)})"
        return f"({rng.choice(['', '?:'])}{random_pattern(rng, depth - 1)}){rng.choice(REPEATS)}"

    branches = rng.integers(4, size=rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(pieces)) for pieces in branches)


def test_random_patterns(tmp_path):
    """With one group, the tensors are the same whichever group size a layer is given."""
    _, one, config = example("gptq", "int4-g32", (8, 16), name="")
    tensors = {name + suffix: array for name in NAMES for suffix, array in one.items()}
    rng = np.random.default_rng(0)
    for _ in range(200):
        pattern = random_pattern(rng, 2)
        config["quantization_config"]["dynamic"] = {f"+:{pattern}": {"group_size": 64}}
        with nibblas.open_checkpoint(save(tmp_path, tensors, config)) as checkpoint:
            chosen = [name for name in NAMES if checkpoint.layers[name].format == "int4-g64"]
        assert chosen == [name for name in NAMES if re.match(pattern, name)], pattern
