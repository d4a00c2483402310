// What a checkpoint's configuration says of its layers: the schemes that they may follow, and the
// rules that name a layer's scheme.
#ifndef NIB_CONVENTIONS_SETTINGS_H
#define NIB_CONVENTIONS_SETTINGS_H

#include "conventions/names.h"
#include "conventions/pattern.h"
#include "conventions/traits.h"
#include "runtime/json.h"

#include <nibblas/checkpoint.h>

// A tensor with a longer name belongs to no layer.
enum { MOST_NAME_BYTES = 1024, NAME_ROOM = MOST_NAME_BYTES + 16 };

enum { MOST_SCHEMES = 64, FORMAT_BYTES = sizeof((nib_stored){0}.format) };

// One way of quantizing layers: a format, and how its tensors are stored.
struct scheme {
    char format[FORMAT_BYTES];
    const char *convention; // NULL for the checkpoint's
    nib_dialect dialect;
    bool unpacked;
    bool one_scale;           // for the whole layer, though the format has more
    bool scale_per_half;      // one for the gate's outputs, and one for the up projection's
    bool fallback;            // for layers that no rule names
    const char *refusal;      // why nibblas cannot follow it, or NULL
    struct pattern_set rules; // that name its layers
};

// It lasts only while the checkpoint is being opened.
struct settings {
    nib_context *context;
    nib_checkpoint *checkpoint;
    nib_config *config; // the checkpoint's, as the pool is
    struct pool *pool;
    const char *path;   // of the file being read, for messages
    json_object *model; // config.json, or NULL
    bool zeros_borrow;
    bool transposes_stacks; // where their shapes do not tell

    struct scheme schemes[MOST_SCHEMES];
    size_t scheme_count;
    struct matcher matcher;
};

// Reads the settings of the method of this name, or refuses it.
nib_status nib_read_method(struct settings *settings, const char *method, json_object *object);

// Adds to the message of a refusal what the user can do instead. Returns NIB_UNSUPPORTED.
nib_status nib_add_way_out(nib_context *context);

// ---- Values ----------------------------------------------------------------------------------

// Whether a value is absent, false, or an empty object or array.
bool nib_is_blank(json_object *value);

// NIB_UNSUPPORTED, with the member's value and what would have been read.
nib_status nib_refuse_member(struct settings *settings, json_object *object, const char *key,
                             const char *expected);

// A string's own text, NULL for null, and the JSON of any other value.
nib_status nib_read_text(json_object *value, const char **text);

// The next four leave their result as it is if there is no such member.
nib_status nib_read_integer(struct settings *settings, json_object *object, const char *key,
                            int64_t *value);
nib_status nib_read_flag(struct settings *settings, json_object *object, const char *key,
                         bool *value);
nib_status nib_read_object(struct settings *settings, json_object *object, const char *key,
                           json_object **value);

// Finds a string among `choices`, which ", " separates, ignoring case. `index` may be NULL.
nib_status nib_read_choice(struct settings *settings, json_object *object, const char *key,
                           const char *choices, int *index);

// Reads the outputs and inputs of a block, as in [128, 128] or "128x128".
nib_status nib_read_block(struct settings *settings, json_object *object, const char *key,
                          int64_t block[2]);

nib_status nib_require_member(struct settings *settings, json_object *object, const char *key);
nib_status nib_require_blank(struct settings *settings, json_object *object, const char *key);

// Whether `text` is among `choices`, as above: its index, or -1.
int nib_find_choice(const char *choices, const char *text);

// ---- Schemes and rules -----------------------------------------------------------------------

// Names an integer format. A group of -1 is a whole row.
nib_status nib_name_integers(struct settings *settings, nib_zero_kind zero, int64_t bits,
                             int64_t group, struct scheme *scheme);

// Names the format of FP8 in the blocks that a member gives.
nib_status nib_name_fp8_blocks(struct settings *settings, json_object *object, const char *key,
                               struct scheme *scheme);

// Names NVFP4, whose scales may each cover several of its groups.
nib_status nib_name_nvfp4(struct settings *settings, int64_t group, struct scheme *scheme);

static inline nib_status name_format(struct scheme *scheme, const char *format) {
    (void)snprintf(scheme->format, sizeof scheme->format, "%s", format);
    return NIB_OK;
}

// Finds or adds an equal scheme.
nib_status nib_add_scheme(struct settings *settings, const struct scheme *scheme,
                          struct scheme **added);

// Adds an override, given the result of reading it. One that is unsupported becomes a scheme that
// refuses only the layers that it names.
nib_status nib_add_override(struct settings *settings, nib_status status,
                            const struct scheme *scheme, struct scheme **added);

nib_status nib_add_fallback(struct settings *settings, struct scheme scheme);

nib_status nib_add_pattern(struct settings *settings, struct scheme *scheme, const char *pattern,
                           int64_t rank);

// Chooses among the schemes that `fits` marks, or gives NULL if the rules do not decide.
nib_status nib_choose_scheme(struct settings *settings, const char *name, const bool *fits,
                             const struct scheme **scheme);

#define MISCONFIGURED(settings, status, ...)                                                       \
    FAIL_IN((settings)->context, (settings)->path, status, __VA_ARGS__)

#endif
