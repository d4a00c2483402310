// Each stress test takes a moment, unless NIBBLAS_STRESS is set.
#ifndef TESTS_STRESS_LENGTH_H
#define TESTS_STRESS_LENGTH_H

#include <stdbool.h>
#include <stdlib.h>

static inline bool is_long_run(void) { return getenv("NIBBLAS_STRESS") != NULL; }

#endif
