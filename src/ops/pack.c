// Packing plain arrays into a weight, at once or a piece at a time, and reading them back.
#include "ops/view.h"

#include <string.h>

// A part or piece must cut its inputs into the same groups as the weight.
static nib_status check_alike(nib_context *context, const nib_weight *weight,
                              const struct view *part) {
    const nib_quantized *arrays = &part->arrays;
    REQUIRE(context, strcmp(arrays->format, weight->format_name) == 0,
            "a part's format is %s, but the weight's is %s", arrays->format, weight->format_name);
    REQUIRE(context, part->scale_type == weight->scale_type,
            "a part's scale_dtype is %d, but the weight's is %d", (int)part->scale_type,
            (int)weight->scale_type);
    REQUIRE(context, arrays->columns == weight->columns,
            "a part has %" PRId64 " columns, but the weight has %" PRId64, arrays->columns,
            weight->columns);
    REQUIRE(context, (arrays->g_idx != NULL) == weight->has_g_idx,
            "a part has %s g_idx, unlike the weight", arrays->g_idx ? "a" : "no");
    REQUIRE(context, part->column_phase == weight->column_phase,
            "a part's column_origin is %" PRId64 ", but the weight begins %" PRId64
            " columns into a block",
            arrays->column_origin, weight->column_phase);
    return NIB_OK;
}

// The first expert whose inputs the two parts group differently, or -1. Their shapes agree.
static int64_t other_order(const struct view *first, const struct view *part) {
    if (!first->arrays.g_idx != !part->arrays.g_idx) return 0;
    size_t bytes = (size_t)first->arrays.columns * sizeof(int32_t);
    for (int64_t expert = 0; first->arrays.g_idx && expert < first->arrays.experts; expert++)
        if (memcmp(expert_g_idx(first, expert), expert_g_idx(part, expert), bytes) != 0)
            return expert;
    return -1;
}

// Checks the parts, and plans their concatenation. The plan's bytes allow for any alignment.
static nib_status plan_parts(nib_context *context, const nib_quantized *parts, size_t count,
                             enum view_depth depth, struct view *first, nib_weight *plan) {
    REQUIRE_POINTER(context, parts);
    REQUIRE(context, count > 0, "count is 0; a weight needs at least one part");
    int64_t rows = 0;
    for (size_t i = count; i-- > 0;) { // backwards, which leaves the first part in `first`
        TRY(nib_check_view(context, &parts[i], depth, first));
        rows += parts[i].rows;
        TRY(nib_check_count(context, "the sum of the parts' rows", rows, 1, MOST_ROWS));
    }
    *plan = (nib_weight){
        .backend = context->backend,
        .isa = nib_isa(context),
        .device = context->device,
        .format = first->format,
        .scale_type = first->scale_type,
        .rows = rows,
        .columns = first->arrays.columns,
        .experts = first->arrays.experts,
        .column_phase = first->column_phase,
        .has_g_idx = first->arrays.g_idx != NULL,
    };
    (void)snprintf(plan->format_name, sizeof plan->format_name, "%s", first->arrays.format);
    TRY(context->backend->plan_weight(context, first, plan));
    plan->bytes += CACHE_LINE;
    for (size_t i = 1; i < count; i++) {
        struct view part;
        TRY(nib_check_view(context, &parts[i], VIEW_SHAPE, &part));
        TRY(check_alike(context, plan, &part));
        REQUIRE(context, part.arrays.experts == plan->experts,
                "part %zu has %" PRId64 " experts, but the first has %" PRId64, i,
                part.arrays.experts, plan->experts);
        int64_t expert = other_order(first, &part);
        REQUIRE(context, expert < 0,
                "the parts' g_idx differ in expert %" PRId64
                ", which only the CPU can join; pack them separately",
                expert);
    }
    return NIB_OK;
}

// How many parts, from the first on, go in one section. A part that differs in more than its order
// stays in, to be refused.
static nib_status measure_section(nib_context *context, const nib_quantized *parts, size_t count,
                                  size_t *length) {
    struct view first, part;
    *length = count;
    if (!parts || count < 2 || !context->backend->join_sections) return NIB_OK;
    TRY(nib_check_view(context, parts, VIEW_SHAPE, &first));
    for (*length = 1; *length < count; ++*length) {
        TRY(nib_check_view(context, &parts[*length], VIEW_SHAPE, &part));
        if (strcmp(part.arrays.format, first.arrays.format) == 0 &&
            part.scale_type == first.scale_type && part.arrays.columns == first.arrays.columns &&
            part.arrays.experts == first.arrays.experts && other_order(&first, &part) >= 0)
            break;
    }
    return NIB_OK;
}

// What comes before the sections: the handle, and the list of them.
static size_t heading_bytes(const nib_weight *plan) {
    return (size_t)round_up(
        (int64_t)(plan->backend->joined_bytes + plan->section_count * sizeof(void *)), CACHE_LINE);
}

// As plan_parts, with a section for each run of parts that share an order.
static nib_status plan_weight(nib_context *context, const nib_quantized *parts, size_t count,
                              enum view_depth depth, struct view *first, nib_weight *plan) {
    size_t length = 0, sections = 1;
    TRY(measure_section(context, parts, count, &length));
    TRY(plan_parts(context, parts, length, depth, first, plan));
    if (length == count) return NIB_OK;
    for (size_t done = length; done < count; done += length, sections++) {
        nib_weight section;
        TRY(measure_section(context, parts + done, count - done, &length));
        TRY(plan_parts(context, parts + done, length, depth, &(struct view){0}, &section));
        plan->rows += section.rows;
        TRY(nib_check_count(context, "the sum of the parts' rows", plan->rows, 1, MOST_ROWS));
        REQUIRE(context, section.bytes < SIZE_MAX / 2 - plan->bytes / 2, "the parts are too large");
        plan->bytes += section.bytes;
    }
    plan->section_count = sections;
    plan->bytes += heading_bytes(plan) + CACHE_LINE;
    return NIB_OK;
}

nib_status nib_packed_size(nib_context *context, const nib_quantized *parts, size_t count,
                           size_t *bytes) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, bytes);
    struct view first;
    nib_weight plan;
    TRY(plan_weight(context, parts, count, VIEW_GROUPS, &first, &plan));
    *bytes = plan.bytes;
    return NIB_OK;
}

static nib_status check_apart_from(nib_context *context, const struct view *source,
                                   struct region weight) {
    struct region planes[VIEW_REGIONS];
    nib_view_regions(source, planes);
    return nib_check_apart(context, weight, planes, VIEW_REGIONS);
}

// Refuses all that packing these parts could refuse, and reserves the scratch that it takes.
static nib_status prepare_parts(nib_context *context, const nib_quantized *parts, size_t count,
                                nib_weight *plan, const void *memory) {
    struct pack_job job = {.weight = plan};
    for (size_t i = 0; i < count; job.first_row += parts[i++].rows) {
        struct view part;
        TRY(nib_check_view(context, &parts[i], VIEW_PLANES, &part));
        TRY(check_apart_from(context, &part, array_region("memory", memory, (int64_t)plan->bytes)));
        job.piece = &part;
        if (context->backend->reserve_for_pack)
            TRY(context->backend->reserve_for_pack(context, &job));
    }
    return NIB_OK;
}

static uint8_t *aligned(void *memory) {
    return (uint8_t *)memory + -(uintptr_t)memory % CACHE_LINE;
}

static nib_status build_sections(nib_context *context, const nib_quantized *parts, size_t count,
                                 nib_weight *plan, nib_weight **weight) {
    uint8_t *next = (uint8_t *)plan->memory + heading_bytes(plan);
    plan->sections = (nib_weight **)((uint8_t *)plan->memory + plan->backend->joined_bytes);
    for (size_t i = 0, done = 0, length = 0; done < count; i++, done += length) {
        struct view first;
        nib_weight section;
        TRY(measure_section(context, parts + done, count - done, &length));
        TRY(plan_parts(context, parts + done, length, VIEW_GROUPS, &first, &section));
        section.memory = aligned(next);
        next += section.bytes;
        TRY(context->backend->build_weight(context, &first, &section, &plan->sections[i]));
    }
    *weight = context->backend->join_sections(plan);
    return NIB_OK;
}

static nib_status create(nib_context *context, const nib_quantized *parts, size_t count,
                         const nib_pack_options *options, enum view_depth depth,
                         nib_weight **weight) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, weight);
    *weight = NULL;
    nib_pack_options chosen;
    struct view first;
    nib_weight plan;
    TRY(read_options(context, options, &chosen, sizeof chosen));
    TRY(plan_weight(context, parts, count, depth, &first, &plan));
    REQUIRE(context, !chosen.memory || chosen.memory_bytes >= plan.bytes,
            "memory_bytes is %zu, but the weight needs %zu", chosen.memory_bytes, plan.bytes);
    if (depth == VIEW_CONTENTS) TRY(prepare_parts(context, parts, count, &plan, chosen.memory));
    if (!chosen.memory) {
        TRY(nib_allocate(context, plan.bytes, &chosen.memory));
        plan.allocator = context->allocator;
        plan.allocation = chosen.memory;
    }
    plan.memory = aligned(chosen.memory);
    nib_status status = plan.section_count
                            ? build_sections(context, parts, count, &plan, weight)
                            : context->backend->build_weight(context, &first, &plan, weight);
    if (status != NIB_OK && plan.allocation)
        plan.allocator.release(plan.allocator.state, plan.allocation);
    return status;
}

nib_status nib_weight_create(nib_context *context, const nib_quantized *parts, size_t count,
                             const nib_pack_options *options, nib_weight **weight) {
    return create(context, parts, count, options, VIEW_GROUPS, weight);
}

static nib_status fill_parts(nib_context *context, const nib_quantized *parts, size_t count,
                             nib_weight *weight) {
    int64_t first_row = 0;
    for (size_t i = 0; i < count; first_row += parts[i++].rows) {
        struct view part;
        struct pack_job job = {.piece = &part, .first_row = first_row};
        job.weight = section_at(weight, &job.first_row);
        TRY(nib_check_view(context, &parts[i], VIEW_PLANES, &part));
        TRY(context->backend->pack(context, &job));
    }
    return NIB_OK;
}

nib_status nib_pack(nib_context *context, const nib_quantized *parts, size_t count,
                    const nib_pack_options *options, nib_weight **weight) {
    TRY(create(context, parts, count, options, VIEW_CONTENTS, weight));
    // Only a device can fail now, since create() has checked the parts and reserved their scratch.
    nib_status status = fill_parts(context, parts, count, *weight);
    if (status != NIB_OK) {
        nib_weight_destroy(*weight);
        *weight = NULL;
    }
    return status;
}

// Checks that a piece fits at the job's place, and moves the job into the section that is there.
static nib_status place_piece(nib_context *context, struct pack_job *job) {
    const struct view *view = job->piece;
    const nib_quantized *piece = &view->arrays;
    struct region whole = weight_region(job->weight);
    const nib_weight *weight = job->weight = section_at(job->weight, &job->first_row);
    int64_t first_expert = job->first_expert, first_row = job->first_row;
    TRY(check_alike(context, weight, view));
    REQUIRE(context, first_expert >= 0 && first_expert <= weight->experts - piece->experts,
            "%" PRId64 " experts from first_expert %" PRId64 " do not fit in the weight's %" PRId64,
            piece->experts, first_expert, weight->experts);
    REQUIRE(context, first_row >= 0 && first_row <= weight->rows - piece->rows,
            "%" PRId64 " rows from first_row %" PRId64 " do not fit in the weight's %" PRId64,
            piece->rows, first_row, weight->rows);
    for (int64_t expert = 0; piece->g_idx && expert < piece->experts; expert++)
        REQUIRE(context,
                context->backend->has_same_groups(weight, first_expert + expert,
                                                  expert_g_idx(view, expert)),
                "the g_idx of expert %" PRId64 " is not the one that the weight was created with",
                first_expert + expert);
    return check_apart_from(context, view, whole);
}

nib_status nib_weight_fill(nib_context *context, nib_weight *weight, const nib_quantized *piece,
                           int64_t first_expert, int64_t first_row) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    struct view view;
    TRY(nib_check_view(context, piece, VIEW_CONTENTS, &view));
    struct pack_job job = {weight, &view, first_expert, first_row};
    TRY(place_piece(context, &job));
    return context->backend->pack(context, &job);
}

nib_status nib_weight_source(nib_context *context, const nib_weight *weight, int64_t first_row,
                             int32_t *g_idx, nib_quantized *source) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    REQUIRE_POINTER(context, source);
    REQUIRE(context, first_row >= 0 && first_row < weight->rows,
            "first_row is %" PRId64 ", but the weight has %" PRId64 " rows", first_row,
            weight->rows);
    weight = section_at((nib_weight *)weight, &first_row);
    REQUIRE(context, g_idx || !weight->has_g_idx, "g_idx is NULL, but the weight has act-order");
    *source = (nib_quantized){
        .format = weight->format_name,
        .rows = weight->rows - first_row,
        .columns = weight->columns,
        .experts = weight->experts,
        .scale_dtype = weight->scale_type <= SCALE_BF16 ? (nib_dtype)weight->scale_type : NIB_F32,
        .column_origin = weight->column_phase,
    };
    if (!weight->has_g_idx) return NIB_OK;
    source->g_idx = g_idx;
    for (int64_t expert = 0; expert < weight->experts; expert++) {
        int32_t *order = g_idx + expert * weight->columns;
        context->backend->read_order(weight, expert, order);
        for (int64_t k = 0; k < weight->columns; k++)
            source->groups = larger(source->groups, order[k] + 1);
        if (memcmp(order, g_idx, (size_t)weight->columns * sizeof *order) != 0)
            source->g_idx_stride = weight->columns;
    }
    return NIB_OK;
}

nib_status nib_weight_read(nib_context *context, const nib_weight *weight,
                           const nib_quantized *piece, int64_t first_expert, int64_t first_row) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    struct view view;
    TRY(nib_check_view(context, piece, VIEW_PLANES, &view));
    REQUIRE(context, piece->global_scale || !view.format.has_global_scale,
            "global_scale is NULL, but %s has one", piece->format);
    struct pack_job job = {(nib_weight *)weight, &view, first_expert, first_row};
    TRY(place_piece(context, &job));
    return context->backend->read(context, &job);
}

nib_status nib_unpack_transposed(nib_context *context, const nib_weight *weight,
                                 int64_t first_input, const nib_matrix *transposed) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    if (!context->backend->unpack)
        return FAIL(context, NIB_UNSUPPORTED, "the %s back end cannot unpack a weight",
                    context->backend->name);
    REQUIRE(context, weight->experts == 1, "the weight has %" PRId64 " experts; expected 1",
            weight->experts);
    struct unpack_job job = {.weight = weight, .first_input = first_input};
    TRY(nib_check_matrix(context, "transposed", transposed, ANY, weight->rows, &job.to));
    REQUIRE(context, first_input >= 0 && first_input <= weight->columns - job.to.rows,
            "%" PRId64 " inputs from first_input %" PRId64 " do not fit in the weight's %" PRId64,
            job.to.rows, first_input, weight->columns);
    struct region source = weight_region(weight);
    TRY(nib_check_apart(context, matrix_region("transposed", &job.to), &source, 1));
    nib_matrix rest = job.to;
    for (size_t i = 0; i == 0 || i < weight->section_count; i++) {
        job.weight = weight->section_count ? weight->sections[i] : weight;
        job.to = columns_of(rest, 0, job.weight->rows);
        context->backend->unpack(context, &job);
        rest.data = matrix_at(&rest, 0, job.weight->rows);
    }
    return NIB_OK;
}

void nib_weight_destroy(nib_weight *weight) {
    if (!weight) return;
    // On the CPU, the handle itself lies in the allocation.
    void (*release_handle)(nib_weight *) = weight->backend->release_handle;
    if (weight->allocation) weight->allocator.release(weight->allocator.state, weight->allocation);
    if (release_handle) release_handle(weight);
}

nib_weight_info nib_weight_describe(const nib_weight *weight) {
    if (!weight) return (nib_weight_info){0};
    return (nib_weight_info){weight->format_name, weight->isa,     weight->rows,
                             weight->columns,     weight->experts, weight->bytes};
}
