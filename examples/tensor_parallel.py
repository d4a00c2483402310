"""Run the first MLP of a Llama-like checkpoint with its weights split across processes.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py MODEL_DIR [--format mxfp4]
"""

import argparse

import torch
import torch.distributed as dist

import nibblas
from nibblas.distributed import ColumnParallelLinear, RowParallelLinear

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a checkpoint's folder")
parser.add_argument("--format", help="what to quantize float layers to")
arguments = parser.parse_args()
names = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]

dist.init_process_group("gloo")
with nibblas.open_checkpoint(arguments.model) as checkpoint:
    gate_up = ColumnParallelLinear(names[:2], checkpoint=checkpoint, format=arguments.format)
    down = RowParallelLinear(names[2], checkpoint=checkpoint, format=arguments.format)

torch.manual_seed(0)  # every rank has the same input
x = torch.randn(8, gate_up.in_features)
gate, up = gate_up(x).chunk(2, dim=-1)
y = down(torch.nn.functional.silu(gate) * up)  # the one all-reduce

held = f"{down.inputs.start}:{down.inputs.stop} of {down.in_features}"
print(f"rank {dist.get_rank()} holds {held}, and |y| = {y.norm():.6g}\n", end="")
dist.destroy_process_group()
