"""Results as lines of text, as Markdown tables and as JSON."""

import json
from collections import Counter
from collections.abc import Iterable

from bench.targets import CEILINGS, Result
from bench.timing import Amount, Timing

Sections = dict[str, list[Result]]
COLUMNS = "case", "time", "rate", "error", "of ceiling", "speed against", "targets"


def _time(timing: Timing) -> str:
    if isinstance(timing, Amount):
        return f"{timing.seconds:.{0 if timing.seconds >= 100 else 4}f} {timing.unit}"
    microseconds = timing.seconds * 1e6
    return f"{microseconds:.{0 if microseconds >= 100 else 2}f} us"


def _rate(result: Result) -> float | None:
    return result.work and result.work / result.ours.seconds / 1e9


def _cells(result: Result) -> list[str]:
    ceilings, others = [], []
    for other in result.others:
        speedup = result.speedups[other.name]
        if other.name in CEILINGS:
            ceilings.append(f"{speedup:.0%} {other.name}")
        else:
            error = "" if other.error is None else f", {other.error:.0e}"
            others.append(f"{speedup:.2f}x {other.name} ({_time(other)}{error})")
    rate = _rate(result)
    return [
        " ".join(
            f"{key}={value}" if isinstance(value, int) else str(value)
            for key, value in result.case.items()
        ),
        _time(result.ours),
        f"{rate:.{0 if rate >= 100 else 1}f} {result.unit}" if rate else "",
        "" if result.ours.error is None else f"{result.ours.error:.0e}",
        ", ".join(ceilings),
        ", ".join(others),
        "; ".join(map(str, result.verdicts)),
    ]


def text(result: Result) -> str:
    case, time, rate, error, ceilings, others, targets = _cells(result)
    state = result.state.upper() if result.state == "missed" else result.state
    first = f"{state:<9} {case:<50} {time:>10} {rate:>12} {error:>6}  {ceilings}".rstrip()
    return f"{first}\n{'':<11} {' | '.join(filter(None, (targets, others)))}"


def summary(sections: Sections) -> str:
    states = Counter(result.state for results in sections.values() for result in results)
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or "no cases"


def markdown(setting: dict[str, str], sections: Sections) -> str:
    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [f"- {name}: {value}" for name, value in setting.items()] + [
        f"- cases: {summary(sections)}"
    ]
    for name, results in sections.items():
        lines += ["", f"## {name}", "", row(COLUMNS), row("---" for _ in COLUMNS)]
        lines += [row(_cells(result)).replace("missed", "**missed**") for result in results]
    return "\n".join(lines) + "\n"


def as_json(setting: dict[str, str], sections: Sections) -> str:
    def record(section: str, result: Result) -> dict[str, object]:
        speedups = result.speedups
        return {
            "section": section,
            **result.case,
            "state": result.state,
            "seconds": result.ours.seconds,
            "rate": _rate(result),
            "unit": result.unit,
            "error": result.ours.error,
            "against": {
                other.name: {
                    "seconds": other.seconds,
                    "error": other.error,
                    "speedup": speedups[other.name],
                }
                for other in result.others
            },
            "targets": [
                {**goal._asdict(), "state": state, "by": by and by._asdict()}
                for goal, state, by in result.verdicts
            ],
            **result.details,
        }

    records = [record(name, result) for name, results in sections.items() for result in results]
    return json.dumps({"setting": setting, "results": records}, indent=1) + "\n"
