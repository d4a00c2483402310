// What the attention kernel is handed.
#ifndef NIB_CPU_ATTENTION_JOBS_H
#define NIB_CPU_ATTENTION_JOBS_H

#include "runtime/backend.h"
#include "runtime/numbers.h"

enum {
    KEY_TILE = 64,      // keys that meet the queries at a time
    QUERY_VECTORS = 24, // in a block, at most
};

// Some of the queries that share a head of keys. They count through its heads, and then the tokens.
struct query_block {
    const struct attention *attention;
    int64_t key_head, first, count;

    // Scratch. In the first three, queries lie across the lanes.
    float *queries; // [size of q]
    float *outputs; // [padded size of v]
    float *scores;  // [KEY_TILE]
    float *keys;    // [KEY_TILE][padded size]
    float *values;  // likewise
};

// Whole vectors on every tier, and never a power of two.
static inline int64_t padded_head(int64_t size) { return round_up(size, 32) + 16; }

#endif
