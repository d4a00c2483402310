#include "weights.h"

#include <nibblas/ggml.h>

#include <pthread.h>

// A view of a weight, packed when it is first multiplied.
struct slice {
    struct slice *next;
    size_t offset;
    nib_ggml_tensor shape;
    nib_weight *weight;
};

// Any thread may load a model or read a weight, so they take turns with one context. The lock also
// guards the copies and slices of every weight.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static nib_context *loader;

static void begin_turn(void) {
    (void)pthread_mutex_lock(&lock);
    if (loader || nib_context_create(NULL, &loader) == NIB_OK) return;
    nib_context_destroy(loader); // every call fails without it, and open_stream says why
    loader = NULL;
}

static void end_turn(void) { (void)pthread_mutex_unlock(&lock); }

static nib_ggml_tensor describe(const struct ggml_tensor *tensor, const void *blocks) {
    return (nib_ggml_tensor){.type = (int)tensor->type,
                             .rows = tensor->ne[1],
                             .columns = tensor->ne[0],
                             .experts = tensor->ne[2],
                             .blocks.data = (void *)blocks};
}

// A fork of ggml may give a type's number to another.
static bool may_pack(const struct ggml_tensor *tensor) {
    nib_ggml_type type = nib_ggml_describe((int)tensor->type);
    return type.format && strcasecmp(type.name, ggml_type_name(tensor->type)) == 0 &&
           (size_t)type.block_bytes == ggml_type_size(tensor->type) && tensor->ne[3] == 1 &&
           ggml_is_contiguous(tensor) && !ggml_is_empty(tensor);
}

size_t packed_bytes(const struct ggml_tensor *tensor) {
    if (!may_pack(tensor)) return 0;
    nib_ggml_tensor blocks = describe(tensor, NULL);
    nib_quantized shape;
    size_t bytes = 0;
    begin_turn();
    if (nib_ggml_shape(loader, &blocks, &shape) == NIB_OK)
        (void)nib_packed_size(loader, &shape, 1, &bytes);
    end_turn();
    return bytes;
}

bool pack_tensor(struct packed *packed, const struct ggml_tensor *tensor, const void *blocks) {
    nib_ggml_tensor source = describe(tensor, blocks);
    nib_pack_options options = {sizeof options, tensor->data, packed_bytes(tensor)};
    if (!options.memory_bytes) return false;
    begin_turn();
    nib_status status = nib_ggml_pack(loader, &source, &options, &packed->weight);
    end_turn();
    return status == NIB_OK;
}

void forget_packing(struct packed *packed) {
    for (struct slice *slice; (slice = packed->slices); free(slice)) {
        packed->slices = slice->next;
        nib_weight_destroy(slice->weight);
    }
    nib_weight_destroy(packed->weight);
    free(packed->blocks);
    *packed = (struct packed){.next = packed->next};
}

static void *allocate_for(const struct ggml_tensor *tensor, size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) GGML_LOG_ERROR("nibblas: %s: cannot allocate %zu bytes\n", tensor->name, bytes);
    return memory;
}

// Whole rows go straight to their place, and a row that the run cuts goes through `spare`.
static bool read_run(const nib_weight *weight, const struct ggml_tensor *root, char *to,
                     size_t offset, size_t bytes) {
    size_t row_bytes = ggml_row_size(root->type, root->ne[0]);
    char *spare = allocate_for(root, row_bytes);
    bool done = spare;
    for (size_t taken = 0; done && bytes; to += taken, offset += taken, bytes -= taken) {
        int64_t row = (int64_t)(offset / row_bytes), first = row % root->ne[1];
        size_t skipped = offset % row_bytes;
        bool cut = skipped || bytes < row_bytes;
        nib_ggml_tensor piece = describe(root, cut ? spare : to);
        piece.experts = 1;
        piece.rows = cut ? 1 : MIN((int64_t)(bytes / row_bytes), root->ne[1] - first);
        taken = MIN((size_t)piece.rows * row_bytes - skipped, bytes);
        done = nib_ggml_read(loader, weight, &piece, row / root->ne[1], first) == NIB_OK;
        if (!done) GGML_LOG_ERROR("nibblas: %s: %s\n", root->name, nib_last_error(loader));
        if (done && cut) memcpy(to, spare + skipped, taken);
    }
    free(spare);
    return done;
}

// All the bytes that a tensor spans, in memory for the caller to free.
static void *copy_blocks(const struct packed *packed, const struct ggml_tensor *tensor) {
    void *copy = allocate_for(tensor, ggml_nbytes(tensor));
    if (copy &&
        read_run(packed->weight, root_of(tensor), copy, tensor->view_offs, ggml_nbytes(tensor)))
        return copy;
    free(copy);
    return NULL;
}

bool read_blocks(const struct packed *packed, const struct ggml_tensor *tensor, void *to,
                 size_t offset, size_t bytes) {
    begin_turn();
    bool done = read_run(packed->weight, root_of(tensor), to, tensor->view_offs + offset, bytes);
    end_turn();
    return done;
}

bool unpack_tensor(struct packed *packed, const struct ggml_tensor *tensor) {
    const struct ggml_tensor *root = root_of(tensor);
    const void *blocks = blocks_of(packed, root);
    if (!blocks) return false;
    // The weight's handle lies in the memory that this overwrites.
    nib_weight_destroy(packed->weight);
    packed->weight = NULL;
    memcpy(root->data, blocks, ggml_nbytes(root));
    forget_packing(packed);
    return true;
}

void *blocks_of(struct packed *packed, const struct ggml_tensor *tensor) {
    begin_turn();
    if (!packed->blocks) packed->blocks = copy_blocks(packed, root_of(tensor));
    char *blocks = packed->blocks;
    end_turn();
    return blocks ? blocks + tensor->view_offs : NULL;
}

static struct slice *slice_for(struct packed *packed, const struct ggml_tensor *view) {
    nib_ggml_tensor shape = describe(view, NULL);
    struct slice *slice = packed->slices;
    for (; slice; slice = slice->next)
        if (slice->offset == view->view_offs && slice->shape.rows == shape.rows &&
            slice->shape.columns == shape.columns && slice->shape.experts == shape.experts)
            return slice;
    slice = allocate_for(view, sizeof *slice);
    if (!slice) return NULL;
    *slice = (struct slice){packed->slices, view->view_offs, shape, NULL};
    shape.blocks.data = copy_blocks(packed, view);
    (void)nib_ggml_pack(loader, &shape, NULL, &slice->weight);
    free(shape.blocks.data);
    return packed->slices = slice;
}

const nib_weight *weight_in(struct packed *packed, const struct ggml_tensor *tensor) {
    if (!tensor->view_src) return packed->weight;
    if (!may_pack(tensor)) return NULL;
    if (ggml_are_same_shape(tensor, tensor->view_src)) return packed->weight;
    begin_turn();
    const struct slice *slice = slice_for(packed, tensor);
    end_turn();
    return slice ? slice->weight : NULL;
}
