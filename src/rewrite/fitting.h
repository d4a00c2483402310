// Which formats an output can hold each layer in.
#ifndef NIB_REWRITE_FITTING_H
#define NIB_REWRITE_FITTING_H

#include "rewrite/choice.h"

// Refuses a format that the output has no place for, or that does not go with the job's rounding.
// It may change the spelling.
nib_status nib_accept_format(struct job *job, const char **format);

enum { MOST_ON_MENU = 24 };

// The names of some formats, which last as long as the job.
struct menu {
    const char *formats[MOST_ON_MENU];
    size_t count;
};

// Choices that must take one format: a module, or all those that a loader reads by one scheme.
struct unit {
    struct list members; // of struct choice *
    bool spans_modules;
};

static inline struct choice *member_at(const struct unit *unit, size_t index) {
    return ((struct choice **)unit->members.items)[index];
}

// Lists the units of the choices that have no reason.
nib_status nib_list_units(struct job *job, const struct list *choices, struct list *units);

// The formats that a size may choose for a unit. It must have been fitted, to one of `family`.
nib_status nib_menu_for(struct job *job, const struct unit *unit, const char *family,
                        struct menu *menu);

// Moves each choice that its format cannot hold to the nearest that can, or gives it a reason.
nib_status nib_fit_formats(struct job *job, struct list *choices);

#endif
