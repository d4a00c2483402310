"""A step of QLoRA. Each library has a process of its own, which runs this module."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import nibblas.hf
from bench.models import checkpoints
from bench.plan import Plan
from bench.targets import Goal, Result
from bench.timing import FEWEST_ROUNDS, Amount, Timing

PEER = "bitsandbytes"
SPEED, TOKENS = 3, 512
SHARE = 8  # of Llama-3.2-1B's layers and vocabulary, one part in this many is kept
FORMATS = "int4-g64", "nf4"
DTYPES = "float32", "bfloat16"  # the peer computes in the first by default
LOSS_TOLERANCE = 1e-2


def _load(folder: str, engine: str, dtype: torch.dtype) -> Any:
    if engine != PEER:
        format, precision = engine.split()
        options: dict[str, Any] = {"precision": precision, "dtype": dtype}
        return nibblas.hf.load(folder, format, **options)
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map="cpu"
    )


def _private_megabytes(field: str) -> float:
    """A total of resident memory, less the pages of files, which the system can drop."""
    sizes = dict(re.findall(r"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text()))
    return (int(sizes[field]) - int(sizes["RssFile"])) * 1024 / 1e6


def _child(folder: str, engine: str, dtype: str, tokens: str, threads: str) -> None:
    """Takes a step for each line that it reads."""
    torch.set_num_threads(int(threads))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM  # noqa: B018  (the last of the imports)
    import bitsandbytes  # noqa: F401  (which PEFT would import for either)

    bare = _private_megabytes("VmRSS")
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    base = _load(folder, engine, getattr(torch, dtype))
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    ids = torch.randint(base.config.vocab_size, (1, int(tokens)), generator=torch.manual_seed(0))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of loading
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, loss.item(), _private_megabytes("VmHWM") - bare]), flush=True)


@dataclasses.dataclass
class _Step:
    seconds: float
    loss: float
    megabytes: float


def _step(child: "subprocess.Popen[str]") -> _Step:
    assert child.stdin and child.stdout  # noqa: PT018
    print(file=child.stdin, flush=True)
    return _Step(*json.loads(child.stdout.readline()))


def _race(folder: Path, engines: list[str], dtype: str, tokens: int) -> dict[str, list[_Step]]:
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    start = partial(
        subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )
    settings = dtype, str(tokens), str(nibblas.threads())
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(start([sys.executable, "-m", __name__, folder, engine, *settings]))
            for engine in engines
        ]
        rounds = [list(map(_step, children)) for _ in range(1 + FEWEST_ROUNDS)]
    return {engine: [steps[i] for steps in rounds] for i, engine in enumerate(engines)}


def _results(steps: dict[str, list[_Step]], dtype: str, tokens: int) -> Iterator[Result]:
    peer = steps.pop(PEER)

    def timing(name: str, steps: list[_Step]) -> Timing:
        if (error := abs(steps[0].loss / peer[0].loss - 1)) > LOSS_TOLERANCE:
            raise SystemExit(f"the first loss is {steps[0].loss}, but {PEER} has {peer[0].loss}")
        return Timing(name, [step.seconds for step in steps[1:]], error)

    def memory(name: str, steps: list[_Step]) -> Amount:
        return Amount(name, [steps[-1].megabytes], unit="MB")

    for engine, ours in steps.items():
        format, precision = engine.split()
        case: dict[str, object] = {"dtype": dtype, "format": format, "precision": precision}
        yield Result(
            case | {"work": f"step of {tokens}"},
            timing("nibblas", ours),
            [timing(PEER, peer)],
            [Goal(SPEED, PEER)],
            tokens * 1e9,
            "tokens/s",
        )
        others: list[Timing] = [memory(PEER, peer)]
        yield Result(case | {"work": "memory"}, memory("nibblas", ours), others, [Goal(1, PEER)])


def measure(plan: Plan) -> Iterator[Result]:
    config = checkpoints.llama()
    config.num_hidden_layers //= SHARE
    config.vocab_size //= SHARE
    engines = [
        f"{format} {mode}" for format in plan.formats_or(FORMATS) for mode in plan.precisions
    ]
    with checkpoints.checkpoint(config, is_float=True) as folder:
        for dtype in DTYPES:
            for tokens in plan.rows or [TOKENS]:
                steps = _race(folder, [PEER, *engines], dtype, tokens)
                yield from _results(steps, dtype, tokens)


if __name__ == "__main__":
    _child(*sys.argv[1:])
