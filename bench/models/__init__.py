"""Whole models through transformers. Its modules import PyTorch, so they load only when run."""

from collections.abc import Iterator

from bench.plan import Plan
from bench.targets import Result

NAMES = "Llama-3.2-1B", "gpt-oss-20b"


def models(plan: Plan) -> Iterator[Result]:
    """Generating and reading prompts in 4 bits, beside transformers in floats and llama.cpp."""
    from bench.models import speed

    return speed.measure(plan)


def model_loading(plan: Plan) -> Iterator[Result]:
    """The time and the private memory that `nibblas.hf.load` takes."""
    from bench.models import loading

    return loading.measure(plan)


def qlora(plan: Plan) -> Iterator[Result]:
    """A step of LoRA on weights in 4 bits, and its peak memory, beside bitsandbytes."""
    from bench.models import training

    return training.measure(plan)


def perplexity(plan: Plan) -> Iterator[Result]:
    """A real model in each family of formats, against the same weights expanded to f32."""
    from bench.models import quality

    return quality.measure(plan)
