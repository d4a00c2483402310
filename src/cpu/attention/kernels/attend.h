// Flash attention in f32, for one block of queries.
//
// Queries lie across the lanes, in strips of a few vectors. So keys and values are broadcast just
// as they are stored, the softmax needs nothing across lanes, and one tile serves both products. A
// hidden key adds exact zeros, and tiles of keys begin at fixed places, so a query's bits depend on
// neither its neighbours nor the width of a vector.
#ifndef NIB_CPU_ATTENTION_KERNELS_ATTEND_H
#define NIB_CPU_ATTENTION_KERNELS_ATTEND_H

#include "cpu/attention/jobs.h"
#include "cpu/tiers/lanes.h"
#include "runtime/activations.h"

#include <math.h>

// AVX2 has half as many registers as the others.
enum { STRIP_VECTORS = LANES == 8 ? 3 : 4, SCALAR_ROWS = 4 };

// A strip's arrays are [row][vector].
struct query_strip {
    vfloat largest[STRIP_VECTORS], total[STRIP_VECTORS]; // of the scores, and of their exponentials
    vfloat *queries, *outputs;
    int64_t first, count; // of the block's queries
    int vectors;

    // A bit for each key of the tile: whether any query sees it, and whether any has a bias for it.
    uint64_t seen, biased;
};

// The keys of a tile that the block sees. Only they are loaded.
struct key_tile {
    int64_t first;
    uint64_t seen;
    int count;
    uint8_t places[KEY_TILE];
};

_Static_assert(KEY_TILE == 64, "a tile's keys are the bits of a word");

INLINE uint8_t *head_vector(const nib_head_vectors *array, int64_t token, int64_t head) {
    int64_t at = token * array->token_stride + head * array->head_stride;
    return (uint8_t *)array->data + at * dtype_bytes(array->dtype);
}

INLINE int64_t heads_per_key(const struct query_block *block) {
    return block->attention->q.heads / block->attention->k.heads;
}

INLINE int64_t token_of(const struct query_block *block, int64_t query) {
    return (block->first + query) / heads_per_key(block);
}

INLINE int64_t head_of(const struct query_block *block, int64_t query) {
    return block->key_head * heads_per_key(block) + (block->first + query) % heads_per_key(block);
}

// The vectors of up to LANES queries from `first`, in q or y. Returns how many there are.
static int find_queries(const struct query_block *block, const nib_head_vectors *array,
                        int64_t first, uint8_t *found[LANES]) {
    int count = (int)smaller(LANES, block->count - first);
    for (int i = 0; i < count; i++)
        found[i] = head_vector(array, token_of(block, first + i), head_of(block, first + i));
    return count;
}

static void begin_strip(const struct query_block *block, struct query_strip *strip) {
    const struct attention *attention = block->attention;
    const nib_head_vectors *q = &attention->q;
    float scale = attention->scale / (attention->softcap != 0 ? attention->softcap : 1);
    for (int v = 0; v < strip->vectors; v++) {
        uint8_t *queries[LANES];
        int64_t first = strip->first + (int64_t)v * LANES;
        int count = find_queries(block, q, first, queries);
        for (int64_t at = 0; at < q->size; at += LANES) {
            vint square[LANES] = {0};
            for (int i = 0; i < count; i++)
                square[i] = as_int(scale * load_floats(queries[i] + at * dtype_bytes(q->dtype),
                                                       q->dtype, q->size - at));
            transpose(square);
            for (int i = 0; i < LANES; i++)
                strip->queries[(at + i) * strip->vectors + v] = as_float(square[i]);
        }
        // Not infinity, whose difference from a hidden score would be NaN.
        strip->largest[v] = splat(-FLT_MAX);
        strip->total[v] = splat(attention->sinks ? 1 : 0);
        for (int i = 0; attention->sinks && i < count; i++)
            strip->largest[v][i] = attention->sinks[head_of(block, first + i)];
        strip->largest[v] = at_least(strip->largest[v], splat(-FLT_MAX));
    }
    memset(strip->outputs, 0, (size_t)(padded_head(attention->v.size) * strip->vectors) * VECTOR);
}

static void end_strip(const struct query_block *block, const struct query_strip *strip) {
    const nib_head_vectors *y = &block->attention->y;
    for (int v = 0; v < strip->vectors; v++) {
        uint8_t *outputs[LANES];
        int count = find_queries(block, y, strip->first + (int64_t)v * LANES, outputs);
        vfloat share = pick_float(strip->total[v] == 0, splat(0), 1 / strip->total[v]);
        for (int64_t at = 0; at < y->size; at += LANES) {
            vint square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = as_int(strip->outputs[(at + i) * strip->vectors + v] * share);
            transpose(square);
            for (int i = 0; i < count; i++)
                store_floats(outputs[i] + at * dtype_bytes(y->dtype), y->dtype, y->size - at,
                             as_float(square[i]));
        }
    }
}

INLINE int64_t token_of_key(const struct attention *attention, int64_t column) {
    return attention->key_tokens ? attention->key_tokens[column] : column;
}

static void read_mask(const struct query_block *block, int64_t first, struct query_strip *strip) {
    const nib_matrix *mask = block->attention->mask;
    int64_t count = smaller(KEY_TILE, block->attention->keys - first);
    int64_t first_token = token_of(block, strip->first);
    int64_t last_token = token_of(block, strip->first + strip->count - 1);
    strip->seen = mask ? 0 : UINT64_MAX;
    strip->biased = 0;
    for (int64_t at = 0; mask && at < count; at += LANES) {
        vint seen = {0}, biased = {0};
        for (int64_t token = first_token; token <= last_token; token++) {
            vfloat bias = load_floats(matrix_at(mask, token, first + at), mask->dtype, count - at);
            seen |= bias != -INFINITY;
            biased |= bias != 0;
        }
        strip->seen |= (uint64_t)lane_mask(seen) << at;
        strip->biased |= (uint64_t)lane_mask(biased) << at;
    }
    strip->seen &= UINT64_MAX >> (KEY_TILE - count);
}

// Lists the keys that are seen, less those that name no token.
static void list_keys(const struct attention *attention, struct key_tile *tile) {
    for (uint64_t left = tile->seen; left; left &= left - 1) {
        int place = __builtin_ctzll(left);
        int64_t token = token_of_key(attention, tile->first + place);
        if (token >= 0 && token < attention->k.tokens)
            tile->places[tile->count++] = (uint8_t)place;
        else
            tile->seen &= ~((uint64_t)1 << place);
    }
}

INLINE void load_head_as(nib_dtype dtype, const uint8_t *from, int64_t size, float *to) {
    int64_t at = 0;
    for (; at + LANES <= size; at += LANES)
        store(to + at, as_int(load_floats(from + at * dtype_bytes(dtype), dtype, LANES)));
    if (at < size)
        store(to + at, as_int(load_floats(from + at * dtype_bytes(dtype), dtype, size - at)));
}

// Converts the tile's keys or values to f32. Tokens lie too far apart for hardware to prefetch.
static void load_heads(const struct query_block *block, const struct key_tile *tile,
                       const nib_head_vectors *array, float *to) {
    int64_t padded = padded_head(array->size);
    for (int i = 0; i < tile->count; i++, to += padded) {
        int64_t token = token_of_key(block->attention, tile->first + tile->places[i]);
        const uint8_t *from = head_vector(array, token, block->key_head);
        if (array->dtype == NIB_F16)
            load_head_as(NIB_F16, from, array->size, to);
        else
            load_head_as(array->dtype, from, array->size, to);
        from = head_vector(array, smaller(token + KEY_TILE, array->tokens - 1), block->key_head);
        for (int64_t at = 0; at < array->size * dtype_bytes(array->dtype); at += CACHE_LINE)
            __builtin_prefetch(from + at, 0, 2);
    }
    memset(to, 0, (size_t)(-tile->count & (SCALAR_ROWS - 1)) * (size_t)padded * sizeof *to);
}

// sums[row] = sums[row] * kept + the sum over `depth` steps of scalars[row][step] * columns[step].
// Without `kept`, the sums start at zero.
INLINE void multiply_scalars(int vectors, const float *scalars, int64_t row_stride,
                             int64_t step_stride, const vfloat *columns, int64_t depth,
                             const vfloat *kept, vfloat *sums) {
    vfloat tile[SCALAR_ROWS][STRIP_VECTORS];
    UNROLLED_FOR (row, SCALAR_ROWS)
        UNROLLED_FOR (v, vectors)
            tile[row][v] = kept ? sums[row * vectors + v] * kept[v] : splat(0);
    for (; depth > 0; depth--, scalars += step_stride, columns += vectors) {
        UNROLLED_FOR (row, SCALAR_ROWS) {
            vfloat scalar = splat(scalars[row * row_stride]);
            UNROLLED_FOR (v, vectors) tile[row][v] = fused(scalar, columns[v], tile[row][v]);
        }
    }
    UNROLLED_FOR (row, SCALAR_ROWS)
        UNROLLED_FOR (v, vectors) sums[row * vectors + v] = tile[row][v];
}

static void cap_scores(float softcap, vfloat *scores, int64_t count) {
    for (int64_t i = 0; i < count; i++) // tanh(s) is 2 sigmoid(2s) - 1
        scores[i] = times_sigmoid(splat(2 * softcap), 2 * scores[i]) - softcap;
}

static void add_mask(const struct query_block *block, const struct query_strip *strip,
                     const struct key_tile *tile, int count, vfloat *scores) {
    const struct attention *attention = block->attention;
    const nib_matrix *mask = attention->mask;
    for (int v = 0; v < strip->vectors; v++) {
        const uint8_t *rows[LANES];
        for (int i = 0; i < LANES; i++) {
            int64_t query = strip->first + smaller(v * LANES + i, strip->count - 1);
            rows[i] = matrix_at(mask, token_of(block, query), tile->first);
        }
        vint biases[KEY_TILE];
        for (int at = 0; at <= tile->places[count - 1]; at += LANES) {
            for (int i = 0; i < LANES; i++)
                biases[at + i] =
                    as_int(load_floats(rows[i] + at * dtype_bytes(mask->dtype), mask->dtype,
                                       attention->keys - tile->first - at));
            transpose(biases + at);
        }
        for (int i = 0; i < count; i++) {
            vfloat bias = as_float(biases[tile->places[i]]),
                   *score = &scores[i * strip->vectors + v];
            *score = pick_float(bias == -INFINITY, bias, *score + bias);
        }
    }
}

// exp(x) for x up to 0, to a relative 2e-7. What is too small to count becomes zero, since
// subnormals are slow to multiply.
INLINE vfloat softmax_term(vfloat x) {
    // A fit of 2^r for |r| <= 1/2.
    static const float EXP2[] = {0.00132186978f, 0.00967174403f, 0.0555089347f,
                                 0.240222373f,   0.693146855f,   1};
    const vfloat LOG2_E = splat(1.44269504f);
    vfloat rounded = fused(x, LOG2_E, splat(ROUNDER));
    vfloat fraction = polynomial(fused(x, LOG2_E, ROUNDER - rounded), EXP2, COUNT(EXP2));
    vfloat whole = as_float(shift_left(as_int(rounded) + 127, F32_MANTISSA_BITS));
    return pick_float(x < -60, splat(0), fraction * whole);
}

// Turns scores into exponentials, and gives the share that the earlier tiles keep.
INLINE void update_softmax(int vectors, struct query_strip *strip, int count, vfloat *scores,
                           vfloat *kept) {
    vfloat largest[STRIP_VECTORS], total[STRIP_VECTORS] = {0};
    UNROLLED_FOR (v, vectors) largest[v] = strip->largest[v];
    for (int i = 0; i < count; i++)
        UNROLLED_FOR (v, vectors) largest[v] = at_least(largest[v], scores[i * vectors + v]);
    for (; count > 0; count--, scores += vectors) {
        UNROLLED_FOR (v, vectors) {
            scores[v] = softmax_term(scores[v] - largest[v]);
            total[v] += scores[v];
        }
    }
    UNROLLED_FOR (v, vectors) {
        kept[v] = softmax_term(strip->largest[v] - largest[v]);
        strip->total[v] = fused(strip->total[v], kept[v], total[v]);
        strip->largest[v] = largest[v];
    }
}

// The strip meets the tile's keys up to the last that it sees.
INLINE void attend_to_tile(int vectors, const struct query_block *block, struct query_strip *strip,
                           const struct key_tile *tile) {
    const struct attention *attention = block->attention;
    uint64_t met = tile->seen & UINT64_MAX >> __builtin_clzll(strip->seen & tile->seen);
    int count = __builtin_popcountll(met);
    int64_t key_stride = padded_head(attention->k.size);
    vfloat *scores = (vfloat *)block->scores, kept[STRIP_VECTORS];
    for (int64_t key = 0; key < count; key += SCALAR_ROWS)
        multiply_scalars(vectors, block->keys + key * key_stride, key_stride, 1, strip->queries,
                         attention->k.size, NULL, scores + key * vectors);
    if (attention->softcap != 0) cap_scores(attention->softcap, scores, (int64_t)count * vectors);
    if (strip->biased & met) add_mask(block, strip, tile, count, scores);
    update_softmax(vectors, strip, count, scores, kept);
    for (int64_t at = 0; at < attention->v.size; at += SCALAR_ROWS)
        multiply_scalars(vectors, block->values + at, 1, padded_head(attention->v.size), scores,
                         count, kept, strip->outputs + at * vectors);
}

static void attend(const struct query_block *block) {
    enum { WIDTH = STRIP_VECTORS * LANES };
    const struct attention *attention = block->attention;
    struct query_strip strips[QUERY_VECTORS / STRIP_VECTORS], *end = strips;
    for (int64_t first = 0; first < block->count; first += WIDTH, end++) {
        end->first = first;
        end->count = smaller(WIDTH, block->count - first);
        end->vectors = (int)divide_up(end->count, LANES);
        end->queries = (vfloat *)(block->queries + first * padded_head(attention->k.size));
        end->outputs = (vfloat *)(block->outputs + first * padded_head(attention->v.size));
        begin_strip(block, end);
    }
    for (int64_t first = 0; first < attention->keys; first += KEY_TILE) {
        struct key_tile tile = {.first = first};
        for (struct query_strip *strip = strips; strip < end; strip++) {
            read_mask(block, first, strip);
            tile.seen |= strip->seen;
        }
        list_keys(attention, &tile);
        if (!tile.count) continue;
        load_heads(block, &tile, &attention->k, block->keys);
        load_heads(block, &tile, &attention->v, block->values);
        for (struct query_strip *strip = strips; strip < end; strip++)
            UNROLLED_FOR (less, STRIP_VECTORS)
                if (strip->vectors == STRIP_VECTORS - less && strip->seen & tile.seen)
                    attend_to_tile(STRIP_VECTORS - less, block, strip, &tile);
    }
    for (const struct query_strip *strip = strips; strip < end; strip++) end_strip(block, strip);
}

#endif
