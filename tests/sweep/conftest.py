import os
import random
import shutil

import pytest
import tiny

# One of each way in which loaders differ. The seeded sample adds others.
USUAL = ["falcon", "gpt_bigcode", "llava", "mamba", "modernbert", "neomme", "olmo_hybrid"]
SAMPLE = 8


def pytest_generate_tests(metafunc):
    if "kind" in metafunc.fixturenames:
        kinds = tiny.model_types()
        if not os.environ.get("NIBBLAS_STRESS"):
            kinds = sorted({*USUAL, *random.Random(0).sample(kinds, SAMPLE)})
        metafunc.parametrize("kind", kinds)


@pytest.fixture
def scratch(tmp_path):
    """Hundreds of models would fill the disk, if each were kept to the end."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def model(kind, scratch):
    try:
        tiny.build(kind).save_pretrained(scratch / "model")
    except (NotImplementedError, ImportError) as error:
        assert kind not in USUAL
        pytest.skip(str(error))
    return scratch / "model"
