"""The check of includes, on small trees that break each of its rules."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_includes.py"


def check(root, path, line):
    files = {f"src/{folder}/a.h": "" for folder in ("format", "cpu", "ops", "layouts")}
    for name, text in {**files, "cli/a.h": "", path: f"// A file.\n{line}\n"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return subprocess.run([sys.executable, SCRIPT, root], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("src/cpu/matmul/b.c", '#include "format/a.h"'),
        ("src/ops/b.c", '#include "cpu/a.h"'),
        ("src/ops/b.c", "context->backend->permute(context, &permutation);"),
        ("src/layouts/b.c", '#include "ops/a.h"'),
        ("src/layouts/b.c", "if (context->backend->on_host) return NIB_OK;"),
        ("cli/b.c", '#include "a.h"'),
        ("cli/b.c", "#include <nibblas/nibblas.h>"),
    ],
)
def test_accepts(tmp_path, path, line):
    result = check(tmp_path, path, line)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("path", "line", "complaint"),
    [
        ("src/ops/b.c", '#include "layouts/a.h"', "2: includes src/layouts"),
        ("src/format/b.h", '#  include "../ops/a.h"', "2: includes src/ops"),
        ("src/cuda/b.cu", '#include "cpu/a.h"', "2: includes src/cpu"),
        ("src/layouts/b.c", "#include <cpu/a.h>", "2: includes src/cpu"),
        ("src/layouts/b.c", "context->tier->lanes;", "2: calls a back end"),
        ("src/rewrite/b.c", "context->backend->pack(context, &job);", "2: calls a back end"),
        ("python/extension/b.c", '#include "../../src/ops/a.h"', "2: includes src/ops"),
        ("examples/b.c", '#include "format/a.h"', "2: includes src/format"),
        ("src/other/b.c", "", "1: src/other has no place"),
    ],
)
def test_refuses(tmp_path, path, line, complaint):
    result = check(tmp_path, path, line)
    assert result.returncode == 1
    assert result.stdout.startswith(f"{path}:{complaint}")
