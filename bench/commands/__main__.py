"""Measures `nibblas quantize` beside llmcompressor, and beside copying its input."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

FORMATS = ["mxfp4", "nvfp4", "fp8-channel", "int4-g64"]
SECTIONS = ["quality", "speed", "streaming"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.commands", description=__doc__)
    add = parser.add_argument
    add("-s", "--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    add("-f", "--formats", nargs="+", choices=FORMATS, default=FORMATS)
    add("--command", default=os.environ.get("NIBBLAS_COMMAND", "nibblas"))
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub id")
    add("--peer", default=sys.executable, help="a Python that has llmcompressor")
    add("--text", type=Path, help="for perplexity (default: Python's language reference)")
    add("--rounding", default="search", help="ours, for perplexity")
    add("--tokens", type=int, default=8192)
    add("--gigabytes", type=float, default=4, help="of each synthetic model")
    add("--folder", help="where to work (default: the system's temporary folder)")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        work = Path(temporary)
        if {"quality", "speed"} & set(options.sections):
            from . import real_model

            if "quality" in options.sections:
                real_model.quality(options, work)
            if "speed" in options.sections:
                real_model.speed(options, work)
        if "streaming" in options.sections:
            from . import streaming

            streaming.report(options, work)


if __name__ == "__main__":
    main()
