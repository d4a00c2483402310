#include "matrix.h"

#include "output.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HALF_CODES = 1 << 16, HALF_SIGN = 0x8000, F16_MANTISSA = 10, BF16_MANTISSA = 7 };

void *allocate(int64_t rows, int64_t columns, size_t element_bytes) {
    double bytes = (double)rows * (double)columns * (double)element_bytes;
    // calloc may grant more than there is, and the process is then killed without a message.
    double installed = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    void *memory = bytes < installed ? calloc(1, (size_t)bytes + 1) : NULL;
    if (!memory) DIE(EXIT_TROUBLE, "out of memory: cannot allocate %s", in_bytes(bytes).text);
    return memory;
}

double small_float(unsigned code, int exponent_bits, int mantissa_bits) {
    int bias = (1 << (exponent_bits - 1)) - 1;
    int exponent = (int)(code >> mantissa_bits) & ((1 << exponent_bits) - 1);
    double fraction = ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
    double magnitude = exponent ? ldexp(1 + fraction, exponent - bias) : ldexp(fraction, 1 - bias);
    return code >> (exponent_bits + mantissa_bits) ? -magnitude : magnitude;
}

static int mantissa_bits(nib_dtype dtype) {
    return dtype == NIB_F16 ? F16_MANTISSA : BF16_MANTISSA;
}

static unsigned infinity_code(int mantissa) { return HALF_SIGN - (1U << mantissa); }

static const float *half_values(nib_dtype dtype) {
    static float tables[2][HALF_CODES];
    static bool filled[2];
    bool is_f16 = dtype == NIB_F16;
    if (filled[is_f16]) return tables[is_f16];

    int mantissa = mantissa_bits(dtype);
    for (unsigned code = 0; code < HALF_SIGN; code++) {
        float value = code == infinity_code(mantissa) ? INFINITY : NAN;
        if (code < infinity_code(mantissa))
            value = (float)small_float(code, 15 - mantissa, mantissa);
        tables[is_f16][code] = value;
        tables[is_f16][code | HALF_SIGN] = -value;
    }
    filled[is_f16] = true;
    return tables[is_f16];
}

static uint16_t half_code(double value, int mantissa) {
    unsigned infinity = infinity_code(mantissa);
    unsigned sign = signbit(value) ? HALF_SIGN : 0;
    if (isnan(value)) return HALF_SIGN - 1;

    int least_exponent = 2 - (1 << (14 - mantissa));
    double exponent = fmax(logb(value), least_exponent);
    double steps = nearbyint(fabs(value) * exp2(mantissa - exponent));
    // A mantissa that rounds up to a power of two carries into the exponent.
    double code = ldexp(exponent - least_exponent, mantissa) + steps;
    return (uint16_t)(sign | (code < infinity ? (unsigned)code : infinity));
}

size_t dtype_bytes(nib_dtype dtype) { return dtype == NIB_F32 ? 4 : 2; }

double load_float(const void *array, nib_dtype dtype, int64_t index) {
    const char *element = (const char *)array + index * (int64_t)dtype_bytes(dtype);
    if (dtype == NIB_F32) {
        float value = 0;
        memcpy(&value, element, sizeof value);
        return value;
    }
    uint16_t code = 0;
    memcpy(&code, element, sizeof code);
    return half_values(dtype)[code];
}

void store_float(void *array, nib_dtype dtype, int64_t index, double value) {
    if (dtype == NIB_F32)
        ((float *)array)[index] = (float)value;
    else
        ((uint16_t *)array)[index] = half_code(value, mantissa_bits(dtype));
}

nib_matrix new_matrix(nib_dtype dtype, int64_t rows, int64_t columns) {
    return (nib_matrix){allocate(rows, columns, dtype_bytes(dtype)), dtype, rows, columns, 0};
}

size_t matrix_bytes(const nib_matrix *matrix) {
    return (size_t)(matrix->rows * matrix->columns) * dtype_bytes(matrix->dtype);
}

nib_matrix first_rows(const nib_matrix *matrix, int64_t rows) {
    return (nib_matrix){matrix->data, matrix->dtype, rows, matrix->columns, matrix->stride};
}

static void copy_element(const nib_matrix *target, int64_t to, const nib_matrix *source,
                         int64_t from) {
    if (source->dtype == NIB_F32)
        memcpy((char *)target->data + 4 * to, (const char *)source->data + 4 * from, 4);
    else
        memcpy((char *)target->data + 2 * to, (const char *)source->data + 2 * from, 2);
}

// Knuth's 64-bit linear congruential generator, whose high half is the random one.
static uint32_t random_bits(uint64_t *seed) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*seed >> 32);
}

int64_t random_below(uint64_t *seed, int64_t limit) {
    return (int64_t)(random_bits(seed) * (uint64_t)limit >> 32);
}

static double random_gaussian(uint64_t *seed) {
    double radius = sqrt(-2 * log((random_bits(seed) + 0.5) * 0x1p-32));
    return radius * cos(random_bits(seed) * 0x1p-31 * M_PI);
}

nib_matrix gaussian_matrix(uint64_t *seed, nib_dtype dtype, int64_t rows, int64_t columns,
                           double deviation) {
    // Drawing again from the first elements is far quicker than making every one afresh.
    enum { FRESH = 1 << 14 };
    nib_matrix made = new_matrix(dtype, rows, columns);
    for (int64_t i = 0; i < rows * columns && i < FRESH; i++)
        store_float(made.data, dtype, i, deviation * random_gaussian(seed));
    uint64_t state = *seed;
    for (int64_t i = FRESH; i < rows * columns; i++)
        copy_element(&made, i, &made, random_below(&state, FRESH));
    *seed = state;
    return made;
}
