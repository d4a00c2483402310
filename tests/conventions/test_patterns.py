"""The regular expressions in a configuration choose the layers that Python's `re` would."""

import itertools
import re

import numpy as np
import pytest
from folders import example, refusal, save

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
            return rng.choice(["^", "$", r"\Z", r"\b", "(?<!a)"])
        if kind == 7:
            return f"({rng.choice(['?=', '?!'])}{random_pattern(rng, depth - 1)})"
        return f"({rng.choice(['', '?:'])}{random_pattern(rng, depth - 1)}){rng.choice(REPEATS)}"

    branches = rng.integers(4, size=rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(pieces)) for pieces in branches)


def overridden(folder, names, pattern):
    """With one group, the tensors are the same whichever group size a layer is given."""
    _, one, config = example("gptq", "int4-g32", (8, 16), name="")
    tensors = {name + suffix: array for name in names for suffix, array in one.items()}
    config["quantization_config"]["dynamic"] = {f"+:{pattern}": {"group_size": 64}}
    return save(folder, tensors, config)


def chosen(folder, names, pattern):
    with nibblas.open_checkpoint(overridden(folder, names, pattern)) as checkpoint:
        return [name for name in names if checkpoint.layers[name].format == "int4-g64"]


def test_random_patterns(tmp_path):
    rng = np.random.default_rng(0)
    written = [r"^(?:a|b1|_\d)\Z", "(a|ab)$|1", "(?i)A|B$", "(?x) a | b ", "(?#|)a", r"\x61b"]
    for pattern in [*written, "[|)]|a$", *(random_pattern(rng, 2) for _ in range(200))]:
        expected = [name for name in NAMES if re.match(pattern, name)]
        assert chosen(tmp_path, NAMES, pattern) == expected, pattern


def test_a_list_of_thousands_of_names(tmp_path):
    """compressed-tensors writes these. Trying them in turn would pass the limit on steps."""
    names = [f"model.layers.{at // 128}.mlp.experts.{at % 128}.up_proj" for at in range(48 * 128)]
    listed = [name for at, name in enumerate(names) if at % 7]
    assert chosen(tmp_path, names, rf"^(?:{'|'.join(map(re.escape, listed))})\Z") == listed


def test_a_pattern_too_large_for_16_bit_offsets(tmp_path):
    pattern = rf"a\.(?:{'|'.join(map(str, range(0, 60_000, 3)))})\.b"
    assert chosen(tmp_path, ["a.7.b", "a.59997.b"], pattern) == ["a.59997.b"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a*)*(a|aa)+[bc]", "limit on steps"),
        ("(?:(?:(?:ab){2000}){2000})", "limit of 64 MiB"),
        ("a)|(b", "parenthesis"),
        ("a|*", "quantifier"),
        ("[a", "]"),
        ("a\\", "at end of pattern"),
    ],
)
def test_a_pattern_that_cannot_be_used(tmp_path, pattern, cause):
    assert cause in refusal(overridden(tmp_path, ["a" * 200], pattern))
