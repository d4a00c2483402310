"""Every kind of folder that `quantize` and `convert` write, from one float model."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file

COMMAND = os.environ.get("NIBBLAS_COMMAND", "nibblas")
FIRST_BLOCK = r"re:[^0-9]*[.]0[.]"


class Refused(Exception):
    pass


def run(*words):
    done = subprocess.run([COMMAND, *map(str, words), "--json"], capture_output=True, text=True)
    if done.returncode == 2:
        raise Refused(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def mix(folder, other):
    """Gives the first block of one output the other's layers, unless nearest formats mixed one."""
    config, second = (json.loads((each / "config.json").read_text()) for each in (folder, other))
    if any(len(each["quantization_config"]["config_groups"]) > 1 for each in (config, second)):
        return
    tensors, others = (load_file(each / "model.safetensors") for each in (folder, other))
    first = {name for name in tensors if next(filter(str.isdigit, name.split(".")), "") == "0"}
    tensors = {name: others[name] if name in first else each for name, each in tensors.items()}
    save_file(tensors, folder / "mixed")
    (folder / "mixed").replace(folder / "model.safetensors")
    group = second["quantization_config"]["config_groups"]["group_0"] | {"targets": [FIRST_BLOCK]}
    config["quantization_config"]["config_groups"]["first"] = group
    (folder / "config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Output:
    format: str
    through: tuple = ()  # the targets that it is converted to, in turn
    ignore: str = ""
    beside: str = ""  # the format of the first block
    load: dict = field(default_factory=dict)  # options for transformers

    @property
    def name(self):
        extras = ["partly"] * bool(self.ignore) + [self.beside] * bool(self.beside)
        return "+".join([self.format, *extras, *self.through, *map(str, self.load.values())])

    @property
    def bound(self):
        """The most relative error of a Gaussian matrix. Misplaced values give 1 or more."""
        return 0.2 if "4" in self.format.partition("-")[0] else 0.05

    def write(self, model: Path, scratch: Path, loader=None):
        """Only the last step is for `loader`; the others quantize all they can."""
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        last = ["--loader", loader] if loader else []
        first = ["--loader", "nibblas"] if self.through else last
        first += ["--ignore", self.ignore] if self.ignore else []
        folder = scratch / "quantized"
        run("quantize", model, "-o", folder, "--format", self.format, *first)
        if self.beside:
            run("quantize", model, "-o", scratch / "other", "--format", self.beside, *first)
            mix(folder, scratch / "other")
        for step, target in enumerate(self.through, 1):
            source, folder = folder, scratch / f"{step}-{target}"
            options = last if step == len(self.through) else ["--loader", "nibblas"]
            run("convert", source, "-o", folder, "--to", target, *options)
        return folder

    def attempt(self, model, scratch, loader):
        """The folder and None, or None and the message with which it was refused."""
        try:
            return self.write(model, scratch, loader), None
        except Refused as refusal:
            return None, str(refusal)


CT = "compressed-tensors"
SOME = "down_proj,fc2,dense_4h_to_h,wo,c_proj,output.dense"
COMPRESSED = [
    *map(Output, ["int4-g32", "uint4-g64", "int8-channel", "mxfp4", "mxfp8"]),
    *map(Output, ["fp8-tensor", "fp8-channel", "fp8-block"]),
    Output("nvfp4", load={"dtype": "float32"}),
    Output("int4-g32", ignore=SOME),
    Output("int4-g32", ("gptq", CT)),
    Output("int4-g32", ("gptq", CT), beside="int8-g32"),
]
FLOAT = [Output("int4-g32", ("bf16",))]
GPTQ_AND_AWQ = [
    Output("int4-g32", ("gptq",)),
    Output("uint4-g32", ("gptq",), ignore=SOME),
    Output("int4-g32", ("gptq",), beside="int8-g32"),
    Output("uint4-g32", ("awq",)),
    Output("int4-g32", ("awq",), ignore=SOME),
]
MODELOPT = [Output(each, ("modelopt",)) for each in ("nvfp4", "mxfp8", "fp8-channel", "fp8-block")]
