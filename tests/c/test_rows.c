// Rows of an embedding, from plain arrays and from a packed weight.
#include "support/buffers.h"
#include "support/product.h"
#include "support/refusal.h"

#include <math.h>

enum { ROWS = 150, COLUMNS = 600 };

static const int32_t IDS[] = {69, 0, 31, 32, 17, 69, 47, 1, 64};

// The part begins at this place in `whole`, which holds the values of all ROWS x COLUMNS.
static void assert_rows(const nib_matrix *y, const double *whole, int64_t row, int64_t column) {
    for (int64_t i = 0; i < y->rows; i++)
        for (int64_t k = 0; k < y->columns; k++) {
            double value = element(y, i, k), wanted = whole[(row + IDS[i]) * COLUMNS + column + k];
            if (!(fabs(value - wanted) <= dtype_precision(y->dtype) * fabs(wanted) + 1e-7))
                fail_msg("[%ld, %ld] is %g, not %g", i, k, value, wanted);
        }
}

static void every_format_gives_its_values(void **state) {
    static const nib_range CUTS[] = {{0, COLUMNS}, {0, 77}, {256, 512}, {37, 331}};
    for (size_t i = 0; variant_at(i).format; i++) {
        nib_quantized whole = random_quantized(variant_at(i), 1, ROWS, COLUMNS), part;
        const double *values = decode(&whole);
        for (size_t c = 0; c < COUNT(CUTS); c++) {
            set_case("%s, cut %zu", variant_at(i).format, c);
            int64_t first = c % 2 ? 75 : 0, columns = CUTS[c].end - CUTS[c].begin;
            OK(nib_shard(context, &whole, (nib_range){first, first + 70}, CUTS[c], &part));
            nib_matrix plain = new_matrix((nib_dtype)((i + c) % 3), COUNT(IDS), columns);
            nib_matrix packed = new_matrix(plain.dtype, COUNT(IDS), columns);
            OK(nib_dequantize_rows(context, &part, IDS, &plain));
            OK(nib_gather_rows(context, pack(&part), IDS, &packed));
            assert_rows(&plain, values, first, CUTS[c].begin);
            assert_rows(&packed, values, first, CUTS[c].begin);
        }
        release_all();
    }
}

static void parts_with_their_own_act_orders(void **state) {
    struct variant variant = {"uint4-g32", NIB_F16, true};
    nib_quantized parts[] = {random_quantized(variant, 1, 20, COLUMNS),
                             random_quantized(variant, 1, 70, COLUMNS)};
    nib_weight *weight = NULL;
    OK(nib_pack(context, parts, 2, NULL, &weight));
    int32_t ids[COUNT(IDS)];
    for (size_t i = 0; i < COUNT(IDS); i++) ids[i] = 20 + IDS[i];
    nib_matrix y = new_matrix(NIB_F32, COUNT(IDS), COLUMNS);
    OK(nib_gather_rows(context, weight, ids, &y));
    nib_weight_destroy(weight);
    assert_rows(&y, decode(&parts[1]), 0, 0);
}

static void a_row_that_was_never_filled_is_nan(void **state) {
    nib_quantized shape = {.format = "q4_k", .rows = ROWS, .columns = 8};
    nib_weight *weight = NULL;
    OK(nib_weight_create(context, &shape, 1, NULL, &weight));
    nib_matrix y = random_matrix(NIB_F16, 1, 8);
    OK(nib_gather_rows(context, weight, IDS, &y));
    nib_weight_destroy(weight);
    for (int64_t k = 0; k < y.columns; k++) assert_true(isnan(element(&y, 0, k)));
}

static void bad_lookups(void **state) {
    nib_quantized source = random_quantized(variant_at(0), 1, 5, 32);
    nib_quantized stack = random_quantized(variant_at(0), 2, 5, 32);
    const nib_weight *weight = pack(&source);
    int32_t two[] = {4, 0}, *ids = two;
    nib_matrix y = new_matrix(NIB_F32, 2, 32);
#define CALL nib_gather_rows(context, weight, ids, &y)
    OK(CALL);
    INVALID_WITH(two[1], 5, CALL, "ids[1] is 5, but the embedding has 5 rows");
    INVALID_WITH(two[0], -1, CALL, "ids[0] is -1");
    INVALID_WITH(ids, NULL, CALL, "ids is NULL");
    INVALID_WITH(ids, y.data, CALL, "overlaps ids");
    INVALID_WITH(y.columns, 31, CALL, "y has 31 columns");
    INVALID_WITH(weight, pack(&stack), CALL, "has 2 experts");
#undef CALL
#define CALL nib_dequantize_rows(context, &source, ids, &y)
    INVALID_WITH(two[1], 5, CALL, "ids[1] is 5");
    INVALID_WITH(y.data, source.codes.data, CALL, "overlaps");
#undef CALL
    OK(nib_gather_rows(context, weight, NULL, &(nib_matrix){.columns = 32}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(every_format_gives_its_values),
        TEST(parts_with_their_own_act_orders),
        TEST(a_row_that_was_never_filled_is_nan),
        REFUSAL_TEST(bad_lookups),
    };
    return RUN_ON_EVERY_TIER(tests);
}
