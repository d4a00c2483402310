#!/usr/bin/env python3
"""Check that includes point one way. Takes the repository's root, by default this file's."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each folder of src/ may include only itself and those before it.
ORDER = [
    "format",
    "runtime",
    "cpu",
    "cuda",
    "ops",
    "layouts",
    "conventions",
    "container",
    "model",
    "rewrite",
]
BACK_ENDS = ["cpu", "cuda"]  # only ops includes them, or calls through their tables
FRONT_ENDS = ["cli", "examples", "integrations", "python"]  # they include nothing of src/

SOURCES = {".c", ".h", ".cpp", ".cu"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
BACK_END_CALL = re.compile(r"->tier\b|\bbackend->\w+\(")


def folder_in(src: Path, file: Path) -> str | None:
    """Return the folder of src/ that holds the file, if one does."""
    return file.relative_to(src).parts[0] if file.is_relative_to(src) else None


def included_folder(src: Path, file: Path, line: str) -> str | None:
    """Return the folder of src/ from which a line of the file includes a header, if it does."""
    if match := INCLUDE.match(line):
        for header in (file.parent / match[1], src / match[1]):
            if header.is_file():
                return folder_in(src, header.resolve())
    return None


def allowed_in(folder: str | None) -> list[str]:
    if folder is None:
        return []
    before = ORDER[: ORDER.index(folder)]
    return [folder, *(other for other in before if folder == "ops" or other not in BACK_ENDS)]


def faults_in(src: Path, file: Path) -> Iterator[str]:
    folder = folder_in(src, file)
    if folder is not None and folder not in ORDER:
        yield f"1: src/{folder} has no place in the ORDER of scripts/check_includes.py"
        return
    allowed = allowed_in(folder)
    for number, line in enumerate(file.read_text().splitlines(), 1):
        target = included_folder(src, file, line)
        if target and target not in allowed:
            others = ", ".join([*allowed, "the public headers"])
            yield f"{number}: includes src/{target}, but may include only {others}"
        if folder != "ops" and "ops" in allowed and BACK_END_CALL.search(line):
            yield f"{number}: calls a back end; add the call to src/ops, and use that"


def main(root: Path) -> int:
    faults = [
        f"{file.relative_to(root)}:{fault}"
        for top in ["src", *FRONT_ENDS]
        for file in sorted((root / top).rglob("*"))
        if file.suffix in SOURCES
        for fault in faults_in(root / "src", file)
    ]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[1]).resolve()))
