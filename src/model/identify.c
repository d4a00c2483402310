// Works out a layer's format and shape, from its tensors and the schemes of the configuration.
#include "conventions/dtypes.h"
#include "model/bitsandbytes.h"
#include "runtime/numbers.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const struct traits *traits_of(const nib_layer *layer) {
    return nib_traits_of(layer->convention);
}

static bool has_blocks_axis(const nib_layer *layer) {
    return traits_of(layer)->code_axes == OUTPUTS_BY_BLOCKS;
}

static nib_array array_of(const struct layer *whole, nib_role role) {
    const nib_layer *layer = &whole->public;
    const nib_tensor *tensor = layer->tensors[role];
    // A stack may record one shape for all its experts.
    if (!tensor || (role == NIB_SHAPE && layer->experts && tensor->rank == 1))
        return (nib_array){0};
    nib_array array = {.suffix = tensor->name + strlen(layer->name),
                       .dtype = tensor->dtype,
                       .rank = tensor->rank,
                       .bytes = tensor->bytes,
                       .data = (void *)tensor->data};
    for (size_t i = 0; i < tensor->rank && i < NIB_MAX_RANK; i++) array.shape[i] = tensor->shape[i];
    if (strcmp(tensor->dtype, "F4") == 0 && array.rank && array.rank <= NIB_MAX_RANK) {
        array.dtype = "U8";
        array.shape[array.rank - 1] /= 2;
    }
    // Signed nibbles may come as bytes, where compressed-tensors has words.
    if (role == NIB_CODES && whole->dialect.other_sign && !whole->unpacked &&
        same(tensor->dtype, "I8") && array.rank == 2 && array.shape[1] % 4 == 0) {
        array.dtype = "I32";
        array.shape[1] /= 4;
    }
    if (role == NIB_SCALES && same(tensor->dtype, "U8") && traits_of(layer)->has_e8m0_bytes)
        array.dtype = "F8_E8M0";
    return array;
}

nib_stored nib_stored_of(const struct layer *layer) {
    const nib_layer *public = &layer->public;
    nib_stored stored = {.convention = public->convention,
                         .experts = public->experts,
                         .rows = public->rows,
                         .columns = public->columns,
                         .unpacked = layer->unpacked,
                         .zeros_borrow = layer->zeros_borrow,
                         .dialect = layer->dialect};
    if (layer->scale_per_half) stored.dialect.block_rows = public->rows / 2;
    memcpy(stored.format, layer->format, sizeof stored.format);
    for (int role = 0; role < NIB_ROLES; role++)
        stored.tensors[role] = array_of(layer, (nib_role)role);
    return stored;
}

void nib_identify_by_tensor(struct layer *layer) {
    const nib_tensor *tensor = layer->public.tensors[NIB_CODES];
    for (size_t i = 0; tensor->dtype[i]; i++) layer->format[i] = (char)tolower(tensor->dtype[i]);
    layer->public.experts = tensor->rank == 3 ? tensor->shape[0] : 0;
    layer->public.rows = tensor->shape[tensor->rank - 2];
    layer->public.columns = tensor->shape[tensor->rank - 1];
}

// The value of an I32 or I64 tensor's entry.
static int64_t integer_at(const nib_tensor *tensor, int64_t index) {
    int32_t narrow = 0;
    int64_t wide = 0;
    int64_t bytes = tensor->bits / 8;
    memcpy(bytes == 8 ? (void *)&wide : &narrow, (const char *)tensor->data + index * bytes,
           (size_t)bytes);
    return wide + narrow;
}

// The codes fill their last word with padding, so other tensors give K where there are any.
static nib_status read_stated_shape(nib_context *context, nib_layer *layer) {
    const nib_tensor *shape = layer->tensors[NIB_SHAPE], *g_idx = layer->tensors[NIB_G_IDX];
    if (g_idx && g_idx->rank) layer->columns = g_idx->shape[g_idx->rank - 1];
    if (!shape || shape->elements < 2 || nib_find_choice("I32, I64", shape->dtype) < 0)
        return NIB_OK;
    int64_t first = layer->experts && shape->rank == 1 && shape->elements == 3;
    layer->columns = integer_at(shape, first + 1);
    REQUIRE(context, integer_at(shape, first) == layer->rows,
            "\".weight_shape\" says %" PRId64 " outputs, but the codes have %" PRId64,
            integer_at(shape, first), layer->rows);
    return NIB_OK;
}

// The shape that the codes have, if they hold elements of this many bits.
static nib_status read_shape(nib_context *context, nib_layer *layer, int bits, bool transposed) {
    const nib_tensor *codes = layer->tensors[NIB_CODES];
    size_t axes = has_blocks_axis(layer) ? 3 : 2;
    REQUIRE(context, codes->elements && (codes->rank == axes || codes->rank == axes + 1),
            "\"%s\" has %zu axes and %" PRId64 " elements", codes->name + strlen(layer->name),
            codes->rank, codes->elements);
    const int64_t *shape = codes->shape + (codes->rank - axes);
    layer->experts = codes->rank > axes ? codes->shape[0] : 0;
    int64_t along_last = codes->bytes / larger(layer->experts, 1) / shape[0] * 8 / bits;
    if (traits_of(layer)->code_axes == INPUTS_BY_PACKED_OUTPUTS) {
        layer->rows = along_last, layer->columns = shape[0];
    } else if (transposed || has_outputs_last(layer->convention)) {
        layer->rows = shape[1], layer->columns = shape[0] * codes->bits / bits;
    } else {
        layer->rows = shape[0], layer->columns = along_last;
    }
    return read_stated_shape(context, layer);
}

// Importing lets one scale or zero point serve a whole layer, but only some schemes mean that.
static nib_status check_block_counts(nib_context *context, const nib_layer *layer,
                                     const nib_dialect *dialect, const struct scheme *scheme) {
    nib_quantized shape = {.format = layer->format,
                           .experts = layer->experts,
                           .rows = layer->rows,
                           .columns = layer->columns};
    nib_plane_sizes sizes;
    TRY(nib_quantized_sizes(context, &shape, &sizes));
    if (dialect->block_rows) sizes.scale_rows = divide_up(layer->rows, dialect->block_rows);
    if (dialect->block_columns)
        sizes.scale_columns = divide_up(layer->columns, dialect->block_columns);
    int64_t blocks = larger(layer->experts, 1) *
                     (scheme->one_scale ? 1 : sizes.scale_rows * sizes.scale_columns);
    for (int role = NIB_SCALES; role <= NIB_ZEROS; role++) {
        const nib_tensor *tensor = layer->tensors[role];
        REQUIRE(context,
                !tensor || tensor->elements == blocks || (role == NIB_ZEROS && tensor->bits == 32),
                "\"%s\" has %" PRId64 " entries, but the configuration's %s needs %" PRId64,
                tensor->name + strlen(layer->name), tensor->elements, layer->format, blocks);
    }
    return NIB_OK;
}

static nib_status check_tensors(nib_context *context, struct layer *layer,
                                const struct scheme *scheme, bool transposed) {
    nib_format format;
    layer->dialect.transposed = transposed;
    TRY(nib_format_describe(context, layer->format, &format));
    TRY(read_shape(context, &layer->public, format.bits, transposed));
    nib_stored stored = nib_stored_of(layer);
    TRY(nib_stored_check(context, &stored));
    return check_block_counts(context, &layer->public, &stored.dialect, scheme);
}

// A stack's codes may fit with their axes either way round, or both ways, which leaves `axes`
// unknown. Until nib_find_axes settles them, its rows and columns follow its tensor's axes.
static nib_status check_either_way(nib_context *context, struct layer *layer,
                                   const struct scheme *scheme) {
    nib_layer *public = &layer->public;
    const nib_tensor *codes = public->tensors[NIB_CODES];
    struct layer turned = *layer;
    turned.public.format = turned.format;
    bool fits_turned = codes->rank == 3 && codes->bits == 8 && !scheme->dialect.transposed &&
                       !has_blocks_axis(public) &&
                       check_tensors(context, &turned, scheme, true) == NIB_OK;
    nib_status status = check_tensors(context, layer, scheme, scheme->dialect.transposed);
    public->axes = !fits_turned       ? NIB_AXES_STANDARD
                   : status == NIB_OK ? NIB_AXES_UNKNOWN
                                      : NIB_AXES_TRANSPOSED;
    if (!fits_turned) return status;
    public->experts = turned.public.experts;
    public->rows = turned.public.columns;
    public->columns = turned.public.rows;
    return NIB_OK;
}

// Gives the layer the scheme's format, and checks its tensors against that.
static nib_status apply(nib_context *context, struct layer *layer, const struct scheme *scheme) {
    if (scheme->refusal) return FAIL(context, NIB_UNSUPPORTED, "%s", scheme->refusal);
    nib_layer *public = &layer->public;
    const nib_tensor *codes = public->tensors[NIB_CODES], *scales = public->tensors[NIB_SCALES];
    memcpy(layer->format, scheme->format, sizeof layer->format);
    if (scheme->convention) public->convention = scheme->convention;
    layer->unpacked = scheme->unpacked;
    layer->scale_per_half = scheme->scale_per_half;
    layer->dialect = scheme->dialect;
    REQUIRE(context, ends_with(codes->name, "blocks") == has_blocks_axis(public),
            "%s has no codes named " QUOTED, public->convention, last_part(codes->name, '.'));
    REQUIRE(context, !scheme->scale_per_half || codes->rank == 3, "it is no stack");
    if (same(layer->format, "mxfp8") && scales && dtype_named(scales->dtype) >= 0)
        return FAIL(context, NIB_UNSUPPORTED,
                    "its FP8 blocks of %" PRId64 " x %" PRId64
                    " have %s scales, but nibblas reads such blocks only with E8M0 ones",
                    larger(layer->dialect.block_rows, 1), larger(layer->dialect.block_columns, 32),
                    scales->dtype);
    TRY(check_either_way(context, layer, scheme));
    REQUIRE(context, !scheme->dialect.needs_order || public->tensors[NIB_G_IDX],
            "the configuration says act-order, but there is no g_idx");
    return NIB_OK;
}

// A scheme fits even if the layer lacks its zero points or g_idx. Otherwise a layer that has lost
// them would pass for another scheme's.
static bool fits(nib_context *context, const struct layer *layer, const struct scheme *scheme) {
    struct layer trial = *layer;
    struct scheme lenient = *scheme;
    lenient.dialect.needs_order = false;
    if (!layer->public.tensors[NIB_ZEROS] && scheme->format[0] == 'u' &&
        traits_of(&layer->public)->omits_zeros)
        memcpy(lenient.format, scheme->format + 1, sizeof lenient.format - 1);
    trial.public.format = trial.format;
    return apply(context, &trial, &lenient) == NIB_OK;
}

static nib_status choose(struct settings *settings, const struct layer *layer,
                         const struct scheme **scheme) {
    *scheme = &settings->schemes[0];
    if (settings->scheme_count == 1) return NIB_OK;
    bool fitting[MOST_SCHEMES], any = false;
    for (size_t i = 0; i < settings->scheme_count; i++)
        any |= fitting[i] = fits(settings->context, layer, &settings->schemes[i]);
    // When none fits, the one that the rules name explains best what is wrong.
    if (!any) memset(fitting, true, sizeof fitting);
    TRY(nib_choose_scheme(settings, layer->public.name, fitting, scheme));
    REQUIRE(settings->context, *scheme,
            "no target in the configuration names it, and its tensors fit %s of the formats there",
            any ? "several" : "none");
    return NIB_OK;
}

// Older compressed-tensors files keep zero points of 0 beside symmetric weights.
static nib_status drop_idle_zeros(nib_context *context, struct layer *layer) {
    const nib_tensor *zeros = layer->public.tensors[NIB_ZEROS];
    if (!zeros || strncmp(zeros->dtype, "F8", 2) != 0) return NIB_OK;
    for (int64_t i = 0; i < zeros->bytes; i++)
        REQUIRE(context, !((const uint8_t *)zeros->data)[i],
                "\".weight_zero_point\" is not zero, though the codes are floats");
    layer->public.tensors[NIB_ZEROS] = NULL;
    layer->public.bytes -= zeros->bytes;
    return NIB_OK;
}

nib_status nib_check_bias(const struct settings *settings, struct layer *layer) {
    const nib_tensor *bias = layer->public.extras[NIB_BIAS];
    int64_t outputs = larger(layer->public.experts, 1) * layer->public.rows;
    if (!layer->quantized || !bias || bias->elements == outputs) return NIB_OK;
    return nib_fault(settings, layer, NIB_BAD_FILE,
                     "its bias has %" PRId64 " entries for %" PRId64 " outputs", bias->elements,
                     outputs);
}

// Leaves the reason, without the layer's name, in the context.
static nib_status identify_quantized(struct settings *settings, struct layer *layer) {
    nib_context *context = settings->context;
    nib_layer *public = &layer->public;
    const nib_config *config = settings->config;
    const nib_tensor *codes = public->tensors[NIB_CODES], *scales = public->tensors[NIB_SCALES];
    const struct scheme *scheme = NULL;
    struct scheme implied = {0};
    if (same(public->convention, "float")) public->convention = config->convention;
    public->axes = NIB_AXES_STANDARD;
    layer->zeros_borrow = settings->zeros_borrow;
    if (config->fault)
        return FAIL(context, NIB_UNSUPPORTED, "the configuration cannot be followed");
    if (traits_of(public) == &nib_bitsandbytes_traits)
        return nib_identify_bitsandbytes(context, layer);
    REQUIRE(context, codes, "the tensor that holds its codes is missing");
    const struct traits *owner = &nib_float_traits;
    if (same(config->convention, "float")) nib_find_suffix(codes->name, &owner);
    if (owner->implied_format) {
        implied.convention = owner->name;
        name_format(&implied, owner->implied_format);
        scheme = &implied;
    }
    REQUIRE(context, scheme || settings->scheme_count,
            "it is quantized, but no configuration beside it says how");

    TRY(drop_idle_zeros(context, layer));
    if (!scheme) TRY(choose(settings, layer, &scheme));
    TRY(apply(context, layer, scheme));
    if (scales) public->scale_dtype = (nib_dtype)larger(dtype_named(scales->dtype), NIB_F32);
    return NIB_OK;
}

nib_status nib_identify_layer(struct settings *settings, struct layer *layer) {
    if (!layer->quantized) {
        nib_identify_by_tensor(layer);
        return NIB_OK;
    }
    nib_status status = identify_quantized(settings, layer);
    if (status == NIB_OK || status == NIB_OUT_OF_MEMORY) return status;
    layer->format[0] = '\0';
    layer->public.experts = layer->public.rows = layer->public.columns = 0;
    layer->public.axes = NIB_AXES_STANDARD;
    if (status == NIB_UNSUPPORTED && !settings->config->fault)
        return nib_refuse_layer(settings, layer);
    return nib_fault(settings, layer, status == NIB_INVALID_ARGUMENT ? NIB_BAD_FILE : status, "%s",
                     settings->context->message);
}
