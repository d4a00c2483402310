// Attention for a prompt, in either of the ways that llama.cpp builds it.
#ifndef NIB_GGML_ATTENTION_H
#define NIB_GGML_ATTENTION_H

#include "products.h"

// The axes of q, k and v are the head's values, tokens, heads and sequences.
struct attention {
    struct ggml_tensor *q, *k, *v;
    struct ggml_tensor *mask, *sinks, *key_rows; // these may be NULL
    float scale, softcap;
    bool flash; // if not, v's first two axes are swapped; if so, the output's middle two are
    int last;   // the place of the node that holds the output
};

// Whether a node may be one of the heavy ones in such attention, by what it reads.
bool may_attend(const struct ggml_tensor *node);

// Like match_projection, it looks only at the graph.
bool match_attention(const struct ggml_cgraph *graph, int at, struct attention *attention);

// Whether nibblas can read the keys and values where they lie.
bool has_plain_cache(const struct attention *attention);

#endif
