// Usage: conformance [SUITE | FORMAT | sm80 | sm90]...    With no suite or no format, all of them.
// Cases take either family of kernels, unless one is named.
#include "suite.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_FORMATS = 64, MOST_REPORTS = 40 };

static const struct suite {
    const char *name;
    void (*check)(void);
    bool needs_card;
} SUITES[] = {
    {"refusals", check_refusals},
    {"heads", check_heads},
    {"routing", check_routing},
    {"quantizers", check_quantizers},
    {"layouts", check_layouts},
    {"tiles", check_tiles},
    {"matmul", check_matmul},
    {"codes", check_codes},
    {"magnitudes", check_magnitudes},
    {"pieces", check_pieces},
    {"chains", check_chains},
    {"expert-options", check_expert_options},
    {"dense-layers", check_dense_layers},
    {"experts", check_experts},
    {"real-sizes", check_real_sizes, true},
    {"large-quantizers", check_large_quantizers, true},
};

static const char *const ODD_FORMATS[] = {"int4-g16", "uint4-g48-offset", "uint8-g144",
                                          "uint3-g32"};

struct machine machine;
nib_context *cpu, *gpu;
uint64_t seed;

static const char *formats[MOST_FORMATS + 1];
static const char *family;
static char subject[256];
static unsigned round_number;
static int64_t cases, comparisons, failures;
static bool is_verbose, takes_every_case;

void reorder_threads(void) { vary_order(++round_number); }

int choice(int choices, int salt) {
    uint64_t state = ((uint64_t)cases * 16 + (uint64_t)salt) * 0x9E3779B97F4A7C15U;
    state ^= state >> 29;
    return (int)random_below(&state, choices);
}

bool is_left_out(size_t index, size_t period) { return !takes_every_case && index % period; }

static void end_case(void) {
    release_mirrors();
    nib_context_destroy(gpu);
    gpu = NULL;
}

void begin_case(const char *format, ...) {
    end_case();
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(subject, sizeof subject, format, arguments);
    va_end(arguments);
    if (is_verbose) puts(subject);
    cases++;
    reorder_threads();
    set_tuning((nib_cuda_tuning){0});
}

void set_tuning(nib_cuda_tuning tuning) {
    tuning.size = sizeof tuning;
    if (!tuning.tile) tuning.family = family ? family : choice(2, 9) ? "sm90" : "sm80";
    const char *named = tuning.tile ? tuning.tile : tuning.family;
    vary_card((unsigned)choice(60, 0), strstr(named, "sm90"));
    nib_context_destroy(gpu);
    nib_cuda_options options = {sizeof options, machine.device, machine.stream};
    nib_status status = nib_cuda_context_create(&options, &gpu);
    must(gpu, status);
    must(gpu, nib_cuda_set_tuning(gpu, &tuning));
}

bool expect(bool passed, const char *format, ...) {
    comparisons++;
    if (passed || failures++ >= MOST_REPORTS) return passed;
    printf("FAILED %s: ", subject);
    va_list arguments;
    va_start(arguments, format);
    (void)vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    return false;
}

struct graph *captured(nib_status status) {
    if (status != NIB_OK) DIE(EXIT_WRONG_RESULT, "%s: %s", subject, nib_last_error(gpu));
    return end_capture();
}

void run_graph(struct graph *graph) {
    replay(graph);
    destroy_graph(graph);
}

const char *format_at(size_t index) { return formats[index]; }

nib_format format_named(const char *name) {
    nib_format format;
    must(cpu, nib_format_describe(cpu, name, &format));
    return format;
}

nib_matrix gaussian(nib_dtype dtype, int64_t rows, int64_t columns, double deviation) {
    nib_matrix made = gaussian_matrix(&seed, dtype, rows, columns, deviation);
    keep_on_host(made.data);
    return made;
}

nib_matrix converted(const nib_matrix *matrix, nib_dtype dtype) {
    nib_matrix made = new_matrix(dtype, matrix->rows, matrix->columns);
    keep_on_host(made.data);
    for (int64_t i = 0; i < made.rows * made.columns; i++)
        store_float(made.data, dtype, i, load_float(matrix->data, matrix->dtype, i));
    return made;
}

bool same_matrices(const nib_matrix *a, const nib_matrix *b) {
    return memcmp(a->data, b->data, matrix_bytes(a)) == 0;
}

const char *dtype_name(nib_dtype dtype) {
    return dtype == NIB_F32 ? "f32" : dtype == NIB_F16 ? "f16" : "bf16";
}

// Gives the suites that were named, as a set.
static unsigned read_arguments(char **arguments) {
    unsigned chosen = 0;
    size_t count = 0;
    for (; *arguments; arguments++) {
        size_t i = 0;
        while (i < COUNT(SUITES) && strcmp(*arguments, SUITES[i].name) != 0) i++;
        if (i < COUNT(SUITES)) {
            chosen |= 1U << i;
            continue;
        }
        if (strncmp(*arguments, "sm", 2) == 0) {
            family = *arguments;
            continue;
        }
        format_named(*arguments);
        if (count == MOST_FORMATS) DIE(EXIT_USAGE, "more than %d formats", MOST_FORMATS);
        formats[count++] = *arguments;
    }
    takes_every_case = count || !machine.is_emulated || getenv("NIBBLAS_STRESS");
    if (count) return chosen;
    while ((formats[count] = nib_format_at(count))) count++;
    memcpy(formats + count, ODD_FORMATS, sizeof ODD_FORMATS);
    return chosen;
}

int main(int count, char **arguments) {
    (void)count;
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    is_verbose = getenv("NIBBLAS_VERBOSE") != NULL;
    machine = open_machine();
    // Emulated runs go side by side, and one thread each is then quickest.
    nib_context_options options = {.size = sizeof options, .threads = machine.is_emulated};
    nib_status status = nib_context_create(&options, &cpu);
    must(cpu, status);
    unsigned chosen = read_arguments(arguments + 1);

    bool passed = true;
    for (size_t i = 0; i < COUNT(SUITES); i++) {
        if (chosen ? !(chosen >> i & 1) : SUITES[i].needs_card && machine.is_emulated) continue;
        cases = comparisons = failures = 0;
        round_number = 0;
        seed = 1;
        SUITES[i].check();
        end_case();
        printf("%-15s %5" PRId64 " cases, %6" PRId64 " comparisons, %" PRId64 " failed, on %s\n",
               SUITES[i].name, cases, comparisons, failures, machine.name);
        passed &= failures == 0;
    }
    nib_context_destroy(cpu);
    return passed ? EXIT_OK : EXIT_WRONG_RESULT;
}
