// Attention.
#include "ops/checks.h"

#include <math.h>

enum { MOST_HEADS = 1 << 16, MOST_HEAD_SIZE = 1 << 16 };

// Gives the array with its strides, and the bytes from its first element to its last.
static nib_status check_vectors(nib_context *context, const char *name,
                                const nib_head_vectors *given, nib_head_vectors *vectors,
                                struct region *region) {
    REQUIRE(context, given, "%s is NULL", name);
    TRY(nib_check_dtype(context, name, given->dtype));
    TRY(nib_check_count(context, "the number of tokens", given->tokens, 0, INT32_MAX));
    TRY(nib_check_count(context, "the number of heads", given->heads, 1, MOST_HEADS));
    TRY(nib_check_count(context, "the size of a head", given->size, 1, MOST_HEAD_SIZE));
    REQUIRE(context, given->data || !given->tokens, "%s.data is NULL", name);
    *vectors = *given;
    if (!given->head_stride) vectors->head_stride = given->size;
    if (!given->token_stride) vectors->token_stride = given->heads * given->size;
    REQUIRE(context, vectors->head_stride >= given->size && vectors->token_stride >= given->size,
            "%s has strides %" PRId64 " and %" PRId64 ", but each head holds %" PRId64, name,
            vectors->token_stride, vectors->head_stride, given->size);
    int64_t bytes = 0;
    REQUIRE(context,
            checked_multiply_add(given->heads - 1, vectors->head_stride, given->size, &bytes) &&
                checked_multiply_add(larger(given->tokens - 1, 0), vectors->token_stride, bytes,
                                     &bytes) &&
                checked_multiply_add(bytes, dtype_bytes(given->dtype), 0, &bytes),
            "%s overflows: its strides are %" PRId64 " and %" PRId64, name, vectors->token_stride,
            vectors->head_stride);
    *region = array_region(name, given->data, given->tokens ? bytes : 0);
    return NIB_OK;
}

static nib_status check_shapes(nib_context *context, const struct attention *attention) {
    const nib_head_vectors *q = &attention->q, *k = &attention->k;
    const nib_head_vectors *v = &attention->v, *y = &attention->y;
    REQUIRE(context, k->size == q->size && q->heads % k->heads == 0,
            "k has %" PRId64 " heads of size %" PRId64 ", which do not suit q's %" PRId64
            " of size %" PRId64,
            k->heads, k->size, q->heads, q->size);
    REQUIRE(context, v->tokens == k->tokens && v->heads == k->heads,
            "v has %" PRId64 " tokens and %" PRId64 " heads, but k has %" PRId64 " and %" PRId64,
            v->tokens, v->heads, k->tokens, k->heads);
    REQUIRE(context, y->tokens == q->tokens && y->heads == q->heads && y->size == v->size,
            "y is [%" PRId64 ", %" PRId64 ", %" PRId64 "]; expected [%" PRId64 ", %" PRId64
            ", %" PRId64 "]",
            y->tokens, y->heads, y->size, q->tokens, q->heads, v->size);
    REQUIRE(context,
            y->token_stride >= (y->heads - 1) * y->head_stride + y->size ||
                y->head_stride >= (y->tokens - 1) * y->token_stride + y->size,
            "y's strides, %" PRId64 " and %" PRId64 ", make its heads overlap", y->token_stride,
            y->head_stride);
    return NIB_OK;
}

nib_status nib_attention(nib_context *context, const nib_head_vectors *q, const nib_head_vectors *k,
                         const nib_head_vectors *v, const nib_head_vectors *y,
                         const nib_attention_options *options) {
    REQUIRE_CONTEXT(context);
    if (!context->backend->attention)
        return FAIL(context, NIB_UNSUPPORTED, "the %s back end has no attention",
                    context->backend->name);
    nib_attention_options chosen;
    TRY(read_options(context, options, &chosen, sizeof chosen));
    REQUIRE(context, isfinite(chosen.scale) && isfinite(chosen.softcap),
            "scale is %g and softcap %g; both must be finite", (double)chosen.scale,
            (double)chosen.softcap);
    REQUIRE(context, chosen.mask || !chosen.key_tokens, "key_tokens is given, but mask is NULL");

    struct attention attention = {
        .key_tokens = chosen.key_tokens, .sinks = chosen.sinks, .softcap = chosen.softcap};
    struct region inputs[6], output;
    TRY(check_vectors(context, "q", q, &attention.q, &inputs[0]));
    TRY(check_vectors(context, "k", k, &attention.k, &inputs[1]));
    TRY(check_vectors(context, "v", v, &attention.v, &inputs[2]));
    TRY(check_vectors(context, "y", y, &attention.y, &output));
    TRY(check_shapes(context, &attention));
    attention.scale = chosen.scale != 0 ? chosen.scale : 1 / sqrtf((float)q->size);
    attention.keys = k->tokens;

    nib_matrix mask;
    if (chosen.mask) {
        TRY(nib_check_matrix(context, "mask", chosen.mask, q->tokens,
                             chosen.key_tokens ? ANY : k->tokens, &mask));
        TRY(nib_check_count(context, "the number of keys", mask.columns, 0, INT32_MAX));
        attention.mask = &mask;
        attention.keys = mask.columns;
    }
    inputs[3] = matrix_region("mask", attention.mask);
    inputs[4] = array_region("sinks", chosen.sinks, q->heads * 4);
    inputs[5] = array_region("key_tokens", chosen.key_tokens, attention.keys * 4);
    TRY(nib_check_apart(context, output, inputs, COUNT(inputs)));
    return q->tokens ? context->backend->attention(context, &attention) : NIB_OK;
}
