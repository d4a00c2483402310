// A layer's tensors usually fit only one recipe. Patterns are matched only when they fit several,
// which keeps opening linear in the layers, and does not depend on how a loader renames modules.
#include "checkpoint/pattern.h"
#include "checkpoint/settings.h"

#include <inttypes.h>
#include <string.h>

enum { STEPS_PER_LAYER = 50000, STEPS_PER_PATTERN = 10 };

nib_status nib_name_integers(struct settings *settings, nib_zero_kind zero, int64_t bits,
                             int64_t group, struct recipe *recipe) {
    if (bits != 4 && bits != 8)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the weights have %" PRId64 " bits, but nibblas reads only 4 and 8",
                             bits);
    if (group != -1 && (group <= 0 || group % 16 || group > 1 << 24))
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the group size is %" PRId64 ", but nibblas reads only -1 and "
                             "multiples of 16 up to 2^24",
                             group);
    char block[12] = "channel";
    if (group > 0) (void)snprintf(block, sizeof block, "g%d", (int)group);
    (void)snprintf(recipe->format, sizeof recipe->format, "%sint%d-%s%s",
                   zero == NIB_ZERO_NONE ? "" : "u", (int)bits, block,
                   zero == NIB_ZERO_OFFSET ? "-offset" : "");
    return NIB_OK;
}

static bool are_equal(const struct recipe *a, const struct recipe *b) {
    if (a->refusal || b->refusal)
        return a->refusal && b->refusal && strcmp(a->refusal, b->refusal) == 0;
    return strcmp(a->format, b->format) == 0 && a->unpacked == b->unpacked &&
           a->one_scale == b->one_scale && a->needs_g_idx == b->needs_g_idx;
}

nib_status nib_add_recipe(struct settings *settings, const struct recipe *recipe,
                          struct recipe **added) {
    size_t index = 0;
    while (index < settings->recipe_count && !are_equal(&settings->recipes[index], recipe)) index++;
    if (index == MOST_RECIPES)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the different ways of quantizing are past the limit of %d",
                             MOST_RECIPES);
    if (index == settings->recipe_count) settings->recipes[settings->recipe_count++] = *recipe;
    settings->recipes[index].fallback |= recipe->fallback;
    if (added) *added = &settings->recipes[index];
    return NIB_OK;
}

nib_status nib_add_override(struct settings *settings, nib_status status,
                            const struct recipe *recipe, struct recipe **added) {
    if (status != NIB_UNSUPPORTED)
        return status == NIB_OK ? nib_add_recipe(settings, recipe, added) : status;
    nib_context *context = settings->context;
    struct recipe refused = {
        .refusal = nib_store_named(context, settings->checkpoint, 0, context->message)};
    return refused.refusal ? nib_add_recipe(settings, &refused, added) : NIB_OUT_OF_MEMORY;
}

nib_status nib_add_fallback(struct settings *settings, const char *format) {
    struct recipe recipe = {.fallback = true};
    (void)snprintf(recipe.format, sizeof recipe.format, "%s", format);
    return nib_add_recipe(settings, &recipe, NULL);
}

// The rule's `pattern` is a copy of the text.
static struct rule *new_rule(struct settings *settings, struct recipe *recipe, const char *text,
                             int64_t rank) {
    struct rule *rule =
        nib_store_named(settings->context, settings->checkpoint, sizeof *rule, text);
    if (rule)
        *rule = (struct rule){.pattern = (const char *)(rule + 1), .recipe = recipe, .rank = rank};
    return rule;
}

nib_status nib_add_name(struct settings *settings, struct recipe *recipe, const char *name,
                        int64_t rank) {
    struct rule *rule = nib_look_up(settings->exact_rules, name);
    if (rule) {
        if (rank < rule->rank) rule->rank = rank, rule->recipe = recipe;
        return NIB_OK;
    }
    rule = new_rule(settings, recipe, name, rank);
    if (!rule) return NIB_OUT_OF_MEMORY;
    return nib_store_index(settings->context, settings->exact_rules, rule->pattern, rule);
}

nib_status nib_add_pattern(struct settings *settings, struct recipe *recipe, const char *pattern,
                           int64_t rank) {
    const char *problem = nib_pattern_check(pattern);
    if (problem)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED, "cannot use the pattern " QUOTED ": %s",
                             pattern, problem);
    char name[MOST_PATTERN_BYTES];
    if (nib_pattern_is_literal(pattern, name)) return nib_add_name(settings, recipe, name, rank);
    struct rule *rule = new_rule(settings, recipe, pattern, rank);
    if (!rule) return NIB_OUT_OF_MEMORY;
    char needle[MOST_PATTERN_BYTES];
    nib_pattern_needle(pattern, needle);
    rule->needle = nib_store_named(settings->context, settings->checkpoint, 0, needle);
    if (!rule->needle) return NIB_OUT_OF_MEMORY;
    rule->next = recipe->patterns;
    recipe->patterns = rule;
    return NIB_OK;
}

// Replaces `best` with any of the recipe's patterns that matches and outranks it.
static nib_status match_patterns(struct settings *settings, const struct recipe *recipe,
                                 const char *name, const struct rule **best) {
    for (const struct rule *rule = recipe->patterns; rule; rule = rule->next) {
        settings->budget -= STEPS_PER_PATTERN;
        if ((!*best || rule->rank < (*best)->rank) && strstr(name, rule->needle) &&
            nib_pattern_matches(rule->pattern, name, &settings->budget))
            *best = rule;
        if (settings->budget < 0)
            return FAIL(settings->context, NIB_UNSUPPORTED,
                        "matching the pattern " QUOTED " is past the limit on steps",
                        rule->pattern);
    }
    return NIB_OK;
}

nib_status nib_choose_recipe(struct settings *settings, const char *name, const bool *fits,
                             const struct recipe **recipe) {
    const struct rule *best = nib_look_up(settings->exact_rules, name);
    const struct recipe *fallback = NULL;
    size_t fitting = 0;
    bool any_refusal = false;
    for (size_t i = settings->recipe_count; i-- > 0;) {
        any_refusal |= settings->recipes[i].refusal != NULL;
        if (!fits[i]) continue;
        fitting++;
        *recipe = &settings->recipes[i];
        if ((*recipe)->fallback) fallback = *recipe;
    }
    if (fitting == 1 && !any_refusal && (!best || best->recipe == *recipe)) return NIB_OK;

    settings->budget += STEPS_PER_LAYER;
    for (size_t i = 0; i < settings->recipe_count; i++)
        if (fits[i] || settings->recipes[i].refusal)
            TRY(match_patterns(settings, &settings->recipes[i], name, &best));
    *recipe = best ? best->recipe : fitting == 1 ? *recipe : fallback;
    return NIB_OK;
}
