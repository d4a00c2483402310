#include "check.h"

#include "json.h"

#include <math.h>
#include <string.h>

enum { MOST_COMPLAINTS = 3 }; // for one format on one tier

void judge(const struct check *check, struct tier_check *tier, bool passed, const char *fault) {
    tier->comparisons++;
    if (passed || ++tier->failures > MOST_COMPLAINTS) return;
    complain("%s on %s, %s: %s", check->format, nib_isa(tier->context), check->subject, fault);
}

static void print_heading(const struct check *check) {
    printf("%-20s", "format");
    for (size_t i = 0; i < check->tier_count; i++)
        printf(" %-9s", nib_isa(check->tiers[i].context));
    printf(" worst error / promise\n");
}

static void print_format(const struct check *check) {
    double worst[PRECISIONS] = {0};
    printf("%-20s", check->format);
    for (size_t i = 0; i < check->tier_count; i++) {
        const struct tier_check *tier = &check->tiers[i];
        printf(" %-9s", tier->failures ? "FAILED" : "ok");
        for (int p = 0; p < PRECISIONS; p++) worst[p] = fmax(worst[p], tier->worst[p]);
    }
    printf(" accurate %.2f, fast %.2f\n", worst[NIB_ACCURATE], worst[NIB_FAST]);
    (void)fflush(stdout);
}

static void write_format(json_object *results, const struct check *check) {
    for (size_t i = 0; i < check->tier_count; i++) {
        const struct tier_check *tier = &check->tiers[i];
        json_object *json = add_object(results, NULL);
        add_string(json, "format", check->format);
        add_string(json, "isa", nib_isa(tier->context));
        add_integer(json, "comparisons", tier->comparisons);
        add_integer(json, "failures", tier->failures);
        json_object *worst = add_object(json, "worst_error_over_promise");
        for (int p = 0; p < PRECISIONS; p++) add_number(worst, PRECISION_NAMES[p], tier->worst[p]);
    }
}

static void check_format(struct check *check, const char *format, struct tier_check *total) {
    check->format = format;
    check->seed = 1;
    for (size_t i = 0; i < check->tier_count; i++)
        check->tiers[i] = (struct tier_check){.context = check->tiers[i].context};
    check_quantizers(check);
    check_products(check);
    for (size_t i = 0; i < check->tier_count; i++) {
        total->comparisons += check->tiers[i].comparisons;
        total->failures += check->tiers[i].failures;
    }
}

// Every tier up to the one that the context chose.
static void create_tiers(struct check *check, const nib_context *context) {
    const char *isa = NULL;
    do {
        isa = nib_isa_at(check->tier_count);
        check->tiers[check->tier_count++].context = create_context(isa, nib_threads(context));
    } while (strcmp(isa, nib_isa(context)) != 0);
}

static exit_code run_check(nib_context *context, const struct settings *given) {
    struct settings settings = *given;
    char all[] = "all";
    if (settings.format_count == 0) add_formats(&settings, all);
    for (size_t i = 0; i < settings.format_count; i++)
        must(context, nib_format_describe(context, settings.formats[i], &(nib_format){0}));

    struct check check = {0};
    struct tier_check total = {0};
    json_object *json = settings.json ? new_object() : NULL;
    json_object *results = json ? add_array(json, "results") : NULL;
    create_tiers(&check, context);
    if (!settings.json) print_heading(&check);
    for (size_t i = 0; i < settings.format_count; i++) {
        check_format(&check, settings.formats[i], &total);
        settings.json ? write_format(results, &check) : print_format(&check);
    }
    if (settings.json) {
        add_boolean(json, "passed", total.failures == 0);
        print_json(json);
    } else {
        printf("\n%" PRId64 " of %" PRId64 " comparisons passed\n",
               total.comparisons - total.failures, total.comparisons);
    }
    for (size_t i = 0; i < check.tier_count; i++) nib_context_destroy(check.tiers[i].context);
    return total.failures ? EXIT_WRONG_RESULT : EXIT_OK;
}

const struct command CHECK = {
    .name = "check",
    .summary = "compare every kernel that this CPU runs with a float64 reference",
    .help = "usage: nibblas check [--format LIST] [--isa TIER] [--threads N] [--json]\n\n"
            "Runs the quantizers, the dense and expert products and the fused MoE layer on every\n"
            "tier of this CPU. Each result must be within the promised error of a float64\n"
            "reference, and have the same bits wherever that is promised. Exits with 1 if not.\n\n"
            "  --format LIST  formats, separated by commas (default: all)\n"
            "  --isa TIER     the highest tier to check (default: $NIBBLAS_ISA, else the best)\n"
            "  --threads N    (default: the CPUs that this process may use)\n"
            "  --json         print one JSON object\n\n"
            "examples:\n"
            "  nibblas check\n"
            "  nibblas check --format nvfp4,uint4-g48 --threads 7\n",
    .options = "format isa threads",
    .run = run_check,
};
