// A buffer is ordinary host memory until it is marked as holding weights, or a tensor is packed in
// it. Then it is sealed: it no longer says that it is host memory, so ggml reads and writes it only
// through the calls here. llama.cpp locks a buffer before it marks it, and loads it afterwards. So
// mlock works, and no weight is read into place behind our back. Adapters are never marked.
#include "buffers.h"

#include "pages.h"

enum { ALIGNMENT = 64 };

struct storage {
    struct ggml_backend_buffer_type type; // its own, since ggml asks the type what is host memory
    ggml_backend_buffer_t buffer;
    void *memory;
    struct packed *packed;
};

static bool is_marked(ggml_backend_buffer_t buffer) {
    return buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

static bool is_host(ggml_backend_buffer_type_t type) {
    const struct storage *storage = type->context;
    return !storage || (!is_marked(storage->buffer) && !storage->packed);
}

bool is_our_buffer_type(ggml_backend_buffer_type_t type) { return type->iface.is_host == is_host; }

// llama.cpp measures a model with empty buffers, which have no type of their own.
bool is_sealed(const struct ggml_tensor *tensor) {
    ggml_backend_buffer_t buffer = root_of(tensor)->buffer;
    return buffer && is_our_buffer_type(buffer->buft) &&
           (is_marked(buffer) || !is_host(buffer->buft));
}

struct packed *packing_of(const struct ggml_tensor *tensor) {
    struct packed *packed = is_sealed(tensor) ? root_of(tensor)->extra : NULL;
    return packed && packed->weight ? packed : NULL;
}

// ---- Buffers ---------------------------------------------------------------------------------

static bool is_leaf(const struct ggml_tensor *tensor) {
    return tensor->op == GGML_OP_NONE && !tensor->view_src;
}

// Floats in a buffer that is not marked may be activations, or an adapter that is too thin to gain.
static bool wants_packing(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor) {
    return is_leaf(tensor) && buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
           (is_marked(buffer) || ggml_is_quantized(tensor->type));
}

// A tensor that cannot be packed keeps ggml's blocks, and llama.cpp's own code multiplies by it.
static void store_whole(struct storage *storage, struct ggml_tensor *tensor, const void *blocks) {
    struct packed *packed = tensor->extra ? tensor->extra : calloc(1, sizeof *packed);
    if (packed && !tensor->extra) {
        packed->next = storage->packed;
        tensor->extra = storage->packed = packed;
    }
    if (packed) forget_packing(packed);
    if (!packed || !pack_tensor(packed, tensor, blocks))
        memcpy(tensor->data, blocks, ggml_nbytes(tensor));
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t bytes) {
    struct ggml_tensor *root = root_of(tensor);
    size_t whole = ggml_nbytes(root);
    bool packs = wants_packing(buffer, root);
    if (packs && bytes == whole) {
        store_whole(buffer->context, root, data);
        drop_file_pages(data, bytes);
        return;
    }
    struct packed *packed = packing_of(root);
    if (packed && !unpack_tensor(packed, root)) return;
    memcpy((char *)tensor->data + offset, data, bytes);

    // A weight that comes in pieces is packed with its last one.
    void *copy = packs && tensor->view_offs + offset + bytes == whole ? malloc(whole) : NULL;
    if (copy) store_whole(buffer->context, root, memcpy(copy, root->data, whole));
    free(copy);
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t bytes) {
    (void)buffer;
    const struct packed *packed = packing_of(tensor);
    if (!packed)
        memcpy(data, (const char *)tensor->data + offset, bytes);
    else if (!read_blocks(packed, tensor, data, offset, bytes))
        memset(data, 0xFF, bytes); // this call has no status, but these bytes decode as NaN
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    struct storage *storage = buffer->context;
    for (struct packed *packed = storage->packed; packed; packed = packed->next)
        forget_packing(packed);
    memset(storage->memory, value, buffer->size);
}

static void *get_base(ggml_backend_buffer_t buffer) {
    return ((struct storage *)buffer->context)->memory;
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    struct storage *storage = buffer->context;
    for (struct packed *packed; (packed = storage->packed); free(packed)) {
        storage->packed = packed->next;
        forget_packing(packed);
    }
    unmap_pages(storage->memory, buffer->size);
    free(storage);
}

// ---- Their type ------------------------------------------------------------------------------

static _Thread_local bool is_expected;

void expect_buffer(void) { is_expected = true; }

bool stop_expecting_buffer(void) {
    bool was_expected = is_expected;
    is_expected = false;
    return was_expected;
}

static ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t bytes) {
    is_expected = false;
    struct storage *storage = malloc(sizeof *storage);
    void *memory = storage ? map_pages(bytes) : NULL;
    if (!memory) {
        GGML_LOG_ERROR("nibblas: cannot allocate %zu bytes: run a model that is larger than RAM "
                       "without nibblas\n",
                       bytes);
        free(storage);
        return NULL;
    }
    *storage = (struct storage){{type->iface, type->device, storage}, .memory = memory};
    struct ggml_backend_buffer_i calls = {.free_buffer = free_buffer,
                                          .get_base = get_base,
                                          .set_tensor = set_tensor,
                                          .get_tensor = get_tensor,
                                          .clear = clear};
    return storage->buffer = ggml_backend_buffer_init(&storage->type, calls, storage, bytes);
}

static const char *get_name(ggml_backend_buffer_type_t type) { return (void)type, "nibblas"; }

static size_t get_alignment(ggml_backend_buffer_type_t type) { return (void)type, ALIGNMENT; }

static size_t get_alloc_size(ggml_backend_buffer_type_t type, const struct ggml_tensor *tensor) {
    (void)type;
    size_t packed = is_leaf(tensor) ? packed_bytes(tensor) : 0;
    return MAX(packed, ggml_nbytes(tensor));
}

struct ggml_backend_buffer_type weight_buffers = {
    .iface = {.get_name = get_name,
              .alloc_buffer = allocate_buffer,
              .get_alignment = get_alignment,
              .get_alloc_size = get_alloc_size,
              .is_host = is_host},
};
