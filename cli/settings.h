// The command line, and the commands that act on it.
#ifndef NIBBLAS_CLI_SETTINGS_H
#define NIBBLAS_CLI_SETTINGS_H

#include "output.h"

#include <nibblas/rewrite.h>

enum { MAX_LIST = 64, PRECISIONS = 2, DTYPES = 3 };

extern const char *const PRECISION_NAMES[PRECISIONS];
extern const char *const DTYPE_NAMES[DTYPES];

// A number is zero, and a pointer null, where the command line said nothing.
struct settings {
    const char *path, *isa, *rounding, *output, *target, *against, *loader, *imatrix;
    bool json, force, tensors;
    const char **ignore;    // from malloc
    nib_format_rule *rules; // likewise
    size_t ignore_count, rule_count;
    double bits;
    int64_t file_bytes, shard_bytes;
    bool calibrates, has_seed;
    const char *text, *device;
    int64_t tokens, seed;
    int threads;
    const char *formats[MAX_LIST];
    size_t format_count;
    int64_t rows[MAX_LIST];
    size_t row_count;
    nib_precision first_precision, last_precision;
    nib_dtype dtype;
    int64_t outputs, inputs, experts, top_k;
};

struct command {
    const char *name, *summary, *help;
    const char *options; // the names of those that it takes beside --json and --help
    bool takes_path;
    void (*check)(const struct settings *settings); // if set, it runs before any download
    exit_code (*run)(nib_context *context, const struct settings *settings);
};

extern const struct command INFO, INSPECT, QUANTIZE, CONVERT, CHECK, BENCH;

// `arguments` begins with the command's name. Returns false when they ask for help.
bool parse_settings(const struct command *command, int count, char **arguments,
                    struct settings *settings);

void release_settings(struct settings *settings);

// Adds the formats of a comma-separated list, which it cuts up and keeps.
void add_formats(struct settings *settings, char *list);

nib_context *create_context(const char *isa, int threads);

#endif
