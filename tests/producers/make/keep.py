"""What every producer's script shares: where its models lie, and how a fixture is kept."""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).resolve().parent.parent
ORIGINALS = TESTS.parent.parent / "build/producers/originals"
VOCABULARY = 32
ROW_STEP = 5
KEPT = ["config.json", "*quant*.json", "*.safetensors", "*.safetensors.index.json"]


def calibration_tokens():
    return np.random.default_rng(0).integers(3, VOCABULARY, (8, 32))


def digest(values):
    """Of float32 values, in which the two zeros count as one."""
    return hashlib.sha256((np.asarray(values, "<f4") + np.float32(0)).tobytes()).hexdigest()[:16]


def as_array(tensor):
    """A tensor's values in float32, and the name of its dtype."""
    return tensor.detach().float().numpy(), str(tensor.dtype).removeprefix("torch.")


def without_paths(value):
    """JSON with every absolute path cut down to its last part."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def keep(name, folder, decoded, rounds_once):
    """Keeps the checkpoint in `folder`, and `decoded`, which maps layers to (values, dtype).

    A producer that rounds each exact value once, to `dtype`, can be matched bit for bit, so a
    digest is enough. Of any other, every few rows are kept as they are.
    """
    fixture = TESTS / "fixtures" / name
    shutil.rmtree(fixture, ignore_errors=True)
    fixture.mkdir(parents=True)
    for file in (file for pattern in KEPT for file in folder.glob(pattern)):
        contents = file.read_bytes()
        if file.suffix == ".json":
            config = json.loads(contents)
            if without_paths(config) != config:
                contents = json.dumps(without_paths(config), indent=2).encode()
        (fixture / file.name).write_bytes(contents)

    record = TESTS / "decoded" / f"{name}.json"
    record.parent.mkdir(exist_ok=True)
    lines = [
        f'  "{layer}": '
        + json.dumps({"shape": values.shape, "dtype": dtype, "digest": digest(values)})
        for layer, (values, dtype) in sorted(decoded.items())
    ]
    record.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    record.with_suffix(".npz").unlink(missing_ok=True)
    if not rounds_once:
        arrays = {layer: values[..., ::ROW_STEP, :] for layer, (values, _) in decoded.items()}
        np.savez_compressed(record.with_suffix(".npz"), **arrays)


def make(write, recipes, rounds_often=(), decode=None):
    """Calls `write(folder, **recipe)` for each recipe, or those named on the command line.

    Given `--decode FOLDER...` instead, it saves what `decode` finds in each, as FOLDER.npz.
    """
    for folder in sys.argv[2:] if sys.argv[1:2] == ["--decode"] else []:
        np.savez(folder, **{layer: values for layer, (values, _) in decode(Path(folder)).items()})
    for name, recipe in recipes.items():
        if name in (sys.argv[1:] or recipes):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                keep(name, folder, write(folder, **recipe), name not in rounds_often)
            print("made", name, flush=True)
