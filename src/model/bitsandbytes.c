// bitsandbytes flattens a weight, and then cuts it into blocks. So a block may span two rows, and a
// layer's groups are the largest that divide both a block and a row.
#include "model/bitsandbytes.h"

#include "conventions/dtypes.h"
#include "format/elements/table_values.h"

#include <math.h>

enum { MOST_STATE_BYTES = 4096, CODES = 16, NESTED_CODES = 256 };

static const char NF4_STATE[] = ".quant_state.bitsandbytes__nf4";
static const char FP4_STATE[] = ".quant_state.bitsandbytes__fp4";

// ---- Finding the tensors ---------------------------------------------------------------------

// Scales prove a layer only under these settings, where they reveal one that has lost its state.
static const char *proving_ending(const struct settings *settings, const char *name) {
    if (ends_with(name, NF4_STATE)) return NF4_STATE;
    if (ends_with(name, FP4_STATE)) return FP4_STATE;
    bool is_named = same(settings->config->convention, nib_bitsandbytes_traits.name);
    return is_named && ends_with(name, ".absmax") ? ".absmax" : NULL;
}

nib_status nib_start_bitsandbytes(const struct settings *settings, const nib_tensor *tensor) {
    const char *ending = proving_ending(settings, tensor->name);
    if (!ending) return NIB_OK;
    char weight[NAME_ROOM], name[NAME_ROOM + sizeof NF4_STATE];
    (void)snprintf(weight, sizeof weight, "%.*s", (int)(strlen(tensor->name) - strlen(ending)),
                   tensor->name);
    bool is_module = ends_with(weight, ".weight");
    (void)snprintf(name, sizeof name, "%.*s",
                   (int)(strlen(weight) - (is_module ? strlen(".weight") : 0)), weight);
    if (nib_checkpoint_layer(settings->checkpoint, name)) return NIB_OK;
    struct layer *layer = NULL;
    TRY(nib_add_layer(settings->checkpoint, name, &layer));
    nib_layer *public = &layer->public;
    public->convention = nib_bitsandbytes_traits.name;
    layer->quantized = true;
    layer->is_parameter = !is_module;

    const struct {
        const char *ending;
        const nib_tensor **slot;
    } parts[] = {
        {"", &public->tensors[NIB_CODES]},
        {".absmax", &public->tensors[NIB_SCALES]},
        {".nested_absmax", &public->tensors[NIB_GLOBAL_SCALE]},
        {NF4_STATE, &public->tensors[NIB_SHAPE]},
        {FP4_STATE, &public->tensors[NIB_SHAPE]},
        {".quant_map", &public->tables[NIB_CODES]},
        {".nested_quant_map", &public->tables[NIB_SCALES]},
    };
    for (size_t i = 0; i < COUNT(parts); i++) {
        (void)snprintf(name, sizeof name, "%s%s", weight, parts[i].ending);
        nib_tensor *part = (nib_tensor *)nib_checkpoint_tensor(settings->checkpoint, name);
        if (!part || part->layer) continue;
        public->bytes += part->bytes;
        TRY(nib_claim(settings, layer, part, parts[i].slot));
    }
    return NIB_OK;
}

// ---- Checking them ---------------------------------------------------------------------------

static float float_at(const nib_context *context, const nib_tensor *tensor, int64_t index) {
    const char *entry = (const char *)tensor->data + index * tensor->bits / 8;
    float value = 0;
    if (tensor->bits == 32)
        memcpy(&value, entry, sizeof value);
    else
        nib_convert_floats(context, &value, NIB_F32, entry, (nib_dtype)dtype_named(tensor->dtype),
                           1);
    return value;
}

static const float *values_of(const struct flat_blocks *blocks) {
    static const float NF4[CODES] = NF4_VALUES(AS_IS), FP4[CODES] = BNB_FP4_VALUES(AS_IS);
    return blocks->is_nf4 ? NF4 : FP4;
}

// 0 for anything else.
static int64_t positive_integer(json_object *value) {
    return json_object_is_type(value, json_type_int) ? larger(json_object_get_int64(value), 0) : 0;
}

static nib_status read_shape(nib_context *context, json_object *shape, nib_layer *layer) {
    REQUIRE(context, json_object_is_type(shape, json_type_array), "its quant_state has no shape");
    size_t rank = json_object_array_length(shape);
    if (rank != 2 && rank != 3)
        return FAIL(context, NIB_UNSUPPORTED, "it has %zu axes, but a layer has 2 or 3", rank);
    int64_t *lengths[] = {&layer->experts, &layer->rows, &layer->columns};
    for (size_t i = 0; i < rank; i++) {
        int64_t length = positive_integer(json_object_array_get_idx(shape, i));
        REQUIRE(context, length, "the shape in its quant_state is not of positive integers");
        *lengths[3 - rank + i] = length;
    }
    nib_quantized floats = {"f32", layer->rows, layer->columns, .experts = layer->experts};
    return nib_quantized_sizes(context, &floats, &(nib_plane_sizes){0});
}

static nib_status read_nesting(nib_context *context, json_object *state,
                               struct flat_blocks *blocks) {
    json_object *offset = nib_member(state, "nested_offset");
    const char *dtype = json_object_get_string(nib_member(state, "nested_dtype"));
    blocks->nested_size = positive_integer(nib_member(state, "nested_blocksize"));
    blocks->nested_offset = (float)json_object_get_double(offset);
    REQUIRE(context,
            blocks->nested_size && isfinite(blocks->nested_offset) &&
                (json_object_is_type(offset, json_type_double) ||
                 json_object_is_type(offset, json_type_int)),
            "its quant_state lacks a sound nested_blocksize or nested_offset");
    if (dtype && same(dtype, "float32")) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "its nested_dtype is not float32");
}

static nib_status read_members(nib_context *context, json_object *state, struct layer *layer) {
    struct flat_blocks *blocks = &layer->blocks;
    const nib_tensor *const *tensors = layer->public.tensors;
    const char *type = json_object_get_string(nib_member(state, "quant_type"));
    blocks->is_nf4 = ends_with(tensors[NIB_SHAPE]->name, NF4_STATE);
    blocks->size = positive_integer(nib_member(state, "blocksize"));
    REQUIRE(context, type && same(type, blocks->is_nf4 ? "nf4" : "fp4"),
            "the quant_type in its quant_state is not the one in that tensor's name");
    REQUIRE(context, blocks->size, "its quant_state has no positive blocksize");
    TRY(read_shape(context, nib_member(state, "shape"), &layer->public));
    bool is_nested = tensors[NIB_GLOBAL_SCALE] || nib_member(state, "nested_offset");
    return is_nested ? read_nesting(context, state, blocks) : NIB_OK;
}

static nib_status read_state(nib_context *context, struct layer *layer) {
    const nib_tensor *tensor = layer->public.tensors[NIB_SHAPE];
    REQUIRE(context, tensor, "its quant_state tensor is missing");
    REQUIRE(context, tensor->bytes < MOST_STATE_BYTES, "its quant_state is over %d bytes",
            MOST_STATE_BYTES - 1);
    char text[MOST_STATE_BYTES] = {0};
    if (tensor->bytes) memcpy(text, tensor->data, (size_t)tensor->bytes);
    struct parsed parsed;
    TRY(nib_json_parse(text, &parsed));
    nib_status status = json_object_is_type(parsed.value, json_type_object)
                            ? read_members(context, parsed.value, layer)
                            : FAIL(context, NIB_BAD_FILE, "its quant_state is no JSON object");
    json_object_put(parsed.value);
    return status;
}

// `dtypes` are separated as for nib_find_choice.
static nib_status require_tensor(nib_context *context, const nib_tensor *tensor, const char *name,
                                 const char *dtypes, int64_t count) {
    REQUIRE(context, tensor, "its %s tensor is missing", name);
    REQUIRE(context, nib_find_choice(dtypes, tensor->dtype) >= 0 && tensor->elements == count,
            "its %s is %" PRId64 " of %s, but its quant_state needs %" PRId64 " of %s", name,
            tensor->elements, tensor->dtype, count, dtypes);
    return NIB_OK;
}

// It never overflows, as divide_up would for the largest sizes.
static int64_t count_blocks(int64_t count, int64_t size) { return (count - 1) / size + 1; }

static nib_status check_tensors(nib_context *context, const struct layer *layer) {
    static const char FLOATS[] = "F32, F16, BF16";
    const nib_layer *public = &layer->public;
    const nib_tensor *codes = public->tensors[NIB_CODES], *table = public->tables[NIB_CODES];
    int64_t weights = larger(public->experts, 1) * public->rows * public->columns;
    int64_t scales = count_blocks(weights, layer->blocks.size), nested = layer->blocks.nested_size;
    REQUIRE(context, codes, "the tensor that holds its codes is missing");
    REQUIRE(context, codes->bytes == round_up(divide_up(weights, 2), divide_up(codes->bits, 8)),
            "its codes have %" PRId64 " bytes, but its quant_state says %" PRId64 " weights",
            codes->bytes, weights);
    TRY(require_tensor(context, public->tensors[NIB_SCALES], "absmax", nested ? "U8" : FLOATS,
                       scales));
    TRY(require_tensor(context, table, "quant_map", FLOATS, CODES));
    // Its kernels have their own copy of the table, so this one may have been rounded.
    for (int i = 0; i < CODES; i++)
        if (!(fabsf(float_at(context, table, i) - values_of(&layer->blocks)[i]) < 0x1p-8f))
            return FAIL(context, NIB_UNSUPPORTED, "its quant_map is not that of its quant_type");
    if (!nested) return NIB_OK;
    TRY(require_tensor(context, public->tensors[NIB_GLOBAL_SCALE], "nested_absmax", "F32",
                       count_blocks(scales, nested)));
    return require_tensor(context, public->tables[NIB_SCALES], "nested_quant_map", "F32",
                          NESTED_CODES);
}

// Where no format has groups so small, it is 0, and the layer is read as its values.
static int64_t group_of(const struct layer *layer) {
    int64_t group = common_divisor(layer->blocks.size, layer->public.columns);
    return group % UNIT ? 0 : group;
}

nib_status nib_identify_bitsandbytes(nib_context *context, struct layer *layer) {
    enum { USUAL_GROUP = 64 };
    TRY(read_state(context, layer));
    TRY(check_tensors(context, layer));
    int group = (int)group_of(layer);
    const char *name = !group ? "f32" : layer->blocks.is_nf4 ? "nf4" : "bnb-fp4";
    (void)snprintf(layer->format, sizeof layer->format,
                   group && group != USUAL_GROUP ? "%s-g%d" : "%s", name, group);
    return NIB_OK;
}

// ---- Reading them ----------------------------------------------------------------------------

// A nested scale is rounded twice, as bitsandbytes rounds it.
static float scale_at(const nib_context *context, const struct layer *layer, int64_t weight) {
    const nib_tensor *const *tensors = layer->public.tensors;
    int64_t block = weight / layer->blocks.size;
    if (!layer->blocks.nested_size) return float_at(context, tensors[NIB_SCALES], block);
    uint8_t code = ((const uint8_t *)tensors[NIB_SCALES]->data)[block];
    return float_at(context, layer->public.tables[NIB_SCALES], code) *
               float_at(context, tensors[NIB_GLOBAL_SCALE], block / layer->blocks.nested_size) +
           layer->blocks.nested_offset;
}

// A byte has its first code in its high nibble.
static void read_codes(const nib_context *context, const struct layer *layer, nib_range weights,
                       uint8_t *restrict codes, float *scales) {
    const uint8_t *stored = layer->public.tensors[NIB_CODES]->data;
    stored += weights.begin / 2;
    for (int64_t i = 0; i < length_of(weights) / 2; i++)
        codes[i] = (uint8_t)(stored[i] >> 4 | stored[i] << 4);
    for (int64_t at = weights.begin, group = group_of(layer); at < weights.end; at += group)
        *scales++ = scale_at(context, layer, at);
}

static void read_values(const nib_context *context, const struct layer *layer, nib_range weights,
                        float *values) {
    const uint8_t *stored = layer->public.tensors[NIB_CODES]->data;
    const float *table = values_of(&layer->blocks);
    for (int64_t at = weights.begin; at < weights.end;) {
        float scale = scale_at(context, layer, at);
        int64_t left = smaller(layer->blocks.size - at % layer->blocks.size, weights.end - at);
        for (; left > 0; left--, at++)
            *values++ = table[stored[at / 2] >> (at % 2 ? 0 : 4) & 15] * scale;
    }
}

// The whole groups that a selection touches.
static nib_status find_window(nib_context *context, const struct selection *selection,
                              nib_quantized *window, nib_plane_sizes *sizes) {
    const nib_layer *layer = selection->layer;
    const nib_part *part = &selection->part;
    nib_range columns =
        whole_blocks(part->columns, larger(group_of(layer_of(layer)), 1), layer->columns);
    *window = (nib_quantized){.format = layer->format,
                              .experts = length_of(part->experts),
                              .rows = length_of(part->rows),
                              .columns = length_of(columns),
                              .row_origin = part->rows.begin,
                              .column_origin = columns.begin};
    return nib_quantized_sizes(context, window, sizes);
}

nib_status nib_bitsandbytes_read_size(nib_context *context, const struct selection *selection,
                                      size_t *bytes) {
    nib_plane_sizes sizes;
    TRY(find_window(context, selection, &(nib_quantized){0}, &sizes));
    *bytes = sizes.placed_bytes + CACHE_LINE;
    return NIB_OK;
}

nib_status nib_bitsandbytes_read(nib_context *context, const struct selection *selection,
                                 void *memory, nib_quantized *quantized) {
    const nib_layer *layer = selection->layer;
    const nib_part *part = &selection->part;
    nib_quantized window;
    nib_plane_sizes sizes;
    TRY(find_window(context, selection, &window, &sizes));
    TRY(nib_quantized_place(context, &window, (uint8_t *)memory + -(uintptr_t)memory % CACHE_LINE,
                            sizes.placed_bytes));
    for (int64_t i = 0; i < window.experts * window.rows; i++) {
        int64_t expert = part->experts.begin + i / window.rows;
        int64_t row = expert * layer->rows + part->rows.begin + i % window.rows;
        int64_t first = row * layer->columns + window.column_origin;
        nib_range weights = {first, first + window.columns};
        void *codes = (uint8_t *)window.codes.data + i * sizes.code_row_bytes;
        if (window.scales.data)
            read_codes(context, layer_of(layer), weights, codes,
                       (float *)window.scales.data + i * sizes.scale_columns);
        else
            read_values(context, layer_of(layer), weights, codes);
    }
    nib_range columns = {window.column_origin, window.column_origin + window.columns};
    return nib_shard(context, &window, (nib_range){0, window.rows}, within(part->columns, columns),
                     quantized);
}
