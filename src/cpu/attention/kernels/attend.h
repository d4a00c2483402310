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
    int64_t first, count; // of the block's queries
    int vectors;
    vfloat *queries, *outputs;
    vfloat largest[STRIP_VECTORS], total[STRIP_VECTORS]; // of the scores, and of their exponentials
};

// The keys of a tile that some query of the block sees.
struct key_tile {
    int64_t columns[KEY_TILE]; // of the mask
    int count;
    bool biased; // whether the mask holds anything but zeros for them
};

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

static void find_keys(const struct query_block *block, int64_t first, struct key_tile *tile) {
    const struct attention *attention = block->attention;
    const nib_matrix *mask = attention->mask;
    int64_t first_token = token_of(block, 0), last_token = token_of(block, block->count - 1);
    int64_t end = smaller(first + KEY_TILE, attention->keys);
    tile->count = 0;
    tile->biased = false;
    for (int64_t at = first; at < end; at += LANES) {
        vint seen = splat_int(mask ? 0 : -1), biased = {0};
        for (int64_t token = first_token; mask && token <= last_token; token++) {
            vfloat bias = load_floats(matrix_at(mask, token, at), mask->dtype, end - at);
            seen |= bias != -INFINITY;
            biased |= bias != 0;
        }
        seen &= lane_numbers() < (int32_t)(end - at);
        tile->biased |= lane_mask(seen & biased) != 0;
        for (unsigned lanes = lane_mask(seen); lanes; lanes &= lanes - 1) {
            int64_t column = at + __builtin_ctz(lanes), token = token_of_key(attention, column);
            if (token >= 0 && token < attention->k.tokens) tile->columns[tile->count++] = column;
        }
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
        int64_t token = token_of_key(block->attention, tile->columns[i]);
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
                     const struct key_tile *tile, vfloat *scores) {
    const nib_matrix *mask = block->attention->mask;
    int64_t first = tile->columns[0], width = (int64_t)strip->vectors * LANES, loaded = -1;
    float row[KEY_TILE + LANES] = {0};
    for (int64_t query = 0; query < width; query++) {
        int64_t token = token_of(block, strip->first + smaller(query, strip->count - 1));
        if (token != loaded)
            load_head_as(mask->dtype, (const uint8_t *)matrix_at(mask, token, first),
                         tile->columns[tile->count - 1] + 1 - first, row);
        loaded = token;
        for (int i = 0; i < tile->count; i++)
            block->biases[i * width + query] = row[tile->columns[i] - first];
    }
    const vfloat *biases = (const vfloat *)block->biases;
    for (int i = 0; i < tile->count * strip->vectors; i++)
        scores[i] = pick_float(biases[i] == -INFINITY, biases[i], scores[i] + biases[i]);
}

// For x up to 0. What is too small to count becomes zero, since subnormals are slow to multiply.
INLINE vfloat softmax_term(vfloat x) {
    const float LEAST = -60;
    return pick_float(x < LEAST, splat(0), exponential(at_least(x, splat(LEAST))));
}

// Turns scores into exponentials, and gives the share that the earlier tiles keep.
static void update_softmax(struct query_strip *strip, int count, vfloat *scores, vfloat *kept) {
    const int vectors = strip->vectors;
    for (int v = 0; v < vectors; v++) {
        vfloat largest = strip->largest[v], total = splat(0);
        for (int i = 0; i < count; i++) largest = at_least(largest, scores[i * vectors + v]);
        for (int i = 0; i < count; i++) {
            scores[i * vectors + v] = softmax_term(scores[i * vectors + v] - largest);
            total += scores[i * vectors + v];
        }
        kept[v] = softmax_term(strip->largest[v] - largest);
        strip->total[v] = fused(strip->total[v], kept[v], total);
        strip->largest[v] = largest;
    }
}

INLINE void attend_to_tile(int vectors, const struct query_block *block, struct query_strip *strip,
                           const struct key_tile *tile) {
    const struct attention *attention = block->attention;
    int64_t key_stride = padded_head(attention->k.size);
    vfloat *scores = (vfloat *)block->scores, kept[STRIP_VECTORS];
    for (int64_t key = 0; key < tile->count; key += SCALAR_ROWS)
        multiply_scalars(vectors, block->keys + key * key_stride, key_stride, 1, strip->queries,
                         attention->k.size, NULL, scores + key * vectors);
    if (attention->softcap != 0)
        cap_scores(attention->softcap, scores, (int64_t)tile->count * vectors);
    if (tile->biased) add_mask(block, strip, tile, scores);
    update_softmax(strip, tile->count, scores, kept);
    for (int64_t at = 0; at < attention->v.size; at += SCALAR_ROWS)
        multiply_scalars(vectors, block->values + at, 1, padded_head(attention->v.size), scores,
                         tile->count, kept, strip->outputs + at * vectors);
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
        struct key_tile tile;
        find_keys(block, first, &tile);
        if (!tile.count) continue;
        load_heads(block, &tile, &attention->k, block->keys);
        load_heads(block, &tile, &attention->v, block->values);
        for (struct query_strip *strip = strips; strip < end; strip++)
            UNROLLED_FOR (less, STRIP_VECTORS)
                if (strip->vectors == STRIP_VECTORS - less)
                    attend_to_tile(STRIP_VECTORS - less, block, strip, &tile);
    }
    for (const struct query_strip *strip = strips; strip < end; strip++) end_strip(block, strip);
}

#endif
