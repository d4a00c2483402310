#include "conventions/runs.h"

// Each width has its own code, in which all the shifts are constants.
#define INLINE static inline __attribute__((always_inline))

enum { EIGHT = 8 };      // codes fill whole bytes in eights
enum { BAND_ROWS = 16 }; // their words share a cache line, where words lie along the outputs

// Takes eight fields of `width` bits that lie `from` bits apart, and lays them `to` apart.
INLINE uint64_t respace(uint64_t fields, int width, int from, int to) {
    uint64_t moved = 0;
#pragma GCC unroll 8
    for (int i = 0; i < EIGHT; i++) moved |= (fields >> i * from & ((1U << width) - 1)) << i * to;
    return moved;
}

INLINE uint64_t load_eight(const uint8_t *run, int eight, int width) {
    uint64_t fields = 0;
    memcpy(&fields, run + (int64_t)eight * width, sizeof fields);
    return fields;
}

// It spills over those that follow.
INLINE void store_eight(uint8_t *run, int eight, int width, uint64_t fields) {
    memcpy(run + (int64_t)eight * width, &fields, sizeof fields);
}

// One run, as a convention stores it and as the planes hold it.
struct run {
    uint8_t stored[RUN_FIELDS], low[RUN_FIELDS], high[RUN_FIELDS];
};

INLINE void split_run(int low, int high, struct run *run) {
#pragma GCC unroll 4
    for (int i = 0; i < RUN_FIELDS / EIGHT; i++) {
        uint64_t codes = load_eight(run->stored, i, low + high);
        store_eight(run->low, i, low, respace(codes, low, low + high, low));
        store_eight(run->high, i, high, respace(codes >> low, high, low + high, high));
    }
}

INLINE void join_run(int low, int high, struct run *run) {
#pragma GCC unroll 4
    for (int i = 0; i < RUN_FIELDS / EIGHT; i++)
        store_eight(run->stored, i, low + high,
                    respace(load_eight(run->low, i, low), low, low, low + high) |
                        respace(load_eight(run->high, i, high), high, high, low + high) << low);
}

// Where a run lies.
struct place_of_run {
    uint8_t *stored, *low, *high;
    int64_t word_stride, count;
};

INLINE void import_run(int low, int high, bool is_planar, struct place_of_run at) {
    struct run run = {0};
    int64_t fields = is_planar ? RUN_FIELDS : at.count; // its high bits follow all its low ones
    for (int64_t w = 0; w < divide_up(fields * (low + high), WORD_BITS); w++)
        memcpy(run.stored + w * WORD_BYTES, at.stored + w * at.word_stride, WORD_BYTES);
    size_t low_bytes = (size_t)low * WORD_BYTES;
    if (!is_planar) split_run(low, high, &run);
    memcpy(at.low, is_planar ? run.stored : run.low, low_bytes);
    memcpy(at.high, is_planar ? run.stored + low_bytes : run.high, (size_t)high * WORD_BYTES);
}

INLINE void export_run(int low, int high, struct place_of_run at) {
    struct run run = {0};
    memcpy(run.low, at.low, (size_t)divide_up(at.count * low, 8));
    memcpy(run.high, at.high, (size_t)divide_up(at.count * high, 8));
    join_run(low, high, &run);
    for (int64_t w = 0, left = at.count * (low + high); left > 0; w++, left -= WORD_BITS) {
        uint32_t word = 0;
        memcpy(&word, run.stored + w * WORD_BYTES, sizeof word);
        if (left < WORD_BITS) word &= (1U << left) - 1;
        memcpy(at.stored + w * at.word_stride, &word, sizeof word);
    }
}

struct moving {
    const struct runs_job *job;
    bool exports;
};

INLINE void move_band_of(int element, struct moving moving, int64_t expert, nib_range rows) {
    const struct runs_job job = *moving.job;
    const int low = low_bits_of(element), high = high_bits_of(element);
    nib_plane stored = nib_tensor_plane(job.storage, NIB_CODES);
    bool is_transposed = job.storage->codes == CODES_TRANSPOSED;
    bool is_planar = job.storage->stored.dialect.planar;
    int64_t word_stride = is_transposed ? stored.row_bytes : WORD_BYTES;
    int64_t row_stride = is_transposed ? WORD_BYTES : stored.row_bytes;
    uint8_t *first = plane_row(&stored, job.first_expert + expert, 0) + job.first_row * row_stride;
    for (int64_t k = 0; k < job.extent.columns; k += RUN_FIELDS) {
        int64_t word = (job.first_column + k) / RUN_FIELDS * (low + high);
        for (int64_t row = rows.begin; row < rows.end; row++) {
            struct place_of_run at = {first + row * row_stride + word * word_stride,
                                      plane_row(&job.codes, expert, row) + k / 8 * low,
                                      plane_row(&job.high_bits, expert, row) + k / 8 * high,
                                      word_stride, smaller(RUN_FIELDS, job.extent.columns - k)};
            if (moving.exports)
                export_run(low, high, at);
            else
                import_run(low, high, is_planar, at);
        }
    }
}

static bool move_band(const void *argument, int64_t item) {
    const struct moving *moving = argument;
    int64_t rows = moving->job->extent.rows, bands = divide_up(rows, BAND_ROWS);
    int64_t expert = item / bands, first = item % bands * BAND_ROWS;
    nib_range band = {first, smaller(first + BAND_ROWS, rows)};
    switch (moving->job->storage->whole.format.element) {
    case NIB_ELEMENT_INT3: move_band_of(NIB_ELEMENT_INT3, *moving, expert, band); break;
    case NIB_ELEMENT_INT5: move_band_of(NIB_ELEMENT_INT5, *moving, expert, band); break;
    default: move_band_of(NIB_ELEMENT_INT6, *moving, expert, band);
    }
    return true;
}

static void move_runs(const nib_context *context, const struct runs_job *job, bool exports) {
    nib_for_each(context, job->extent.experts * divide_up(job->extent.rows, BAND_ROWS),
                 BAND_ROWS * job->extent.columns, move_band, &(struct moving){job, exports});
}

void nib_split_runs(const nib_context *context, const struct runs_job *job) {
    move_runs(context, job, false);
}

void nib_join_runs(const nib_context *context, const struct runs_job *job) {
    move_runs(context, job, true);
}
