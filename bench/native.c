// What the benchmark cannot do from Python. native.py declares the same functions.
#include "ceilings.h"
#include "clock.h"

#include <string.h>

static ceiling_reader *reader;

NIB_API bool bench_start_reader(int threads) {
    reader = ceiling_reader_create(threads);
    return reader != NULL;
}

NIB_API double bench_read_rate(void) { return ceiling_read_rate(reader); }

NIB_API const char *bench_kind_name(int kind) { return ceiling_kind_name((ceiling_kind)kind); }

NIB_API int bench_kind_for(const char *isa, const char *format, bool fast) {
    nib_context *context = NULL;
    nib_format described = {0};
    if (nib_context_create(NULL, &context) == NIB_OK)
        nib_format_describe(context, format, &described);
    nib_context_destroy(context);
    return (int)ceiling_kind_for(isa, &described, fast ? NIB_FAST : NIB_ACCURATE);
}

NIB_API double bench_multiply_rate(const char *isa, int kind, int threads) {
    return ceiling_multiply_rate(isa, (ceiling_kind)kind, threads);
}

NIB_API void bench_copy(char *to, const char *from, size_t bytes, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int i = 0; i < threads; i++) {
        size_t begin = bytes * i / threads;
        memcpy(to + begin, from + begin, (bytes * (i + 1) / threads) - begin);
    }
}

// Seconds for one call of y [1, size] = x [1, size] W^T, or zero when a call fails.
NIB_API double bench_small_product(const char *isa, int threads, const char *format, bool fast,
                                   int size, void *bf16_weights, void *x, void *y) {
    enum { CALLS = 10000 };
    nib_context_options settings = {.size = sizeof settings, .threads = threads, .isa = isa};
    nib_matmul_options options = {.size = sizeof options,
                                  .precision = fast ? NIB_FAST : NIB_ACCURATE};
    nib_matrix weights = {bf16_weights, NIB_BF16, size, size, 0};
    nib_matrix input = {x, NIB_F32, 1, size, 0};
    nib_matrix output = {y, NIB_F32, 1, size, 0};
    nib_quantized quantized = {.format = format, .rows = size, .columns = size};
    quantized.scale_dtype = strncmp(format, "fp8", 3) == 0 ? NIB_F32 : NIB_BF16; // as in Python
    nib_context *context = NULL;
    nib_weight *weight = NULL;

    bool failed = nib_context_create(&settings, &context) ||
                  nib_quantized_allocate(context, &quantized) ||
                  nib_quantize(context, &weights, &quantized, NULL) ||
                  nib_pack(context, &quantized, 1, NULL, &weight);
    double start = seconds_now();
    for (int i = 0; i < CALLS && !failed; i++)
        failed = nib_matmul(context, weight, &input, &output, &options);
    double seconds = (seconds_now() - start) / CALLS;

    nib_weight_destroy(weight);
    nib_quantized_release(context, &quantized);
    nib_context_destroy(context);
    return failed ? 0 : seconds;
}
