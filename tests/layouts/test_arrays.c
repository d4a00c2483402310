// Single arrays: every byte is written and no other is touched, and bad calls are refused. The
// Python tests check where each byte goes.
#include "grids.h"

static void check_round_trip(const char *layout, nib_grid plain, nib_grid arranged) {
    set_case("%s, %d x %d", layout, (int)plain.rows, (int)plain.columns);
    set_placement((enum placement)random_below(PLACEMENTS));
    nib_grid restored = with_buffer(plain, 1);
    plain = with_buffer(plain, 1);
    arranged = with_buffer(arranged, 1);
    int64_t values = bytes_of(&arranged) < bytes_of(&plain) ? 15 : 127;
    for (int64_t i = 0; i < bytes_of(&plain); i++)
        ((uint8_t *)plain.data)[i] =
            (uint8_t)random_below(values) & (plain.entry_bytes == 4 ? 0x77 : 0xFF);
    OK(nib_arrange(context, layout, &plain, &arranged, NULL));
    assert_null(memchr(arranged.data, 0xFF, (size_t)bytes_of(&arranged)));
    OK(nib_restore(context, layout, &arranged, &restored, NULL));
    assert_memory_equal(restored.data, plain.data, (size_t)bytes_of(&plain));
    release_all();
}

static void every_layout_stays_within_its_arrays(void **state) {
    static const int64_t LENGTHS[] = {1, 4, 17, 32, 64, 96, 192, 1088};
    for (size_t i = 0; nib_layout_at(i); i++) {
        int shapes = 0;
        for (size_t j = 0; j < COUNT(LENGTHS) * COUNT(LENGTHS) - 1; j++)
            for (int64_t bytes = 1; bytes <= 4; bytes *= 2) {
                nib_grid arranged, plain = {NULL, LENGTHS[j / COUNT(LENGTHS)],
                                            LENGTHS[j % COUNT(LENGTHS)], bytes, (int64_t)j % 3};
                arranged.data = NULL;
                if (nib_arranged_shape(context, nib_layout_at(i), &plain, &arranged)) continue;
                check_round_trip(nib_layout_at(i), plain, arranged);
                shapes++;
            }
        assert_true(shapes >= 10);
    }
}

static void a_fused_quantizer_writes_its_padding(void **state) {
    static const struct {
        const char *format, *codes, *scales;
        int64_t rows, columns;
    } CASES[] = {
        {"mxfp4", "aiter-weight", "aiter-scales", 80, 320},
        {"mxfp4", "a16w4-weight-gate-up", "a16w4-scales-gate-up", 96, 384},
        {"nvfp4", NULL, "nvidia-scales", 131, 171},
    };
    for (size_t i = 0; i < COUNT(CASES); i++) {
        int64_t rows = CASES[i].rows, columns = CASES[i].columns;
        nib_matrix weights = random_matrix(NIB_BF16, 2 * rows, columns);
        nib_quantized plain = new_quantized((struct variant){CASES[i].format}, 2, rows, columns);
        OK(nib_quantize(context, &weights, &plain, NULL));
        nib_grid scales = {plain.scales.data, rows, plain.scales.row_bytes, 1, 2}, wanted = {0};
        OK(nib_arranged_shape(context, CASES[i].scales, &scales, &wanted));
        wanted = with_buffer(wanted, 1);
        OK(nib_arrange(context, CASES[i].scales, &scales, &wanted, NULL));

        nib_quantized fused = plain;
        fused.codes = (nib_plane){new_buffer(2 * plain.codes.expert_bytes, 1)};
        fused.scales = (nib_plane){with_buffer(wanted, 1).data};
        OK(nib_quantize_arranged(context, &weights, &fused, CASES[i].codes, CASES[i].scales, NULL));
        assert_memory_equal(fused.scales.data, wanted.data, (size_t)bytes_of(&wanted));
    }
}

static void bad_arrays(void **state) {
    const char *layout = "aiter-scales";
    nib_grid plain = with_buffer((nib_grid){NULL, 80, 10, 1}, 1);
    nib_grid arranged = with_buffer((nib_grid){NULL, 256, 16, 1}, 1);
#define ARRANGE nib_arrange(context, layout, &plain, &arranged, NULL)
    assert_int_equal(nib_arrange(NULL, layout, &plain, &arranged, NULL), NIB_INVALID_ARGUMENT);
    INVALID_WITH(layout, NULL, ARRANGE, "NULL");
    INVALID_WITH(layout, "machete", ARRANGE, "machete");
    INVALID_WITH(layout, "aiter-weight", ARRANGE, "[16, 32]");
    INVALID_WITH(plain.rows, -7, ARRANGE, "-7");
    INVALID_WITH(plain.columns, 0, ARRANGE, "positive");
    INVALID_WITH(plain.entry_bytes, 2, ARRANGE, "2-byte");
    INVALID_WITH(plain.data, NULL, ARRANGE, "plain.data");
    UNSUPPORTED_WITH(plain.experts, HUGE_SIZE, ARRANGE, HUGE_TEXT);
    INVALID_WITH(arranged.rows, 96, ARRANGE, "256");
    INVALID_WITH(arranged.experts, 2, ARRANGE, "expected [1,");
    INVALID_WITH(plain.data, (char *)arranged.data + 9, ARRANGE, "overlaps");
    INVALID(nib_restore(context, layout, NULL, &plain, NULL), "arranged");
    INVALID(nib_arranged_shape(context, layout, &plain, NULL), "arranged");
    INVALID(nib_restored_shape(context, layout, &plain, &arranged), "[256, 8]");

    plain = with_buffer((nib_grid){NULL, 1, 64, 1}, 1);
    arranged = with_buffer((nib_grid){NULL, 1, 8, 4}, 1);
    INVALID_WITH(layout, "marlin-zeros-4bit", ARRANGE, "255");
}

static void bad_orders(void **state) {
    int32_t perm[32];
    for (int32_t k = 0; k < 32; k++) perm[k] = k % 16;
    nib_layout_options options = {sizeof options, perm};
    nib_grid words = with_buffer((nib_grid){NULL, 2, 64, 4, 2}, 1);
    nib_grid tiles = with_buffer((nib_grid){NULL, 1, 128, 4, 2}, 1);
    memset(words.data, 1, (size_t)bytes_of(&words));
    INVALID_WITH(perm[31], 16, nib_arrange(context, "marlin-4bit", &words, &tiles, &options), "16");
    INVALID_WITH(perm[3], -1, nib_arrange(context, "marlin-4bit", &words, &tiles, &options), "-1");
    INVALID_WITH(perm[20], 9, nib_restore(context, "marlin-4bit", &tiles, &words, &options),
                 "once");
    nib_grid bytes = {words.data, 16, 32, 1}, shuffled = {tiles.data, 16, 32, 1};
    INVALID(nib_arrange(context, "aiter-weight", &bytes, &shuffled, &options), "perm");
}

static void bad_fusions(void **state) {
    nib_matrix weights = random_matrix(NIB_F16, 32, 256);
    nib_quantized q = {"mxfp4", 32, 256, .codes.data = new_buffer(32 * 256, 1),
                       .scales.data = new_buffer(256 * 8, 1)};
    const char *codes = "aiter-weight", *scales = "aiter-scales";
#define FUSE nib_quantize_arranged(context, &weights, &q, codes, scales, NULL)
    INVALID_WITH(codes, "aiter-scales", FUSE, "codes");
    INVALID_WITH(scales, "marlin-byte-scales", FUSE, "marlin-byte-scales");
    INVALID_WITH(q.format, "mxfp8", FUSE, "mxfp8");
    INVALID_WITH(q.format, "int4-g32", FUSE, "int4-g32");
    INVALID_WITH(q.rows, 24, FUSE, "24");
    INVALID_WITH(q.scales.row_bytes, 8, FUSE, "compact");
    INVALID_WITH(q.scales.data, (char *)q.codes.data - 1024, FUSE, "overlaps");
    OK(FUSE);
}

static void bad_steps(void **state) {
    nib_shape padded;
    int64_t size;
    nib_grid from = with_buffer((nib_grid){NULL, 2, 6, 1}, 1);
    nib_grid to = with_buffer((nib_grid){NULL, 2, 8, 1}, 1);
    float *global_scale = COPY_OF((float[]){1});
    INVALID(nib_marlin_padded_shape(context, (nib_shape){0, 64}, -1, &padded), "rows");
    INVALID(nib_marlin_padded_shape(context, (nib_shape){64, 64}, -2, &padded), "-2");
    REFUSED(NIB_UNSUPPORTED, nib_marlin_padded_intermediate(context, HUGE_SIZE, 32, &size),
            HUGE_TEXT);
    INVALID(nib_marlin_repacked_shape(context, &(nib_grid){NULL, 1, 128, 4}, 3, &padded), "3");
    INVALID(nib_marlin_repacked_shape(context, &(nib_grid){NULL, 1, 128, 4}, 8, &padded), "256");
    assert_false(nib_marlin_supports_dense((nib_shape){0, 0}, 0, -1, true));
    assert_false(nib_marlin_supports_moe(0, 64, -1, true, false));
    INVALID(nib_pad(context, &from, &to, 0), "0 parts");
    INVALID(nib_pad(context, &from, &to, 3), "3 parts");
    INVALID(nib_pad(context, &from, &from, 1), "overlaps");
    INVALID_WITH(to.experts, 2, nib_pad(context, &from, &to, 1), "experts");
    INVALID(nib_marlin_encode_fp8_scales(context, &from, NIB_F16), "2-byte");
    INVALID(nib_marlin_encode_nvfp4_scales(context, &from, global_scale, NIB_F32), "dtype");
    INVALID(nib_marlin_encode_nvfp4_scales(context, &from, NULL, NIB_F16), "global_scale");
    REFUSED(NIB_UNSUPPORTED, nib_marlin_encode_nvfp4_scales(context, &from, global_scale, NIB_F16),
            "0xFF");
    INVALID(nib_marlin_decode_nvfp4_scales(context, &from, global_scale, NIB_F16), "255");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_layout_stays_within_its_arrays),
        TEST(a_fused_quantizer_writes_its_padding),
        REFUSAL_TEST(bad_arrays),
        REFUSAL_TEST(bad_orders),
        REFUSAL_TEST(bad_fusions),
        REFUSAL_TEST(bad_steps),
    };
    return RUN_ON_EVERY_TIER(tests);
}
