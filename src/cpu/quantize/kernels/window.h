// Moves a window of LANES rows between memory and vectors, with a row in each lane.
#ifndef NIB_CPU_QUANTIZE_KERNELS_WINDOW_H
#define NIB_CPU_QUANTIZE_KERNELS_WINDOW_H

#include "cpu/lookahead.h"
#include "cpu/quantize/jobs.h"
#include "cpu/tiers/lanes.h"

// Some rows and columns of one expert. Lanes past the last row repeat it.
struct window {
    int64_t expert, first_row, rows, first_column, columns;
};

// The floats that will be read next, and the memory that codes will go to.
struct next_rows {
    struct lookahead floats, codes;
};

INLINE struct next_rows rows_after(const struct quantize_job *job, int64_t expert,
                                   int64_t first_row) {
    const nib_quantized *arrays = &job->target->arrays;
    int64_t row = first_row + LANES, bytes = dtype_bytes(job->weights->dtype);
    const uint8_t *codes = job->codes_place ? job->codes_place + first_row * arrays->codes.row_bytes
                                            : plane_row(&arrays->codes, expert, row);
    return (struct next_rows){
        {matrix_at(job->weights, expert * arrays->rows + row, 0), job->weights->stride * bytes,
         arrays->columns * bytes, 0},
        {codes, arrays->codes.row_bytes, job->target->sizes.code_row_bytes, 0}};
}

// Rows with no gaps between them take less counting.
INLINE void prefetch_bytes(struct lookahead *ahead, int64_t bytes) {
    if (ahead->row_bytes != ahead->run_bytes) {
        look_ahead(ahead, bytes);
        return;
    }
    for (int64_t at = 0; at < bytes; at += 2 * CACHE_LINE) {
        __builtin_prefetch(ahead->row + at, 0, 2);
        __builtin_prefetch(ahead->row + at + CACHE_LINE, 0, 2);
    }
    ahead->row += bytes;
}

// As much of them as some columns are of the rows in hand.
INLINE void prefetch_share_of(const struct quantize_job *job, struct next_rows *next,
                              int64_t columns) {
    prefetch_bytes(&next->floats, columns * LANES * dtype_bytes(job->weights->dtype));
    prefetch_bytes(&next->codes, columns * LANES * job->target->format.bits / 8);
}

// Memory idles between bursts of prefetches. So half go with the loads and half between blocks,
// unless a row is all one block.
INLINE bool is_one_block(const struct quantize_job *job) {
    return !job->target->format.block_columns && job->target->format.block_rows == 1;
}

// Takes a vector from each row. bf16 is transposed in pairs, at half the shuffles.
INLINE void load_square(nib_dtype dtype, const uint8_t *const rows[LANES], int64_t first,
                        int64_t count, vint *values) {
    int64_t bytes = dtype_bytes(dtype);
    vint words[LANES];
    UNROLLED_FOR (i, LANES) {
        const uint8_t *next = rows[i] + first * bytes;
        words[i] = dtype == NIB_BF16 ? load_clipped(next, count * bytes)
                                     : as_int(load_floats(next, dtype, count));
    }
    transpose(words);
    UNROLLED_FOR (i, LANES) {
        if (dtype == NIB_BF16)
            values[2 * i] = shift_left(words[i], 16), values[2 * i + 1] = words[i] & ~0xFFFF;
        else
            values[i] = words[i];
    }
}

INLINE void load_window_as(nib_dtype dtype, const struct quantize_job *job, struct window window,
                           struct next_rows *next, vint *values) {
    int64_t first_row = window.expert * job->target->arrays.rows + window.first_row;
    const uint8_t *rows[LANES];
    for (int i = 0; i < LANES; i++)
        rows[i] =
            matrix_at(job->weights, first_row + smaller(i, window.rows - 1), window.first_column);
    const uint8_t *const *starts = rows;
    int64_t step = dtype == NIB_BF16 ? 2 * LANES : LANES, k = 0;
    for (; k + step <= window.columns; k += step) {
        prefetch_share_of(job, next, is_one_block(job) ? step : step / 2);
        __asm__("" : "+r"(starts) : : "memory"); // or the compiler keeps them in vectors
        load_square(dtype, starts, k, step, values + k);
    }
    if (k < window.columns) load_square(dtype, rows, k, window.columns - k, values + k);
}

INLINE void load_window(const struct quantize_job *job, struct window window,
                        struct next_rows *next, vint *values) {
    UNROLLED_FOR (dtype, 3) {
        if (job->weights->dtype == (nib_dtype)dtype)
            load_window_as((nib_dtype)dtype, job, window, next, values);
    }
}

// Writes each lane's words to its row. They must have room to be transposed in place.
INLINE void store_words(const nib_plane *plane, struct window window, int bits, vint *words) {
    int64_t bytes = divide_up(window.columns * bits, 8);
    uint8_t *first =
        plane_row(plane, window.expert, window.first_row) + window.first_column * bits / 8;
    for (int64_t w = 0, row_bytes = plane->row_bytes; 4 * w < bytes; w += LANES) {
        transpose(words + w);
        for (int64_t i = 0; i < window.rows; i++)
            store_clipped(first + i * row_bytes + 4 * w, bytes - 4 * w, words[w + i]);
    }
}

// Which bits of each waiting entry go to a plane.
enum part { ALL_BITS, LOW_BITS, HIGH_BITS };

// Joins a field of `bits` bits from each of a lane's entries, and writes them to that lane's row.
// High bits begin at `shift`. `words` may be the memory of `entries`.
INLINE void store_fields(const nib_plane *plane, struct window window, enum part part, int bits,
                         int shift, vint *entries, vint *words) {
    int per_word = 32 / bits;
    int64_t count = divide_up(window.columns, per_word);
    for (int64_t k = window.columns; k < count * per_word; k++) entries[k] = splat_int(0);
    for (int64_t w = 0; w < count; w++) {
        vint word = splat_int(0);
        UNROLLED_FOR (i, per_word) {
            vint field = entries[w * per_word + i];
            if (part == LOW_BITS) field &= (1 << bits) - 1;
            if (part == HIGH_BITS) field >>= shift;
            word |= shift_left(field, i * bits);
        }
        words[w] = word;
    }
    store_words(plane, window, bits, words);
}

static void store_plane(const nib_plane *plane, struct window window, int64_t bits, vint *entries) {
    UNROLLED_FOR (i, 5) {
        if (bits == 2 << i) store_fields(plane, window, ALL_BITS, 2 << i, 0, entries, entries);
    }
}

// `spare` has room for any high bits.
static void store_codes(const struct view *target, struct window window, vint *codes, vint *spare) {
    const nib_quantized *arrays = &target->arrays;
    if (!has_plane(&target->format, NIB_PLANE_HIGH_BITS))
        store_plane(&arrays->codes, window, target->format.bits, codes);
    UNROLLED_FOR (element, ELEMENTS) {
        int low = low_bits_of(element), high = high_bits_of(element);
        if (!high || target->format.element != (nib_element)element) continue;
        store_fields(&arrays->high_bits, window, HIGH_BITS, high, low, codes, spare);
        store_fields(&arrays->codes, window, LOW_BITS, low, 0, codes, codes);
    }
}

// Where blocks span rows, the first row of each writes their entries.
INLINE bool writes_block_planes(const struct view *target, int64_t row) {
    int64_t block_rows = target->format.block_rows;
    return block_rows == 1 || (block_rows ? row % block_rows : row) == 0;
}

// For the whole of a window's rows.
static void store_block_planes(const struct view *target, struct window window,
                               vint *const entries[NIB_PLANE_ROLES]) {
    int64_t block_rows = target->format.block_rows;
    if (!writes_block_planes(target, window.first_row)) return;
    window = (struct window){window.expert, scale_row(target, window.first_row),
                             block_rows == 1 ? window.rows : 1, 0, 0};
    FOR_EACH_ROLE (role) {
        if (!is_block_plane(&target->format, role)) continue;
        window.columns = target->sizes.planes[role].columns;
        store_plane(strided_plane(&target->arrays, role), window,
                    target->sizes.planes[role].entry_bits, entries[role]);
    }
}

#endif
