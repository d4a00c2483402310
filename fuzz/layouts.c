// Arrays and whole layers in other libraries' layouts. The input chooses a sound one, and then how
// to spoil it before it is restored or imported. Arranging must undo restoring, and a layer that
// is not spoiled must import.
#include "support.h"

#include <nibblas/layouts.h>
#include <string.h>

enum { MOST_LENGTH = 256, MOST_BYTES = 1 << 20 };

// -1 if its shape is not one that memory can have.
static int64_t grid_bytes(const nib_grid *grid) {
    const int64_t lengths[] = {grid->experts ? grid->experts : 1, grid->rows, grid->columns,
                               grid->entry_bytes};
    int64_t bytes = 1;
    for (size_t at = 0; at < sizeof lengths / sizeof *lengths; at++)
        if (lengths[at] < 0 || __builtin_mul_overflow(bytes, lengths[at], &bytes)) return -1;
    return bytes > MOST_BYTES ? -1 : bytes;
}

static bool allocate_grid(nib_grid *grid, uint64_t seed) {
    const int64_t bytes = grid_bytes(grid);
    if (bytes >= 0) fill_randomly(grid->data = allocate((size_t)bytes), (size_t)bytes, seed);
    return bytes >= 0;
}

// Changes a byte, or one of its lengths. False if memory cannot have the new shape.
static bool spoil_grid(input *from, nib_grid *grid) {
    int64_t *const lengths[] = {&grid->experts, &grid->rows, &grid->columns, &grid->entry_bytes};
    const int64_t choice = draw(from, 8);
    if (choice < 4) {
        *lengths[choice] = draw_wrong_length(from, *lengths[choice]);
        return allocate_grid(grid, 0);
    }
    if (choice == 4) {
        *grid = (nib_grid){0};
    } else if (grid->data && grid_bytes(grid) > 0) {
        const int64_t at = draw(from, grid_bytes(grid));
        ((uint8_t *)grid->data)[at] = (uint8_t)draw(from, 256);
    }
    return true;
}

static void check_array(input *from) {
    const char *layout = draw_name(from, nib_layout_at);
    nib_grid arranged = {.experts = draw(from, 3)}, plain, again;
    arranged.rows = draw_length(from, MOST_LENGTH);
    arranged.columns = draw_length(from, MOST_LENGTH);
    arranged.entry_bytes = 1 << draw(from, 3);
    const bool held = draw(from, 4) < 3 ? allocate_grid(&arranged, 1) : spoil_grid(from, &arranged);
    if (!accepted(nib_restored_shape(context(), layout, &arranged, &plain)) || !held) return;
    if (draw(from, 2)) { // some of it was padding
        plain.rows -= draw(from, 64);
        plain.columns -= draw(from, 8);
    }
    if (!allocate_grid(&plain, 2) ||
        !accepted(nib_restore(context(), layout, &arranged, &plain, NULL)))
        return;

    again = plain;
    REQUIRE(allocate_grid(&again, 3));
    REQUIRE(nib_arrange(context(), layout, &plain, &arranged, NULL) == NIB_OK);
    REQUIRE(nib_restore(context(), layout, &arranged, &again, NULL) == NIB_OK);
    REQUIRE(memcmp(plain.data, again.data, (size_t)grid_bytes(&plain)) == 0);
}

// Zero weights, which every format can hold and Marlin can take.
static bool make_linear(input *from, nib_linear *linear) {
    nib_quantized *weight = &linear->weight;
    const nib_matrix zeros = new_floats(weight->experts, weight->rows, weight->columns);
    memset(zeros.data, 0, (size_t)(zeros.rows * zeros.columns) * sizeof(float));
    if (!accepted(nib_quantized_allocate(context(), weight))) return false;
    REQUIRE(nib_quantize(context(), &zeros, weight, NULL) == NIB_OK);
    if (draw(from, 2))
        linear->bias =
            (nib_matrix){zeros.data, NIB_F32, zeros.rows / weight->rows, weight->rows, 0};
    if (draw(from, 4) == 3) {
        int32_t *g_idx = allocate((size_t)weight->columns * sizeof *g_idx);
        nib_plane_sizes sizes;
        REQUIRE(nib_quantized_sizes(context(), weight, &sizes) == NIB_OK);
        for (int64_t k = 0; k < weight->columns; k++)
            g_idx[k] = (int32_t)(sizes.scale_columns ? k % sizes.scale_columns : 0);
        weight->g_idx = g_idx;
    }
    return true;
}

static bool spoil_linear(input *from, nib_marlin_linear *linear) {
    nib_grid *const grids[] = {&linear->codes, &linear->scales,       &linear->zeros,
                               &linear->bias,  &linear->global_scale, &linear->g_idx,
                               &linear->perm};
    int64_t *const lengths[] = {&linear->rows, &linear->columns, &linear->row_origin};
    const int64_t choice = draw(from, 12);
    if (choice < 7) return spoil_grid(from, grids[choice]);
    if (choice < 10)
        *lengths[choice - 7] = draw_wrong_length(from, *lengths[choice - 7]);
    else if (choice == 10)
        linear->format = draw_name(from, nib_format_at);
    else
        linear->dtype = (nib_dtype)draw(from, 4);
    return true;
}

static void import_spoiled(input *from, const nib_marlin_linear *sound, bool moe) {
    const size_t count = moe ? 2 : 1;
    nib_marlin_linear marlin[2] = {sound[0], sound[1]};
    const int64_t faults = draw(from, 4);
    for (int64_t fault = 0; fault < faults; fault++)
        if (!spoil_linear(from, &marlin[draw(from, (int64_t)count)])) return;
    nib_linear plain[2];
    const bool imported = accepted(nib_marlin_import(context(), marlin, count, plain, NULL));
    REQUIRE(imported || faults > 0);
    for (size_t at = 0; imported && at < count; at++) {
        decode(&plain[at].weight);
        nib_quantized_release(context(), &plain[at].weight);
    }
}

static void check_layer(input *from, bool moe) {
    const size_t count = moe ? 2 : 1;
    nib_linear plain[2] = {{.weight.format = draw_name(from, nib_format_at)}};
    nib_quantized *first = &plain[0].weight, *second = &plain[1].weight;
    first->scale_dtype = (nib_dtype)draw(from, 3);
    first->experts = count == 2 ? 1 + draw(from, 2) : 0;
    *second = *first;
    second->columns = draw_length(from, MOST_LENGTH / 2);
    first->rows = (int64_t)count * second->columns;
    first->columns = second->rows = draw_length(from, MOST_LENGTH);

    const nib_marlin_options options = {.size = sizeof options, .interleaved = draw(from, 2)};
    nib_marlin_linear marlin[2] = {0};
    if (make_linear(from, &plain[0]) && (count == 1 || make_linear(from, &plain[1])) &&
        accepted(nib_marlin_prepare(context(), plain, count, marlin, &options)))
        import_spoiled(from, marlin, moe);
    for (size_t at = 0; at < count; at++) {
        nib_marlin_release(context(), &marlin[at]);
        nib_quantized_release(context(), &plain[at].weight);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input from = {data, size};
    const size_t linears = (size_t)draw(&from, 3);
    if (linears == 0)
        check_array(&from);
    else
        check_layer(&from, linears == 2);
    release_all();
    return 0;
}
