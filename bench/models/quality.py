"""Perplexity on Python's language reference, which every installation has."""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import nibblas
from bench.plan import Plan
from bench.targets import Goal, Result
from bench.timing import Amount

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "execmodel", "objects", "exceptions", "import", "calls", "comparisons", "assignment"
WINDOWS, WINDOW_TOKENS = 8, 512
LIMITS = {"accurate": 0.1, "fast": 1.0}  # percent
FAMILIES = (
    *("mxfp4", "nvfp4", "int4-g64", "uint4-g32", "uint4-g64-offset"),
    *("int8-channel", "mxfp8", "fp8-channel", "fp8-block", "bf16"),
)


def _perplexity(model: Any, windows: torch.Tensor) -> float:
    with torch.no_grad():
        losses = [float(model(ids, labels=ids).loss) for ids in windows[:, None]]
    return math.exp(sum(losses) / len(losses))


def _expanded(format: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear) and format not in ("bf16", "f16"):
            weight = nibblas.quantize(module.weight.detach().bfloat16(), format, rounding="search")
            module.weight.data = torch.as_tensor(weight.dequantize())
    return model


def measure(plan: Plan) -> Iterator[Result]:
    torch.set_num_threads(nibblas.threads())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        print(f"not run, since {MODEL} cannot be downloaded: {error}")
        return
    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    windows = torch.tensor(tokenizer.encode(text)[: WINDOWS * WINDOW_TOKENS]).view(WINDOWS, -1)
    for format in plan.formats_or(FAMILIES):
        expected = _perplexity(_expanded(format), windows)
        for precision in plan.precisions:
            found = _perplexity(nibblas.hf.load(MODEL, format, precision=precision), windows)
            yield Result(
                {"format": format, "precision": precision, "f32": f"{expected:.4f} to {found:.4f}"},
                Amount("nibblas", [max(abs(found / expected - 1) * 100, 1e-9)], unit="%"),
                [Amount("limit", [LIMITS[precision]], unit="%")],
                [Goal(1, "limit")],
            )
