// CPU contexts, and the calls that every context answers.
#include "cpu/cpu.h"
#include "ops/checks.h"
#include "runtime/parallel.h"
#include "runtime/system.h"

#include <stdlib.h>

enum { MOST_THREADS = 1024 };

const char *nib_version(void) { return NIB_VERSION; }

const char *nib_status_name(nib_status status) {
    static const char *const NAMES[] = {
        "ok",        "invalid argument", "unsupported", "out of memory",
        "I/O error", "bad file",         "cancelled",   "output exists"};
    return (unsigned)status < COUNT(NAMES) ? NAMES[status] : "unknown status";
}

static void *allocate_by_default(void *state, size_t bytes, size_t alignment) {
    (void)state;
    return nib_system_allocate(bytes, alignment);
}

static void release_by_default(void *state, void *memory) {
    (void)state;
    free(memory);
}

static nib_status choose_tier(nib_context *context, const char *cap) {
    const char *origin = cap ? "isa" : "NIBBLAS_ISA";
    if (!cap) cap = getenv("NIBBLAS_ISA");
    const struct tier *tier = nib_tier_up_to(cap && *cap ? cap : NULL);
    REQUIRE(context, tier,
            "%s is \"%.64s\", which names no tier; this machine runs portable up to %s", origin,
            cap, context->tier->name);
    context->tier = tier;
    return NIB_OK;
}

static nib_status configure(nib_context *context, const nib_context_options *given) {
    nib_context_options options;
    TRY(read_options(context, given, &options, sizeof options));
    TRY(check_allocator(context, &options.allocator));
    if (options.allocator.allocate) context->allocator = options.allocator;
    context->parallel_for = options.parallel_for;
    context->pool = options.pool;
    TRY(nib_set_threads(context, options.threads));
    return choose_tier(context, options.isa);
}

nib_status nib_context_create(const nib_context_options *options, nib_context **context) {
    REQUIRE_CONTEXT(context);
    nib_context made = {
        .backend = &nib_cpu_backend,
        .tier = nib_tier_up_to(NULL),
        .allocator = {allocate_by_default, release_by_default, NULL},
        .threads = 1,
        .openmp_process = nib_system_is_forked() ? 0 : nib_system_process(),
    };
    nib_status status = configure(&made, options);
    made.host_allocator = made.allocator;
    void *memory = NULL;
    *context = NULL;
    TRY(nib_allocate(&made, sizeof made, &memory));
    *context = memory;
    **context = made;
    return status;
}

void nib_context_destroy(nib_context *context) {
    if (!context) return;
    if (context->scratch) context->allocator.release(context->allocator.state, context->scratch);
    if (context->backend->close) context->backend->close(context);
    context->host_allocator.release(context->host_allocator.state, context);
}

const char *nib_last_error(const nib_context *context) {
    return context ? context->message : "the context is NULL, or there was no memory to create it";
}

nib_status nib_set_threads(nib_context *context, int threads) {
    REQUIRE_CONTEXT(context);
    TRY(nib_check_count(context, "threads", threads, 0, MOST_THREADS));
    context->threads = threads ? threads : (int)smaller(nib_system_cpus(), MOST_THREADS);
    context->processors = nib_count_processors();
    return NIB_OK;
}

int nib_threads(const nib_context *context) { return context ? context->threads : 0; }

int nib_ready_threads(const nib_context *context) {
    return context ? nib_free_threads(context) : 0;
}

nib_status nib_run_tasks(nib_context *context, int count, nib_task *task, void *argument) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, task);
    TRY(nib_check_count(context, "count", count, 0, context->threads));
    nib_run_workers(context, count, task, argument);
    return NIB_OK;
}

const char *nib_isa(const nib_context *context) {
    if (!context) return NULL;
    return context->tier ? context->tier->name : context->backend->name;
}

const char *nib_isa_at(size_t index) {
    const struct tier *tier = nib_tier_at(index);
    return tier ? tier->name : NULL;
}
