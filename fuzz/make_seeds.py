"""Writes fuzz/seeds. Those of `layers` are cut down from the checkpoints in tests/producers."""

import json
import math
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FIXTURES = HERE.parent / "tests/producers/fixtures"
KEPT_TENSORS = re.compile(r"layers\.0\.(?!.*experts\.2).*(k_proj|down_proj|w2)")
IDLE_SETTINGS = re.compile(
    r"observer|_activations|input_tensors|damp|vram|offload|hessian|fallback"
)
INTEGERS = {"I32": "i", "I64": "q"}


def pruned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: pruned(item)
        for key, item in value.items()
        if item is not None and not IDLE_SETTINGS.search(key)
    }


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def layer_lines(fixture: Path) -> Iterator[str]:
    for file in sorted(fixture.glob("*config.json")):
        config = json.loads(file.read_text())
        if file.name == "config.json":
            config = {key: config[key] for key in config if re.match("quant|model_type", key)}
        yield f"@{file.name} {compact(pruned(config))}"
    for file in sorted(fixture.glob("*.safetensors")):
        contents = file.read_bytes()
        start = 8 + int.from_bytes(contents[:8], "little")
        for name, entry in json.loads(contents[8:start]).items():
            if KEPT_TENSORS.search(name):
                words = [name, entry["dtype"], *entry["shape"]]
                if name.endswith(("shape", "g_idx", "qzeros")):
                    layout = f"<{min(math.prod(entry['shape']), 5)}{INTEGERS[entry['dtype']]}"
                    offset = start + entry["data_offsets"][0]
                    words += ["=", *struct.unpack_from(layout, contents, offset)]
                yield " ".join(map(str, words))


def written_seeds() -> dict[str, str]:
    tensors = {
        "__metadata__": {"format": "pt"},
        "a.weight": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]},
        "\u00fc\U0001f600": {"dtype": "F4", "shape": [4], "data_offsets": [8, 10]},
        "empty": {"dtype": "I64", "shape": [0, 3], "data_offsets": [10, 10]},
        "scalar": {"dtype": "U8", "shape": [], "data_offsets": [10, 11], "more": [{"a": 1e3}]},
    }
    index = {"metadata": {"total_size": 12}, "weight_map": {"a": "one", "b": "one", "c": "./two"}}
    awq = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
    return {
        "header/tensors": compact(tensors) + "  \n" + "x" * 11,
        "header/whole-file": "\2\0\0\0\0\0\0\0{}",
        "index/shards": "\ufeff" + json.dumps(index, indent=1),
        "index/overlap": compact({"weight_map": {"b": "one", "c": "both"}}),
        "layers/awq-side-file": f"@quant_config.json {compact(awq)}\n"
        "a.qweight I32 64 1\na.qzeros I32 2 1\na.scales F16 2 8\n",
        "layers/transposed": '@config.json \ufeff{"model_type":"gpt2","limit":Infinity}\n'
        "h.0.mlp.c_fc.weight F32 32 48\nh.0.mlp.c_fc.bias F32 48\n",
        "layers/float-stack": '@config.json {"model_type":"gpt_oss"}\n'
        "mlp.experts.down_proj BF16 2 32 48\nmlp.experts.down_proj_bias BF16 2 48\n",
    }


def main() -> None:
    seeds = written_seeds()
    for fixture in sorted(FIXTURES.iterdir()):
        seeds[f"layers/{fixture.name}"] = "".join(f"{line}\n" for line in layer_lines(fixture))
    shutil.rmtree(HERE / "seeds", ignore_errors=True)
    for name, text in seeds.items():
        file = HERE / "seeds" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
