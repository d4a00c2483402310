"""Settings that apply to every thread of the process."""

from collections.abc import Callable
from itertools import count

from . import _core
from ._scalars import integer, text


def listed(name_at: Callable[[int], str | None]) -> list[str]:
    indices = count()
    return list(iter(lambda: name_at(next(indices)), None))


def set_threads(threads: int | None) -> None:
    """Set how many threads a call may use. None or 0 restores the default.

    The default is torch.get_num_threads() once torch has been imported, and before that
    $OMP_NUM_THREADS, but never more than the CPUs that affinity and the cgroup quota allow.
    """
    _core.set_threads(0 if threads is None else integer("threads", threads, bits=32))


def threads() -> int:
    """Return how many threads a call may use."""
    return _core.threads()


def available_isas() -> list[str]:
    """Return the instruction-set tiers that this machine runs, from "portable" up."""
    return listed(_core.isa_at)


def set_isa(isa: str | None) -> None:
    """Cap the tier that quantizes and packs. None restores $NIBBLAS_ISA, else the best that runs.

    A weight that is already packed keeps its tier.
    """
    _core.set_isa(None if isa is None else text("isa", isa))


def isa() -> str:
    """Return the tier that quantizes and packs, such as "avx2"."""
    return _core.isa()
