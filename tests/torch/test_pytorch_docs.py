"""The examples in the documentation run, and it names everything that is public."""

import re
from pathlib import Path

import pytest

from nibblas import distributed, nn, ops

PAGE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()


def test_the_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("module", [nn, ops, distributed])
def test_every_public_name_is_described(module):
    for name in module.__all__:
        assert re.search(rf"`{name}\b", PAGE), name
