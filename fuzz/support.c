#include "support.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

nib_context *context(void) {
    static nib_context *only;
    const nib_context_options options = {.size = sizeof options, .threads = 1};
    if (!only && nib_context_create(&options, &only) != NIB_OK) abort();
    return only;
}

void report_failure(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition,
            nib_last_error(context()));
    abort();
}

bool accepted(nib_status status) {
    REQUIRE(status != NIB_OUT_OF_MEMORY);
    REQUIRE(status == NIB_OK || *nib_last_error(context()));
    return status == NIB_OK;
}

int64_t draw(input *from, int64_t count) {
    uint64_t value = 0;
    for (int64_t left = count - 1; left > 0 && from->size > 0; left >>= 8, from->size--)
        value = value << 8 | *from->data++;
    return (int64_t)(value % (uint64_t)count);
}

int64_t draw_length(input *from, int64_t most) {
    const int64_t step = (int64_t)1 << draw(from, 8);
    return step > most ? most : step * (1 + draw(from, most / step));
}

int64_t draw_wrong_length(input *from, int64_t usual) {
    const uint64_t near = (uint64_t)usual, top = (uint64_t)1 << 63;
    const uint64_t choices[] = {
        0,       1,       near - 1, near + 1, near / 2, near * 2, -near, near + (1ULL << 32),
        top / 2, top - 1, top,
    };
    return (int64_t)choices[draw(from, sizeof choices / sizeof *choices)];
}

const char *draw_name(input *from, const char *name_at(size_t index)) {
    size_t count = 1;
    while (name_at(count)) count++;
    return name_at((size_t)draw(from, (int64_t)count));
}

static nib_range draw_range(input *from, int64_t length) {
    const int64_t begin = draw(from, length);
    return (nib_range){begin, length - draw(from, length - begin)};
}

nib_part draw_part(input *from, int64_t experts, int64_t rows, int64_t columns) {
    nib_part part;
    part.experts = draw_range(from, experts ? experts : 1);
    part.rows = draw_range(from, rows);
    part.columns = draw_range(from, columns);
    return part;
}

input take_until(input *from, char end) {
    const uint8_t *found = from->size ? memchr(from->data, end, from->size) : NULL;
    const input taken = {from->data, found ? (size_t)(found - from->data) : from->size};
    from->data += taken.size + (found != NULL);
    from->size -= taken.size + (found != NULL);
    return taken;
}

static void *allocations[4096];
static size_t allocation_count;

void *allocate(size_t bytes) {
    REQUIRE(allocation_count < sizeof allocations / sizeof *allocations);
    void *memory = allocations[allocation_count++] = malloc(bytes ? bytes : 1);
    REQUIRE(memory);
    return memory;
}

void release_all(void) {
    while (allocation_count) free(allocations[--allocation_count]);
}

void fill_randomly(void *memory, size_t bytes, uint64_t seed) {
    for (size_t at = 0; at < bytes; at++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        ((uint8_t *)memory)[at] = (uint8_t)(seed >> 56);
    }
}

static const struct {
    const char *name;
    int64_t bytes;
} dtypes[] = {
    {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"F16", 2}, {"BF16", 2},
    {"I16", 2}, {"F32", 4}, {"I32", 4},     {"U32", 4},     {"I64", 8},     {"F64", 8},
};

const char *dtype_at(size_t index) {
    return index < sizeof dtypes / sizeof *dtypes ? dtypes[index].name : NULL;
}

int64_t dtype_bytes(const char *dtype) {
    for (size_t index = 0; dtype_at(index); index++)
        if (strcmp(dtype, dtypes[index].name) == 0) return dtypes[index].bytes;
    return 0;
}

nib_matrix new_floats(int64_t experts, int64_t rows, int64_t columns) {
    rows *= experts ? experts : 1;
    return (nib_matrix){allocate((size_t)(rows * columns) * sizeof(float)), NIB_F32, rows, columns,
                        0};
}

nib_matrix decode(const nib_quantized *quantized) {
    const nib_matrix values = new_floats(quantized->experts, quantized->rows, quantized->columns);
    REQUIRE(nib_dequantize(context(), quantized, &values) == NIB_OK);
    return values;
}

void require_values(const nib_matrix *values, const nib_matrix *whole, int64_t rows,
                    const nib_part *part, float tolerance) {
    const int64_t experts = whole->rows / rows;
    const nib_part cut = part ? *part : (nib_part){{0, experts}, {0, rows}, {0, whole->columns}};
    REQUIRE(values->rows ==
            (cut.experts.end - cut.experts.begin) * (cut.rows.end - cut.rows.begin));
    REQUIRE(values->columns == cut.columns.end - cut.columns.begin);
    const float *actual = values->data;
    for (int64_t expert = cut.experts.begin; expert < cut.experts.end; expert++) {
        for (int64_t row = cut.rows.begin; row < cut.rows.end; row++) {
            const float *exact = (float *)whole->data + (expert * rows + row) * whole->columns;
            for (int64_t k = cut.columns.begin; k < cut.columns.end; k++, actual++)
                REQUIRE(isfinite(exact[k]) ? fabsf(*actual - exact[k]) <=
                                                 tolerance * fmaxf(fabsf(exact[k]), FLT_MIN)
                                           : !isfinite(*actual));
        }
    }
}
