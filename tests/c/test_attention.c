// Attention, against float64.
#include "support/arrays.h"
#include "support/buffers.h"
#include "support/refusal.h"

#include <math.h>
#include <string.h>

struct sizes {
    int64_t tokens, keys, heads, key_heads, size, value_size;
};

// Each array is a matrix too, with a row for each token.
struct problem {
    nib_matrix queries, keys, values, outputs, mask;
    nib_head_vectors q, k, v, y;
    nib_attention_options options;
};

static nib_head_vectors heads_of(const nib_matrix *matrix, int64_t heads) {
    return (nib_head_vectors){matrix->data, matrix->dtype, matrix->rows, heads,
                              matrix->columns / heads};
}

static struct problem new_problem(struct sizes sizes, nib_dtype dtype) {
    struct problem problem = {
        .queries = random_matrix(NIB_F32, sizes.tokens, sizes.heads * sizes.size),
        .keys = random_matrix(dtype, sizes.keys, sizes.key_heads * sizes.size),
        .values = random_matrix(dtype, sizes.keys, sizes.key_heads * sizes.value_size),
        .outputs = new_matrix(NIB_F32, sizes.tokens, sizes.heads * sizes.value_size),
        .mask = new_matrix(NIB_F32, sizes.tokens, sizes.keys),
        .options.size = sizeof problem.options,
    };
    problem.q = heads_of(&problem.queries, sizes.heads);
    problem.k = heads_of(&problem.keys, sizes.key_heads);
    problem.v = heads_of(&problem.values, sizes.key_heads);
    problem.y = heads_of(&problem.outputs, sizes.heads);
    // Causal, in a window of 90. The first token sees nothing.
    for (int64_t token = 0; token < sizes.tokens; token++) {
        for (int64_t key = 0; key < sizes.keys; key++) {
            int64_t age = sizes.keys - sizes.tokens + token - key;
            set_element(&problem.mask, token, key, token && age >= 0 && age < 90 ? 0 : -INFINITY);
        }
    }
    return problem;
}

static nib_status attend(nib_context *through, const struct problem *problem) {
    return nib_attention(through, &problem->q, &problem->k, &problem->v, &problem->y,
                         &problem->options);
}

static void assert_head_is_right(const struct problem *problem, int64_t token, int64_t head) {
    const nib_attention_options *options = &problem->options;
    int64_t size = problem->q.size, value_size = problem->v.size;
    int64_t key_head = head / (problem->q.heads / problem->k.heads);
    double sums[value_size], total = options->sinks ? exp((double)options->sinks[head]) : 0;
    memset(sums, 0, sizeof sums);
    for (int64_t key = 0; key < problem->k.tokens; key++) {
        int64_t row = options->key_tokens ? options->key_tokens[key] : key;
        double score = 0, bias = options->mask ? element(options->mask, token, key) : 0;
        if (row < 0 || row >= problem->k.tokens || bias == -INFINITY) continue;
        for (int64_t i = 0; i < size; i++)
            score += element(&problem->queries, token, head * size + i) *
                     element(&problem->keys, row, key_head * size + i);
        score *= options->scale != 0 ? options->scale : 1 / sqrt((double)size);
        if (options->softcap != 0) score = options->softcap * tanh(score / options->softcap);
        total += exp(score + bias);
        for (int64_t i = 0; i < value_size; i++)
            sums[i] +=
                exp(score + bias) * element(&problem->values, row, key_head * value_size + i);
    }
    for (int64_t i = 0; i < value_size; i++) {
        double expected = total != 0 ? sums[i] / total : 0;
        assert_true(fabs(element(&problem->outputs, token, head * value_size + i) - expected) <
                    2e-5);
    }
}

static void assert_right(const struct problem *problem) {
    OK(attend(context, problem));
    for (int64_t token = 0; token < problem->q.tokens; token++)
        for (int64_t head = token % 2; head < problem->q.heads; head += 2)
            assert_head_is_right(problem, token, head);
}

static void shapes_and_dtypes(void **state) {
    static const struct sizes SIZES[] = {
        {1, 1, 1, 1, 1, 1},     {5, 70, 6, 2, 17, 33}, {70, 200, 3, 1, 8, 6},
        {19, 64, 4, 4, 32, 32}, {3, 0, 2, 1, 4, 4},
    };
    for (size_t i = 0; i < COUNT(SIZES); i++) {
        set_case("shape %zu", i);
        struct problem problem = new_problem(SIZES[i], (nib_dtype)(i % 3));
        assert_right(&problem);
        if (SIZES[i].keys) problem.options.mask = &problem.mask;
        assert_right(&problem);
    }
}

static void options(void **state) {
    enum { KEYS = 150 };
    struct problem problem = new_problem((struct sizes){9, KEYS, 4, 2, 20, 12}, NIB_F16);
    problem.options.mask = &problem.mask;
    set_case("large scores");
    problem.options.scale = 9;
    assert_right(&problem);
    set_case("softcap");
    problem.options.softcap = 3;
    assert_right(&problem);
    set_case("sinks");
    problem.options.sinks = COPY_OF(((float[]){4, -INFINITY, 0, 6}));
    assert_right(&problem);
    set_case("a bias in the mask");
    for (int64_t key = 0; key < KEYS; key += 7) set_element(&problem.mask, 4, key, 2.5);
    assert_right(&problem);
    set_case("listed keys");
    int32_t *tokens = new_buffer(KEYS * sizeof *tokens, 4);
    for (int64_t key = 0; key < KEYS; key++) tokens[key] = (int32_t)random_below(KEYS + 40) - 20;
    problem.options.key_tokens = tokens;
    assert_right(&problem);
}

static void a_query_has_the_same_bits_alone_and_on_any_tier(void **state) {
    struct problem all = new_problem((struct sizes){60, 200, 4, 1, 24, 24}, NIB_F16), one = all;
    all.options.mask = &all.mask;
    OK(attend(context, &all));

    nib_context *portable = NULL;
    OK(nib_context_create(&(nib_context_options){sizeof(nib_context_options), 1, "portable"},
                          &portable));
    one.outputs = new_matrix(NIB_F32, 1, all.outputs.columns);
    one.y = heads_of(&one.outputs, 4);
    one.q.tokens = one.mask.rows = 1;
    one.options.mask = &one.mask;
    for (int64_t token = 0; token < all.q.tokens; token += 7) {
        one.q.data = (float *)all.q.data + token * all.queries.columns;
        one.mask.data = (float *)all.mask.data + token * all.mask.columns;
        OK(attend(portable, &one));
        assert_memory_equal(one.y.data, (float *)all.y.data + token * all.outputs.columns,
                            matrix_bytes(&one.outputs));
    }
    nib_context_destroy(portable);
}

static void bad_calls(void **state) {
    struct problem problem = new_problem((struct sizes){2, 5, 4, 2, 8, 8}, NIB_F16);
    problem.options.mask = &problem.mask;
    INVALID(nib_attention(context, &problem.q, NULL, &problem.v, &problem.y, NULL), "k is NULL");
#define CALL attend(context, &problem)
    INVALID_WITH(problem.v.data, NULL, CALL, "v.data is NULL");
    INVALID_WITH(problem.k.heads, 3, CALL, "do not suit");
    INVALID_WITH(problem.k.size, 4, CALL, "do not suit");
    INVALID_WITH(problem.v.tokens, 4, CALL, "v has 4 tokens");
    INVALID_WITH(problem.y.size, 4, CALL, "expected [2, 4, 8]");
    INVALID_WITH(problem.y.token_stride, 8, CALL, "heads overlap");
    INVALID_WITH(problem.q.head_stride, -8, CALL, "each head holds 8");
    INVALID_WITH(problem.k.token_stride, HUGE_SIZE, CALL, "overflows");
    INVALID_WITH(problem.y.data, problem.q.data, CALL, "overlaps q");
    INVALID_WITH(problem.mask.columns, 4, CALL, "mask has 4 columns");
    INVALID_WITH(problem.options.scale, NAN, CALL, "must be finite");
    UNSUPPORTED_WITH(problem.q.size, HUGE_SIZE, CALL, HUGE_TEXT);
#undef CALL
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(shapes_and_dtypes),
        TEST(options),
        TEST(a_query_has_the_same_bits_alone_and_on_any_tier),
        REFUSAL_TEST(bad_calls),
    };
    return RUN_ON_EVERY_TIER(tests);
}
