#include "rewrite/budget.h"

#include "container/gguf.h"
#include "rewrite/gguf.h"
#include "rewrite/knapsack.h"
#include "rewrite/sensitivity.h"
#include "rewrite/targets.h"
#include "runtime/numbers.h"

#include <math.h>

static const double NEAR = 0.98; // an output of this share of the size counts as having it

// A unit whose format is open.
struct opening {
    struct unit unit;
    struct menu menu;
    int64_t bytes[MOST_ON_MENU];
    double losses[MOST_ON_MENU];
};

struct budget {
    struct job *job;
    const struct list *choices;
    struct opening *openings;
    struct item *items; // one for each of those
    size_t count;
    int64_t weights; // that the bits are for
};

// ---- What there is to choose from ------------------------------------------------------------

static nib_status count_bytes(const struct job *job, struct opening *opening) {
    bool pads = job->config->is_gguf && job->options.file_bytes;
    for (size_t i = 0; i < opening->menu.count; i++)
        for (size_t member = 0; member < opening->unit.members.count; member++) {
            const struct matrix *matrix = &member_at(&opening->unit, member)->matrix;
            struct target target = nib_target_of(job, matrix, opening->menu.formats[i]);
            TRY(nib_plan_target(job, &target));
            opening->bytes[i] +=
                round_up(bytes_of(&target), pads ? job->checkpoint->gguf->alignment : 1);
        }
    return NIB_OK;
}

static bool begins_its_layer(const struct choice *choice) {
    const nib_layer *layer = input_layer(choice);
    return layer->members ? layer->members[0] == choice->matrix.layer
                          : !choice->matrix.expert && !choice->matrix.first_row;
}

static nib_status list_openings(struct budget *budget, const char *family, struct list *probes) {
    struct job *job = budget->job;
    struct list units = {0};
    TRY(nib_list_units(job, budget->choices, &units));
    NEED(budget->openings = nib_pool_take(&job->pool, units.count, sizeof(struct opening)));
    NEED(budget->items = nib_pool_take(&job->pool, units.count, sizeof(struct item)));
    for (size_t i = 0; i < units.count; i++) {
        struct opening *opening = &budget->openings[budget->count];
        const struct unit *unit = (struct unit *)units.items + i;
        if (member_at(unit, 0)->rank) continue;
        TRY(nib_menu_for(job, unit, family, &opening->menu));
        struct choice *leader = member_at(unit, 0);
        if (!opening->menu.count && leader->is_optional)
            leader->reason = nib_why_float(job->checkpoint, leader->matrix.layer);
        if (!opening->menu.count) continue;
        opening->unit = *unit;
        TRY(count_bytes(job, opening));
        budget->items[budget->count++] =
            (struct item){opening->bytes, opening->losses, .options = opening->menu.count};
        for (size_t member = 0; member < unit->members.count; member++)
            if (begins_its_layer(member_at(unit, member)))
                NEED(APPEND(&job->pool, probes, struct probe, input_layer(member_at(unit, member)),
                            &opening->menu, opening->losses));
    }
    return NIB_OK;
}

// ---- What a choice comes to ------------------------------------------------------------------

static nib_status lay_out(struct budget *budget, struct job *trial, int64_t *bytes) {
    bool is_gguf = trial->config->is_gguf;
    NEED(trial->report);
    TRY(nib_add_choices(trial, budget->choices));
    TRY(is_gguf ? nib_begin_gguf(trial, NULL) : nib_write_headers(trial));
    *bytes = budget->weights = 0;
    for (size_t i = 0; is_gguf && i < trial->entries.count; i++) {
        const nib_tensor *tensor = &((struct entry **)trial->entries.items)[i]->tensor;
        *bytes += tensor->bytes;
        budget->weights += tensor->elements;
    }
    for (size_t i = 0; !is_gguf && i < trial->targets.count; i++) {
        const nib_stored *stored = &target_at(trial, i)->stored;
        *bytes += bytes_of(target_at(trial, i));
        budget->weights += larger(stored->experts, 1) * stored->rows * stored->columns;
    }
    if (trial->options.file_bytes) *bytes = trial->report->shown.file_bytes;
    return NIB_OK;
}

// Fills a knapsack with this room, and gives the bytes that the output would then count. A header
// depends on the formats, so only a trial can tell.
static nib_status try_room(struct budget *budget, int64_t room, int64_t *bytes) {
    struct job trial = *budget->job;
    trial.pool = (struct pool){0};
    trial.folder = (struct folder){trial.context, .pool = &trial.pool};
    trial.report = nib_report_create();
    nib_status status = nib_fill_knapsack(&trial.pool, budget->items, budget->count, room);
    for (size_t i = 0; i < budget->count; i++) {
        const struct opening *opening = &budget->openings[i];
        for (size_t member = 0; member < opening->unit.members.count; member++)
            member_at(&opening->unit, member)->format =
                opening->menu.formats[budget->items[i].chosen];
    }
    if (status == NIB_OK) status = lay_out(budget, &trial, bytes);
    nib_report_destroy(trial.report ? &trial.report->shown : NULL);
    nib_pool_release(&trial.pool);
    return status;
}

// The headers grow or shrink with the choice, so the room is corrected by what each trial misses.
static nib_status come_closest(struct budget *budget, int64_t room, int64_t limit, int64_t *bytes) {
    int64_t best_room = 0, best = 0;
    for (;;) {
        TRY(try_room(budget, room, bytes));
        bool is_closer = *bytes > best && *bytes <= limit;
        if (best && !is_closer) return try_room(budget, best_room, bytes);
        if (is_closer) best_room = room, best = *bytes;
        room = nib_chosen_bytes(budget->items, budget->count) + limit - *bytes;
    }
}

struct amount {
    char text[48];
};

// Rounded up, so that a user who asks for the least that is shown gets it.
static struct amount amount_of(const struct budget *budget, int64_t bytes) {
    static const char *const UNITS[] = {"kB", "MB", "GB", "TB"};
    struct amount amount;
    bool is_size = budget->job->options.file_bytes;
    double value = is_size ? (double)bytes / 1000 : 8 * (double)bytes / (double)budget->weights;
    size_t unit = 0;
    for (; is_size && value >= 1000 && unit + 1 < COUNT(UNITS); unit++) value /= 1000;
    (void)snprintf(amount.text, sizeof amount.text, "%.2f%s", ceil(100 * value) / 100,
                   is_size ? UNITS[unit] : " bits");
    return amount;
}

static nib_status refuse_size(const struct budget *budget, int64_t least) {
    const struct job *job = budget->job;
    for (size_t i = 0; i < budget->choices->count && job->options.file_bytes; i++) {
        const struct choice *choice = choice_at(budget->choices, i);
        if (choice->obstacle)
            return REFUSE(job, job->input, "the smallest output has %s with " QUOTED " float: %s",
                          amount_of(budget, least).text, choice->matrix.name, choice->obstacle);
    }
    return REFUSE(job, job->input, "with these options, the smallest output has %s",
                  amount_of(budget, least).text);
}

nib_status nib_meet_budget(struct job *job, const char *family, const struct list *choices) {
    struct budget budget = {job, .choices = choices};
    struct list probes = {0};
    int64_t bytes = 0;
    TRY(list_openings(&budget, family, &probes));
    TRY(try_room(&budget, 0, &bytes));
    int64_t fixed = bytes - nib_chosen_bytes(budget.items, budget.count);
    int64_t limit = job->options.file_bytes;
    if (!limit)
        limit = (int64_t)fmin(job->options.bits * (double)budget.weights / 8 + 1e-3, 0x1p62);
    if (limit < bytes) return refuse_size(&budget, bytes);

    TRY(nib_predict_losses(job, &probes));
    TRY(come_closest(&budget, limit - fixed, limit, &bytes));
    if ((double)bytes >= NEAR * (double)limit) return NIB_OK;
    const char *note = nib_pool_print(
        &job->pool, "the output has only %s, since no layer has a better format that still fits",
        amount_of(&budget, bytes).text);
    NEED(note);
    return nib_report_note(job->report, NULL, note);
}
