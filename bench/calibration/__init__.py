"""Calibrated quantization of real models. Its modules import PyTorch, so they load when run."""

from collections.abc import Iterator

from bench.plan import Plan
from bench.targets import Result

NAMES = "SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"
RECIPES = "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m"
FORMATS = "int4-g32", "nvfp4", "mxfp4"
METHODS = "GPTQ", "AWQ"


def calibration(plan: Plan) -> Iterator[Result]:
    """KL divergence at the sizes of llama-quantize's files, and in llmcompressor's formats."""
    from bench.calibration import cases

    return cases.with_text(plan)


def calibration_no_text(plan: Plan) -> Iterator[Result]:
    """KL divergence when nibblas is given no text."""
    from bench.calibration import cases

    return cases.without_text(plan)
