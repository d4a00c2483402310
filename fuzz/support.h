// What the fuzz targets share.
#ifndef NIBBLAS_FUZZ_SUPPORT_H
#define NIBBLAS_FUZZ_SUPPORT_H

#include <nibblas/checkpoint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// One context, on one thread, for the whole process.
nib_context *context(void);

// A broken promise is a finding, like a crash.
#define REQUIRE(condition) ((condition) ? (void)0 : report_failure(#condition, __FILE__, __LINE__))
_Noreturn void report_failure(const char *condition, const char *file, int line);

// Whether the call succeeded. Bad input must have been refused with a message.
bool accepted(nib_status status);

// ---- Drawing values from the input -----------------------------------------------------------

typedef struct input {
    const uint8_t *data;
    size_t size;
} input;

// From 0 up to `count`, which is left out; 0 once the input is used up.
int64_t draw(input *from, int64_t count);

// From 1 to `most`, and often a multiple of a power of two, as a layer's sizes are.
int64_t draw_length(input *from, int64_t most);

// A size near `usual`, or one at the edge of what 32 or 64 bits hold.
int64_t draw_wrong_length(input *from, int64_t usual);

const char *draw_name(input *from, const char *name_at(size_t index));
nib_part draw_part(input *from, int64_t experts, int64_t rows, int64_t columns);

// The bytes before the next `end`, which is dropped.
input take_until(input *from, char end);

// ---- Memory, all of which lasts until release_all ---------------------------------------------

// It ends where ASan's red zone begins.
void *allocate(size_t bytes);
void release_all(void);

// Bytes that follow from `seed` alone.
void fill_randomly(void *memory, size_t bytes, uint64_t seed);

// Of one element; 0 for a dtype that is not a whole number of bytes or is unknown.
int64_t dtype_bytes(const char *dtype);
const char *dtype_at(size_t index);

// ---- Values ----------------------------------------------------------------------------------

// An f32 matrix [experts * rows, columns], where 0 experts mean 1.
nib_matrix new_floats(int64_t experts, int64_t rows, int64_t columns);
nib_matrix decode(const nib_quantized *quantized);

// `values` must be `part` of `whole`, whose experts have `rows` rows, within a relative tolerance.
// Where `whole` is not finite, they need only be not finite too.
void require_values(const nib_matrix *values, const nib_matrix *whole, int64_t rows,
                    const nib_part *part, float tolerance);

#endif
