#include "model/gguf.h"

#include "container/gguf.h"
#include "conventions/dtypes.h"
#include "runtime/numbers.h"

#include <nibblas/ggml.h>

// ---- Finding them ----------------------------------------------------------------------------

static nib_tensor *claim_sibling(const nib_checkpoint *checkpoint, struct layer *layer,
                                 const char *ending) {
    char name[NAME_ROOM];
    (void)snprintf(name, sizeof name, "%s%s", layer->public.name, ending);
    nib_tensor *tensor = (nib_tensor *)nib_checkpoint_tensor(checkpoint, name);
    if (!tensor || tensor->layer) return NULL;
    tensor->layer = &layer->public;
    return tensor;
}

// llama.cpp multiplies any product by its ".scale". Only NVFP4's weights are meaningless without.
static nib_status place_scale(const struct settings *settings, struct layer *layer,
                              const nib_tensor *scale) {
    nib_layer *public = &layer->public;
    if (!scale || !same(layer->format, "nvfp4")) {
        public->extras[NIB_OUTPUT_SCALE] = scale;
        return NIB_OK;
    }
    public->tensors[NIB_GLOBAL_SCALE] = scale;
    public->bytes += scale->bytes;
    if (same(scale->dtype, "F32") &&
        (scale->elements == 1 || scale->elements == larger(public->experts, 1)))
        return NIB_OK;
    return nib_fault(settings, layer, NIB_BAD_FILE,
                     "its \".scale\" is not one F32, or one for each expert");
}

// The file is sound, and its other layers can be read.
static nib_status refuse_type(const struct settings *settings, struct layer *layer) {
    layer->may_be_faulty = true;
    return nib_fault(settings, layer, NIB_UNSUPPORTED,
                     "nibblas has no format for %s, and leaves it to llama.cpp",
                     layer->public.tensors[NIB_CODES]->dtype);
}

static nib_status add_layer(const struct settings *settings, nib_tensor *tensor,
                            const char *ending) {
    nib_checkpoint *checkpoint = settings->checkpoint;
    bool is_float = dtype_named(tensor->dtype) >= 0;
    size_t length = strlen(tensor->name);
    if (tensor->layer || (!is_float && tensor->bits && !same(tensor->dtype, "F8_E4M3")) ||
        tensor->rank < 2 || tensor->rank > 3 || !tensor->elements || length > MOST_NAME_BYTES ||
        !ends_with(tensor->name, ending))
        return NIB_OK;
    char name[NAME_ROOM];
    (void)snprintf(name, sizeof name, "%.*s", (int)(length - strlen(ending)), tensor->name);
    if (nib_checkpoint_layer(checkpoint, name)) return NIB_OK;

    struct layer *layer = NULL;
    TRY(nib_add_layer(checkpoint, name, &layer));
    nib_layer *public = &layer->public;
    tensor->layer = public;
    public->tensors[NIB_CODES] = tensor;
    public->bytes = tensor->bytes;
    public->axes = NIB_AXES_STANDARD;
    nib_identify_by_tensor(layer);
    public->extras[NIB_BIAS] = claim_sibling(checkpoint, layer, ".bias");
    public->extras[NIB_INPUT_SCALE] = claim_sibling(checkpoint, layer, ".input_scale");
    TRY(place_scale(settings, layer, claim_sibling(checkpoint, layer, ".scale")));
    if (is_float) return NIB_OK;

    layer->quantized = true;
    public->convention = settings->config->convention = "gguf";
    if (nib_ggml_type_of(layer->format) < 0) return refuse_type(settings, layer);
    nib_format format;
    TRY(nib_format_describe(settings->context, layer->format, &format));
    if (format.scale == NIB_SCALE_F16) public->scale_dtype = NIB_F16;
    return NIB_OK;
}

static nib_status read_architecture(const struct settings *settings) {
    const nib_metadata *entry =
        nib_find_metadata(&settings->checkpoint->gguf->metadata, "general.architecture");
    if (!entry || entry->is_array || !same(entry->dtype, "STRING")) return NIB_OK;
    const int length_bytes = sizeof(uint64_t);
    NEED(settings->config->model_type =
             nib_pool_print(settings->pool, "%.*s", (int)entry->bytes - length_bytes,
                            (const char *)entry->data + length_bytes));
    return NIB_OK;
}

nib_status nib_find_gguf_layers(const struct settings *settings) {
    const struct catalog *tensors = &settings->checkpoint->tensors;
    settings->config->convention = "float";
    settings->config->is_gguf = true;
    TRY(read_architecture(settings));
    for (size_t i = 0; i < tensors->count; i++)
        TRY(add_layer(settings, tensors->items[i], ".weight"));
    for (size_t i = 0; i < tensors->count; i++) TRY(add_layer(settings, tensors->items[i], ""));
    return NIB_OK;
}

// ---- Reading them ----------------------------------------------------------------------------

// The whole blocks that a selection touches.
struct window {
    nib_ggml_tensor tensor;
    nib_range columns;
    nib_quantized arrays;
    nib_plane_sizes sizes;
};

static nib_status find_window(nib_context *context, const struct selection *selection,
                              struct window *window) {
    const nib_layer *layer = selection->layer;
    const nib_part *part = &selection->part;
    int number = nib_ggml_type_of(layer->format);
    nib_ggml_type type = nib_ggml_describe(number);
    int64_t row_bytes = layer->columns / type.block_columns * type.block_bytes;
    nib_plane blocks = {(void *)layer->tensors[NIB_CODES]->data, row_bytes,
                        layer->rows * row_bytes};
    window->columns = whole_blocks(part->columns, type.block_columns, layer->columns);
    blocks.data = plane_row(&blocks, part->experts.begin, part->rows.begin) +
                  window->columns.begin / type.block_columns * type.block_bytes;
    window->tensor = (nib_ggml_tensor){number, length_of(part->rows), length_of(window->columns),
                                       length_of(part->experts), .blocks = blocks};
    TRY(nib_blame_on(context, layer->name,
                     nib_ggml_shape(context, &window->tensor, &window->arrays)));
    window->arrays.row_origin = part->rows.begin;
    window->arrays.column_origin = window->columns.begin;
    return nib_quantized_sizes(context, &window->arrays, &window->sizes);
}

nib_status nib_gguf_read_size(nib_context *context, const struct selection *selection,
                              size_t *bytes) {
    struct window window;
    TRY(find_window(context, selection, &window));
    *bytes = window.sizes.placed_bytes + CACHE_LINE;
    return NIB_OK;
}

nib_status nib_gguf_read(nib_context *context, const struct selection *selection, void *memory,
                         nib_quantized *quantized) {
    const nib_part *part = &selection->part;
    struct window window;
    nib_quantized *arrays = &window.arrays;
    TRY(find_window(context, selection, &window));
    TRY(nib_quantized_place(context, arrays, (uint8_t *)memory + -(uintptr_t)memory % CACHE_LINE,
                            window.sizes.placed_bytes));
    TRY(nib_from_ggml(context, &window.tensor, arrays));
    const nib_tensor *scale = selection->layer->tensors[NIB_GLOBAL_SCALE];
    for (int64_t i = 0; scale && i < arrays->experts; i++)
        memcpy(&arrays->global_scale[i],
               (const char *)scale->data + (part->experts.begin + i) % scale->elements * 4,
               sizeof(float));
    return nib_shard(context, arrays, (nib_range){0, arrays->rows},
                     within(part->columns, window.columns), quantized);
}
