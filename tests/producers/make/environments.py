"""Each producer's own Python environment, installed under build/producers on first use."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE.parents[2] / "build/producers"

RECENT = ["torch==2.16.0", "transformers==5.27.1", "accelerate==1.16.0"]
# In the order in which they run: MLX converts a fixture that the first one makes.
PACKAGES = {
    "transformers": RECENT,
    "llmcompressor": ["llmcompressor==0.15.0", "compressed-tensors==0.20.1", "torch==2.14.1"],
    "llmcompressor_0_8": ["llmcompressor==0.8.1", "compressed-tensors==0.12.2"],
    "gptqmodel": ["gptqmodel==7.7.0", *RECENT],
    "autoawq": ["autoawq==0.2.9", "torch==2.8.0", "transformers==4.51.3"],
    "modelopt": ["nvidia-modelopt==0.49.0", "torch==2.14.1", *RECENT[1:]],
    "quark": ["amd-quark==0.13", *RECENT],
    "mlx": ["mlx[cpu]==0.32.5", "mlx-lm==0.32.2"],
}


def call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def install(producer):
    """Returns the folder of the environment's programs."""
    uv, environment = WORK / "uv/bin/uv", WORK / producer
    if not uv.exists():
        call(sys.executable, "-m", "venv", WORK / "uv")
        pins = HERE.parents[2] / "scripts/pins.txt"
        call(WORK / "uv/bin/pip", "install", "--quiet", "--constraint", pins, "uv")
    if not environment.exists():
        print(f"Installing {' '.join(PACKAGES[producer])}", flush=True)
        call(uv, "venv", "--quiet", "--python", sys.executable, environment)
    call(uv, "pip", "install", "--quiet", "--python", environment, *PACKAGES[producer])
    return environment / "bin"


def run(producer, script, *arguments):
    """Runs a script of this folder in a producer's environment, and logs what it prints."""
    programs = install(producer)
    variables = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",  # some producers compile with ninja
        "GPTQMODEL_CPU_WORKERS": "2",  # with two cores, its own default is too few to start
    }
    log = WORK / f"{producer}.log"
    with log.open("w") as output:
        command = [programs / "python", HERE / script, *arguments]
        try:
            call(*command, cwd=WORK, env=os.environ | variables, stdout=output, stderr=output)
        except subprocess.CalledProcessError:
            sys.exit(f"{script} failed; see {log}")
