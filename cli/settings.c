#include "settings.h"

#include <ctype.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_THREADS = 1024, MAX_ROWS = 1 << 20, MAX_EXPERTS = 1 << 20 };

const char *const PRECISION_NAMES[] = {[NIB_ACCURATE] = "accurate", [NIB_FAST] = "fast"};
const char *const DTYPE_NAMES[] = {[NIB_F32] = "f32", [NIB_F16] = "f16", [NIB_BF16] = "bf16"};

static const struct option OPTIONS[] = {
    {"help", no_argument, NULL, 'h'},
    {"json", no_argument, NULL, 'j'},
    {"isa", required_argument, NULL, 'i'},
    {"threads", required_argument, NULL, 't'},
    {"format", required_argument, NULL, 'f'},
    {"shape", required_argument, NULL, 's'},
    {"rows", required_argument, NULL, 'm'},
    {"precision", required_argument, NULL, 'p'},
    {"dtype", required_argument, NULL, 'd'},
    {"rounding", required_argument, NULL, 'r'},
    {"experts", required_argument, NULL, 'e'},
    {"top-k", required_argument, NULL, 'k'},
    {"output", required_argument, NULL, 'o'},
    {"to", required_argument, NULL, 'T'},
    {"against", required_argument, NULL, 'a'},
    {"loader", required_argument, NULL, 'l'},
    {"ignore", required_argument, NULL, 'I'},
    {"imatrix", required_argument, NULL, 'M'},
    {"shard-size", required_argument, NULL, 'S'},
    {"set", required_argument, NULL, 'E'},
    {"bits", required_argument, NULL, 'b'},
    {"size", required_argument, NULL, 'z'},
    {"calibrate", optional_argument, NULL, 'c'},
    {"tokens", required_argument, NULL, 'K'},
    {"seed", required_argument, NULL, 'D'},
    {"device", required_argument, NULL, 'V'},
    {"force", no_argument, NULL, 'F'},
    {"tensors", no_argument, NULL, 'n'},
    {0},
};

static int64_t parse_whole(const char *option, const char *text, int64_t least, int64_t most) {
    char *end = NULL;
    int64_t number = strtoll(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || number < least || number > most)
        DIE(EXIT_USAGE, "--%s takes whole numbers from %" PRId64 " to %" PRId64 ", not \"%s\"",
            option, least, most, text);
    return number;
}

static int64_t parse_count(const char *option, const char *text, int64_t most) {
    return parse_whole(option, text, 1, most);
}

static void add_format(struct settings *settings, const char *name) {
    if (settings->format_count == MAX_LIST) DIE(EXIT_USAGE, "more than %d formats", MAX_LIST);
    settings->formats[settings->format_count++] = name;
}

void add_formats(struct settings *settings, char *list) {
    while (list) {
        const char *name = strsep(&list, ",");
        if (strcmp(name, "all") != 0)
            add_format(settings, name);
        else
            for (size_t i = 0; nib_format_at(i); i++) add_format(settings, nib_format_at(i));
    }
}

static void add_rows(struct settings *settings, char *list) {
    while (list) {
        if (settings->row_count == MAX_LIST) DIE(EXIT_USAGE, "more than %d row counts", MAX_LIST);
        settings->rows[settings->row_count++] = parse_count("rows", strsep(&list, ","), MAX_ROWS);
    }
}

// Cuts the next pattern from a list, or gives NULL. A regular expression may hold commas, so it
// runs to the end.
static const char *next_pattern(char **list) {
    if (*list) *list += strspn(*list, ", ");
    if (!*list || !**list) return NULL;
    return strsep(list, strncmp(*list, "re:", 3) == 0 ? "" : ", ");
}

static void *one_longer(void *items, size_t count, size_t size) {
    void *longer = realloc(items, (count + 1) * size);
    if (!longer) DIE(EXIT_TROUBLE, "out of memory");
    return longer;
}

static void add_ignored(struct settings *settings, char *list) {
    for (const char *pattern; (pattern = next_pattern(&list));) {
        settings->ignore = (const char **)one_longer((void *)settings->ignore,
                                                     settings->ignore_count, sizeof pattern);
        settings->ignore[settings->ignore_count++] = pattern;
    }
}

static void add_rules(struct settings *settings, char *list) {
    char *sign = strrchr(list, '=');
    bool has_one = sign == strchr(list, '=') || strstr(list, "re:");
    if (!sign || !has_one || !sign[1] || sign == list + strspn(list, ", "))
        DIE(EXIT_USAGE, "--set takes one PATTERN=FORMAT, such as down_proj=int8-g32, not \"%s\"",
            list);
    *sign = '\0';
    for (nib_format_rule rule = {.format = sign + 1}; (rule.pattern = next_pattern(&list));) {
        settings->rules = one_longer(settings->rules, settings->rule_count, sizeof rule);
        settings->rules[settings->rule_count++] = rule;
    }
}

static double parse_bits(const char *text) {
    char *end = NULL;
    double bits = strtod(text, &end);
    if (*end || !(bits > 0 && bits <= 32))
        DIE(EXIT_USAGE, "--bits takes bits per weight, such as 4.5, not \"%s\"", text);
    return bits;
}

static int64_t parse_size(const char *option, const char *text) {
    static const struct {
        const char *name;
        double bytes;
    } UNITS[] = {{"", 1},      {"B", 1},        {"kB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
                 {"TB", 1e12}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
    char *unit = NULL;
    double number = strtod(text, &unit), bytes = 0;
    for (size_t i = 0; i < COUNT(UNITS); i++)
        if (strcasecmp(unit + (*unit == ' '), UNITS[i].name) == 0) bytes = number * UNITS[i].bytes;
    if (!(bytes >= 1 && bytes < 1e18))
        DIE(EXIT_USAGE, "--%s takes a size such as 500MB or 5GB, not \"%s\"", option, text);
    return (int64_t)(bytes + 0.01); // 4.1 times 1000 falls just short of 4100
}

static void set_shape(struct settings *settings, char *text) {
    if (!strchr(text, 'x'))
        DIE(EXIT_USAGE, "--shape takes NxK, such as 4096x14336, not \"%s\"", text);
    settings->outputs = parse_count("shape", strsep(&text, "x"), INT32_MAX);
    settings->inputs = parse_count("shape", text, INT32_MAX);
}

// The index of `text` among the names, or `count`.
static size_t find_name(const char *text, const char *const *names, size_t count) {
    size_t index = 0;
    while (index < count && strcmp(text, names[index]) != 0) index++;
    return index;
}

static void set_precision(struct settings *settings, const char *text) {
    size_t found = find_name(text, PRECISION_NAMES, PRECISIONS);
    bool both = strcmp(text, "both") == 0;
    if (found == PRECISIONS && !both)
        DIE(EXIT_USAGE, "--precision takes accurate, fast or both, not \"%s\"", text);
    settings->first_precision = both ? NIB_ACCURATE : (nib_precision)found;
    settings->last_precision = both ? NIB_FAST : (nib_precision)found;
}

static void set_dtype(struct settings *settings, const char *text) {
    size_t found = find_name(text, DTYPE_NAMES, DTYPES);
    if (found == DTYPES) DIE(EXIT_USAGE, "--dtype takes f32, f16 or bf16, not \"%s\"", text);
    settings->dtype = (nib_dtype)found;
}

static void set_option(struct settings *settings, const struct option *option, char *value) {
    switch (option->val) {
    case 'i': settings->isa = value; break;
    case 'r': settings->rounding = value; break;
    case 'o': settings->output = value; break;
    case 'T': settings->target = value; break;
    case 'a': settings->against = value; break;
    case 'l': settings->loader = value; break;
    case 'M': settings->imatrix = value; break;
    case 'F': settings->force = true; break;
    case 'n': settings->tensors = true; break;
    case 'I': add_ignored(settings, value); break;
    case 'S': settings->shard_bytes = parse_size(option->name, value); break;
    case 'z': settings->file_bytes = parse_size(option->name, value); break;
    case 'b': settings->bits = parse_bits(value); break;
    case 'E': add_rules(settings, value); break;
    case 'V': settings->device = value; break;
    case 'K': settings->tokens = parse_count(option->name, value, INT32_MAX); break;
    case 'D':
        settings->has_seed = true;
        settings->seed = parse_whole(option->name, value, 0, UINT32_MAX);
        break;
    case 'c':
        settings->calibrates = true;
        settings->text = value;
        break;
    case 'f': add_formats(settings, value); break;
    case 'm': add_rows(settings, value); break;
    case 's': set_shape(settings, value); break;
    case 'p': set_precision(settings, value); break;
    case 'd': set_dtype(settings, value); break;
    case 't': settings->threads = (int)parse_count(option->name, value, MAX_THREADS); break;
    case 'e': settings->experts = parse_count(option->name, value, MAX_EXPERTS); break;
    default: settings->top_k = parse_count(option->name, value, MAX_EXPERTS); break;
    }
}

static _Noreturn void refuse(const struct command *command, const char *what, const char *word) {
    DIE(EXIT_USAGE, "%s \"%s\"; see nibblas %s --help", what, word, command->name);
}

static bool takes(const struct command *command, const char *name) {
    char words[256];
    (void)snprintf(words, sizeof words, " %s ", command->options);
    return strstr(words, phrase(" %s ", name).text) != NULL;
}

bool parse_settings(const struct command *command, int count, char **arguments,
                    struct settings *settings) {
    *settings = (struct settings){.last_precision = NIB_FAST, .dtype = NIB_BF16};
    const char *loose_text = NULL; // the word after --calibrate, which may be the model instead
    for (;;) {
        int code = getopt_long(count, arguments, ":ho:", OPTIONS, NULL);
        if (code == -1) break;
        if (code == 'h') return false;
        if (code == ':') refuse(command, "no value for", arguments[optind - 1]);
        if (code == '?') {
            bool is_long = strncmp(arguments[optind - 1], "--", 2) == 0;
            refuse(command, "unknown option",
                   is_long ? arguments[optind - 1] : phrase("-%c", optopt).text);
        }
        const struct option *option = OPTIONS;
        while (option->val != code) option++;
        if (code == 'c' && !optarg && optind < count && arguments[optind][0] != '-')
            loose_text = optarg = arguments[optind++];
        if (code == 'j')
            settings->json = true;
        else if (takes(command, option->name))
            set_option(settings, option, optarg);
        else
            refuse(command, "this command does not take", phrase("--%s", option->name).text);
    }
    if (command->takes_path && optind < count) settings->path = arguments[optind++];
    if (!settings->path && loose_text) {
        settings->path = loose_text;
        settings->text = NULL;
    }
    if (optind < count) refuse(command, "unexpected argument", arguments[optind]);
    return true;
}

void release_settings(struct settings *settings) {
    free((void *)settings->ignore);
    free(settings->rules);
}

nib_context *create_context(const char *isa, int threads) {
    nib_context_options options = {.size = sizeof options, .threads = threads, .isa = isa};
    nib_context *context = NULL;
    nib_status status = nib_context_create(&options, &context);
    must(context, status);
    return context;
}
