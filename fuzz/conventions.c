// A layer's tensors in the caller's memory: imported whole and in part, and then exported to
// another convention. The input chooses a sound layer, and then how to spoil it, since random
// bytes seldom get past the checks on sizes. A shard must have the values of the whole, and
// whatever nib_export accepts must come back as the same values.
#include "support.h"

#include <stdio.h>
#include <string.h>

enum { MOST_LENGTH = 160, MOST_BYTES = 1 << 19 };

static void spoil(input *from, nib_stored *stored) {
    nib_array *tensor = &stored->tensors[draw(from, NIB_ROLES)];
    int64_t *length = &tensor->shape[draw(from, NIB_MAX_RANK)];
    int64_t *const sizes[] = {length, length, &stored->experts, &stored->rows, &stored->columns};
    nib_dialect *dialect = &stored->dialect;
    bool *const flags[] = {&dialect->transposed, &dialect->other_sign, &dialect->other_order,
                           &dialect->scales_divide, &dialect->needs_order};
    switch (draw(from, 8)) {
    case 6: *flags[draw(from, sizeof flags / sizeof *flags)] = true; break;
    case 7:
        length = draw(from, 2) ? &dialect->block_rows : &dialect->block_columns;
        *length = draw_wrong_length(from, 128);
        break;
    case 0: tensor->dtype = NULL; break;
    case 1: tensor->dtype = draw_name(from, dtype_at); break;
    case 2: tensor->rank = (size_t)draw(from, NIB_MAX_RANK + 1); break;
    case 3:
        snprintf(stored->format, sizeof stored->format, "%s", draw_name(from, nib_format_at));
        break;
    default:
        length = sizes[draw(from, sizeof sizes / sizeof *sizes)];
        *length = draw_wrong_length(from, *length);
    }
}

// At an odd address. False if its shape is not one that memory can have.
static bool allocate_tensor(nib_array *tensor) {
    tensor->bytes = dtype_bytes(tensor->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] < 0 ||
            __builtin_mul_overflow(tensor->bytes, tensor->shape[axis], &tensor->bytes))
            return false;
    if (tensor->bytes > MOST_BYTES) return false;
    tensor->data = (char *)allocate((size_t)tensor->bytes + 1) + 1;
    return true;
}

static void set_integer(const nib_array *tensor, int64_t at, int64_t value) {
    const int64_t width = dtype_bytes(tensor->dtype);
    if ((at + 1) * width <= tensor->bytes)
        memcpy((char *)tensor->data + at * width, &value, (size_t)width);
}

// Random bytes would hardly ever pass for group indices, a shape or symmetric zero points.
static void fill_tensor(input *from, const nib_stored *stored, nib_role role) {
    static const uint8_t constants[] = {0x77, 0x88, 0x7F, 0x80, 0x3C, 0xFF};
    const nib_array *tensor = &stored->tensors[role];
    const size_t choice = (size_t)draw(from, 256);
    fill_randomly(tensor->data, (size_t)tensor->bytes, choice);
    if (role != NIB_CODES && choice % 8 < sizeof constants)
        memset(tensor->data, constants[choice % 8], (size_t)tensor->bytes);
    for (int64_t at = 0; role == NIB_G_IDX && choice < 240 && at < tensor->bytes; at++)
        set_integer(tensor, at, at * 7 / 5 % (int64_t)(1 + choice % 3));
    for (int64_t at = 0; role == NIB_SHAPE && choice < 240 && at < tensor->bytes; at++)
        set_integer(tensor, at, at % 2 ? stored->columns : stored->rows);
    for (int64_t patches = draw(from, 4); patches > 1 && tensor->bytes > 0; patches--) {
        const int64_t at = draw(from, tensor->bytes);
        ((uint8_t *)tensor->data)[at] = (uint8_t)draw(from, 256);
    }
}

static bool allocate_tensors(input *from, nib_stored *stored) {
    for (nib_role role = 0; role < NIB_ROLES; role++) {
        if (!stored->tensors[role].dtype) continue;
        if (!allocate_tensor(&stored->tensors[role])) return false;
        fill_tensor(from, stored, role);
    }
    return true;
}

static bool import(const nib_stored *stored, const nib_part *part, nib_quantized *quantized) {
    size_t bytes;
    return accepted(nib_import_size(context(), stored, part, &bytes)) &&
           accepted(nib_import(context(), stored, part, (char *)allocate(bytes + 1) + 1, bytes,
                               quantized));
}

static bool plan(input *from, nib_stored *stored) {
    stored->convention = draw_name(from, nib_convention_at);
    stored->scale_dtype = (nib_dtype)draw(from, 3);
    stored->unpacked = draw(from, 4) == 3;
    return accepted(nib_stored_plan(context(), stored));
}

// What an export accepts must come back as the same values.
static void check_export(input *from, const nib_stored *source, const nib_quantized *quantized,
                         const nib_matrix *values) {
    nib_stored target = {.experts = source->experts,
                         .rows = source->rows,
                         .columns = source->columns,
                         .act_order = quantized->g_idx != NULL};
    snprintf(target.format, sizeof target.format, "%s",
             draw(from, 2) ? draw_name(from, nib_format_at) : quantized->format);
    if (!plan(from, &target) || !allocate_tensors(from, &target) ||
        !accepted(nib_export(context(), quantized, &target, 0, 0)))
        return;
    nib_quantized exported;
    REQUIRE(import(&target, NULL, &exported));
    const nib_matrix again = decode(&exported);
    require_values(&again, values, source->rows, NULL, quantized->global_scale ? 0x1p-21F : 0);
}

static void check(input *from) {
    nib_stored stored = {.experts = draw(from, 3)};
    stored.rows = draw_length(from, MOST_LENGTH);
    stored.columns = draw_length(from, MOST_LENGTH);
    stored.act_order = draw(from, 4) == 3;
    snprintf(stored.format, sizeof stored.format, "%s", draw_name(from, nib_format_at));
    if (!plan(from, &stored)) return;
    REQUIRE(nib_stored_check(context(), &stored) == NIB_OK);
    for (int64_t faults = draw(from, 8) - 4; faults > 0; faults--) spoil(from, &stored);
    if (!allocate_tensors(from, &stored)) {
        accepted(nib_stored_check(context(), &stored));
        return;
    }

    nib_quantized whole, shard;
    if (!import(&stored, NULL, &whole)) return;
    const nib_matrix values = decode(&whole);
    const nib_part part = draw_part(from, stored.experts, stored.rows, stored.columns);
    REQUIRE(import(&stored, &part, &shard));
    const nib_matrix shard_values = decode(&shard);
    require_values(&shard_values, &values, stored.rows, &part, 0);
    check_export(from, &stored, &whole, &values);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    check(&(input){data, size});
    release_all();
    return 0;
}
