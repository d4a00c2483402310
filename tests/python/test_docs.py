"""The examples in the documentation run, and it names everything that is public."""

import re
from pathlib import Path

import nibblas

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def test_the_examples_run(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    model = Path(__file__).parents[1] / "producers" / "fixtures" / "float-llama"
    exec("\n".join(examples), {"model": model, "output": tmp_path / "quantized"})


def test_every_public_name_is_described():
    for name in nibblas.__all__:
        assert re.search(rf"`{name}\b", PAGE), name
        assert getattr(nibblas, name).__doc__
