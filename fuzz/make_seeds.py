"""Writes fuzz/seeds. Those of `layers` are cut down from the checkpoints in tests/producers."""

import json
import math
import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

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


def bitsandbytes_lines(name: str, shape: list[int], is_nested: bool) -> str:
    twelfths = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3], np.float32)
    table = " ".join(map(str, (np.concatenate([twelfths, -twelfths]) / 12).view(np.int32)))
    state: dict[str, Any] = {"quant_type": "fp4", "blocksize": 64, "shape": shape}
    blocks = math.ceil(math.prod(shape) / 64)
    parts = [f"quant_map F32 16 = {table}", f"absmax {'U8' if is_nested else 'F32'} {blocks}"]
    if is_nested:
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.5}
        parts += ["nested_absmax F32 1", "nested_quant_map F32 256"]
    parts.append(f"quant_state.bitsandbytes__fp4 U8 160 = {compact(state)}")
    codes = f"{name} U8 {math.ceil(math.prod(shape) / 2)} 1\n"
    return codes + "".join(f"{name}.{part}\n" for part in parts)


def dialect_seeds() -> dict[str, str]:
    """Methods and arrangements that no fixture has."""
    groups = {"bits": 4, "group_size": 32}
    pattern = {r"^(?:a|b\.\d+)\Z|c[.]{,2}": {"bits": 8}, "a": {"sym": False}}
    by_group = {"dtype": "int4", "qscheme": "per_group", "group_size": 32}
    by_channel = {"weight": {"dtype": "uint4", "qscheme": "per_channel"}}
    int8 = {"_type": "Int8WeightOnlyConfig", "_data": {"group_size": 32}}
    methods: dict[str, tuple[dict[str, Any], str]] = {
        "auto-round": (
            groups | {"packing_format": "auto_round", "sym": False, "extra_config": pattern},
            "a.qweight I32 8 8\na.qzeros I32 2 1\na.scales F16 2 8\na.g_idx I32 64 = 0\n",
        ),
        "quark": (
            {
                "global_quant_config": {"weight": by_group},
                "layer_quant_config": {"*[!a]": by_channel},
            },
            "a.weight I32 64 1\na.weight_zero_point I32 2 1 = 0\na.weight_scale F16 2 8\n"
            "b.weight I32 8 8\nb.weight_zero_point I32 1\nb.weight_scale F16 8\n",
        ),
        "modelopt_fp4": (
            {"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32},
            "e.down_proj U8 2 32 24\ne.down_proj_weight_scale F8_E4M3 2 2 24\n"
            "e.down_proj_weight_scale_2 F32\ne.down_proj_bias F32 2 24\n",
        ),
        "fp8": ({}, "e.gate_up_proj F8_E4M3 2 8 32\ne.gate_up_proj_scale_inv F32 2 2 1\n"),
        "mxfp8": ({"weight_block_size": [32, 32]}, "a.weight F8_E4M3 40 64\na.scale U8 2 2\n"),
        "w4afp8": ({"group_size": 32}, "a.weight I8 8 32\na.weight_scale_inv BF16 8 2\n"),
        "bitsandbytes": (
            {"load_in_4bit": True},
            bitsandbytes_lines("a.weight", [5, 9], is_nested=False)
            + bitsandbytes_lines("e.down_proj", [2, 3, 96], is_nested=True),
        ),
        "torchao": (
            {"quant_type": {"default": int8}},
            "a._weight_qdata I8 8 64\na._weight_scale F32 8 2\nb.codes I16 8 8\n",
        ),
    }
    return {
        f"layers/dialect-{method}": "@config.json "
        + compact({"quantization_config": {"quant_method": method} | settings})
        + f"\n{tensors}"
        for method, (settings, tensors) in methods.items()
    }


def gguf_bytes(write: Callable[[gguf.GGUFWriter], None], **options: Any) -> bytes:
    """The parts of a split file follow each other."""
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "a.gguf"), "llama", **options)
        write(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return b"".join(file.read_bytes() for file in sorted(Path(folder).iterdir()))


def gguf_seed(formats: str, **options: Any) -> bytes:
    """A stack in each format, with what may lie beside it."""

    def write(writer: gguf.GGUFWriter) -> None:
        if not options:
            writer.add_custom_alignment(8)
        writer.add_token_list(["a", "bc"])
        writer.add_token_scores([0.5, 1.0])
        for name in formats.split():
            kind = gguf.GGMLQuantizationType[name.upper()]
            blocks = np.arange(2 * gguf.GGML_QUANT_SIZES[kind][1]).astype(np.uint8)
            writer.add_tensor(f"{name}.weight", blocks.reshape(2, 1, -1), raw_dtype=kind)
        for extra in "scale", "bias":
            writer.add_tensor(f"{name}.{extra}", np.ones(2, np.float32))

    return gguf_bytes(write, **options)


def float_gguf_seed() -> bytes:
    def write(writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(2)
        writer.add_head_count([4, 4])
        for name, shape in {"token_embd": (1, 32), "blk.1.ffn_down_exps": (2, 1, 256)}.items():
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float16))

    return gguf_bytes(write)


def gguf_seeds() -> dict[str, bytes]:
    return {
        "gguf/blocks": gguf_seed("f16 q5_1 mxfp4 nvfp4"),
        "gguf/super-blocks": gguf_seed("q3_k iq2_xs q4_k"),
        "gguf/floats": float_gguf_seed(),
        "gguf/split": gguf_seed("f32 q8_0", split_max_tensors=2),
    }


def main() -> None:
    seeds = written_seeds() | dialect_seeds()
    for fixture in sorted(FIXTURES.iterdir()):
        seeds[f"layers/{fixture.name}"] = "".join(f"{line}\n" for line in layer_lines(fixture))
    shutil.rmtree(HERE / "seeds", ignore_errors=True)
    for name, contents in ({n: text.encode() for n, text in seeds.items()} | gguf_seeds()).items():
        file = HERE / "seeds" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(contents)


if __name__ == "__main__":
    main()
