#include "container/safetensors.h"

#include "container/foreign.h"
#include "container/json_reader.h"
#include "conventions/dtypes.h"
#include "runtime/json.h"

#include <inttypes.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };

static const struct {
    const char *name;
    int bits;
} DTYPES[] = {
    {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
    {"I8", 8},          {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"I64", 64},    {"U64", 64},
    {"F64", 64},        {"C64", 64},
};

// ---- Reading ---------------------------------------------------------------------------------

struct file {
    nib_checkpoint *checkpoint;
    const char *data;
    int64_t data_bytes;
};

// A tensor whose fields are being read. Those not yet seen are null.
struct entry {
    const struct file *file;
    nib_tensor tensor;
};

#define BAD_TENSOR(reader, tensor, format, ...)                                                    \
    MALFORMED(reader, "tensor " QUOTED " " format, (tensor)->name, __VA_ARGS__)

static nib_status read_dtype(struct json_reader *reader, nib_tensor *tensor) {
    const char *name = NULL;
    TRY(nib_json_string(reader, "dtype", &name));
    for (size_t i = 0; i < sizeof DTYPES / sizeof *DTYPES; i++) {
        if (strcmp(name, DTYPES[i].name) != 0) continue;
        tensor->dtype = DTYPES[i].name;
        tensor->bits = DTYPES[i].bits;
        return NIB_OK;
    }
    return BAD_TENSOR(reader, tensor, "has the unknown dtype " QUOTED, name);
}

static int64_t size_at(const json_object *list, size_t index) {
    return json_object_get_int64(json_object_array_get_idx(list, index));
}

static bool is_size_list(const json_object *list) {
    if (!json_object_is_type(list, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_int)) return false;
        // json-c turns every larger number into INT64_MAX.
        if (size_at(list, i) < 0 || size_at(list, i) == INT64_MAX) return false;
    }
    return true;
}

static const char *field_text(const struct json_reader *reader) {
    return json_object_to_json_string_ext(reader->field, JSON_C_TO_STRING_PLAIN);
}

static nib_status read_shape(struct json_reader *reader, struct entry *entry) {
    nib_tensor *tensor = &entry->tensor;
    TRY(nib_json_field(reader));
    if (!is_size_list(reader->field))
        return BAD_TENSOR(reader, tensor, "has the shape %.80s, which is not a list of sizes",
                          field_text(reader));

    tensor->rank = json_object_array_length(reader->field);
    int64_t *shape = nib_pool_take(&entry->file->checkpoint->pool, tensor->rank, sizeof *shape);
    NEED(shape);
    tensor->shape = shape;
    tensor->elements = 1;
    for (size_t i = 0; i < tensor->rank; i++) {
        shape[i] = size_at(reader->field, i);
        if (__builtin_mul_overflow(tensor->elements, shape[i], &tensor->elements))
            return BAD_TENSOR(reader, tensor, "has the shape %.80s, whose size overflows",
                              field_text(reader));
    }
    return NIB_OK;
}

static nib_status read_offsets(struct json_reader *reader, struct entry *entry) {
    TRY(nib_json_field(reader));
    const json_object *offsets = reader->field;
    if (!is_size_list(offsets) || json_object_array_length(offsets) != 2 ||
        size_at(offsets, 0) > size_at(offsets, 1))
        return BAD_TENSOR(reader, &entry->tensor,
                          "has the data_offsets %.80s, which are not a begin and an end",
                          field_text(reader));

    int64_t begin = size_at(offsets, 0);
    int64_t end = size_at(offsets, 1);
    if (end > entry->file->data_bytes)
        return BAD_TENSOR(reader, &entry->tensor,
                          "ends at byte %" PRId64 " of the data, but there are only %" PRId64
                          ": the file is truncated",
                          end, entry->file->data_bytes);
    entry->tensor.data = entry->file->data + begin;
    entry->tensor.bytes = end - begin;
    return NIB_OK;
}

static nib_status read_tensor_field(struct json_reader *reader, const char *key, void *state) {
    struct entry *entry = state;
    if (strcmp(key, "dtype") == 0) return read_dtype(reader, &entry->tensor);
    if (strcmp(key, "shape") == 0) return read_shape(reader, entry);
    if (strcmp(key, "data_offsets") == 0) return read_offsets(reader, entry);
    return nib_json_field(reader);
}

static nib_status check_tensor(struct json_reader *reader, const nib_tensor *tensor) {
    if (!tensor->dtype) return BAD_TENSOR(reader, tensor, "has no %s", "dtype");
    if (!tensor->shape) return BAD_TENSOR(reader, tensor, "has no %s", "shape");
    if (!tensor->data) return BAD_TENSOR(reader, tensor, "has no %s", "data_offsets");
    int64_t bits = 0;
    if (__builtin_mul_overflow(tensor->elements, tensor->bits, &bits) || bits % 8 != 0 ||
        bits / 8 != tensor->bytes)
        return BAD_TENSOR(reader, tensor,
                          "has %" PRId64 " elements of %s, which do not make its %" PRId64 " bytes",
                          tensor->elements, tensor->dtype, tensor->bytes);
    return NIB_OK;
}

static nib_status check_metadata_member(struct json_reader *reader, const char *key, void *state) {
    (void)state;
    TRY(nib_json_field(reader));
    if (json_object_is_type(reader->field, json_type_string)) return NIB_OK;
    return MALFORMED(reader, "metadata " QUOTED " must be a string, not %.80s", key,
                     field_text(reader));
}

static nib_status check_metadata(struct json_reader *reader, const char *key) {
    if (nib_json_peek(reader) == '{')
        return nib_json_object(reader, key, check_metadata_member, NULL);
    TRY(nib_json_field(reader));
    // Some writers give null when there is none.
    return reader->field ? MALFORMED(reader, QUOTED " must be a JSON object", key) : NIB_OK;
}

static nib_status read_header_member(struct json_reader *reader, const char *key, void *state) {
    if (strcmp(key, "__metadata__") == 0) return check_metadata(reader, key);
    struct entry entry = {.file = state, .tensor = {.name = key, .file = reader->mapping->path}};
    TRY(nib_json_object(reader, key, read_tensor_field, &entry));
    TRY(check_tensor(reader, &entry.tensor));
    return nib_catalog_tensor(reader->context, entry.file->checkpoint, &entry.tensor);
}

static int by_position(const void *left, const void *right) {
    const nib_tensor *a = *(const nib_tensor *const *)left;
    const nib_tensor *b = *(const nib_tensor *const *)right;
    if (a->data != b->data) return (const char *)a->data < (const char *)b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

// The file's tensors, those from `first` on, must cover its data exactly once.
static nib_status check_tiling(nib_context *context, const char *path, const struct file *file,
                               size_t first) {
    nib_sort_catalog(&file->checkpoint->tensors, first, by_position);
    int64_t covered = 0;
    for (size_t i = first; i < file->checkpoint->tensors.count; i++) {
        const nib_tensor *tensor = file->checkpoint->tensors.items[i];
        int64_t begin = (const char *)tensor->data - file->data;
        if (begin != covered)
            return FAIL_IN(context, path, NIB_BAD_FILE,
                           "tensor " QUOTED " begins at byte %" PRId64 " of the data, not %" PRId64
                           ", which leaves %s",
                           tensor->name, begin, covered, begin > covered ? "a hole" : "an overlap");
        covered += tensor->bytes;
    }
    if (covered == file->data_bytes) return NIB_OK;
    return FAIL_IN(context, path, NIB_BAD_FILE, "the last %" PRId64 " bytes belong to no tensor",
                   file->data_bytes - covered);
}

static nib_status read_header_length(nib_context *context, const struct mapping *mapping,
                                     size_t *header_bytes) {
    if (mapping->size <= LENGTH_BYTES)
        return FAIL_IN(context, mapping->path, NIB_BAD_FILE,
                       "%zu bytes are too few for a safetensors file", mapping->size);
    if (mapping->bytes[LENGTH_BYTES] != '{')
        return FAIL_IN(context, mapping->path, NIB_BAD_FILE, "%s",
                       memcmp(mapping->bytes, "version ", LENGTH_BYTES) == 0
                           ? "this is a Git LFS pointer; fetch the file that it stands for"
                           : "not a safetensors file: the header does not begin with '{'");

    uint64_t length = 0;
    for (int i = 0; i < LENGTH_BYTES; i++) length |= (uint64_t)(uint8_t)mapping->bytes[i] << 8 * i;
    if (length > mapping->size - LENGTH_BYTES)
        return FAIL_IN(context, mapping->path, NIB_BAD_FILE,
                       "the header takes %" PRIu64 " bytes, but there are only %zu: the file is "
                       "truncated",
                       length, mapping->size - LENGTH_BYTES);
    *header_bytes = (size_t)length;
    return NIB_OK;
}

nib_status nib_read_safetensors(nib_context *context, nib_checkpoint *checkpoint,
                                const char *path) {
    const struct mapping *mapping = nib_find_mapping(checkpoint, path);
    size_t header_bytes = 0;
    if (!mapping) TRY(nib_add_mapping(context, checkpoint, path, &mapping));
    nib_status status = read_header_length(context, mapping, &header_bytes);
    // A header's length may spell anything, so only a file without a header is looked into.
    if (status != NIB_OK || !header_bytes || mapping->bytes[LENGTH_BYTES] != '{')
        TRY(nib_refuse_foreign_bytes(context, mapping));
    TRY(status);

    size_t first = checkpoint->tensors.count;
    struct file file = {
        .checkpoint = checkpoint,
        .data = mapping->bytes + LENGTH_BYTES + header_bytes,
        .data_bytes = (int64_t)(mapping->size - LENGTH_BYTES - header_bytes),
    };
    TRY(nib_json_document(context, mapping, LENGTH_BYTES, header_bytes, read_header_member, &file));
    return check_tiling(context, path, &file, first);
}

nib_status nib_tensor_matrix(nib_context *context, const nib_tensor *tensor, nib_matrix *matrix) {
    REQUIRE_CONTEXT(context);
    REQUIRE(context, tensor, "tensor is null");
    REQUIRE(context, matrix, "matrix is null");
    int dtype = dtype_named(tensor->dtype);
    if (dtype < 0)
        return FAIL_IN(context, tensor->file, NIB_INVALID_ARGUMENT,
                       "tensor " QUOTED " is %s, not F32, F16 or BF16", tensor->name,
                       tensor->dtype);

    nib_matrix view = {(void *)tensor->data, (nib_dtype)dtype, .rows = 1};
    view.columns = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    for (size_t i = 0; i + 1 < tensor->rank; i++) view.rows *= tensor->shape[i];
    *matrix = view;
    return NIB_OK;
}

// ---- Writing ---------------------------------------------------------------------------------

// Each entry is printed at once, since its tree takes ten times the memory of its text.
static void add_entry(struct pool *pool, struct json header, const nib_tensor *tensor,
                      int64_t offset) {
    struct json entry = {json_object_new_object(), header.failed};
    set_string(entry, "dtype", tensor->dtype);
    struct json shape = set_array(entry, "shape");
    for (size_t axis = 0; axis < tensor->rank; axis++) append_integer(shape, tensor->shape[axis]);
    struct json offsets = set_array(entry, "data_offsets");
    append_integer(offsets, offset);
    append_integer(offsets, offset + tensor->bytes);
    nib_json_add(header, tensor->name,
                 nib_json_verbatim(nib_json_finish(entry, JSON_C_TO_STRING_PLAIN, pool)));
}

nib_status nib_make_safetensors_header(nib_context *context, struct pool *pool,
                                       const nib_tensor *const *tensors, size_t count,
                                       char **header, size_t *bytes) {
    struct json document = {json_object_new_object(), &(bool){false}};
    set_string(set_object(document, "__metadata__"), "format", "pt");
    int64_t offset = 0;
    for (size_t i = 0; i < count; offset += tensors[i++]->bytes)
        add_entry(pool, document, tensors[i], offset);
    const char *text = nib_json_finish(document, JSON_C_TO_STRING_PLAIN, pool);
    NEED(text);

    uint64_t length = (strlen(text) + 7) / 8 * 8; // spaces align the data
    if (length > NIB_MAX_HEADER_BYTES)
        return FAIL_IN(context, tensors[0]->file, NIB_UNSUPPORTED,
                       "%zu tensors are too many for one file: use smaller shards", count);
    *bytes = LENGTH_BYTES + length;
    NEED(*header = nib_pool_print(pool, "%*s%-*s", LENGTH_BYTES, "", (int)length, text));
    memcpy(*header, &length, LENGTH_BYTES);
    return NIB_OK;
}

const char *nib_make_safetensors_index(struct pool *pool, const nib_tensor *const *tensors,
                                       size_t count) {
    struct json document = {json_object_new_object(), &(bool){false}};
    struct json metadata = set_object(document, "metadata");
    struct json files = set_object(document, "weight_map");
    int64_t bytes = 0;
    for (size_t i = 0; i < count; bytes += tensors[i++]->bytes)
        set_string(files, tensors[i]->name, tensors[i]->file);
    set_integer(metadata, "total_size", bytes);
    return nib_json_finish(document, JSON_FOR_PEOPLE, pool);
}
