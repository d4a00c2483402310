"""Adds the folders that one release of the command writes: make.py COMMAND FOLDER.

They are never written again. Their values come from the decoder below, which uses only numpy.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "cli"))

from checkpoints import BLOCK, E2M1, decode, fields, gaussian, load, save  # noqa: E402

DENSE = {
    "model.embed_tokens.weight": (4, 64),
    "model.norm.weight": (64,),
    f"{BLOCK}.self_attn.o_proj.weight": (8, 64),
    f"{BLOCK}.self_attn.o_proj.bias": (8,),
    f"{BLOCK}.mlp.down_proj.weight": (16, 128),
}
STACKS = {
    f"{BLOCK}.mlp.experts.gate_up_proj": (2, 32, 64),
    f"{BLOCK}.mlp.experts.down_proj": (2, 32, 32),
}
FORMATS = [
    "mxfp4",
    "nvfp4",
    "mxfp8",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "int4-g32",
    "uint4-g32",
    "int8-channel",
    "uint8-g64",
]
CONVERSIONS = [
    ("int4-g32", "gptq"),
    ("uint4-g32", "gptq"),
    ("int8-channel", "gptq"),
    ("uint4-g32", "awq"),
    ("nvfp4", "modelopt"),
    ("mxfp8", "modelopt"),
    ("fp8-channel", "modelopt"),
    ("mxfp4", "bf16"),
    ("uint4-g32-to-awq", "compressed-tensors"),
]


def decode_gpt_oss(folder):
    tensors, decoded = load(folder), {}
    for name in STACKS:
        blocks, scales = tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        values = E2M1[fields(blocks.reshape(-1, 16), 4)] * 2.0 ** (scales.reshape(-1, 1) - 127.0)
        decoded[name] = values.reshape(*blocks.shape[:2], -1)
    return decoded


def main(command, root):
    values, sources = {}, {}

    def write(name, verb, source, *options):
        words = [command, verb, source, "-o", root / name, *options]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

    def keep(name, decoded):
        sources[name] = name
        values.update({f"{name}/{key}": v.astype(np.float32) for key, v in decoded.items()})

    if not (HERE / "float").exists():
        save(HERE / "float", gaussian(DENSE))
    for format in FORMATS:
        write(format, "quantize", HERE / "float", "--format", format)
        keep(format, decode(root / format))
    write("sharded", "quantize", HERE / "float", "--format", "nvfp4", "--shard-size", "1kB")
    sources["sharded"] = "nvfp4"

    # A conversion keeps the values of its source.
    for source, target in CONVERSIONS:
        shards = ["--shard-size", "1kB"] if target == "awq" else []
        write(f"{source}-to-{target}", "convert", root / source, "--to", target, *shards)
        sources[f"{source}-to-{target}"] = sources[source]

    for model_type, decoder in ("gpt_oss", decode_gpt_oss), ("qwen3_moe", decode):
        shapes = {n: s if decoder is decode_gpt_oss else (2, s[2], s[1]) for n, s in STACKS.items()}
        with TemporaryDirectory() as scratch:
            model = save(Path(scratch) / "in", gaussian(shapes), model_type=model_type)
            write(model_type, "quantize", model, "--format", "mxfp4")
        keep(model_type, decoder(root / model_type))

    np.savez_compressed(root / "values.npz", **values)
    (root / "sources.json").write_text(json.dumps(sources, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
