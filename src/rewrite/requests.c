#include "rewrite/requests.h"

#include "conventions/pattern.h"
#include "rewrite/fitting.h"
#include "rewrite/supplies.h"

// ---- Patterns --------------------------------------------------------------------------------

struct search {
    const char *pattern;
    struct matcher matcher;
    struct pattern_set expression; // if the pattern begins with "re:"
};

// A shell pattern may match any run of whole parts, such as "layers.0" or "down_proj".
static nib_status match(struct search *search, const char *name, int64_t *rank) {
    enum { STEPS_PER_NAME = 100000 };
    if (strncmp(search->pattern, "re:", 3) == 0) {
        search->matcher.steps = STEPS_PER_NAME;
        nib_set_look_up(&search->expression, name, rank);
        return nib_set_match(&search->matcher, &search->expression, name, rank);
    }
    char loose[PATH_MAX], dotted[PATH_MAX];
    (void)snprintf(loose, sizeof loose, "*.%s.*", search->pattern);
    (void)snprintf(dotted, sizeof dotted, ".%s.weight.", name);
    if (fnmatch(loose, dotted, 0) == 0) *rank = 0;
    return NIB_OK;
}

static nib_status list_matches(struct pool *pool, struct search *search, const struct list *choices,
                               struct list *matches) {
    if (strncmp(search->pattern, "re:", 3) == 0)
        TRY(nib_set_add_pattern(&search->matcher, &search->expression, search->pattern + 3, 0));
    for (size_t i = 0; i < choices->count; i++) {
        struct choice *choice = choice_at(choices, i);
        const char *name = choice->matrix.name, *stack = input_layer(choice)->name;
        int64_t rank = NO_RANK;
        TRY(match(search, name, &rank));
        if (stack != name) TRY(match(search, stack, &rank));
        if (rank != NO_RANK) NEED(APPEND(pool, matches, struct choice *, choice));
    }
    return NIB_OK;
}

// Refills `matches` with pointers to choices.
static nib_status find(struct job *job, const char *pattern, const struct list *choices,
                       struct list *matches) {
    REQUIRE(job->context, pattern, "a pattern is null");
    struct search search = {pattern, .matcher.context = job->context};
    matches->count = 0;
    nib_status status = list_matches(&job->pool, &search, choices, matches);
    nib_close_set(&search.expression);
    nib_close_matcher(&search.matcher);
    if (status != NIB_UNSUPPORTED) return status;
    return FAIL_IN(job->context, pattern, NIB_INVALID_ARGUMENT, "bad regular expression: %s",
                   job->context->message);
}

// ---- Each kind of request --------------------------------------------------------------------

static void ask_for(struct choice *choice, const char *format, size_t rank) {
    if (choice->is_optional) choice->reason = NULL;
    choice->format = format;
    choice->rank = rank;
}

static const char *why_not(const struct choice *choice) {
    return choice->obstacle ? choice->obstacle : choice->reason;
}

static nib_status apply_rule(struct job *job, size_t index, const struct list *choices,
                             struct list *matches) {
    const nib_format_rule *rule = &job->options.formats[index];
    const char *format = rule->format;
    TRY(nib_accept_format(job, &format));
    TRY(find(job, rule->pattern, choices, matches));
    struct choice **found = (struct choice **)matches->items;
    if (!matches->count)
        return FAIL_IN(job->context, rule->pattern, NIB_INVALID_ARGUMENT,
                       "this pattern matches no layer%s; nibblas inspect lists their names",
                       is_among(rule->pattern, "lm_head output")
                           ? ", as when the embedding is also the head"
                           : "");
    bool has_effect = false;
    for (size_t i = 0; i < matches->count; i++) {
        ask_for(found[i], format, index + 1);
        has_effect |= !found[i]->reason;
    }
    if (has_effect) return NIB_OK;
    return REFUSE(job, rule->pattern,
                  "this pattern matches only what stays float, as " QUOTED " does: %s",
                  found[0]->matrix.name, why_not(found[0]));
}

static nib_status ignore(struct job *job, const char *pattern, const struct list *choices,
                         struct list *matches) {
    TRY(find(job, pattern, choices, matches));
    for (size_t i = 0; i < matches->count; i++) {
        struct choice *choice = ((struct choice **)matches->items)[i];
        if (!choice->reason || choice->reason == nib_stacked) choice->reason = "ignored as asked";
        choice->is_optional = false;
    }
    // A tied model does not store its lm_head.
    if (matches->count || (same(pattern, "lm_head") && !job->config->is_gguf)) return NIB_OK;
    return nib_report_note(job->report, pattern, "this pattern to ignore matches no layer");
}

static nib_status take_given(struct job *job, const struct list *choices) {
    for (size_t i = 0; i < choices->count; i++) {
        struct choice *choice = choice_at(choices, i);
        const nib_quantized *given = nib_given_for(job, choice->matrix.layer);
        if (!given) continue;
        const char *format = given->format;
        TRY(nib_blame_on(job->context, input_layer(choice)->name, nib_accept_format(job, &format)));
        ask_for(choice, format, GIVEN_RANK);
    }
    return NIB_OK;
}

// ---- Modules ---------------------------------------------------------------------------------

static nib_status unite(struct job *job, struct choice *module, size_t count,
                        struct tally *followers) {
    const struct choice *leader = module;
    for (size_t i = 0; i < count; i++)
        if (module[i].rank > leader->rank) leader = &module[i];
    for (struct choice *member = module; member < module + count; member++) {
        if (!member->reason && !leader->format) member->reason = "given no format";
        if (member->reason) continue;
        bool differs = !member->format || !same(member->format, leader->format);
        if (differs && member->rank == GIVEN_RANK)
            return REFUSE(job, member->matrix.name,
                          "it is given in %s, but runs in one format with " QUOTED ", which is %s",
                          member->format, leader->matrix.name, leader->format);
        if (differs) add_to_tally(followers, member->matrix.name);
        ask_for(member, leader->format, leader->rank);
    }
    return NIB_OK;
}

nib_status nib_apply_requests(struct job *job, struct list *choices) {
    const nib_rewrite_options *options = &job->options;
    REQUIRE_ITEMS(job, ignore, ignore_count);
    REQUIRE_ITEMS(job, formats, format_count);
    struct list matches = {0};
    for (size_t i = 0; i < choices->count && has_budget(job); i++)
        ask_for(choice_at(choices, i), choice_at(choices, i)->format, 0);
    for (size_t i = 0; i < options->format_count; i++) TRY(apply_rule(job, i, choices, &matches));
    TRY(take_given(job, choices));
    for (size_t i = 0; i < options->ignore_count; i++)
        TRY(ignore(job, options->ignore[i], choices, &matches));

    nib_keep_modules_whole(choices);
    struct tally followers = {0};
    for (size_t first = 0, end = 0; first < choices->count; first = end) {
        end = nib_end_of_module(choices, first);
        TRY(unite(job, choice_at(choices, first), end - first, &followers));
    }
    return nib_report_tally(job->report, followers,
                            "layers that take the format of one that they are fused with");
}

nib_status nib_check_given(struct job *job, const struct list *choices) {
    for (size_t i = 0; i < choices->count; i++) {
        const struct choice *choice = choice_at(choices, i);
        if (choice->reason && nib_given_for(job, choice->matrix.layer))
            return REFUSE(job, input_layer(choice)->name,
                          "it is given in %s, but must stay float: %s", choice->format,
                          why_not(choice));
    }
    return NIB_OK;
}
