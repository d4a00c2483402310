#include "conventions/pattern.h"

#include "runtime/pool.h"

// The 8-bit library caps a compiled pattern near 64 KB.
#define PCRE2_CODE_UNIT_WIDTH 32
#include <ctype.h>
#include <linkhash.h>
#include <pcre2.h>
#include <stdlib.h>

enum {
    MOST_COMPILED_MIB = 64,
    MOST_BACKTRACKING_KIB = 16 << 10,
    MOST_SPLIT_LEVELS = 4,
    MOST_SUBJECT_BYTES = 2048, // past any layer's name
    STEPS_PER_PATTERN = 2,
};

struct engine {
    pcre2_general_context *memory;
    pcre2_compile_context *compiling;
    pcre2_match_context *matching;
    pcre2_match_data *found;
    size_t room; // for one allocation, since a short pattern can compile to gigabytes
    bool past_room;
};

struct pattern {
    struct pattern *next;
    pcre2_code *code;
    int64_t rank;
    const char *needle; // that every match holds, which rules out most names at little cost
    char text[];
};

struct named {
    int64_t rank;
    char name[];
};

struct span {
    const char *begin, *end;
};

// ---- PCRE2 -----------------------------------------------------------------------------------

static void *allocate(size_t bytes, void *state) {
    struct engine *engine = state;
    engine->past_room = bytes > engine->room;
    return engine->past_room ? NULL : malloc(bytes);
}

static void release(void *memory, void *state) {
    (void)state;
    free(memory);
}

// PCRE2's own match limit starts afresh for each pattern and name, so it cannot bound their sum.
static int take_step(pcre2_callout_block *block, void *state) {
    (void)block;
    return --((struct matcher *)state)->steps < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

static nib_status start_engine(struct matcher *matcher) {
    if (matcher->engine) return NIB_OK;
    struct engine *engine = matcher->engine = calloc(1, sizeof *engine);
    NEED(engine);
    engine->room = SIZE_MAX;
    engine->memory = pcre2_general_context_create(allocate, release, engine);
    engine->compiling = pcre2_compile_context_create(engine->memory);
    engine->matching = pcre2_match_context_create(NULL);
    engine->found = pcre2_match_data_create(1, NULL);
    NEED(engine->memory && engine->compiling && engine->matching && engine->found);
    pcre2_set_callout(engine->matching, take_step, matcher);
    pcre2_set_heap_limit(engine->matching, MOST_BACKTRACKING_KIB);
    return NIB_OK;
}

static nib_status refuse(const struct matcher *matcher, int error) {
    if (error == PCRE2_ERROR_HEAP_FAILED && !matcher->engine->past_room) return NIB_OUT_OF_MEMORY;
    if (error == PCRE2_ERROR_HEAP_FAILED)
        return FAIL(matcher->context, NIB_UNSUPPORTED,
                    "the compiled patterns are past the limit of %d MiB", MOST_COMPILED_MIB);
    PCRE2_UCHAR wide[120] = {0};
    char reason[120];
    (void)pcre2_get_error_message(error, wide, sizeof reason);
    for (size_t i = 0; i < sizeof reason; i++) reason[i] = (char)wide[i];
    return FAIL(matcher->context, NIB_UNSUPPORTED, "%s", reason);
}

// ---- Syntax ----------------------------------------------------------------------------------

// Steps over a character, an escaped one, or a class.
static const char *after_token(const char *at) {
    if (*at != '[') return at + 1 + (*at == '\\' && at[1]);
    at += 1 + (at[1] == '^');
    for (at += *at == ']'; *at && *at != ']';) at += 1 + (*at == '\\' && at[1]);
    return at + (*at == ']');
}

// The '|' or ')' that ends an alternative, or the span's end.
static const char *end_of_branch(struct span span) {
    const char *at = span.begin;
    for (int64_t depth = 0; at < span.end && (depth || !strchr("|)", *at)); at = after_token(at))
        depth += (*at == '(') - (*at == ')');
    return at;
}

// Whether its groups are balanced, and nothing in it changes how the rest is read, as a flag does.
static bool can_split(const char *pattern) {
    int64_t depth = 0;
    for (const char *at = pattern; *at && depth >= 0; at = after_token(at)) {
        bool is_odd_group = at[1] == '*' || (at[1] == '?' && !strchr(":=!<", at[2]));
        if ((*at == '(' && is_odd_group) || (*at == '\\' && strchr("Qc", at[1]))) return false;
        depth += (*at == '(') - (*at == ')');
    }
    return depth == 0;
}

// The character that a token stands for, or 0 if it has another meaning.
static char plain_character(const char *at) {
    if (*at == '\\') return isalnum((unsigned char)at[1]) ? '\0' : at[1];
    return strchr(".^$*+?{[()|", *at) ? '\0' : *at;
}

// Looks only as far as the first group, count or long escape.
static void find_needle(const char *branch, char *needle) {
    struct span run = {branch, branch}, longest = run;
    for (const char *at = branch; *at && !strchr("({", *at); at = run.end) {
        run.end = after_token(at);
        if (*at == '\\' && !plain_character(at) && !strchr("dDwWsSbB", at[1])) break;
        if (!plain_character(at) || (*run.end && strchr("*?{", *run.end))) run.begin = run.end;
        if (run.end - run.begin > longest.end - longest.begin) longest = run;
    }
    for (const char *at = longest.begin; at < longest.end; at = after_token(at))
        *needle++ = plain_character(at);
    *needle = '\0';
}

// Python's \Z is PCRE2's \z, and its {,n} is {0,n}. `wide` has room for twice the text.
static size_t translate(const char *text, PCRE2_UCHAR *wide) {
    size_t length = 0;
    for (const char *at = text, *end = NULL; *at; at = end) {
        end = after_token(at);
        for (const char *byte = at; byte < end; byte++) wide[length++] = (unsigned char)*byte;
        if (*at == '\\' && at[1] == 'Z') wide[length - 1] = 'z';
        if (*at == '{' && at[1] == ',' && at[2 + strspn(at + 2, "0123456789")] == '}')
            wide[length++] = '0';
    }
    return length;
}

// ---- Adding ----------------------------------------------------------------------------------

static void free_entry(struct lh_entry *entry) { free(lh_entry_v(entry)); }

static struct named *find_name(const struct pattern_set *set, const char *name) {
    struct lh_entry *entry = set->names ? lh_table_lookup_entry(set->names, name) : NULL;
    return entry ? lh_entry_v(entry) : NULL;
}

// `is_spelled` says that the span is a pattern which matches only the name.
static nib_status add_name(struct pattern_set *set, struct span span, bool is_spelled,
                           int64_t rank) {
    if (!set->names) NEED(set->names = lh_kchar_table_new(16, free_entry));
    struct named *named = calloc(1, sizeof *named + (size_t)(span.end - span.begin) + 1);
    NEED(named);
    named->rank = rank;
    char *to = named->name;
    for (const char *at = span.begin; at < span.end; at = is_spelled ? after_token(at) : at + 1)
        *to++ = is_spelled ? plain_character(at) : *at;
    struct named *known = find_name(set, named->name);
    if (known && rank < known->rank) known->rank = rank;
    if (!known && lh_table_insert(set->names, named->name, named) == 0) return NIB_OK;
    free(named);
    return known ? NIB_OK : NIB_OUT_OF_MEMORY;
}

nib_status nib_set_add_name(struct pattern_set *set, const char *name, int64_t rank) {
    return add_name(set, (struct span){name, name + strlen(name)}, false, rank);
}

struct adding {
    struct matcher *matcher;
    struct pattern_set *set;
    int64_t rank;
    bool is_split;
};

static nib_status compile(struct matcher *matcher, struct pattern *pattern, bool to_the_end) {
    static const uint32_t OPTIONS = PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT | PCRE2_NO_AUTO_CAPTURE |
                                    PCRE2_NEVER_UTF | PCRE2_NEVER_UCP;
    TRY(start_engine(matcher));
    size_t most = (size_t)MOST_COMPILED_MIB << 20, offset = 0, bytes = 0;
    int error = 0;
    PCRE2_UCHAR *wide = malloc((2 * strlen(pattern->text) + 1) * sizeof *wide);
    NEED(wide);
    matcher->engine->room = matcher->compiled_bytes < most ? most - matcher->compiled_bytes : 0;
    pattern->code = pcre2_compile(wide, translate(pattern->text, wide),
                                  OPTIONS | (to_the_end ? PCRE2_ENDANCHORED : 0), &error, &offset,
                                  matcher->engine->compiling);
    free(wide);
    if (!pattern->code) return refuse(matcher, error);
    (void)pcre2_pattern_info(pattern->code, PCRE2_INFO_SIZE, &bytes);
    matcher->compiled_bytes += bytes;
    return NIB_OK;
}

static nib_status add_compiled(const struct adding *adding, struct span span, bool to_the_end) {
    size_t length = (size_t)(span.end - span.begin);
    struct pattern *pattern = calloc(1, sizeof *pattern + 2 * (length + 1));
    NEED(pattern);
    char *needle = pattern->text + length + 1;
    *pattern = (struct pattern){adding->set->patterns, .rank = adding->rank, .needle = needle};
    adding->set->patterns = pattern;
    memcpy(pattern->text, span.begin, length);
    if (adding->is_split) find_needle(pattern->text, needle);
    return compile(adding->matcher, pattern, to_the_end);
}

static nib_status add_branches(const struct adding *adding, struct span span, bool to_the_end,
                               int level);

// What is within the span, if all of it is one plain group; otherwise it has no beginning.
static struct span inside_group(struct span span) {
    const char *at = span.begin;
    if (at == span.end || *at != '(' || (at[1] == '?' && at[2] != ':')) return (struct span){0};
    const char *body = at + (at[1] == '?' ? 3 : 1);
    at = end_of_branch((struct span){body, span.end});
    while (*at == '|') at = end_of_branch((struct span){at + 1, span.end});
    return (struct span){at + 1 == span.end ? body : NULL, at};
}

static nib_status add_branch(const struct adding *adding, struct span span, bool to_the_end,
                             int level) {
    span.begin += span.begin < span.end && *span.begin == '^';
    bool is_plain = true;
    for (const char *at = span.begin; at < span.end; at = after_token(at))
        if (after_token(at) == span.end && (*at == '$' || strncmp(at, "\\Z", 2) == 0))
            span.end = at, to_the_end = true;
        else
            is_plain &= plain_character(at) != '\0';
    if (is_plain && to_the_end) return add_name(adding->set, span, true, adding->rank);
    struct span inside = inside_group(span);
    return inside.begin && level < MOST_SPLIT_LEVELS
               ? add_branches(adding, inside, to_the_end, level + 1)
               : add_compiled(adding, span, to_the_end);
}

static nib_status add_branches(const struct adding *adding, struct span span, bool to_the_end,
                               int level) {
    for (const char *end = NULL; end != span.end; span.begin = end + 1) {
        end = end_of_branch(span);
        TRY(add_branch(adding, (struct span){span.begin, end}, to_the_end, level));
    }
    return NIB_OK;
}

nib_status nib_set_add_pattern(struct matcher *matcher, struct pattern_set *set,
                               const char *pattern, int64_t rank) {
    struct adding adding = {matcher, set, rank, can_split(pattern)};
    struct span whole = {pattern, pattern + strlen(pattern)};
    return adding.is_split ? add_branches(&adding, whole, false, 0)
                           : add_compiled(&adding, whole, false);
}

// ---- Matching --------------------------------------------------------------------------------

void nib_set_look_up(const struct pattern_set *set, const char *name, int64_t *rank) {
    const struct named *named = find_name(set, name);
    if (named && named->rank < *rank) *rank = named->rank;
}

nib_status nib_set_match(struct matcher *matcher, const struct pattern_set *set, const char *name,
                         int64_t *rank) {
    if (!set->patterns) return NIB_OK;
    PCRE2_UCHAR wide[MOST_SUBJECT_BYTES];
    size_t length = strnlen(name, MOST_SUBJECT_BYTES);
    for (size_t i = 0; i < length; i++) wide[i] = (unsigned char)name[i];
    for (const struct pattern *pattern = set->patterns; pattern; pattern = pattern->next) {
        int result = PCRE2_ERROR_NOMATCH;
        matcher->steps -= STEPS_PER_PATTERN;
        if (pattern->rank < *rank && strstr(name, pattern->needle))
            result = pcre2_match(pattern->code, wide, length, 0, 0, matcher->engine->found,
                                 matcher->engine->matching);
        if (result == PCRE2_ERROR_NOMEMORY) return NIB_OUT_OF_MEMORY;
        if (result < PCRE2_ERROR_NOMATCH || matcher->steps < 0)
            return FAIL(matcher->context, NIB_UNSUPPORTED,
                        "matching the pattern " QUOTED " is past the limit on steps",
                        pattern->text);
        if (result >= 0) *rank = pattern->rank;
    }
    return NIB_OK;
}

void nib_close_set(struct pattern_set *set) {
    if (set->names) lh_table_free(set->names);
    for (struct pattern *next = NULL; set->patterns; set->patterns = next) {
        next = set->patterns->next;
        pcre2_code_free(set->patterns->code);
        free(set->patterns);
    }
}

void nib_close_matcher(struct matcher *matcher) {
    struct engine *engine = matcher->engine;
    if (!engine) return;
    pcre2_match_data_free(engine->found);
    pcre2_match_context_free(engine->matching);
    pcre2_compile_context_free(engine->compiling);
    pcre2_general_context_free(engine->memory);
    free(engine);
}
