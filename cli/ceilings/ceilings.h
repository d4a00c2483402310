// The most that this machine can do, measured, so that a kernel's speed reads as a share of it.
#ifndef NIBBLAS_CLI_CEILINGS_H
#define NIBBLAS_CLI_CEILINGS_H

#include <nibblas/nibblas.h>

// ---- Arithmetic ------------------------------------------------------------------------------

typedef enum ceiling_kind {
    CEILING_F32,
    CEILING_INT16,
    CEILING_INT8,
    CEILING_BF16,
    CEILING_KINDS
} ceiling_kind;

// "f32", "int16", "int8" or "bf16".
const char *ceiling_kind_name(ceiling_kind kind);

// What the tier's kernels multiply with, for weights of this element in this precision.
ceiling_kind ceiling_kind_for(const char *isa, const nib_format *format, nib_precision precision);

// Operations per second, two for each multiply-add, with the instructions of a tier that this
// machine runs. Zero where it is unknown, as for "portable". Takes about 10 ms.
double ceiling_multiply_rate(const char *isa, ceiling_kind kind, int threads);

// ---- Memory ----------------------------------------------------------------------------------

// Holds a buffer far larger than the caches, and the fastest way that was found to read it.
typedef struct ceiling_reader ceiling_reader;

// Takes about a second and 512 MiB. NULL when out of memory.
ceiling_reader *ceiling_reader_create(int threads);
void ceiling_reader_destroy(ceiling_reader *reader);

// Bytes per second over one pass, which takes about 10 ms and empties the caches. The rate drifts
// with other load on the memory, so take it in turn with the kernel.
double ceiling_read_rate(const ceiling_reader *reader);

#endif
