#include "harness.h"

#include "buffers.h"

#include <stdio.h>

enum { MOST_WEIGHTS = 256 };

nib_context *context;

static const char *tier;
static char current_case[256];
static uint64_t random_state;
static nib_weight *weights[MOST_WEIGHTS];
static size_t weight_count;

int begin_test(void **state) {
    current_case[0] = '\0';
    random_state = 1;
    set_placement(END_AT_GUARD);
    use_context((nib_context_options){.threads = 3});
    return 0;
}

int end_test(void **state) {
    if (current_case[0]) print_message("last case: %s\n", current_case);
    release_all();
    nib_context_destroy(context);
    context = NULL;
    return 0;
}

int run_on_every_tier(const struct CMUnitTest *tests, size_t count) {
    int failures = 0;
    for (size_t i = 0; (tier = nib_isa_at(i)); i++) {
        print_message("tier %s\n", tier);
        failures += _cmocka_run_group_tests(tier, tests, count, NULL, NULL);
    }
    return failures != 0;
}

void assert_ok(nib_status status, const char *call, const char *file, int line) {
    if (status == NIB_OK) return;
    print_error("%s: %s: %s\n", call, nib_status_name(status), nib_last_error(context));
    _fail(file, line);
}

void set_case(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(current_case, sizeof current_case, format, arguments);
    va_end(arguments);
}

nib_context *new_context(nib_context_options options) {
    options.size = sizeof options;
    options.isa = tier;
    nib_context *made = NULL;
    assert_int_equal(nib_context_create(&options, &made), NIB_OK);
    if (tier) assert_string_equal(nib_isa(made), tier);
    return made;
}

void use_context(nib_context_options options) {
    nib_context_destroy(context);
    context = NULL;
    context = new_context(options);
}

nib_weight *keep(nib_weight *weight) {
    assert_true(weight_count < MOST_WEIGHTS);
    weights[weight_count++] = weight;
    return weight;
}

void release_all(void) {
    while (weight_count) nib_weight_destroy(weights[--weight_count]);
    release_buffers();
}

void seed_random(uint64_t seed) { random_state = (seed ^ seed << 31) * 0x9E3779B97F4A7C15U; }

int64_t random_below(int64_t limit) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(random_state >> 32) % limit;
}

double random_between(double low, double high) {
    return low + (high - low) * (double)random_below(1 << 24) / (1 << 24);
}
