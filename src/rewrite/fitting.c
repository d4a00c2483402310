#include "rewrite/fitting.h"

#include "format/format.h"
#include "rewrite/gguf.h"
#include "rewrite/loaders.h"
#include "runtime/numbers.h"

#include <nibblas/ggml.h>

#include <inttypes.h>
#include <strings.h>

// Those that we write, each with the next to try: one with blocks of 32 that loses no more.
static const struct {
    const char *name, *nearest;
} GGUF_FORMATS[] = {
    {"q2_k", "q4_0"}, {"q3_k", "q4_0"}, {"iq4_xs", "iq4_nl"}, {"q4_k", "q5_0"},
    {"q5_k", "q5_1"}, {"q6_k", "q8_0"}, {"mxfp4", NULL},      {"iq4_nl", NULL},
    {"q4_0", NULL},   {"q4_1", NULL},   {"q5_0", NULL},       {"q5_1", NULL},
    {"q8_0", NULL},   {"f16", NULL},    {"bf16", NULL},       {"f32", NULL},
};

// ---- Formats by themselves -------------------------------------------------------------------

static nib_status accept_for_gguf(struct job *job, const char **format) {
    char names[128];
    for (size_t i = 0, used = 0; i < COUNT(GGUF_FORMATS); i++) {
        if (strcasecmp(*format, GGUF_FORMATS[i].name) == 0) {
            *format = GGUF_FORMATS[i].name;
            return NIB_OK;
        }
        used += (size_t)snprintf(names + used, sizeof names - used, " %s", GGUF_FORMATS[i].name);
    }
    return REFUSE(job, *format, "nibblas writes a layer of GGUF only as one of:%s", names);
}

static nib_status accept_for_safetensors(struct job *job, const char *name) {
    nib_format format;
    TRY(nib_format_describe(job->context, name, &format));
    if (format.scale == NIB_SCALE_F16) return REFUSE(job, job->input, NEEDS_GGUF);
    if (format.scale != NIB_SCALE_NONE && format.zero != NIB_ZERO_OFFSET &&
        !has_table(format.element))
        return NIB_OK;
    return FAIL(job->context, NIB_UNSUPPORTED,
                "compressed-tensors has no quantized format like %s%s", name,
                format.scale == NIB_SCALE_NONE ? "; --ignore leaves layers float" : "");
}

nib_status nib_accept_format(struct job *job, const char **format) {
    REQUIRE(job->context, *format, "a format is null");
    TRY(job->config->is_gguf ? accept_for_gguf(job, format) : accept_for_safetensors(job, *format));
    return nib_try_rounding(job->context, *format, job->rounding);
}

// ---- Formats and shapes ----------------------------------------------------------------------

// The shapes that a format holds are multiples of these.
struct steps {
    int64_t rows, columns;
};

static struct steps steps_of(const struct job *job, const char *name, const nib_format *format,
                             const struct choice *choice) {
    if (job->config->is_gguf)
        return (struct steps){1, nib_ggml_describe(nib_ggml_type_of(name)).block_columns};
    if (format->block_rows > 1) { // edge blocks may be short, but not where another layer follows
        bool is_last = !choice->is_fused || is_among(choice->matrix.name, "*.kv_a_proj_with_mqa");
        return (struct steps){is_last ? 1 : format->block_rows, 1};
    }
    // Codes and zero points fill whole words.
    int64_t filling = is_integer(format->element) ? 32 / (format->bits & -format->bits) : 1;
    return (struct steps){format->zero == NIB_ZERO_NONE ? 1 : filling,
                          format->block_columns ? format->block_columns : filling};
}

// A format that was not asked for must also be one that the loaders run.
struct trial {
    const char *name;
    nib_format format;
    bool is_asked;
};

static nib_status begin_trial(const struct job *job, const char *name, bool is_asked,
                              struct trial *trial) {
    *trial = (struct trial){name, .is_asked = is_asked};
    return nib_format_describe(job->context, name, &trial->format);
}

static bool holds(const struct job *job, const struct trial *trial, const struct choice *choice) {
    const struct matrix *matrix = &choice->matrix;
    struct steps steps = steps_of(job, trial->name, &trial->format, choice);
    if (matrix->rows % steps.rows || matrix->layer->columns % steps.columns) return false;
    if (job->config->is_gguf) return true;
    if (is_whole_stack(matrix)) return same(trial->name, "mxfp4");
    return trial->is_asked || nib_loaders_run(job, matrix, trial->name);
}

static size_t count_held(const struct job *job, const struct trial *trial,
                         const struct unit *unit) {
    size_t count = 0;
    for (size_t i = 0; i < unit->members.count; i++) count += holds(job, trial, member_at(unit, i));
    return count;
}

static nib_status leave_float(struct job *job, const struct trial *trial, struct choice *choice) {
    int64_t rows = choice->matrix.rows, columns = choice->matrix.layer->columns;
    struct steps steps = steps_of(job, trial->name, &trial->format, choice);
    bool inputs = columns % steps.columns != 0;
    if (job->config->is_gguf)
        choice->reason = "its inputs are not a multiple of 32";
    else if (is_whole_stack(&choice->matrix) && !same(trial->name, "mxfp4"))
        choice->reason = nib_stacked;
    else if (!inputs && rows % steps.rows == 0)
        choice->reason = "its loaders do not run the format of the others";
    else
        NEED(choice->reason =
                 nib_pool_print(&job->pool, "%" PRId64 " %s are not a multiple of %" PRId64,
                                inputs ? columns : rows, inputs ? "inputs" : "outputs",
                                inputs ? steps.columns : steps.rows));
    return NIB_OK;
}

// ---- Units -----------------------------------------------------------------------------------

nib_status nib_list_units(struct job *job, const struct list *choices, struct list *units) {
    struct unit shared[SCHEMES] = {0};
    bool mixes = job->config->is_gguf || nib_loaders_mix(job);
    for (size_t first = 0, end = 0; first < choices->count; first = end) {
        end = nib_end_of_module(choices, first);
        const struct choice *leader = choice_at(choices, first);
        if (leader->reason) continue;
        enum sharing scheme =
            leader->rank ? OWN_SCHEME : nib_scheme_of(job, leader->matrix.name, mixes);
        struct unit own = {0}, *unit = scheme == OWN_SCHEME ? &own : &shared[scheme];
        unit->spans_modules = unit->members.count > 0;
        for (size_t i = first; i < end; i++)
            NEED(APPEND(&job->pool, &unit->members, struct choice *, choice_at(choices, i)));
        if (unit == &own) NEED(nib_pool_append(&job->pool, units, unit, sizeof *unit));
    }
    for (size_t i = 0; i < SCHEMES; i++)
        if (shared[i].members.count)
            NEED(nib_pool_append(&job->pool, units, &shared[i], sizeof shared[i]));
    return NIB_OK;
}

// ---- The nearest format ----------------------------------------------------------------------

static void offer(struct menu *menu, const char *format) { menu->formats[menu->count++] = format; }

static nib_status offer_integer(struct job *job, struct menu *menu, bool has_zeros, int bits,
                                int group) {
    const char *name = nib_pool_print(&job->pool, "%sint%d-g%d", has_zeros ? "u" : "", bits, group);
    NEED(name);
    offer(menu, name);
    return NIB_OK;
}

// What to try after a format, in order. One odd layer must not take a whole model to 8 bits, so a
// unit that spans modules keeps its width.
static nib_status list_nearest(struct job *job, const struct trial *asked, const struct unit *unit,
                               struct menu *menu) {
    const nib_format *format = &asked->format;
    for (size_t i = 0; job->config->is_gguf && i < COUNT(GGUF_FORMATS); i++)
        if (same(asked->name, GGUF_FORMATS[i].name) && GGUF_FORMATS[i].nearest)
            offer(menu, GGUF_FORMATS[i].nearest);
    if (job->config->is_gguf) return NIB_OK;
    if (!is_integer(format->element)) {
        if (same(asked->name, "mxfp4") && !unit->spans_modules) offer(menu, "nvfp4");
        if (format->bits == 8 || !unit->spans_modules) offer(menu, "fp8-channel");
        return NIB_OK;
    }
    for (int has_zeros = format->zero != NIB_ZERO_NONE; has_zeros >= 0; has_zeros--)
        for (int group = 128; group >= 16; group /= 2)
            if (!format->block_columns || group <= format->block_columns)
                TRY(offer_integer(job, menu, has_zeros, format->bits, group));
    if (format->bits == 8 || !unit->spans_modules) offer(menu, "int8-channel");
    return NIB_OK;
}

// Some rounding rules are for the MX formats alone.
static bool can_round(const struct job *job, const char *format) {
    return nib_try_rounding(job->context, format, job->rounding) == NIB_OK;
}

// Takes the first format that holds the most of the unit.
static nib_status fit_unit(struct job *job, const struct unit *unit, struct tally *moved) {
    const struct choice *leader = member_at(unit, 0);
    struct trial asked, best, next;
    TRY(begin_trial(job, leader->format, true, &asked));
    size_t held = count_held(job, &asked, unit), count = unit->members.count;
    if (held == count) return NIB_OK;
    struct menu menu = {0};
    if (leader->rank != GIVEN_RANK) TRY(list_nearest(job, &asked, unit, &menu));
    best = asked;
    for (size_t i = 0; i < menu.count && held < count; i++) {
        TRY(begin_trial(job, menu.formats[i], false, &next));
        size_t more = count_held(job, &next, unit);
        if (more <= held || !can_round(job, next.name)) continue;
        best = next;
        held = more;
    }
    if (held < count && !unit->spans_modules) best = asked;
    for (size_t i = 0; i < count; i++) {
        struct choice *choice = member_at(unit, i);
        choice->format = best.name;
        if (!holds(job, &best, choice))
            TRY(leave_float(job, &best, choice));
        else if (!best.is_asked && (choice->rank || !has_budget(job)))
            add_to_tally(moved, choice->matrix.name);
    }
    return NIB_OK;
}

static nib_status note_moved(struct job *job, struct tally moved) {
    if (!moved.count) return NIB_OK;
    const char *note = nib_pool_print(
        &job->pool, "layers %s: %zu",
        job->config->is_gguf
            ? "whose inputs are no multiple of 256, and so take a larger format with blocks of 32"
            : "that take the nearest format, since the one asked for does not fit their shapes",
        moved.count);
    NEED(note);
    return nib_report_note(job->report, NULL, note);
}

nib_status nib_fit_formats(struct job *job, struct list *choices) {
    struct list units = {0};
    struct tally moved = {0};
    TRY(nib_list_units(job, choices, &units));
    for (size_t i = 0; i < units.count; i++)
        TRY(fit_unit(job, (struct unit *)units.items + i, &moved));
    nib_keep_modules_whole(choices);
    return note_moved(job, moved);
}

// ---- The formats that a size chooses among ---------------------------------------------------

static nib_status list_family(struct job *job, const char *family, struct menu *menu) {
    static const int WIDTHS[] = {2, 3, 4, 5, 6, 8};
    if (job->config->is_gguf) {
        for (size_t i = 0; !is_among(GGUF_FORMATS[i].name, "f16"); i++)
            offer(menu, GGUF_FORMATS[i].name);
    } else if (!family || is_among(family, "int* uint*")) {
        bool has_zeros = family && family[0] == 'u';
        bool is_common = family && is_among(family, "*int[48]-*"); // which more kernels run
        for (size_t i = 0; i < COUNT(WIDTHS); i++)
            for (int group = 128; group >= 32 && !(is_common && WIDTHS[i] % 4); group /= 2)
                TRY(offer_integer(job, menu, has_zeros && WIDTHS[i] < 8, WIDTHS[i], group));
    } else {
        offer(menu, is_among(family, "mx*") ? "mxfp4" : "nvfp4");
        offer(menu, is_among(family, "*fp8*") ? family : "fp8-channel");
    }
    return NIB_OK;
}

nib_status nib_menu_for(struct job *job, const struct unit *unit, const char *family,
                        struct menu *menu) {
    struct menu all = {0};
    TRY(list_family(job, family, &all));
    *menu = (struct menu){0};
    for (size_t i = 0; i < all.count; i++) {
        struct trial trial;
        TRY(begin_trial(job, all.formats[i], false, &trial));
        if (count_held(job, &trial, unit) == unit->members.count && can_round(job, trial.name))
            offer(menu, trial.name);
    }
    return NIB_OK;
}
