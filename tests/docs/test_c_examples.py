"""The manual's C fragments compile, and run without a failing call."""

import os
import subprocess
from pathlib import Path

import pytest
from pages import ROOT, examples, pages_with

PROGRAM = """
#include <nibblas/checkpoint.h>
#include <nibblas/cuda.h>
#include <nibblas/ggml.h>
#include <nibblas/layouts.h>
#include <stdio.h>
#include <stdlib.h>

#define ZEROS calloc(64, 1 << 20)
#define FLOATS(rows, columns) {ZEROS, NIB_F32, rows, columns, 0}

static nib_context *context;

static inline nib_quantized plain(const char *format, int experts, int rows, int columns) {
    nib_quantized made = {format, rows, columns, experts, .scale_dtype = NIB_F16};
    nib_quantized_allocate(context, &made);
    nib_quantize(context, &(nib_matrix)FLOATS(experts * rows, columns), &made, NULL);
    return made;
}

static inline nib_weight *packed(int experts, int rows, int columns) {
    nib_quantized source = plain("mxfp4", experts, rows, columns);
    nib_weight *weight = NULL;
    nib_pack(context, &source, 1, NULL, &weight);
    return weight;
}

int main(void) {
    nib_context_create(NULL, &context);
    %s
    fputs(nib_last_error(context), stderr);
    return *nib_last_error(context) != 0;
}
"""

# What each page's fragments take as given.
GIVEN = {
    "README": "nib_matrix x = FLOATS(1, 96), y = FLOATS(1, 64);",
    "c-api": """
        enum { tokens = 2 };
        nib_matrix x = FLOATS(2, 4096), y = FLOATS(2, 4096), bias = FLOATS(1, 4096);
        nib_matrix logits = FLOATS(2, 8);
        void *codes = ZEROS, *scales = ZEROS, *zero_points = ZEROS, *ids = ZEROS, *weights = ZEROS;
        nib_weight *weight, *gate_up = packed(8, 64, 4096), *down = packed(8, 4096, 32);
        nib_quantized k = plain("uint4-g128", 1, 64, 4096), v = k;
    """,
    "statistics": """
        nib_matrix weights = FLOATS(8, 576);
        nib_quantized q = plain("q4_k", 1, 8, 576);
        float *moments = ZEROS;
    """,
    "checkpoints": """
        enum { n = 64, k = 256 };
        void *qweight = ZEROS, *scales = ZEROS, *qzeros = ZEROS, *memory = ZEROS;
        size_t bytes;
        nib_quantized quantized;
    """,
    "gguf": "void *blocks = ZEROS, *row = ZEROS;",
    "layouts": """
        nib_quantized quantized = plain("uint4-g128", 1, 200, 288);
        nib_matrix bias = {ZEROS, NIB_F16, 1, 200, 0};
        nib_weight *weight;
    """,
    "cuda": """
        enum { m = 2, n = 64, k = 256, most_rows = 8 };
        void *stream = NULL, *floats = NULL, *x = NULL, *y = NULL;
    """,
}


@pytest.mark.parametrize("page", pages_with("c"))
def test_the_fragments_run(page, workplace):
    fragments = examples(page, "c")
    nested = "".join("{\n" + fragment for fragment in fragments) + "}" * len(fragments)
    Path("page.c").write_text(PROGRAM % (GIVEN[page] + nested))
    compiler = ["cc", "-Wall", "-Werror", "-Wno-unused-variable", f"-I{ROOT}/include", "page.c"]
    if page == "cuda":  # running it takes a card
        subprocess.run([*compiler, "-fsyntax-only"], check=True)
        return
    built = Path(os.environ["NIBBLAS_COMMAND"]).parents[1] / "src"
    libraries = [built / "libnibblas_checkpoint.so", built / "libnibblas.so"]
    paths = [f"-Wl,-rpath,{library.parent}" for library in libraries]
    subprocess.run([*compiler, *libraries, *paths], check=True)
    subprocess.run(["./a.out"], check=True)
