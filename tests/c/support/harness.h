// Runs cmocka tests on every tier, and frees what each test made.
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <nibblas/nibblas.h>

// clang-format off: cmocka.h needs these three first
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <cmocka.h>
// clang-format on

#define COUNT(array) (sizeof(array) / sizeof *(array))

// Made anew for each test, with three threads, on the tier under test or else on the best.
extern nib_context *context;

#define TEST(name) cmocka_unit_test_setup_teardown(name, begin_test, end_test)
int begin_test(void **state);
int end_test(void **state);

#define RUN_ON_EVERY_TIER(tests) run_on_every_tier(tests, COUNT(tests))
int run_on_every_tier(const struct CMUnitTest *tests, size_t count);

// Fails the test, with the message in `context`, unless the call succeeds.
#define OK(call) assert_ok(call, #call, __FILE__, __LINE__)
void assert_ok(nib_status status, const char *call, const char *file, int line);

// Names the case that a loop has reached. It is printed if the test fails.
__attribute__((format(printf, 1, 2))) void set_case(const char *format, ...);

// Replaces `context` with one that has these options, on the tier under test.
void use_context(nib_context_options options);

// A context for the caller to destroy.
nib_context *new_context(nib_context_options options);

// Has release_all destroy the weight.
nib_weight *keep(nib_weight *weight);

// Releases every buffer and kept weight. The end of a test does so too.
void release_all(void);

// These draw from a sequence that starts again with each test, or from a seed.
void seed_random(uint64_t seed);
int64_t random_below(int64_t limit);
double random_between(double low, double high);

#endif
