// A GGUF file, or the parts of a split one. Each is little-endian, and holds:
//
//   "GGUF", the version, the number of tensors and of keys
//   for each key:     its name, a type, and a value or an array of them
//   for each tensor:  its name, its rank, its shape from the fastest axis, a ggml type, an offset
//   the tensors' data, from the next multiple of the alignment
#ifndef NIB_CONTAINER_GGUF_H
#define NIB_CONTAINER_GGUF_H

#include "container/checkpoint.h"

#define GGUF_MAGIC "GGUF"
#define GGUF_ALIGNMENT_KEY "general.alignment"

// The end of the name of a split file's part, for its number from 1 and the number of parts.
#define GGUF_PART_NAME "-%05d-of-%05d.gguf"

enum { GGUF_ARRAY = 9, GGUF_VALUE_TYPES = 13, GGUF_MOST_RANK = 4 };

// The types of metadata, by number. Strings and arrays have no fixed size.
static const struct {
    const char *dtype;
    int bytes;
} GGUF_VALUES[GGUF_VALUE_TYPES] = {
    {"U8", 1},   {"I8", 1},     {"U16", 2},   {"I16", 2}, {"U32", 4}, {"I32", 4}, {"F32", 4},
    {"BOOL", 1}, {"STRING", 0}, {"ARRAY", 0}, {"U64", 8}, {"I64", 8}, {"F64", 8},
};

struct gguf {
    struct list metadata; // of nib_metadata: the first part's, in its order
    struct list tensors;  // of const nib_tensor *, in the files' order
    int64_t alignment;
};

static inline const nib_tensor *gguf_tensor_at(const struct gguf *contents, size_t index) {
    return ((const nib_tensor **)contents->tensors.items)[index];
}

// Whether it is to be read as GGUF, by its first bytes or else by its name.
bool nib_is_gguf(const struct mapping *mapping);

// Checks the file and its other parts, adds their tensors, and sets the checkpoint's `gguf`.
nib_status nib_read_gguf(nib_context *context, nib_checkpoint *checkpoint,
                         const struct mapping *mapping);

// NULL if there is no such key.
const nib_metadata *nib_find_metadata(const struct list *metadata, const char *key);

// An integer, or the first of an array of them. It is `fallback` for anything else, or NULL.
int64_t nib_metadata_integer(const nib_metadata *entry, int64_t fallback);

// Makes the start of a file, with its padding, in which the data of these tensors follows in this
// order, each padded to the alignment.
nib_status nib_make_gguf_header(struct pool *pool, const struct gguf *contents, char **header,
                                size_t *bytes);

#endif
