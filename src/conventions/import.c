// Imports a window of a layer that begins on whole words, and then cuts the part out of it.
#include "conventions/runs.h"
#include "ops/arrays.h"

#include <math.h>

struct import {
    struct storage storage;
    nib_part part, window;
    nib_range scale_rows, groups;
    // What is made in the caller's memory. A plane without a stride is not made.
    nib_plane codes, high_bits, scales, zeros;
    float *global_scale;
    int32_t *g_idx;
};

static bool has(const struct import *import, nib_role role) {
    return import->storage.stored.tensors[role].dtype != NULL;
}

static bool has_e8m0_for_floats(const struct storage *storage) {
    return storage->whole.format.scale == NIB_SCALE_FLOAT &&
           dtype_named(storage->stored.tensors[NIB_SCALES].dtype) < 0;
}

// Whether scales need more than moving.
static bool spreads_scales(const struct storage *storage) {
    return nib_is_broadcast(storage, NIB_SCALES) || has_e8m0_for_floats(storage) ||
           storage->stored.dialect.scales_divide || rows_per_scale(storage) > 1 ||
           groups_per_scale(storage) > 1;
}

static uint8_t flipped_bits(const struct storage *storage) {
    bool flips = (storage->codes == CODES_SIGNED) != storage->stored.dialect.other_sign;
    return flips ? sign_bits(&storage->whole.format) : 0;
}

static bool shuffles_inputs(const struct storage *storage) {
    return storage->codes != CODES_AWQ && has_awq_order(storage);
}

static nib_range groups_of(const struct import *import, bool reordered) {
    const struct view *whole = &import->storage.whole;
    nib_range columns = import->window.columns;
    if (reordered) return (nib_range){0, whole->sizes.scale_columns};
    return (nib_range){scale_column(whole, columns.begin),
                       scale_column(whole, columns.end - 1) + 1};
}

static void carve(struct import *import, struct arena *arena) {
    const struct storage *storage = &import->storage;
    const nib_plane_sizes *sizes = &storage->whole.sizes;
    int64_t experts = length_of(import->window.experts), rows = length_of(import->window.rows);
    int64_t columns = length_of(import->window.columns), groups = length_of(import->groups);
    if (has_runs(storage)) {
        int element = storage->whole.format.element;
        int64_t bytes = round_up(columns, RUN_FIELDS) / 8; // for each bit of an entry
        import->codes = take_plane(arena, experts, rows, bytes * low_bits_of(element));
        import->high_bits = take_plane(arena, experts, rows, bytes * high_bits_of(element));
    } else if (storage->codes != CODES_PLAIN || storage->stored.dialect.transposed ||
               flipped_bits(storage) || shuffles_inputs(storage)) {
        import->codes = take_plane(arena, experts, rows, words_for(storage, columns) * WORD_BYTES);
    }
    if (storage->groups_first || spreads_scales(storage))
        import->scales =
            take_plane(arena, experts, length_of(import->scale_rows), groups * sizes->scale_bytes);
    if (has(import, NIB_ZEROS) && storage->whole.format.zero != NIB_ZERO_OFFSET)
        import->zeros = take_plane(arena, experts, rows, groups);
    if (has(import, NIB_GLOBAL_SCALE)) import->global_scale = take(arena, experts, sizeof(float));
    if (has(import, NIB_G_IDX))
        import->g_idx = take(arena, experts * storage->stored.columns, sizeof(int32_t));
}

static nib_status plan_import(nib_context *context, const nib_stored *stored, const nib_part *part,
                              struct import *import, size_t *bytes) {
    *import = (struct import){0};
    TRY(nib_storage_of(context, stored, &import->storage));
    TRY(resolve_part(context, part, stored->experts, stored->rows, stored->columns, &import->part));
    nib_part *window = &import->window;
    *window = import->part;
    int64_t together = larger(fields_together(&import->storage), NIBBLES_PER_WORD);
    window->rows.begin -= window->rows.begin % together;
    window->columns.begin -= window->columns.begin % together;
    if (import->storage.codes == CODES_AWQ) {
        window->rows.end = round_up(window->rows.end, NIBBLES_PER_WORD);
        window->columns.end = round_up(window->columns.end, 2);
    }
    const struct view *whole = &import->storage.whole;
    import->scale_rows = (nib_range){scale_row(whole, window->rows.begin),
                                     scale_row(whole, window->rows.end - 1) + 1};
    import->groups = groups_of(import, has(import, NIB_G_IDX));

    struct arena measured = {0};
    carve(import, &measured);
    *bytes = measured.used ? measured.used + CACHE_LINE : 0;
    return NIB_OK;
}

nib_status nib_import_size(nib_context *context, const nib_stored *stored, const nib_part *part,
                           size_t *bytes) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, bytes);
    struct import import;
    return plan_import(context, stored, part, &import, bytes);
}

static nib_plane stored_plane(const struct import *import, nib_role role, int64_t row,
                              int64_t bytes) {
    return plane_from(nib_tensor_plane(&import->storage, role), import->window.experts.begin, row,
                      bytes);
}

// Copies each expert's g_idx, and leaves it NULL if none reorders an input.
static nib_status import_g_idx(nib_context *context, struct import *import) {
    const struct storage *storage = &import->storage;
    int64_t columns = storage->stored.columns, groups = storage->whole.sizes.scale_columns;
    int64_t width = groups > 1 ? storage->whole.format.block_columns : columns;
    nib_plane stored = stored_plane(import, NIB_G_IDX, 0, 0);
    int32_t reordered = storage->stored.act_order;
    for (int64_t expert = 0; expert < length_of(import->window.experts); expert++) {
        int32_t *g_idx = import->g_idx + expert * columns, least = 0, most = 0;
        memcpy(g_idx, plane_row(&stored, expert, 0), (size_t)columns * sizeof *g_idx);
        for (int64_t k = 0; k < columns; k++) {
            least = g_idx[k] < least ? g_idx[k] : least;
            most = g_idx[k] > most ? g_idx[k] : most;
        }
        // Some producers never fill in the zeros that they allocate.
        bool is_placeholder = groups > 1 && !least && !most;
        if (is_placeholder && storage->stored.dialect.needs_order)
            return FAIL(context, NIB_BAD_FILE,
                        "\"%s\" is all zeros, but the settings say act-order: the order is lost",
                        storage->stored.tensors[NIB_G_IDX].suffix);
        bool unset = is_placeholder || (storage->unset_g_idx && least == -1);
        if (!unset && (least < 0 || most >= groups))
            return FAIL(
                context, NIB_BAD_FILE, "\"%s\" holds %" PRId32 ", outside the %" PRId64 " groups",
                storage->stored.tensors[NIB_G_IDX].suffix, least < 0 ? least : most, groups);
        for (int32_t group = 0; group < groups; group++)
            for (int64_t k = group * width; k < smaller((group + 1) * width, columns); k++) {
                if (unset) g_idx[k] = group;
                reordered |= g_idx[k] ^ group;
            }
    }
    if (!reordered) import->g_idx = NULL;
    import->groups = groups_of(import, reordered);
    return NIB_OK;
}

// The window's codes, a row for each output.
static nib_plane arrange_codes(const nib_context *context, const struct import *import) {
    const struct storage *storage = &import->storage;
    const nib_part *window = &import->window;
    int64_t row = window->rows.begin, column = window->columns.begin;
    int64_t bits = storage->whole.format.bits, experts = length_of(window->experts);
    int64_t rows = length_of(window->rows), columns = length_of(window->columns);
    if (storage->stored.dialect.transposed)
        nib_transpose(context, TRANSPOSE_BYTES, import->codes,
                      stored_plane(import, NIB_CODES, column * bits / 8, row),
                      (struct extent){experts, divide_up(columns * bits, 8), rows});
    else if (storage->codes == CODES_TRANSPOSED)
        nib_transpose(context, TRANSPOSE_WORDS, import->codes,
                      stored_plane(import, NIB_CODES, words_for(storage, column), row * WORD_BYTES),
                      (struct extent){experts, words_for(storage, columns), rows});
    else if (storage->codes == CODES_AWQ)
        nib_transpose(context, has_awq_order(storage) ? TRANSPOSE_FROM_AWQ : TRANSPOSE_NIBBLES,
                      import->codes, stored_plane(import, NIB_CODES, column, row / 2),
                      (struct extent){experts, columns, rows});
    else
        return stored_plane(import, NIB_CODES, row, column * bits / 8);
    return import->codes;
}

struct recoding {
    const struct import *import;
    nib_plane from;
};

// Puts each of four nibbles at the bottom of a byte.
static uint32_t spread_nibbles(uint32_t half) {
    half = (half | half << 8) & 0x00FF00FF;
    return (half | half << 4) & 0x0F0F0F0F;
}

static bool recode_row(const void *argument, int64_t item) {
    const struct recoding *job = argument;
    const struct storage *storage = &job->import->storage;
    const nib_part *window = &job->import->window;
    int64_t rows = length_of(window->rows), columns = length_of(window->columns);
    bool shuffles = shuffles_inputs(storage);
    int64_t bytes = shuffles ? words_for(storage, columns) * WORD_BYTES
                             : divide_up(columns * storage->whole.format.bits, 8);
    uint8_t *to = plane_row(&job->import->codes, item / rows, item % rows);
    uint8_t flip = flipped_bits(storage);
    memmove(to, plane_row(&job->from, item / rows, item % rows), (size_t)bytes);
    for (int64_t i = 0; i < bytes; i++) to[i] ^= flip;
    for (int64_t i = 0; shuffles && i < bytes; i += WORD_BYTES) {
        uint32_t word = 0;
        memcpy(&word, to + i, sizeof word);
        word = spread_nibbles(word & UINT16_MAX) | spread_nibbles(word >> 16) << 4;
        memcpy(to + i, &word, sizeof word);
    }
    return true;
}

static nib_plane import_runs(const nib_context *context, const struct import *import) {
    const nib_part *window = &import->window;
    struct runs_job job = {
        .storage = &import->storage,
        .codes = import->codes,
        .high_bits = import->high_bits,
        .extent = {length_of(window->experts), length_of(window->rows), length_of(window->columns)},
        .first_expert = window->experts.begin,
        .first_row = window->rows.begin,
        .first_column = window->columns.begin,
    };
    nib_split_runs(context, &job);
    return import->codes;
}

static nib_plane import_codes(const nib_context *context, const struct import *import) {
    if (has_runs(&import->storage)) return import_runs(context, import);
    nib_plane codes = arrange_codes(context, import);
    if (!flipped_bits(&import->storage) && !shuffles_inputs(&import->storage)) return codes;
    nib_for_each(context, length_of(import->window.experts) * length_of(import->window.rows),
                 import->codes.row_bytes, recode_row, &(struct recoding){import, codes});
    return import->codes;
}

static bool spread_scale_row(const void *job, int64_t item) {
    const struct import *import = job;
    const struct storage *storage = &import->storage;
    int64_t rows = length_of(import->scale_rows), bytes = storage->whole.sizes.scale_bytes;
    bool e8m0 = has_e8m0_for_floats(storage), divides = storage->stored.dialect.scales_divide;
    nib_plane stored = stored_plane(import, NIB_SCALES, 0, 0);
    int64_t entry = nib_is_broadcast(storage, NIB_SCALES) ? 0 : e8m0 ? 1 : bytes;
    int64_t row = (import->scale_rows.begin + item % rows) / rows_per_scale(storage);
    int64_t step = storage->groups_first ? stored.row_bytes : entry,
            each = groups_per_scale(storage);
    const uint8_t *first = plane_row(&stored, item / rows, 0) +
                           row * (storage->groups_first ? entry : stored.row_bytes);
    uint8_t *to = plane_row(&import->scales, item / rows, item % rows);
    for (int64_t g = import->groups.begin; g < import->groups.end; g++, to += bytes) {
        const uint8_t *from = first + g / each * step;
        float value = !e8m0 || *from == UINT8_MAX ? NAN : ldexpf(1, *from - 127);
        if (divides && !e8m0) memcpy(&value, from, sizeof value);
        if (divides) value = 1 / value;
        memcpy(to, e8m0 || divides ? (const void *)&value : from, (size_t)bytes);
    }
    return true;
}

static nib_plane borrow_blocks(const struct import *import, nib_role role) {
    return stored_plane(import, role, import->scale_rows.begin,
                        import->groups.begin * import->storage.whole.sizes.scale_bytes);
}

static nib_plane import_scales(const nib_context *context, const struct import *import) {
    if (!import->scales.row_bytes) return borrow_blocks(import, NIB_SCALES);
    int64_t experts = length_of(import->window.experts), rows = length_of(import->scale_rows);
    int64_t bytes = import->storage.whole.sizes.scale_bytes;
    if (!spreads_scales(&import->storage))
        nib_transpose(context,
                      bytes == 1 ? TRANSPOSE_BYTES
                                 : transposing_floats(import->storage.stored.scale_dtype),
                      import->scales,
                      stored_plane(import, NIB_SCALES, import->groups.begin,
                                   import->scale_rows.begin * bytes),
                      (struct extent){experts, length_of(import->groups), rows});
    else
        nib_for_each(context, experts * rows, import->scales.row_bytes, spread_scale_row, import);
    return import->scales;
}

static nib_status import_zeros(nib_context *context, const struct import *import,
                               nib_plane *zeros) {
    nib_zero_kind kind = import->storage.whole.format.zero;
    if (kind == NIB_ZERO_OFFSET) {
        *zeros = borrow_blocks(import, NIB_ZEROS);
        return NIB_OK;
    }
    if (kind == NIB_ZERO_POINT) *zeros = import->zeros;
    const nib_part *window = &import->window;
    struct zeros_job job = {
        .storage = &import->storage,
        .plain = import->zeros,
        .extent = {length_of(window->experts), length_of(window->rows), length_of(import->groups)},
        .first_expert = window->experts.begin,
        .first_row = window->rows.begin,
        .first_group = import->groups.begin,
    };
    return nib_unpack_zeros(context, &job);
}

static void import_global_scales(const nib_context *context, const struct import *import) {
    const struct storage *storage = &import->storage;
    nib_plane stored = stored_plane(import, NIB_GLOBAL_SCALE, 0, 0);
    nib_dtype dtype = (nib_dtype)dtype_named(storage->stored.tensors[NIB_GLOBAL_SCALE].dtype);
    for (int64_t expert = 0; expert < length_of(import->window.experts); expert++) {
        float *scale = &import->global_scale[expert];
        nib_convert_floats(context, scale, NIB_F32, plane_row(&stored, expert, 0), dtype, 1);
        if (storage->divides) *scale = 1 / *scale;
    }
}

static nib_status import_window(nib_context *context, struct import *import,
                                nib_quantized *window) {
    const struct storage *storage = &import->storage;
    window->experts = length_of(import->window.experts);
    window->rows = length_of(import->window.rows);
    window->columns = length_of(import->window.columns);
    window->row_origin = import->window.rows.begin;
    window->column_origin = import->window.columns.begin;
    window->scale_dtype = storage->stored.scale_dtype;
    window->global_scale = import->global_scale;

    if (import->g_idx) TRY(import_g_idx(context, import));
    if (import->g_idx) {
        window->g_idx = import->g_idx + window->column_origin;
        window->g_idx_stride = window->experts > 1 ? storage->stored.columns : 0;
        window->groups = length_of(import->groups);
    }
    if (has(import, NIB_ZEROS)) TRY(import_zeros(context, import, &window->zeros));
    if (has(import, NIB_SCALES)) window->scales = import_scales(context, import);
    if (import->global_scale) import_global_scales(context, import);
    window->codes = import_codes(context, import);
    window->high_bits = import->high_bits;
    return NIB_OK;
}

nib_status nib_import(nib_context *context, const nib_stored *stored, const nib_part *part,
                      void *memory, size_t memory_bytes, nib_quantized *quantized) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, quantized);
    struct import import;
    size_t bytes = 0;
    TRY(plan_import(context, stored, part, &import, &bytes));
    TRY(nib_check_reachable(context, &import.storage));
    REQUIRE(context, memory || !bytes, "memory is NULL, but the part needs %zu bytes", bytes);
    REQUIRE(context, memory_bytes >= bytes, "memory_bytes is %zu, but the part needs %zu",
            memory_bytes, bytes);
    TRY(nib_check_apart_from_tensors(context, &import.storage,
                                     array_region("memory", memory, (int64_t)bytes)));
    if (bytes)
        carve(&import,
              &(struct arena){.memory = (uint8_t *)memory + -(uintptr_t)memory % CACHE_LINE});

    nib_quantized window = {.format = stored->format};
    TRY(import_window(context, &import, &window));
    return nib_shard(context, &window, within(import.part.rows, import.window.rows),
                     within(import.part.columns, import.window.columns), quantized);
}
