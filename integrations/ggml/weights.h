// A tensor whose memory holds a packed weight in place of ggml's blocks.
#ifndef NIB_GGML_WEIGHTS_H
#define NIB_GGML_WEIGHTS_H

#include "tensors.h"

// What the tensor's `extra` points to. Its buffer owns it.
struct packed {
    struct packed *next; // in the buffer
    nib_weight *weight;  // NULL while the memory holds ggml's blocks
    void *blocks;        // a copy of those, once llama.cpp's own code has needed it
    struct slice *slices;
};

// 0 if nibblas cannot multiply by such a tensor.
size_t packed_bytes(const struct ggml_tensor *tensor);

// Packs all of a tensor's blocks, which lie outside its memory. Returns whether it could.
bool pack_tensor(struct packed *packed, const struct ggml_tensor *tensor, const void *blocks);

// Frees what was made from the tensor's memory, which counts as blocks from then on.
void forget_packing(struct packed *packed);

// The rest take a tensor that is packed, or a view of one. They log why they fail.

// Gives any run of the bytes that ggml would have stored.
bool read_blocks(const struct packed *packed, const struct ggml_tensor *tensor, void *to,
                 size_t offset, size_t bytes);

// Puts the blocks back in the tensor's memory, for a writer.
bool unpack_tensor(struct packed *packed, const struct ggml_tensor *tensor);

// The tensor's data as ggml would have stored it, for a reader; NULL if memory ran out.
void *blocks_of(struct packed *packed, const struct ggml_tensor *tensor);

// NULL for a view that cannot be packed.
const nib_weight *weight_in(struct packed *packed, const struct ggml_tensor *tensor);

#endif
