// Shards of a weight, and weights that are packed a piece at a time.
#include "support/buffers.h"
#include "support/harness.h"
#include "support/heap.h"
#include "support/product.h"
#include "support/reference.h"

#include <math.h>
#include <string.h>

static nib_quantized shard_of(const nib_quantized *whole, nib_range rows, nib_range columns) {
    nib_quantized shard;
    OK(nib_shard(context, whole, rows, columns, &shard));
    return shard;
}

// ---- Shards ----------------------------------------------------------------------------------

static const double *cut(const double *values, const nib_quantized *whole, nib_range rows,
                         nib_range columns) {
    int64_t width = columns.end - columns.begin;
    double *part = new_buffer(whole->experts * (rows.end - rows.begin) * width * 8, 8);
    double *next = part;
    for (int64_t expert = 0; expert < whole->experts; expert++)
        for (int64_t n = rows.begin; n < rows.end; n++, next += width)
            memcpy(next, values + (expert * whole->rows + n) * whole->columns + columns.begin,
                   width * sizeof *next);
    return part;
}

static void assert_shard_holds(const nib_quantized *shard, const double *values) {
    nib_matrix floats = new_matrix(NIB_F32, shard->experts * shard->rows, shard->columns);
    OK(nib_dequantize(context, shard, &floats));
    for (int64_t i = 0; i < floats.rows * floats.columns; i++)
        assert_true(fabs(element(&floats, 0, i) - values[i]) < 1e-6);

    struct shape shape = {.tokens = 3, shard->rows, shard->columns, shard->experts, .top_k = 2};
    struct product product = new_product(MATMUL_EXPERTS, variant_at(0), shape, NIB_F32);
    product.layers[0].weight = pack(shard);
    assert_product_is_right(&product, (const double *[2]){values});
}

static void shards_at_odd_cuts(void **state) {
    // Inside a byte, inside a group, across the edge of a 128 x 128 block, and out to the end.
    static const nib_range CUTS[][2] = {
        {{0, 1}, {1, 2}},       {{3, 40}, {7, 24}},     {{127, 129}, {127, 129}},
        {{64, 139}, {33, 290}}, {{129, 140}, {1, 301}}, {{0, 9}, {300, 301}},
    };
    for (size_t i = 0; variant_at(i).format; i++) {
        nib_quantized whole = random_quantized(variant_at(i), 2, 140, 301);
        const double *values = decode(&whole);
        for (size_t j = 0; j < COUNT(CUTS); j++) {
            set_case("%s, cut %zu", whole.format, j);
            nib_quantized shard = shard_of(&whole, CUTS[j][0], CUTS[j][1]);
            assert_shard_holds(&shard, cut(values, &whole, CUTS[j][0], CUTS[j][1]));
        }

        set_case("%s, a shard of a shard with default strides", whole.format);
        nib_quantized compact = whole;
        for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++)
            nib_quantized_set_plane(&compact, role,
                                    (nib_plane){.data = nib_quantized_plane(&whole, role).data});
        nib_quantized shard = shard_of(&compact, (nib_range){101, 140}, (nib_range){13, 280});
        OK(nib_shard(context, &shard, (nib_range){20, 35}, (nib_range){101, 200}, &shard));
        assert_shard_holds(&shard,
                           cut(values, &whole, (nib_range){121, 136}, (nib_range){114, 213}));
        release_all();
    }
}

// ---- Filling ---------------------------------------------------------------------------------

static const struct shape SHAPE = {.tokens = 7, .outputs = 131, .inputs = 83, .experts = 2, 2};

// Out of order, and none begins or ends at the edge of a panel.
static const nib_range PIECES[] = {{37, 70}, {0, 1}, {129, 131}, {1, 37}, {70, 129}};

static nib_quantized piece_of(const nib_quantized *whole, int64_t expert, nib_range rows) {
    nib_quantized piece = shard_of(whole, rows, (nib_range){0, whole->columns});
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(&piece, role);
        if (plane.data) plane.data = (char *)plane.data + expert * plane.expert_bytes;
        nib_quantized_set_plane(&piece, role, plane);
    }
    if (piece.g_idx) piece.g_idx += expert * piece.g_idx_stride;
    piece.experts = 1;
    return piece;
}

// In the caller's memory, which is exactly as large as asked for, from a view with no planes.
static nib_weight *new_empty_weight(nib_quantized like) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++)
        nib_quantized_set_plane(&like, role, (nib_plane){0});
    nib_pack_options options = {.size = sizeof options};
    OK(nib_packed_size(context, &like, 1, &options.memory_bytes));
    options.memory = new_buffer((int64_t)options.memory_bytes, 1);
    nib_weight *weight = NULL;
    OK(nib_weight_create(context, &like, 1, &options, &weight));
    return keep(weight);
}

static void fill(nib_weight *weight, const nib_quantized *whole, int64_t expert, nib_range rows) {
    nib_quantized piece = piece_of(whole, expert, rows);
    OK(nib_weight_fill(context, weight, &piece, expert, rows.begin));
}

static void filling_equals_packing(void **state) {
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        set_placement(i % PLACEMENTS);
        struct product product = new_product(MATMUL_EXPERTS, variant_at(i), SHAPE, NIB_F32);
        uint64_t packed_bits = product_bits(&product);
        const nib_quantized *whole = &product.layers[0].source;
        nib_weight *weight = product.layers[0].weight = new_empty_weight(*whole);

        // Filling a place again replaces what it held.
        nib_quantized other = random_quantized(variant_at(i), whole->experts, 50, whole->columns);
        other.g_idx = whole->g_idx;
        OK(nib_weight_fill(context, weight, &other, 0, 20));

        for (size_t j = 0; j < COUNT(PIECES); j++)
            for (int64_t expert = whole->experts - 1; expert >= 0; expert--)
                fill(weight, whole, expert, PIECES[j]);
        assert_int_equal(product_bits(&product), packed_bits);
        release_all();
    }
}

static void parts_equal_the_whole(void **state) {
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct product product = new_product(MATMUL_EXPERTS, variant_at(i), SHAPE, NIB_F32);
        uint64_t whole_bits = product_bits(&product);
        struct layer *layer = &product.layers[0];
        nib_range inputs = {0, SHAPE.inputs};
        nib_quantized parts[] = {shard_of(&layer->source, (nib_range){0, 5}, inputs),
                                 shard_of(&layer->source, (nib_range){5, 99}, inputs),
                                 shard_of(&layer->source, (nib_range){99, 131}, inputs)};
        OK(nib_pack(context, parts, COUNT(parts), NULL, &layer->weight));
        keep(layer->weight);
        assert_int_equal(product_bits(&product), whole_bits);
        release_all();
    }
}

static void unfilled_outputs_are_nan(void **state) {
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct product product = new_product(MATMUL, variant_at(i), SHAPE, NIB_F32);
        struct layer *layer = &product.layers[0];
        layer->weight = new_empty_weight(layer->source);
        fill(layer->weight, &layer->source, 0, PIECES[0]);
        for (product.precision = 0; product.precision <= NIB_FAST; product.precision++) {
            memset(product.y.data, 0, matrix_bytes(&product.y));
            OK(run_product(context, &product));
            for (int64_t n = 0; n < SHAPE.outputs; n++)
                assert_true((n < PIECES[0].begin || n >= PIECES[0].end) ==
                            !!isnan(element(&product.y, SHAPE.tokens - 1, n)));
        }
        release_all();
    }
}

static void a_weight_keeps_nothing_of_its_source_or_context(void **state) {
    struct variant act_order = {"uint4-g32", NIB_F16, true};
    struct product product = new_product(MATMUL_EXPERTS, act_order, SHAPE, NIB_F32);
    uint64_t right_bits = product_bits(&product);
    struct layer *layer = &product.layers[0];
    char name[] = "uint4-g32";
    layer->source.format = name;
    struct heap *heap = use_heap(1);
    OK(nib_pack(context, &layer->source, 1, NULL, &layer->weight));

    use_context((nib_context_options){0});
    name[0] = '\0';
    memset(layer->source.codes.data, 0, layer->source.codes.expert_bytes);
    memset(layer->source.scales.data, 0, layer->source.scales.expert_bytes);
    memset((void *)layer->source.g_idx, 0, SHAPE.inputs * sizeof(int32_t));
    assert_int_equal(product_bits(&product), right_bits);
    assert_string_equal(nib_weight_describe(layer->weight).format, "uint4-g32");
    assert_int_equal(heap->live, 1);
    nib_weight_destroy(layer->weight);
    assert_int_equal(heap->live, 0);
}

static void packing_adds_at_most_a_twentieth(void **state) {
    for (size_t i = 0; nib_format_at(i); i++) {
        set_case("%s", nib_format_at(i));
        nib_quantized layer = {nib_format_at(i), 4096, 4096, .scale_dtype = NIB_F16};
        nib_plane_sizes sizes;
        size_t bytes = 0;
        OK(nib_quantized_sizes(context, &layer, &sizes));
        OK(nib_packed_size(context, &layer, 1, &bytes));
        assert_in_range(bytes, layer.rows * sizes.code_row_bytes, sizes.total_bytes * 21 / 20);
    }
}

// Into a buffer of exactly the size asked for, which the planes must neither leave nor share.
static void planes_can_be_placed_in_the_callers_memory(void **state) {
    nib_matrix floats = random_matrix(NIB_F32, 3 * 5, 301);
    for (size_t i = 0; nib_format_at(i); i++) {
        set_case("%s", nib_format_at(i));
        nib_quantized placed = {nib_format_at(i), 5, 301, 3};
        nib_quantized apart = new_quantized((struct variant){.format = placed.format}, 3, 5, 301);
        nib_plane_sizes sizes;
        OK(nib_quantized_sizes(context, &placed, &sizes));
        size_t bytes = sizes.placed_bytes;
        char *memory = new_buffer((int64_t)bytes, 4);
        assert_int_equal(nib_quantized_place(context, &placed, memory, bytes - 1),
                         NIB_INVALID_ARGUMENT);
        assert_int_equal(nib_quantized_place(context, &placed, memory + 1, bytes),
                         NIB_INVALID_ARGUMENT);
        OK(nib_quantized_place(context, &placed, memory, bytes));
        OK(nib_quantize(context, &floats, &placed, NULL));
        OK(nib_quantize(context, &floats, &apart, NULL));
        for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
            nib_plane wanted = nib_quantized_plane(&apart, role);
            assert_int_equal(sizes.planes[role].row_bytes, wanted.row_bytes);
            assert_int_equal(sizes.planes[role].rows * wanted.row_bytes, wanted.expert_bytes);
            if (wanted.data)
                assert_memory_equal(nib_quantized_plane(&placed, role).data, wanted.data,
                                    3 * wanted.expert_bytes);
        }
    }
}

// A program that was written before those fields existed may have left anything in them.
static void later_planes_are_ignored_unless_the_format_has_them(void **state) {
    nib_quantized weight = random_quantized((struct variant){.format = "uint4-g32"}, 1, 40, 100);
    const double *values = decode(&weight);
    size_t known = offsetof(nib_quantized, sub_scales);
    memset((char *)&weight + known, 0xA5, sizeof weight - known);
    nib_range rows = {3, 40}, columns = {7, 99};
    OK(nib_quantized_check(context, &weight));
    nib_quantized shard = shard_of(&weight, rows, columns);
    assert_shard_holds(&shard, cut(values, &weight, rows, columns));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(shards_at_odd_cuts),
        TEST(filling_equals_packing),
        TEST(parts_equal_the_whole),
        TEST(unfilled_outputs_are_nan),
        TEST(a_weight_keeps_nothing_of_its_source_or_context),
        TEST(packing_adds_at_most_a_twentieth),
        TEST(planes_can_be_placed_in_the_callers_memory),
        TEST(later_planes_are_ignored_unless_the_format_has_them),
    };
    return RUN_ON_EVERY_TIER(tests);
}
