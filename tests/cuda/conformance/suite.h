// What the conformance cases share. They run unchanged on the emulator and on a card.
#ifndef TESTS_CUDA_CONFORMANCE_SUITE_H
#define TESTS_CUDA_CONFORMANCE_SUITE_H

#include "mirror.h"
#include "output.h"

#include <nibblas/cuda.h>

extern struct machine machine;
extern nib_context *cpu, *gpu;
extern uint64_t seed;

// Releases the last case's mirrors, varies the machine, and makes `gpu` anew with no scratch.
PRINTF_LIKE(1) void begin_case(const char *format, ...);

// Makes `gpu` anew too, on a card that has the tuning's kernels if the machine can choose one.
void set_tuning(nib_cuda_tuning tuning);

// Counts a comparison, and reports it with its case if it failed.
PRINTF_LIKE(2) bool expect(bool passed, const char *format, ...);

// Makes a call on `gpu` into a graph, which proves that it neither waits nor allocates, and runs
// the graph.
#define IN_GRAPH(call) (begin_capture(), run_graph(captured(call)))
struct graph *captured(nib_status status);
void run_graph(struct graph *graph);

// Has an emulator go on to its next order of threads.
void reorder_threads(void);

// Turns through the choices as the cases go by, differently from those with another `salt`.
int choice(int choices, int salt);

// Whether to leave out this one of many like cases. The emulator is slow, so it takes one in
// `period`, unless formats are named or NIBBLAS_STRESS is set.
bool is_left_out(size_t index, size_t period);

// The common formats and some with odd groups, or those asked for; NULL past the last.
const char *format_at(size_t index);
nib_format format_named(const char *name);

// For release_mirrors.
nib_matrix gaussian(nib_dtype dtype, int64_t rows, int64_t columns, double deviation);
nib_matrix converted(const nib_matrix *matrix, nib_dtype dtype);

bool same_matrices(const nib_matrix *a, const nib_matrix *b);
const char *dtype_name(nib_dtype dtype);

void check_tiles(void);
void check_matmul(void);
void check_experts(void);
void check_dense_layers(void);
void check_real_sizes(void);
void check_magnitudes(void);
void check_codes(void);
void check_pieces(void);
void check_chains(void);
void check_expert_options(void);
void check_quantizers(void);
void check_large_quantizers(void);
void check_layouts(void);
void check_routing(void);
void check_heads(void);
void check_refusals(void);

#endif
