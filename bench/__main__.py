"""Runs the chosen sections and reports them: `python -m bench --help`."""

import argparse
import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import nibblas
from bench import calibration, llama, models, report
from bench.engines import AVX2_PEERS, PEERS
from bench.native import Ceilings
from bench.plan import Plan
from bench.sections import busy, dense, evenness, experts, layouts, loading, overhead, survey
from bench.targets import Result
from bench.workloads import MODELS
from nibblas._formats import describe

SECTIONS: dict[str, Callable[[Plan], Iterator[Result]]] = {
    "llama": llama.llama,
    "llama-types": llama.llama_types,
    "dense": dense.dense,
    "shapes": dense.shapes,
    "survey": survey.products,
    "survey-moe": survey.mixtures,
    "survey-weights": survey.weights,
    "survey-command": survey.command,
    "variants": evenness.variants,
    "sweep": evenness.sweep,
    "scaling": evenness.scaling,
    "busy": busy.busy,
    "overhead": overhead.overhead,
    "quantize": loading.quantize,
    "pack": loading.pack,
    "heads": loading.heads,
    "layouts": layouts.convert,
    "fused-layouts": layouts.fused,
    "moe": experts.moe,
    "moe-formats": experts.moe_formats,
    "models": models.models,
    "model-loading": models.model_loading,
    "qlora": models.qlora,
    "perplexity": models.perplexity,
    "calibration": calibration.calibration,
    "calibration-no-text": calibration.calibration_no_text,
}

# The tiers to which the peers are held too.
ONEDNN_CAPS = {"avx2": "AVX2", "avxvnni": "AVX2_VNNI"}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def shape(text: str) -> tuple[int, int]:
    outputs, inputs = map(positive, text.split("x"))
    return outputs, inputs


def format_name(text: str) -> str:
    if text not in calibration.RECIPES:
        describe(text)
    return text


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times nibblas beside its peers and this machine's ceilings.",
    )
    add = parser.add_argument
    add(
        "-s",
        "--section",
        nargs="+",
        choices=SECTIONS,
        default=[name for name in SECTIONS if not name.startswith("calibration")],
        metavar="NAME",
        help=", ".join(SECTIONS),
    )
    add("-f", "--format", nargs="+", type=format_name, default=[])
    add("-r", "--rows", nargs="+", type=positive, default=[], help="rows, or tokens")
    add("-p", "--precision", nargs="+", choices=["fast", "accurate"], default=["fast", "accurate"])
    add("--shape", nargs="+", type=shape, default=[], metavar="NxK")
    add(
        "--model",
        nargs="+",
        choices=sorted(
            {*calibration.NAMES, *llama.NAMES, *models.NAMES, *(m.name for m in MODELS)}
        ),
        default=[],
    )
    add("--peers", nargs="*", choices=PEERS, help="with no name, only the ceilings race")
    add(
        "--isa",
        choices=nibblas.available_isas(),
        help="cap nibblas, and the peers too at avx2 or avxvnni",
    )
    add(
        "--ggml",
        type=Path,
        metavar="PREFIX",
        help="a ggml installation, in place of llama-cpp-python's",
    )
    add("--threads", type=positive)
    add("--rounds", type=positive, default=7)
    add("--seed", type=int, default=0, help="of the shapes and cases that are drawn at random")
    add(
        "--cache",
        type=Path,
        default=Path("build/calibration"),
        metavar="FOLDER",
        help="where the calibration sections keep their files, and the peers' results",
    )
    add("--json", type=Path, metavar="FILE")
    add("--markdown", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    allowed = AVX2_PEERS if arguments.isa in ONEDNN_CAPS else PEERS
    if arguments.peers is None:
        arguments.peers = allowed
    if unfair := set(arguments.peers) - set(allowed):
        parser.error(f"{' and '.join(sorted(unfair))} cannot be held to AVX2")
    return arguments


def _settle_environment(arguments: argparse.Namespace) -> None:
    """Start again unless the settings that libraries read while loading are in place."""
    wanted = {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # the peers get huge pages, as nibblas takes
        "OPENBLAS_NUM_THREADS": "1",  # checking a result leaves no threads spinning
        "ORT_DISABLE_TELEMETRY": "1",
    }
    if arguments.isa in ONEDNN_CAPS:
        wanted |= {"ONEDNN_MAX_CPU_ISA": ONEDNN_CAPS[arguments.isa], "ATEN_CPU_CAPABILITY": "avx2"}
    if arguments.ggml:
        wanted["GGML_PREFIX"] = str(arguments.ggml)
    if not wanted.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | wanted)


def _prepare(arguments: argparse.Namespace) -> tuple[Plan, dict[str, str]]:
    """Return the plan, and a description of the machine and the libraries."""
    nibblas.set_isa(arguments.isa)
    nibblas.set_threads(arguments.threads)
    peers = {name: importlib.import_module(f"bench.engines.{name}") for name in arguments.peers}
    versions = [
        f"{name} {peer.start(arguments.isa, nibblas.threads())}" for name, peer in peers.items()
    ]
    ceilings = Ceilings()
    rates = [
        f"{kind} {rate / 1e9:.0f} GOP/s" for kind, rate in ceilings.multiply_rates.items() if rate
    ]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setting = {
        "machine": f"{cpu[1] if cpu else 'unknown CPU'}, {nibblas.threads()} threads",
        "nibblas": f"{nibblas.__version__}, tier {nibblas.isa()}",
        "peers": ", ".join(versions) or "none",
        "ceilings": ", ".join([*rates, f"read {ceilings.read_rate / 1e9:.0f} GB/s"]),
    }
    filters = (
        arguments.format,
        arguments.rows,
        arguments.shape,
        arguments.model,
        arguments.precision,
    )
    plan = Plan(*filters, peers, arguments.rounds, arguments.seed, ceilings, arguments.cache)
    return plan, setting


def main() -> None:
    arguments = _parse()
    _settle_environment(arguments)
    plan, setting = _prepare(arguments)
    for name, value in setting.items():
        print(f"{name}: {value}")
    sections: report.Sections = {}
    for name in arguments.section:
        print(f"\n== {name}: {SECTIONS[name].__doc__}", flush=True)
        start, sections[name] = time.perf_counter(), []
        for result in SECTIONS[name](plan):
            sections[name].append(result)
            print(report.text(result), flush=True)
        print(
            f"-- {report.summary({name: sections[name]})}, in {time.perf_counter() - start:.0f} s"
        )
        # After every section, so that an interrupted run keeps what it measured.
        for path, render in (arguments.json, report.as_json), (arguments.markdown, report.markdown):
            if path:
                path.write_text(render(setting, sections))
    print(f"\nIn all: {report.summary(sections)}")


if __name__ == "__main__":
    main()
