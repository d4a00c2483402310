"""llama.cpp with and without the back end. Its modules import llama.cpp, so they load when run."""

from collections.abc import Iterator

from bench.plan import Plan
from bench.targets import Result

NAMES = "Llama-3.1-8B", "Qwen3-30B-A3B"

# The targets are against the defaults, but some types read prompts faster without repacking.
STOCK, UNREPACKED = "llama.cpp", "llama.cpp --no-repack"


def llama(plan: Plan) -> Iterator[Result]:
    """The usual GGUF files in llama.cpp, with the back end against without."""
    from bench.llama import speed

    return speed.measure(plan, speed.USUAL)


def llama_types(plan: Plan) -> Iterator[Result]:
    """The same for each other type that nibblas takes, on two blocks."""
    from bench.llama import speed

    return speed.measure(plan, speed.other_types())
