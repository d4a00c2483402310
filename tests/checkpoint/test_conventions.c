#include "stored.h"

#include <string.h>

static const struct dialect {
    const char *convention;
    struct variant variant;
    const char *as; // the format to ask for, if it is not the weight's
    bool ragged;    // whether it holds any N and K
    bool unpacked, zeros_borrow;
} DIALECTS[] = {
    {"float", {"bf16"}, .ragged = true},
    {"gptq", {"int4-g32", NIB_F16}, .ragged = true},
    {"gptq", {"int8-g64", NIB_F16, true}, .ragged = true},
    {"gptq", {"uint4-g32", NIB_F16}, .ragged = true, .zeros_borrow = true},
    {"gptq", {"uint8-g32", NIB_F16}, .ragged = true, .zeros_borrow = true},
    {"gptq-v2", {"uint4-g32", NIB_F16, true}, .ragged = true},
    {"gptq-v2", {"uint8-channel", NIB_F16}, .ragged = true},
    {"gptq-v2", {"uint4-g64", NIB_F16}, "uint4-g16", .ragged = true},
    {"gptq", {"int2-g32", NIB_F16, true}, .ragged = true},
    {"gptq", {"uint3-g32", NIB_F16, true}, .ragged = true, .zeros_borrow = true},
    {"compressed-tensors", {"uint5-channel", NIB_F32}, .ragged = true},
    {"compressed-tensors", {"uint6-g16", NIB_BF16}},
    {"mlx", {"uint3-g64-offset", NIB_BF16}},
    {"awq", {"uint4-g64", NIB_F16}},
    {"awq", {"int4-channel", NIB_F16}, "int4-g32"},
    {"compressed-tensors", {"int4-channel", NIB_BF16}, .ragged = true},
    {"compressed-tensors", {"uint4-g16", NIB_F32, true}},
    {"compressed-tensors", {"uint8-channel", NIB_F32}, .ragged = true},
    {"compressed-tensors", {"uint8-g32", NIB_BF16}, .unpacked = true},
    {"compressed-tensors", {"int8-channel", NIB_F16}, .ragged = true, .unpacked = true},
    {"compressed-tensors", {"fp8-tensor", NIB_BF16}, "fp8-channel", .ragged = true},
    {"compressed-tensors", {"fp8-block", NIB_BF16}, .ragged = true},
    {"compressed-tensors", {"nvfp4"}},
    {"compressed-tensors", {"mxfp8"}},
    {"modelopt", {"nvfp4"}},
    {"modelopt", {"fp8-channel", NIB_BF16}, .ragged = true},
    {"modelopt", {"fp8-tensor", NIB_F16}, "fp8-block", .ragged = true},
    {"fp8", {"fp8-block", NIB_F32}, .ragged = true},
    {"fp8", {"fp8-tensor", NIB_F32}, .ragged = true},
    {"gpt-oss", {"mxfp4"}},
    {"quark", {"mxfp4"}},
    {"mlx", {"uint4-g64-offset", NIB_BF16}},
    {"mlx", {"uint8-g64", NIB_F16}},
    {"mlx", {"int4-channel", NIB_BF16}},
    {"mlx", {"mxfp8"}},
};

// The last piece goes first, so that one which spills over its neighbour is not hidden.
static void export_in_pieces(const nib_quantized *weight, const nib_stored *stored) {
    enum { PIECE_ROWS = 128 };
    for (int64_t expert = weight->experts; expert-- > 0;)
        for (int64_t row = (weight->rows - 1) / PIECE_ROWS * PIECE_ROWS; row >= 0;
             row -= PIECE_ROWS) {
            nib_quantized one = expert_of(*weight, expert), piece;
            nib_range rows = {row,
                              row + PIECE_ROWS < weight->rows ? row + PIECE_ROWS : weight->rows};
            OK(nib_shard(context, &one, rows, (nib_range){0, weight->columns}, &piece));
            OK(nib_export(context, &piece, stored, expert, row));
        }
}

static void round_trip(const struct dialect *dialect, int64_t experts, int64_t rows,
                       int64_t columns) {
    set_case("%s in %s, %d x %d x %d", dialect->variant.format, dialect->convention, (int)experts,
             (int)rows, (int)columns);
    nib_quantized weight = random_quantized(dialect->variant, experts, rows, columns),
                  asked = weight;
    if (dialect->as) asked.format = dialect->as;
    nib_stored request = request_for(dialect->convention, &asked, experts > 1);
    request.unpacked = dialect->unpacked;
    request.zeros_borrow = dialect->zeros_borrow;

    // Whole or in pieces, and whatever the tensors held before, every byte is the same.
    nib_stored stored = allocate_stored(request), pieced = allocate_stored(request);
    for (int role = 0; role < NIB_ROLES; role++)
        if (pieced.tensors[role].data)
            memset(pieced.tensors[role].data, 0, (size_t)pieced.tensors[role].bytes);
    OK(nib_export(context, &weight, &stored, 0, 0));
    export_in_pieces(&weight, &pieced);
    for (int role = 0; role < NIB_ROLES; role++)
        assert_memory_equal(stored.tensors[role].data, pieced.tensors[role].data,
                            (size_t)stored.tensors[role].bytes);

    const double *decoded = decode(&weight);
    double tolerance = weight.global_scale ? 3e-7 : 0;
    for (int i = 0; i < 4; i++) {
        nib_part part = i ? random_part(&weight) : whole_part(&weight);
        nib_quantized imported = import_part(&stored, i ? &part : NULL);
        assert_int_equal(imported.g_idx != NULL, weight.g_idx != NULL);
        assert_holds(&imported, &weight, decoded, part, tolerance);
    }
    release_all();
}

static void every_convention_keeps_every_value(void **state) {
    for (size_t i = 0; i < COUNT(DIALECTS); i++) {
        set_placement(i % PLACEMENTS);
        round_trip(&DIALECTS[i], 1, 8, 64);
        round_trip(&DIALECTS[i], 3, 136, 192);
        if (!DIALECTS[i].ragged) continue;
        round_trip(&DIALECTS[i], 1, 1, 1);
        round_trip(&DIALECTS[i], 2, 131, 203);
    }
}

// Large enough for several tiles each way, and for several threads.
static void transposed_conventions_cross_tiles(void **state) {
    round_trip(&(struct dialect){"awq", {"uint4-g16", NIB_F16}}, 1, 584, 2128);
    round_trip(&(struct dialect){"gptq-v2", {"uint4-g16", NIB_F16}}, 1, 333, 2131);
}

static uint32_t first_word(const nib_stored *stored, nib_role role) {
    uint32_t word = 0;
    memcpy(&word, stored->tensors[role].data, sizeof word);
    return word;
}

static void words_are_those_of_the_producers(void **state) {
    nib_quantized weight = random_quantized((struct variant){"int4-g16", NIB_F16}, 1, 8, 16);
    for (int n = 0; n < 8; n++)
        for (int k = 0; k < 16; k += 2)
            ((uint8_t *)weight.codes.data)[n * 8 + k / 2] =
                (uint8_t)((n + k) % 16 | (n + k + 1) % 16 << 4);
    const struct {
        const char *convention;
        uint32_t codes, zeros;
    } cases[] = {{"awq", 0x75316420, 0x88888888},
                 {"gptq", 0x76543210, 0x77777777},
                 {"gptq-v2", 0x76543210, 0x88888888}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        nib_stored stored = allocate_stored(request_for(cases[i].convention, &weight, false));
        OK(nib_export(context, &weight, &stored, 0, 0));
        assert_int_equal(first_word(&stored, NIB_CODES), cases[i].codes);
        assert_int_equal(first_word(&stored, NIB_ZEROS), cases[i].zeros);
    }
}

static void bytes_that_are_ours_are_borrowed(void **state) {
    nib_quantized weight = random_quantized((struct variant){"mxfp4"}, 2, 8, 64);
    nib_stored stored = allocate_stored(request_for("gpt-oss", &weight, true));
    nib_part part = {{1, 2}, {2, 5}, {32, 64}};
    nib_quantized imported;
    OK(nib_import(context, &stored, &part, NULL, 0, &imported));
    assert_ptr_equal(imported.codes.data,
                     (char *)stored.tensors[NIB_CODES].data + (8 + 2) * 32 + 16);
    assert_ptr_equal(imported.scales.data,
                     (char *)stored.tensors[NIB_SCALES].data + (8 + 2) * 2 + 1);
}

static void matrices_transpose(void **state) {
    for (nib_dtype dtype = NIB_F32; dtype <= NIB_BF16; dtype++) {
        nib_matrix x = random_matrix(dtype, 131, 270), y = new_matrix(dtype, 270, 131);
        OK(nib_transpose_matrix(context, &x, &y));
        for (int64_t n = 0; n < x.rows; n++)
            for (int64_t k = 0; k < x.columns; k++)
                assert_true(element(&x, n, k) == element(&y, k, n));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_convention_keeps_every_value),
        TEST(transposed_conventions_cross_tiles),
        TEST(words_are_those_of_the_producers),
        TEST(bytes_that_are_ours_are_borrowed),
        TEST(matrices_transpose),
    };
    return RUN_ON_EVERY_TIER(tests);
}
