#include "container/gguf.h"

#include "container/foreign.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

#include <nibblas/ggml.h>

#include <inttypes.h>

enum { USUAL_ALIGNMENT = 32 };

// One file, whose header is read from front to back.
struct reader {
    nib_context *context;
    nib_checkpoint *checkpoint;
    const struct mapping *mapping;
    size_t at;
    const char *name; // of the key or tensor that was begun last, or NULL
    uint64_t tensor_count;
    struct gguf contents;
};

#define FAULT(reader, status, ...)                                                                 \
    FAIL_IN((reader)->context, (reader)->mapping->path, status, __VA_ARGS__)
#define BAD_ENTRY(reader, format, ...)                                                             \
    FAULT(reader, NIB_BAD_FILE, QUOTED " " format, (reader)->name, __VA_ARGS__)

#define CUT_SHORT "the file is truncated or damaged: get it again"

bool nib_is_gguf(const struct mapping *mapping) {
    return nib_begins_with(mapping, GGUF_MAGIC) || ends_with(mapping->path, ".gguf");
}

// ---- Fields ----------------------------------------------------------------------------------

static nib_status refuse_length(const struct reader *reader, bool fits_file) {
    if (fits_file)
        return FAULT(reader, NIB_UNSUPPORTED, "the header takes more than the limit of %d bytes",
                     NIB_MAX_HEADER_BYTES);
    return FAULT(reader, NIB_BAD_FILE, "its %zu bytes end within the header%s%.120s: " CUT_SHORT,
                 reader->mapping->size, reader->name ? ", at or after " : "",
                 reader->name ? reader->name : "");
}

static inline nib_status skip(struct reader *reader, uint64_t count, uint64_t bytes_each) {
    uint64_t bytes = 0;
    bool fits_file = !__builtin_mul_overflow(count, bytes_each, &bytes) &&
                     bytes <= reader->mapping->size - reader->at;
    if (!fits_file || reader->at + bytes > NIB_MAX_HEADER_BYTES)
        return refuse_length(reader, fits_file);
    reader->at += bytes;
    return NIB_OK;
}

static inline nib_status read_integer(struct reader *reader, size_t bytes, uint64_t *value) {
    *value = 0;
    TRY(skip(reader, 1, bytes));
    memcpy(value, reader->mapping->bytes + reader->at - bytes, bytes);
    return NIB_OK;
}

static inline nib_status skip_string(struct reader *reader, uint64_t *length) {
    TRY(read_integer(reader, sizeof *length, length));
    return skip(reader, *length, 1);
}

static nib_status read_name(struct reader *reader) {
    uint64_t length = 0;
    TRY(skip_string(reader, &length));
    const char *text = reader->mapping->bytes + reader->at - length;
    if (!length || memchr(text, '\0', length))
        return FAULT(reader, NIB_BAD_FILE, "the name that ends at byte %zu %s: " CUT_SHORT,
                     reader->at, length ? "holds a NUL" : "is empty");
    char *name = nib_pool_take(&reader->checkpoint->pool, length + 1, 1);
    NEED(name);
    reader->name = memcpy(name, text, length);
    return NIB_OK;
}

static nib_status read_count(struct reader *reader, const char *what, uint64_t *count) {
    TRY(read_integer(reader, sizeof *count, count));
    if (*count <= NIB_MAX_GGUF_ENTRIES) return NIB_OK;
    return FAULT(reader, *count > reader->mapping->size ? NIB_BAD_FILE : NIB_UNSUPPORTED,
                 "it claims %" PRIu64 " %s, but the limit is %d", *count, what,
                 NIB_MAX_GGUF_ENTRIES);
}

// ---- Metadata --------------------------------------------------------------------------------

const nib_metadata *nib_find_metadata(const struct list *metadata, const char *key) {
    const nib_metadata *entries = metadata->items;
    for (size_t i = 0; i < metadata->count; i++)
        if (same(entries[i].key, key)) return &entries[i];
    return NULL;
}

int64_t nib_metadata_integer(const nib_metadata *entry, int64_t fallback) {
    if (!entry || !entry->count || !strchr("IU", entry->dtype[0])) return fallback;
    uint64_t value = 0;
    size_t bytes = (size_t)(entry->bytes / entry->count);
    memcpy(&value, entry->data, bytes);
    uint64_t sign = entry->dtype[0] == 'I' ? (uint64_t)1 << (8 * bytes - 1) : 0;
    return (int64_t)((value ^ sign) - sign);
}

const nib_metadata *nib_checkpoint_metadata_at(const nib_checkpoint *checkpoint, size_t index) {
    const struct list *metadata =
        checkpoint && checkpoint->gguf ? &checkpoint->gguf->metadata : NULL;
    return metadata && index < metadata->count ? (nib_metadata *)metadata->items + index : NULL;
}

static nib_status read_entry(struct reader *reader) {
    uint64_t type = 0, count = 1;
    TRY(read_name(reader));
    TRY(read_integer(reader, sizeof(uint32_t), &type));
    bool is_array = type == GGUF_ARRAY;
    if (is_array) TRY(read_integer(reader, sizeof(uint32_t), &type));
    if (is_array) TRY(read_integer(reader, sizeof count, &count));
    if (type == GGUF_ARRAY)
        return FAULT(reader, NIB_UNSUPPORTED,
                     QUOTED " is an array of arrays, which llama.cpp does not read either",
                     reader->name);
    if (type >= GGUF_VALUE_TYPES)
        return BAD_ENTRY(reader, "has a value of the unknown type %" PRIu64, type);

    size_t begin = reader->at;
    TRY(skip(reader, count, (uint64_t)GGUF_VALUES[type].bytes));
    for (uint64_t i = 0; !GGUF_VALUES[type].bytes && i < count; i++)
        TRY(skip_string(reader, &(uint64_t){0}));
    NEED(APPEND(&reader->checkpoint->pool, &reader->contents.metadata, nib_metadata, reader->name,
                GGUF_VALUES[type].dtype, is_array, (int64_t)count, (int64_t)(reader->at - begin),
                reader->mapping->bytes + begin));
    return NIB_OK;
}

static int by_key(const void *left, const void *right) {
    return strcmp(((const nib_metadata *)left)->key, ((const nib_metadata *)right)->key);
}

static nib_status refuse_repeated_keys(const struct reader *reader) {
    const struct list *metadata = &reader->contents.metadata;
    if (!metadata->count) return NIB_OK;
    nib_metadata *sorted =
        nib_pool_take(&reader->checkpoint->pool, metadata->count, sizeof *sorted);
    NEED(sorted);
    memcpy(sorted, metadata->items, metadata->count * sizeof *sorted);
    qsort(sorted, metadata->count, sizeof *sorted, by_key);
    for (size_t i = 1; i < metadata->count; i++)
        if (same(sorted[i - 1].key, sorted[i].key))
            return FAULT(reader, NIB_BAD_FILE, "it has the key " QUOTED " twice", sorted[i].key);
    return NIB_OK;
}

static int64_t integer_of(const struct reader *reader, const char *key, int64_t if_absent) {
    const nib_metadata *entry = nib_find_metadata(&reader->contents.metadata, key);
    return entry ? nib_metadata_integer(entry->is_array ? NULL : entry, -1) : if_absent;
}

static nib_status read_version(struct reader *reader) {
    const struct mapping *mapping = reader->mapping;
    uint64_t version = 0;
    if (!nib_begins_with(mapping, GGUF_MAGIC)) {
        TRY(nib_refuse_foreign_bytes(reader->context, mapping));
        return FAULT(reader, NIB_BAD_FILE, "not a GGUF file: %s",
                     mapping->size ? "it does not begin with \"" GGUF_MAGIC "\"" : "it is empty");
    }
    reader->at = strlen(GGUF_MAGIC);
    TRY(read_integer(reader, sizeof(uint32_t), &version));
    if (version == 2 || version == 3) return NIB_OK;
    if (version && !(version & 0xFFFFFF))
        return FAULT(reader, NIB_UNSUPPORTED,
                     "it is big-endian GGUF: get the little-endian file, or make it with the gguf "
                     "package's gguf-convert-endian");
    return FAULT(reader, NIB_UNSUPPORTED,
                 "it is GGUF of version %" PRIu64 ", but nibblas reads versions 2 and 3", version);
}

// Reads up to the tensors.
static nib_status read_metadata(struct reader *reader) {
    uint64_t keys = 0;
    TRY(read_version(reader));
    TRY(read_count(reader, "tensors", &reader->tensor_count));
    TRY(read_count(reader, "keys", &keys));
    for (uint64_t i = 0; i < keys; i++) TRY(read_entry(reader));
    TRY(refuse_repeated_keys(reader));

    int64_t alignment = integer_of(reader, GGUF_ALIGNMENT_KEY, USUAL_ALIGNMENT);
    reader->contents.alignment = alignment;
    if (alignment < 1 || alignment & (alignment - 1))
        return FAULT(reader, NIB_BAD_FILE, GGUF_ALIGNMENT_KEY " is not a power of two");
    if (alignment <= NIB_MAX_GGUF_ALIGNMENT) return NIB_OK;
    return FAULT(reader, NIB_UNSUPPORTED, GGUF_ALIGNMENT_KEY " is %" PRId64 ", but the limit is %d",
                 alignment, NIB_MAX_GGUF_ALIGNMENT);
}

// ---- Tensors ---------------------------------------------------------------------------------

struct placed {
    nib_tensor tensor;
    uint64_t offset; // from the start of the data
};

static nib_status read_shape(struct reader *reader, nib_tensor *tensor) {
    uint64_t rank = 0, length = 0;
    TRY(read_integer(reader, sizeof(uint32_t), &rank));
    if (rank > GGUF_MOST_RANK)
        return BAD_ENTRY(reader, "has %" PRIu64 " axes, but GGUF allows %d", rank, GGUF_MOST_RANK);
    int64_t *shape = nib_pool_take(&reader->checkpoint->pool, rank, sizeof *shape);
    NEED(shape);
    tensor->shape = shape;
    tensor->rank = rank;
    // Even beside an axis of 0, the others' product must leave room for the widest element.
    int64_t room = INT64_MAX / 64;
    for (tensor->elements = 1; rank-- > 0; tensor->elements *= shape[rank]) {
        TRY(read_integer(reader, sizeof length, &length));
        if (length > (uint64_t)room)
            return BAD_ENTRY(reader, "has an axis of %" PRIu64 ", and its size overflows", length);
        room /= larger(shape[rank] = (int64_t)length, 1);
    }
    return NIB_OK;
}

static nib_status read_tensor(struct reader *reader, struct placed *placed) {
    nib_tensor *tensor = &placed->tensor;
    uint64_t number = 0;
    TRY(read_name(reader));
    *tensor = (nib_tensor){reader->name, .file = reader->mapping->path};
    TRY(read_shape(reader, tensor));
    TRY(read_integer(reader, sizeof(uint32_t), &number));
    TRY(read_integer(reader, sizeof placed->offset, &placed->offset));
    nib_ggml_type type = nib_ggml_describe(number > INT32_MAX ? -1 : (int)number);
    if (!type.name)
        return FAULT(reader, NIB_UNSUPPORTED,
                     QUOTED " has the type %" PRIu64 ", which nibblas does not know: it may be a "
                            "fork's, or a newer or far older llama.cpp's",
                     tensor->name, number);
    int64_t columns = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    if (columns % type.block_columns)
        return BAD_ENTRY(reader, "has rows of %" PRId64 ", but %s has blocks of %" PRId64, columns,
                         type.name, type.block_columns);
    tensor->dtype = type.name;
    tensor->bits = type.block_columns == 1 ? 8 * (int)type.block_bytes : 0;
    tensor->bytes = tensor->elements / type.block_columns * type.block_bytes;
    return NIB_OK;
}

// An empty tensor shares its offset with the next.
static int by_offset(const void *left, const void *right) {
    const struct placed *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    if (!a->tensor.bytes != !b->tensor.bytes) return a->tensor.bytes ? 1 : -1;
    return strcmp(a->tensor.name, b->tensor.name);
}

// `covered` is where the tensors before this one end.
static nib_status place_tensor(struct reader *reader, struct placed *placed, uint64_t *covered) {
    nib_tensor *tensor = &placed->tensor;
    int64_t alignment = reader->contents.alignment, size = (int64_t)reader->mapping->size;
    int64_t start = smaller(round_up((int64_t)reader->at, alignment), size);
    uint64_t offset = placed->offset, room = (uint64_t)(size - start);
    reader->name = tensor->name;
    if (offset > room || (uint64_t)tensor->bytes > room - offset)
        return BAD_ENTRY(reader,
                         "takes %" PRId64 " bytes from byte %" PRIu64
                         " of the data, but there are only %" PRIu64 ": " CUT_SHORT,
                         tensor->bytes, offset, room);
    if (offset < *covered || offset % (uint64_t)alignment)
        return BAD_ENTRY(reader, "begins at byte %" PRIu64 " of the data, which is %s", offset,
                         offset < *covered ? "within another tensor" : "not aligned");
    *covered = offset + (uint64_t)tensor->bytes;
    tensor->data = reader->mapping->bytes + start + offset;
    return nib_catalog_tensor(reader->context, reader->checkpoint, tensor);
}

static nib_status read_tensors(struct reader *reader) {
    nib_checkpoint *checkpoint = reader->checkpoint;
    struct list listed = {0};
    for (uint64_t i = 0; i < reader->tensor_count; i++) {
        struct placed placed;
        TRY(read_tensor(reader, &placed));
        NEED(nib_pool_append(&checkpoint->pool, &listed, &placed, sizeof placed));
    }
    if (listed.count) qsort(listed.items, listed.count, sizeof(struct placed), by_offset);
    uint64_t covered = 0;
    for (size_t i = 0; i < listed.count; i++) {
        TRY(place_tensor(reader, (struct placed *)listed.items + i, &covered));
        NEED(APPEND(&checkpoint->pool, &checkpoint->gguf->tensors, const nib_tensor *,
                    nib_checkpoint_tensor(checkpoint, reader->name)));
    }
    return NIB_OK;
}

// ---- Parts -----------------------------------------------------------------------------------

// `stem` is the length of the given part's path without its numbers.
static nib_status open_part(const struct reader *given, int stem, int number, int count,
                            struct reader *part) {
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%.*s" GGUF_PART_NAME, stem, given->mapping->path, number,
                   count);
    *part = *given;
    if (same(path, given->mapping->path)) return NIB_OK;
    *part = (struct reader){given->context, .checkpoint = given->checkpoint};
    nib_status status = nib_add_mapping(part->context, part->checkpoint, path, &part->mapping);
    if (status == NIB_IO_ERROR)
        return FAIL_IN(part->context, given->mapping->path, status, "it needs all %d parts: %s",
                       count, part->context->message);
    TRY(status);
    TRY(read_metadata(part));
    if (integer_of(part, "split.no", -1) == number - 1 &&
        integer_of(part, "split.count", -1) == count)
        return NIB_OK;
    return FAULT(part, NIB_BAD_FILE, "by its metadata, it is not part %d of %d", number, count);
}

static nib_status read_parts(const struct reader *given, int64_t count) {
    nib_checkpoint *checkpoint = given->checkpoint;
    int64_t index = integer_of(given, "split.no", -1);
    if (count > UINT16_MAX || index < 0 || index >= count)
        return FAULT(given, NIB_BAD_FILE, "split.no is %" PRId64 ", but split.count is %" PRId64,
                     index, count);
    char ending[64];
    (void)snprintf(ending, sizeof ending, GGUF_PART_NAME, (int)index + 1, (int)count);
    if (!ends_with(given->mapping->path, ending))
        return FAULT(given, NIB_BAD_FILE,
                     "it is one part of a split model, so its name must end in %s, and the other "
                     "parts must be beside it",
                     ending);

    int stem = (int)(strlen(given->mapping->path) - strlen(ending));
    int64_t stated = integer_of(given, "split.tensors.count", -1);
    for (int number = 1; number <= count; number++) {
        struct reader part;
        TRY(open_part(given, stem, number, (int)count, &part));
        if (number == 1) *checkpoint->gguf = part.contents;
        TRY(read_tensors(&part));
    }
    if (stated < 0 || (uint64_t)stated == checkpoint->tensors.count) return NIB_OK;
    return FAULT(given, NIB_BAD_FILE,
                 "split.tensors.count is %" PRId64 ", but the parts hold %zu tensors: some may be "
                 "another model's",
                 stated, checkpoint->tensors.count);
}

nib_status nib_read_gguf(nib_context *context, nib_checkpoint *checkpoint,
                         const struct mapping *mapping) {
    struct reader reader = {context, checkpoint, .mapping = mapping};
    NEED(checkpoint->gguf = nib_pool_take(&checkpoint->pool, 1, sizeof *checkpoint->gguf));
    TRY(read_metadata(&reader));
    int64_t parts = integer_of(&reader, "split.count", 1);
    if (parts > 1) return read_parts(&reader, parts);
    *checkpoint->gguf = reader.contents;
    return read_tensors(&reader);
}
