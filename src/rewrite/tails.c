#include "rewrite/tails.h"

#include <ctype.h>
#include <linkhash.h>

static const char SEVERAL[] = "several";

static nib_status add_name(struct tails *tails, const char *name, const char *format) {
    for (const char *tail = name; *tail; tail++) {
        if (tail > name && tail[-1] != '.') continue;
        struct lh_entry *known = lh_table_lookup_entry(tails->owners, tail);
        if (!known)
            NEED(lh_table_insert(tails->owners, tail, format) == 0);
        else if (!same(lh_entry_v(known), format))
            known->v = SEVERAL;
    }
    return NIB_OK;
}

nib_status nib_open_tails(const struct job *job, struct tails *tails) {
    NEED(tails->owners = lh_kchar_table_new(64, NULL));
    for (size_t i = 0; i < job->targets.count; i++)
        TRY(add_name(tails, target_at(job, i)->source.name, target_at(job, i)->stored.format));
    for (size_t i = 0; i < job->floats.count; i++) TRY(add_name(tails, float_at(job, i), "float"));
    return NIB_OK;
}

void nib_close_tails(struct tails *tails) {
    if (tails->owners) lh_table_free(tails->owners);
}

const char *nib_tail_of(const struct tails *tails, const char *name) {
    const char *tail = last_part(name, '.');
    for (const char *part = tail; part > name; part--)
        if (part[-1] == '.' && isdigit((unsigned char)*part)) tail = part;
    void *owner = NULL;
    while (tail[strspn(tail, "0123456789.")] == '\0' ||
           (lh_table_lookup_ex(tails->owners, tail, &owner) && owner == SEVERAL)) {
        if (tail == name) return NULL;
        do tail--;
        while (tail > name && tail[-1] != '.');
    }
    return tail;
}
