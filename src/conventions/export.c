// Exports a piece of a layer. Everything that could be refused is checked before the first write.
#include "conventions/runs.h"

#include <math.h>

struct export {
    struct storage storage;
    struct view piece;
    int64_t first_expert, first_row;
};

static bool has(const struct export *export, nib_role role) {
    return export->storage.stored.tensors[role].dtype != NULL;
}

static nib_plane stored_plane(const struct export *export, nib_role role, int64_t row,
                              int64_t bytes) {
    return plane_from(nib_tensor_plane(&export->storage, role), export->first_expert, row, bytes);
}

// ---- Checking --------------------------------------------------------------------------------

// The outputs that share a word or a scale.
static int64_t rows_together(const struct export *export) {
    const struct storage *storage = &export->storage;
    const nib_format *format = &storage->whole.format;
    if (has(export, NIB_ZEROS) && format->zero != NIB_ZERO_OFFSET && !storage->byte_zeros)
        return fields_together(storage);
    return larger(format->block_rows, 1);
}

static nib_status check_place(nib_context *context, const struct export *export) {
    const nib_quantized *piece = &export->piece.arrays, *whole = &export->storage.whole.arrays;
    int64_t first = export->first_row, together = rows_together(export);
    REQUIRE(context, piece->columns == whole->columns,
            "the piece has %" PRId64 " columns, but the layer has %" PRId64, piece->columns,
            whole->columns);
    REQUIRE(context,
            export->first_expert >= 0 && export->first_expert <= whole->experts - piece->experts,
            "%" PRId64 " experts from first_expert %" PRId64 " do not fit in the layer's %" PRId64,
            piece->experts, export->first_expert, whole->experts);
    REQUIRE(context, first >= 0 && first <= whole->rows - piece->rows,
            "%" PRId64 " rows from first_row %" PRId64 " do not fit in the layer's %" PRId64,
            piece->rows, first, whole->rows);
    int64_t end = first + piece->rows;
    REQUIRE(context, first % together == 0 && (end % together == 0 || end == whole->rows),
            "the piece is rows %" PRId64 " to %" PRId64 ", but in %s pieces of %s must meet at a "
            "multiple of %" PRId64,
            first, end, export->storage.stored.convention, whole->format, together);
    if (!export->piece.row_phase && !export->piece.column_phase) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "the piece begins inside a block or a byte, at row %" PRId64 " and column %" PRId64,
                piece->row_origin, piece->column_origin);
}

static nib_status check_tensors(nib_context *context, const struct export *export) {
    const struct storage *storage = &export->storage;
    const nib_dialect *dialect = &storage->stored.dialect;
    if (dialect->transposed || dialect->other_sign || dialect->other_order ||
        dialect->scales_divide || dialect->planar || dialect->skewed_zeros || dialect->block_rows ||
        dialect->block_columns)
        return FAIL(context, NIB_UNSUPPORTED, "a dialect can be imported, but not exported");
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_array *tensor = &storage->stored.tensors[role];
        if (!tensor->dtype) continue;
        bool floats = role == NIB_SCALES && storage->whole.format.scale == NIB_SCALE_FLOAT;
        const char *only = role == NIB_GLOBAL_SCALE ? "F32"
                           : role == NIB_SHAPE      ? "I64"
                           : floats                 ? nib_scale_dtype_name(storage)
                                                    : tensor->dtype;
        if (nib_is_broadcast(storage, (nib_role)role) || strcmp(tensor->dtype, only) != 0)
            return FAIL(context, NIB_UNSUPPORTED,
                        "\"%s\" can be imported in this form, but exporting needs the planned one",
                        tensor->suffix);
    }
    struct region planes[VIEW_REGIONS];
    nib_view_regions(&export->piece, planes);
    for (size_t i = 0; i < VIEW_REGIONS; i++)
        TRY(nib_check_apart_from_tensors(context, storage, planes[i]));
    return NIB_OK;
}

static nib_status check_g_idx(nib_context *context, const struct export *export) {
    const struct view *piece = &export->piece;
    int64_t width = piece->format.block_columns ? piece->format.block_columns : INT64_MAX;
    bool needs_tensor = false, has_tensor = has(export, NIB_G_IDX);
    for (int64_t expert = 0; piece->arrays.g_idx && expert < order_count(piece); expert++) {
        const int32_t *g_idx = expert_g_idx(piece, expert);
        int32_t groups = 0;
        for (int64_t k = 0; k < piece->arrays.columns; k++) {
            groups |= g_idx[k];
            needs_tensor |= !has_tensor && g_idx[k] != k / width;
        }
        if (!groups && export->storage.whole.sizes.scale_columns > 1)
            return FAIL(context, NIB_UNSUPPORTED,
                        "the piece's g_idx is all zeros, which would be read as a placeholder");
    }
    if (!needs_tensor) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "the piece has act-order, but the layer has no tensor for it in %s",
                export->storage.stored.convention);
}

static nib_status check_global_scale(nib_context *context, const struct export *export) {
    const struct view *piece = &export->piece;
    bool is_stored = has(export, NIB_GLOBAL_SCALE);
    for (int64_t i = 0; piece->format.has_global_scale && i < piece->arrays.experts; i++) {
        float scale = global_scale(piece, i);
        if (is_stored ? !export->storage.divides || isnormal(1 / scale) : scale == 1) continue;
        return FAIL(context, NIB_UNSUPPORTED, "%s cannot hold the global scale %g: it stores %s",
                    export->storage.stored.convention, (double)scale,
                    is_stored ? "the reciprocal" : "none");
    }
    return NIB_OK;
}

// ---- Writing ---------------------------------------------------------------------------------

// Writes a row's last word when it is not full, with zeros after the last code.
static bool export_last_word(const void *job, int64_t item) {
    const struct export *export = job;
    const nib_quantized *piece = &export->piece.arrays;
    int64_t expert = item / piece->rows, row = item % piece->rows;
    int64_t bits = piece->columns * export->piece.format.bits, last = bits / WORD_BITS;
    uint32_t word = 0;
    memcpy(&word, plane_row(&piece->codes, expert, row) + last * WORD_BYTES,
           (size_t)divide_up(bits % WORD_BITS, 8));
    word &= (1U << bits % WORD_BITS) - 1;

    row += export->first_row;
    bool transposed = export->storage.codes == CODES_TRANSPOSED;
    nib_plane stored = stored_plane(export, NIB_CODES, transposed ? last : row,
                                    (transposed ? row : last) * WORD_BYTES);
    int64_t room = transposed ? WORD_BYTES : stored.row_bytes - last * WORD_BYTES;
    memcpy(plane_row(&stored, expert, 0), &word, (size_t)room);
    return true;
}

static void export_codes(const nib_context *context, const struct export *export) {
    const nib_quantized *piece = &export->piece.arrays;
    int64_t row = export->first_row, bits = piece->columns * export->piece.format.bits;
    struct extent codes = {piece->experts, piece->rows, piece->columns};
    struct extent words = {piece->experts, piece->rows, bits / WORD_BITS};
    struct extent bytes = {piece->experts, piece->rows, export->piece.sizes.code_row_bytes};
    if (has_runs(&export->storage)) {
        nib_join_runs(context, &(struct runs_job){&export->storage, piece->codes, piece->high_bits,
                                                  codes, export->first_expert, row, 0});
        return;
    }
    switch (export->storage.codes) {
    case CODES_AWQ:
        nib_transpose(context, TRANSPOSE_TO_AWQ, stored_plane(export, NIB_CODES, 0, row / 2),
                      piece->codes, codes);
        return;
    case CODES_SIGNED:
        nib_copy_rows(context, stored_plane(export, NIB_CODES, row, 0), piece->codes, bytes,
                      middle_code(&export->piece.format));
        return;
    case CODES_PLAIN:
        nib_copy_rows(context, stored_plane(export, NIB_CODES, row, 0), piece->codes, bytes, 0);
        break;
    case CODES_TRANSPOSED:
        nib_transpose(context, TRANSPOSE_WORDS,
                      stored_plane(export, NIB_CODES, 0, row * WORD_BYTES), piece->codes, words);
        break;
    }
    if (bits % WORD_BITS)
        nib_for_each(context, piece->experts * piece->rows, CACHE_LINE, export_last_word, export);
}

// Scales or offsets.
static void export_blocks(const nib_context *context, const struct export *export, nib_role role,
                          nib_plane plane) {
    const nib_plane_sizes *sizes = &export->piece.sizes;
    int64_t row = scale_row(&export->storage.whole, export->first_row), bytes = sizes->scale_bytes;
    struct extent extent = {export->piece.arrays.experts, sizes->scale_rows, sizes->scale_columns};
    if (export->storage.groups_first) {
        nib_transpose(context, transposing_floats(export->piece.arrays.scale_dtype),
                      stored_plane(export, role, 0, row * bytes), plane, extent);
        return;
    }
    extent.columns *= bytes;
    nib_copy_rows(context, stored_plane(export, role, row, 0), plane, extent, 0);
}

static void export_zeros(const nib_context *context, const struct export *export) {
    const struct view *piece = &export->piece;
    if (piece->format.zero == NIB_ZERO_OFFSET) {
        export_blocks(context, export, NIB_ZEROS, piece->arrays.zeros);
        return;
    }
    struct zeros_job job = {
        .storage = &export->storage,
        .plain = piece->arrays.zeros,
        .extent = {piece->arrays.experts, piece->arrays.rows, piece->sizes.scale_columns},
        .first_expert = export->first_expert,
        .first_row = export->first_row,
    };
    nib_pack_zeros(context, &job);
}

static uint8_t *expert_data(const struct export *export, nib_role role, int64_t expert) {
    nib_plane plane = stored_plane(export, role, 0, 0);
    return plane_row(&plane, expert, 0);
}

static void export_g_idx(const struct export *export, int64_t expert) {
    const struct view *piece = &export->piece;
    uint8_t *stored = expert_data(export, NIB_G_IDX, expert);
    int64_t columns = piece->arrays.columns;
    if (piece->arrays.g_idx) {
        memcpy(stored, expert_g_idx(piece, expert), (size_t)columns * sizeof(int32_t));
        return;
    }
    int64_t width = piece->format.block_columns ? piece->format.block_columns : columns;
    for (int32_t group = 0; group * width < columns; group++)
        for (int64_t k = group * width; k < smaller((group + 1) * width, columns); k++)
            memcpy(stored + k * sizeof group, &group, sizeof group);
}

// The tensors that belong to an expert as a whole.
static bool export_expert(const void *job, int64_t expert) {
    const struct export *export = job;
    const nib_stored *stored = &export->storage.stored;
    float scale = global_scale(&export->piece, expert);
    if (export->storage.divides) scale = 1 / scale;
    if (has(export, NIB_GLOBAL_SCALE))
        memcpy(expert_data(export, NIB_GLOBAL_SCALE, expert), &scale, sizeof scale);
    int64_t shape[] = {stored->rows, stored->columns};
    if (has(export, NIB_SHAPE)) memcpy(expert_data(export, NIB_SHAPE, expert), shape, sizeof shape);
    if (has(export, NIB_G_IDX)) export_g_idx(export, expert);
    return true;
}

nib_status nib_export(nib_context *context, const nib_quantized *piece, const nib_stored *stored,
                      int64_t first_expert, int64_t first_row) {
    REQUIRE_CONTEXT(context);
    struct export export = {.first_expert = first_expert, .first_row = first_row};
    TRY(nib_storage_of(context, stored, &export.storage));
    TRY(nib_check_reachable(context, &export.storage));
    TRY(nib_check_view(context, piece, VIEW_CONTENTS, &export.piece));
    TRY(check_place(context, &export));
    TRY(check_tensors(context, &export));
    TRY(check_g_idx(context, &export));
    TRY(nib_restate(context, &export.storage, &export.piece));
    TRY(check_global_scale(context, &export));

    export_codes(context, &export);
    if (has(&export, NIB_SCALES))
        export_blocks(context, &export, NIB_SCALES, export.piece.arrays.scales);
    if (has(&export, NIB_ZEROS)) export_zeros(context, &export);
    nib_for_each(context, export.piece.arrays.experts, piece->columns, export_expert, &export);
    return NIB_OK;
}
