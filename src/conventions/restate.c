// Restates a piece's scales and zeros in a format with the same elements: in finer blocks, in
// another float type, or with another kind of zero.
#include "conventions/moves.h"
#include "ops/arrays.h"
#include "runtime/arena.h"

#include <math.h>

enum { RUN = 256 }; // entries converted at a time

struct restatement {
    const nib_context *context;
    const struct view *from;
    struct view to;
    bool same_columns;
};

// Whether each block of `to` lies within one of `from`, along an axis where that has `count`.
static bool covers(int64_t from, int64_t to, int64_t count) {
    return count == 1 || (to && from % to == 0);
}

static nib_status check_formats(nib_context *context, const struct view *from,
                                const struct view *to) {
    const nib_format *a = &from->format, *b = &to->format;
    bool finer = covers(a->block_rows, b->block_rows, from->sizes.scale_rows) &&
                 covers(a->block_columns, b->block_columns, from->sizes.scale_columns);
    if (a->element != b->element || a->scale != b->scale || !finer ||
        (a->zero == NIB_ZERO_OFFSET && b->zero != NIB_ZERO_OFFSET) ||
        (from->arrays.g_idx && a->block_columns != b->block_columns))
        return FAIL(context, NIB_UNSUPPORTED, "%s%s cannot be exported as %s", from->arrays.format,
                    from->arrays.g_idx ? " with act-order" : "", to->arrays.format);
    if (!from->arrays.g_idx || from->sizes.scale_columns == to->sizes.scale_columns) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "the piece's g_idx has %" PRId64 " groups, but the layer stores %" PRId64,
                from->sizes.scale_columns, to->sizes.scale_columns);
}

static int64_t source_column(const struct restatement *job, int64_t column) {
    return job->same_columns ? column
                             : scale_column(job->from, column * job->to.format.block_columns);
}

static const uint8_t *source_row(const struct restatement *job, const nib_plane *plane,
                                 int64_t item) {
    int64_t rows = job->to.sizes.scale_rows;
    return plane_row(plane, item / rows,
                     scale_row(job->from, item % rows * job->to.format.block_rows));
}

static uint8_t *target_row(const struct restatement *job, const nib_plane *plane, int64_t item) {
    return plane_row(plane, item / job->to.sizes.scale_rows, item % job->to.sizes.scale_rows);
}

static void load_floats(const struct restatement *job, const uint8_t *row, int64_t first,
                        int64_t count, float values[RUN]) {
    nib_dtype dtype = job->from->arrays.scale_dtype;
    int64_t begin = source_column(job, first), end = source_column(job, first + count - 1) + 1;
    nib_convert_floats(job->context, values, NIB_F32, row + begin * dtype_bytes(dtype), dtype,
                       end - begin);
    for (int64_t i = count; !job->same_columns && i-- > 0;)
        values[i] = values[source_column(job, first + i) - begin];
}

// Returns whether every value was kept.
static bool store_floats(const struct restatement *job, uint8_t *row, int64_t first, int64_t count,
                         const float values[RUN]) {
    nib_dtype dtype = job->to.arrays.scale_dtype;
    uint8_t *target = row + first * dtype_bytes(dtype);
    float stored[RUN];
    nib_convert_floats(job->context, target, dtype, values, NIB_F32, count);
    nib_convert_floats(job->context, stored, NIB_F32, target, dtype, count);
    int changed = 0;
    for (int64_t i = 0; i < count; i++) changed |= (stored[i] != values[i]) & !isnan(values[i]);
    return !changed;
}

static uint8_t zero_point(const struct restatement *job, const uint8_t *row, int64_t column) {
    return row ? row[source_column(job, column)] : middle_code(&job->from->format);
}

static const uint8_t *source_zeros(const struct restatement *job, int64_t item) {
    const nib_plane *zeros = &job->from->arrays.zeros;
    return zeros->data ? source_row(job, zeros, item) : NULL;
}

static bool restate_scales(const void *argument, int64_t item) {
    const struct restatement *job = argument;
    const uint8_t *from = source_row(job, &job->from->arrays.scales, item);
    uint8_t *to = target_row(job, &job->to.arrays.scales, item);
    for (int64_t first = 0; first < job->to.sizes.scale_columns; first += RUN) {
        float scales[RUN];
        int64_t count = smaller(RUN, job->to.sizes.scale_columns - first);
        load_floats(job, from, first, count, scales);
        if (!store_floats(job, to, first, count, scales)) return false;
    }
    return true;
}

static bool restate_offsets(const void *argument, int64_t item) {
    const struct restatement *job = argument;
    bool has_offsets = job->from->format.zero == NIB_ZERO_OFFSET, exact = true;
    const uint8_t *zeros = source_zeros(job, item);
    const uint8_t *from = has_offsets ? zeros : source_row(job, &job->from->arrays.scales, item);
    uint8_t *to = target_row(job, &job->to.arrays.zeros, item);
    for (int64_t first = 0; first < job->to.sizes.scale_columns; first += RUN) {
        float offsets[RUN];
        int64_t count = smaller(RUN, job->to.sizes.scale_columns - first);
        load_floats(job, from, first, count, offsets);
        for (int64_t i = 0; !has_offsets && i < count; i++) {
            double offset = -(double)offsets[i] * zero_point(job, zeros, first + i);
            offsets[i] = (float)offset;
            exact &= offsets[i] == offset || isnan(offset);
        }
        exact &= store_floats(job, to, first, count, offsets);
    }
    return exact;
}

static bool restate_zero_points(const void *argument, int64_t item) {
    const struct restatement *job = argument;
    const uint8_t *from = source_zeros(job, item);
    uint8_t *to = target_row(job, &job->to.arrays.zeros, item);
    for (int64_t g = 0; g < job->to.sizes.scale_columns; g++) to[g] = zero_point(job, from, g);
    return true;
}

// The next two go through the source's rows, which are the target's too, as the format is integer.
static bool is_symmetric(const void *argument, int64_t item) {
    const struct restatement *job = argument;
    const uint8_t *zeros = source_zeros(job, item);
    uint8_t differences = 0, middle = middle_code(&job->from->format);
    for (int64_t g = 0; g < job->from->sizes.scale_columns; g++) differences |= zeros[g] ^ middle;
    return !differences;
}

static bool has_no_zero(const void *argument, int64_t item) {
    const struct restatement *job = argument;
    return !memchr(source_zeros(job, item), 0, (size_t)job->from->sizes.scale_columns);
}

static nib_status every_row(nib_context *context, const struct restatement *job, item_step *step,
                            const char *problem) {
    const struct view *to = &job->to;
    int64_t rows = to->sizes.scale_rows;
    int64_t failed = nib_for_each(context, to->arrays.experts * rows,
                                  CACHE_LINE + to->sizes.scale_columns * WORD_BYTES, step, job);
    if (failed == ALL_WELL) return NIB_OK;
    static const char *const DTYPES[] = {"f32", "f16", "bf16"};
    return FAIL(context, NIB_UNSUPPORTED, "%s with %s scales cannot hold %s: %s", to->arrays.format,
                DTYPES[to->arrays.scale_dtype],
                name_output((char[OUTPUT_NAME_BYTES]){0}, to->arrays.experts > 1, failed / rows,
                            job->from->arrays.row_origin + failed % rows * to->format.block_rows),
                problem);
}

static nib_plane take_blocks(struct arena *arena, const struct view *view, int64_t entry_bytes) {
    return take_plane(arena, view->arrays.experts, view->sizes.scale_rows,
                      view->sizes.scale_columns * entry_bytes);
}

struct changes {
    bool scales, zeros, middle_zeros;
};

static void carve(struct view *to, struct changes changes, struct arena *arena) {
    if (changes.scales) to->arrays.scales = take_blocks(arena, to, to->sizes.scale_bytes);
    if (changes.zeros) to->arrays.zeros = take_blocks(arena, to, to->sizes.zero_bytes);
    if (changes.middle_zeros) // one row serves them all
        to->arrays.zeros = (nib_plane){.data = take(arena, to->sizes.scale_columns, 1)};
}

nib_status nib_restate(nib_context *context, const struct storage *storage, struct view *piece) {
    struct restatement job = {.context = context, .from = piece};
    nib_quantized shape = storage->whole.arrays;
    shape.experts = piece->arrays.experts;
    shape.rows = piece->arrays.rows;
    TRY(nib_check_view(context, &shape, VIEW_SHAPE, &job.to));
    TRY(check_formats(context, piece, &job.to));

    struct view *to = &job.to;
    nib_zero_kind had = piece->format.zero, wanted = to->format.zero;
    job.same_columns =
        piece->sizes.scale_columns == to->sizes.scale_columns &&
        (piece->format.block_columns == to->format.block_columns || to->sizes.scale_columns == 1);
    bool regridded = !job.same_columns || piece->sizes.scale_rows != to->sizes.scale_rows;
    struct changes changes = {.scales = regridded || piece->scale_type != to->scale_type};
    if (wanted == NIB_ZERO_OFFSET)
        changes.zeros = changes.scales || had != wanted;
    else if (had == NIB_ZERO_POINT && wanted == NIB_ZERO_POINT)
        changes.zeros = regridded;
    else
        changes.middle_zeros = storage->stored.tensors[NIB_ZEROS].dtype != NULL;

    to->arrays = piece->arrays;
    to->arrays.format = shape.format;
    to->arrays.scale_dtype = shape.scale_dtype;
    struct arena arena = {0};
    carve(to, changes, &arena);
    TRY(move_to_scratch(context, &arena));
    carve(to, changes, &arena);

    if (had == NIB_ZERO_POINT && wanted == NIB_ZERO_NONE)
        TRY(every_row(context, &job, is_symmetric, "a zero point is not the middle code"));
    if (had == NIB_ZERO_POINT && storage->zeros_less_one && !storage->stored.zeros_borrow)
        TRY(every_row(context, &job, has_no_zero, "a zero point is 0, which needs gptq-v2"));
    if (changes.scales) TRY(every_row(context, &job, restate_scales, "a scale would be rounded"));
    if (changes.zeros)
        TRY(every_row(context, &job,
                      wanted == NIB_ZERO_OFFSET ? restate_offsets : restate_zero_points,
                      "an offset would be rounded"));
    if (changes.middle_zeros && to->arrays.zeros.data)
        memset(to->arrays.zeros.data, middle_code(&to->format), (size_t)to->sizes.scale_columns);
    *piece = *to;
    return NIB_OK;
}
