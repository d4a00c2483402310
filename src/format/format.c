// Finds a format by its name, and says how far it reaches.
#include "format/format.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DESCRIPTOR_COUNT = sizeof DESCRIPTORS / sizeof *DESCRIPTORS };

const char *nib_format_at(size_t index) {
    static const char *const NAMES[] = {COMMON_FORMATS};
    return index < sizeof NAMES / sizeof *NAMES ? NAMES[index] : NULL;
}

static bool is_family(const struct descriptor *descriptor) {
    return descriptor->name[strlen(descriptor->name) - 1] == '-';
}

// Reads "channel" as 0, or "g128" as 128. Returns what follows, or NULL if it is neither.
static const char *read_group(const char *text, int64_t *group) {
    static const char CHANNEL[] = "channel";
    if (strncmp(text, CHANNEL, strlen(CHANNEL)) == 0) return text + strlen(CHANNEL);
    if (text[0] != 'g' || text[1] < '1' || text[1] > '9') return NULL;
    char *end = NULL;
    *group = strtoll(text + 1, &end, 10);
    return end;
}

static bool is_named(const struct descriptor *descriptor, const char *name, int64_t *group) {
    size_t length = strlen(descriptor->name);
    *group = 0;
    if (strncmp(name, descriptor->name, length) != 0) return false;
    const char *rest = is_family(descriptor) ? read_group(name + length, group) : name + length;
    return rest && strcmp(rest, descriptor->ending) == 0;
}

static void list_names(char *problem, size_t bytes) {
    size_t used = (size_t)snprintf(problem, bytes, "expected ");
    for (int i = 0; i < DESCRIPTOR_COUNT && used < bytes; i++)
        if (!is_family(&DESCRIPTORS[i]))
            used += (size_t)snprintf(problem + used, bytes - used, "%s, ", DESCRIPTORS[i].name);
    if (used < bytes)
        (void)snprintf(
            problem + used, bytes - used,
            "or integers of 2 to 6 or 8 bits, such as int4-g128, int8-channel, uint4-g32 or "
            "uint4-g64-offset");
}

bool nib_format_parse(const char *name, nib_format *format, enum rule_kind *rule, char *problem,
                      size_t problem_bytes) {
    for (int i = 0; i < DESCRIPTOR_COUNT; i++) {
        int64_t group = 0;
        if (!is_named(&DESCRIPTORS[i], name, &group)) continue;
        if (group > MOST_COLUMNS || group % UNIT) {
            (void)snprintf(problem, problem_bytes, "the group size is %s",
                           group > MOST_COLUMNS ? "over 2^24" : "not a multiple of 16");
            return false;
        }
        struct descriptor descriptor = DESCRIPTORS[i];
        for (struct listed_plane *plane = descriptor.planes; group && plane->format.entry; plane++)
            plane->format.block_columns = group;
        *format = format_of(descriptor);
        *rule = descriptor.rule;
        return true;
    }
    list_names(problem, problem_bytes);
    return false;
}

float nib_reach_of(const struct view *view, nib_dtype source) {
    const nib_format *format = &view->format;
    nib_entry codes = format->planes[NIB_PLANE_CODES].entry;
    if (codes == NIB_ENTRY_BF16 && source == NIB_F32) return nextafterf(0x1.FFp127f, 0);
    if (source == NIB_F16) return INFINITY;
    if (codes == NIB_ENTRY_F16) return nextafterf(65520, 0);
    return view->scale_type == SCALE_F16 ? f16_reach(format) : INFINITY;
}
