#include "model/quantizer.h"

#include "model/scales.h"
#include "runtime/options.h"

#include <stdatomic.h>

// Of one expert, which stays resident from its scan until it is quantized.
enum { MOST_KEPT_BYTES = 64 << 20 };

nib_status nib_read_layers_options(nib_context *context, const nib_layers_options *given,
                                   nib_layers_options *options) {
    TRY(read_options(context, given, options, sizeof *options));
    if (options->rounding == NIB_ROUNDING_DEFAULT && !options->usual_rule)
        options->rounding = NIB_ROUNDING_SEARCH;
    return NIB_OK;
}

nib_status nib_try_rounding(nib_context *context, const char *format, nib_rounding rounding) {
    nib_quantized one = {format, .rows = 1, .columns = 1};
    TRY(nib_quantized_allocate(context, &one));
    nib_quantize_options options = {sizeof options, .rounding = rounding};
    nib_status status =
        nib_quantize(context, &(nib_matrix){&(float){1}, NIB_F32, 1, 1, 0}, &one, &options);
    nib_quantized_release(context, &one);
    return status;
}

// ---- Scanning --------------------------------------------------------------------------------

nib_status nib_scan_band(nib_context *context, const struct quantizer *quantizer,
                         const struct selection *piece, largest_bits *largest) {
    nib_matrix stored;
    TRY(nib_stored_floats(context, piece, &stored));
    int64_t runs = stored.stride == stored.columns ? 1 : stored.rows, found = 0;
    for (int64_t run = 0; run < runs; run++)
        found = larger(found, nib_largest_bits(context, matrix_at(&stored, run, 0), stored.dtype,
                                               stored.rows / runs * stored.columns,
                                               quantizer->format.has_global_scale));
    const nib_layer *layer = piece->layer;
    if (found >= INFINITE_BITS) return FAIL_IN(context, layer->name, NIB_BAD_FILE, NOT_FINITE);
    for (int32_t known = *largest; found > known;)
        if (atomic_compare_exchange_weak(largest, &known, (int32_t)found)) break;

    if (layer->bytes / larger(layer->experts, 1) > MOST_KEPT_BYTES)
        nib_release_part(layer, &piece->part);
    return NIB_OK;
}

static nib_status scan_layer(nib_context *context, const struct quantizer *quantizer,
                             const nib_layer *layer, int64_t expert, largest_bits *largest) {
    struct selection all; // in the order in which it is stored
    TRY(nib_select(context, layer, &(nib_part){.experts = {expert, expert + 1}}, NIB_AXES_STANDARD,
                   &all));
    for (nib_range rows = {0}; rows.end < all.part.rows.end;) {
        rows = nib_next_band(&all, rows.end);
        struct selection piece = nib_narrow(&all, expert, rows);
        TRY(nib_scan_band(context, quantizer, &piece, largest));
    }
    return NIB_OK;
}

nib_status nib_scan_expert(nib_context *context, const struct quantizer *quantizer,
                           const struct selection *piece, largest_bits *largest) {
    const nib_layer *own = piece->layer;
    int64_t expert = piece->part.experts.begin;
    *largest = 0;
    if (!is_scaled_whole(&quantizer->format)) return NIB_OK;
    for (size_t i = 0; quantizer->format.has_global_scale && i < own->fused_count; i++) {
        const nib_layer *other = own->fused[i];
        if (other == own || other->fault || layer_of(other)->quantized ||
            other->experts != own->experts)
            continue;
        TRY(scan_layer(context, quantizer, other, expert, largest));
        nib_release_expert(other, expert);
    }
    return scan_layer(context, quantizer, own, expert, largest);
}

// ---- Quantizing ------------------------------------------------------------------------------

// Fills the planes that the band has.
static nib_status fill_band(nib_context *context, const struct quantizer *quantizer,
                            const struct selection *piece, int32_t largest, struct band *band) {
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    nib_quantize_options options = {sizeof options, .rounding = quantizer->rounding};
    if (is_scaled_whole(&quantizer->format)) options.largest = &magnitude;
    nib_matrix importance = {NULL, NIB_F32, 1, piece->columns, 0};
    if (quantizer->importance && quantizer->importance[piece->part.experts.begin]) {
        size_t bytes = (size_t)piece->columns * sizeof(float);
        TRY(nib_grow(context, &band->importance, bytes));
        importance.data = memcpy(band->importance.memory,
                                 quantizer->importance[piece->part.experts.begin], bytes);
        options.importance = &importance;
    }
    TRY(nib_view_floats(context, piece, &band->transposed, &band->floats));
    return nib_blame_on(
        context, piece->layer->name,
        nib_quantize_portably(context, piece->layer, &band->floats, &band->quantized, &options));
}

nib_status nib_place_band(nib_context *context, struct band *band) {
    nib_plane_sizes sizes;
    TRY(nib_quantized_sizes(context, &band->quantized, &sizes));
    TRY(nib_grow(context, &band->planes, sizes.placed_bytes));
    return nib_quantized_place(context, &band->quantized, band->planes.memory, band->planes.bytes);
}

nib_status nib_quantize_band(nib_context *context, const struct quantizer *quantizer,
                             const struct selection *piece, int32_t largest, struct band *band) {
    band->quantized =
        (nib_quantized){quantizer->name, length_of(piece->part.rows),
                        length_of(piece->part.columns), .scale_dtype = float_dtype(piece->layer)};
    TRY(nib_place_band(context, band));
    return fill_band(context, quantizer, piece, largest, band);
}

void nib_drop_band(nib_context *context, struct band *band) {
    nib_drop(context, &band->transposed);
    nib_drop(context, &band->planes);
    nib_drop(context, &band->importance);
}

// ---- Into the caller's planes ----------------------------------------------------------------

static nib_status view_expert(nib_context *context, const nib_quantized *all, int64_t expert,
                              nib_quantized *one) {
    nib_plane_sizes sizes;
    TRY(nib_quantized_sizes(context, all, &sizes));
    *one = *all;
    one->experts = 0;
    FOR_EACH_ROLE (role) {
        nib_plane plane = nib_quantized_plane(all, role);
        if (!sizes.planes[role].entry || !plane.data) continue;
        int64_t row_bytes = sizes.planes[role].row_bytes;
        int64_t bytes = sizes.planes[role].rows * row_bytes;
        REQUIRE(context,
                (!plane.row_bytes || plane.row_bytes == row_bytes) &&
                    (!plane.expert_bytes || plane.expert_bytes == bytes),
                "the planes must be compact");
        nib_quantized_set_plane(one, role,
                                (nib_plane){.data = (char *)plane.data + expert * bytes});
    }
    return NIB_OK;
}

static nib_status fill_experts(nib_context *context, const struct quantizer *quantizer,
                               const struct selection *all, const nib_quantized *quantized,
                               struct band *band) {
    nib_range experts = all->part.experts;
    for (int64_t expert = experts.begin; expert < experts.end; expert++) {
        struct selection piece = nib_narrow(all, expert, all->part.rows);
        largest_bits largest;
        TRY(view_expert(context, quantized, expert - experts.begin, &band->quantized));
        TRY(nib_scan_expert(context, quantizer, &piece, &largest));
        TRY(fill_band(context, quantizer, &piece, largest, band));
        nib_release_expert(all->layer, expert);
    }
    return NIB_OK;
}

nib_status nib_layer_quantize(nib_context *context, const nib_layer *layer, int64_t first_expert,
                              const nib_quantized *quantized, const nib_layers_options *options) {
    REQUIRE_CONTEXT(context);
    nib_layers_options chosen;
    TRY(nib_read_layers_options(context, options, &chosen));
    TRY(nib_quantized_sizes(context, quantized, &(nib_plane_sizes){0}));
    struct quantizer quantizer = {quantized->format, .rounding = chosen.rounding};
    TRY(nib_format_describe(context, quantizer.name, &quantizer.format));
    REQUIRE(context, first_expert >= 0 && first_expert <= INT32_MAX, "first_expert is %" PRId64,
            first_expert);
    nib_part part = {.experts = {first_expert, first_expert + larger(quantized->experts, 1)}};
    struct selection all;
    TRY(nib_select(context, layer, &part, chosen.axes, &all));
    REQUIRE(context, !layer_of(layer)->quantized, "the layer is %s already", layer->format);

    struct band band = {0};
    nib_status status = fill_experts(context, &quantizer, &all, quantized, &band);
    nib_drop_band(context, &band);
    return status;
}
