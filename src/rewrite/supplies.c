#include "rewrite/supplies.h"

#include "format/format.h"
#include "model/layer.h"
#include "rewrite/imatrix.h"
#include "runtime/numbers.h"

#include <float.h>
#include <inttypes.h>

enum kind { IMPORTANCE, GIVEN };

// The job's are sorted.
struct supply {
    const nib_layer *layer;
    enum kind kind;
    const void **importance; // for each expert
    nib_quantized given;     // as a shard, which has all its strides
};

static int by_layer(const void *left, const void *right) {
    const struct supply *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind
                              : strcmp(a->layer->name, b->layer->name);
}

static const struct supply *own_supply(const struct job *job, const nib_layer *layer,
                                       enum kind kind) {
    if (!layer || !job->supplies.count) return NULL;
    return bsearch(&(struct supply){layer, .kind = kind}, job->supplies.items, job->supplies.count,
                   sizeof(struct supply), by_layer);
}

// `*first_expert` is where the layer begins in it.
static const struct supply *supply_for(const struct job *job, const nib_layer *layer,
                                       enum kind kind, int64_t *first_expert) {
    const struct supply *own = own_supply(job, layer, kind);
    *first_expert = own || !layer->stack ? 0 : layer_of(layer)->index;
    return own ? own : own_supply(job, layer->stack, kind);
}

// ---- Reading ---------------------------------------------------------------------------------

static nib_status find_layer(const struct job *job, const char *name, const nib_layer **layer) {
    REQUIRE(job->context, name, "a layer's name is null");
    *layer = stored_layer(job->checkpoint, name);
    if (!*layer)
        return FAIL_IN(job->context, name, NIB_INVALID_ARGUMENT, "the input has no such layer");
    return (*layer)->fault ? REFUSE(job, name, "%s", (*layer)->fault) : NIB_OK;
}

static nib_status read_importance(struct job *job, const nib_matrix *matrix,
                                  struct supply *supply) {
    int64_t experts = larger(supply->layer->experts, 1), columns = supply->layer->columns;
    REQUIRE(job->context,
            matrix->data && matrix->dtype == NIB_F32 && matrix->columns == columns &&
                (matrix->rows == 1 || matrix->rows == experts) &&
                (!matrix->stride || matrix->stride >= columns),
            "its importance is [%" PRId64 ", %" PRId64 "], but must be f32 with %" PRId64
            " values, once or for each expert",
            matrix->rows, matrix->columns, columns);
    NEED(supply->importance =
             (const void **)nib_pool_take(&job->pool, (size_t)experts, sizeof(void *)));
    for (int64_t expert = 0; expert < experts; expert++) {
        const char *row = supply->importance[expert] =
            (const char *)matrix->data +
            expert % matrix->rows * larger(matrix->stride, columns) * 4;
        for (int64_t k = 0; k < columns && expert < matrix->rows; k++) {
            float value = float_in(row, k);
            REQUIRE(job->context, value >= 0 && value <= FLT_MAX,
                    "its importance holds %g, but must be finite and not negative", (double)value);
        }
    }
    return NIB_OK;
}

static nib_status read_given(struct job *job, const nib_quantized *given, struct supply *supply) {
    const nib_layer *layer = supply->layer;
    TRY(nib_quantized_check(job->context, given));
    int64_t experts = larger(given->experts, 1), wanted = larger(layer->experts, 1);
    REQUIRE(job->context,
            experts == wanted && given->rows == layer->rows && given->columns == layer->columns,
            "it is given as [%" PRId64 ", %" PRId64 ", %" PRId64 "], but is [%" PRId64 ", %" PRId64
            ", %" PRId64 "] in the input",
            experts, given->rows, given->columns, wanted, layer->rows, layer->columns);
    return nib_shard(job->context, given, (nib_range){0, layer->rows},
                     (nib_range){0, layer->columns}, &supply->given);
}

static nib_status add_supply(struct job *job, const char *name, const nib_matrix *importance,
                             const nib_quantized *given) {
    struct supply supply = {.kind = given ? GIVEN : IMPORTANCE};
    TRY(find_layer(job, name, &supply.layer));
    TRY(nib_blame_on(job->context, name,
                     given ? read_given(job, given, &supply)
                           : read_importance(job, importance, &supply)));
    NEED(nib_pool_append(&job->pool, &job->supplies, &supply, sizeof supply));
    return NIB_OK;
}

nib_status nib_read_supplies(struct job *job) {
    const nib_rewrite_options *options = &job->options;
    REQUIRE_ITEMS(job, importance, importance_count);
    REQUIRE_ITEMS(job, layers, layer_count);
    REQUIRE(job->context, !options->imatrix || !options->importance_count,
            "give an imatrix or importances, not both");
    REQUIRE(job->context,
            (!options->imatrix && !options->importance_count) || !options->rounding ||
                same(options->rounding, "search"),
            "%s guides a search for scales, so rounding must be \"search\"",
            options->imatrix ? "an imatrix" : "an importance");
    if (options->imatrix) TRY(nib_open_imatrix(job));
    for (size_t i = 0; i < options->importance_count; i++)
        TRY(add_supply(job, options->importance[i].name, &options->importance[i].importance, NULL));
    for (size_t i = 0; i < options->layer_count; i++)
        TRY(add_supply(job, options->layers[i].name, NULL, &options->layers[i].quantized));

    const struct supply *all = job->supplies.items;
    if (all) qsort(job->supplies.items, job->supplies.count, sizeof *all, by_layer);
    for (size_t i = 0; all && i < job->supplies.count; i++)
        if ((i && by_layer(&all[i - 1], &all[i]) == 0) ||
            own_supply(job, all[i].layer->stack, all[i].kind))
            return FAIL_IN(job->context, all[i].layer->name, NIB_INVALID_ARGUMENT,
                           "it is named twice, or both alone and with its stack");
    return NIB_OK;
}

// ---- Looking up ------------------------------------------------------------------------------

nib_status nib_importance_for(struct job *job, const nib_layer *layer,
                              const void *const **importance) {
    if (job->imatrix) return nib_find_importance(job, layer, importance);
    int64_t first = 0;
    const struct supply *supply = supply_for(job, layer, IMPORTANCE, &first);
    *importance = supply ? supply->importance + first : NULL;
    return NIB_OK;
}

const nib_quantized *nib_given_for(const struct job *job, const nib_layer *layer) {
    const struct supply *supply = supply_for(job, layer, GIVEN, &(int64_t){0});
    return supply ? &supply->given : NULL;
}

nib_status nib_view_given(nib_context *context, const struct job *job, const nib_layer *layer,
                          const nib_part *part, nib_quantized *rows) {
    int64_t expert = 0;
    nib_quantized one = supply_for(job, layer, GIVEN, &expert)->given;
    expert += part->experts.begin;
    one.experts = 0;
    if (one.g_idx) one.g_idx += expert * one.g_idx_stride;
    FOR_EACH_ROLE (role) {
        nib_plane plane = nib_quantized_plane(&one, role);
        if (plane.data) plane.data = plane_row(&plane, expert, 0);
        nib_quantized_set_plane(&one, role, plane);
    }
    return nib_shard(context, &one, part->rows, (nib_range){0, one.columns}, rows);
}
