#include "rewrite/workers.h"

#include "container/watch.h"
#include "runtime/numbers.h"

#include <stdatomic.h>
#include <time.h>

// More threads than this only wait for the disk, and each holds a few pieces' worth of memory.
enum { MOST_WORKERS = 32 };

static const double ROUND_SECONDS = 0.05; // between calls for progress

struct schedule {
    struct thread {
        struct worker worker;
        nib_status status;
        size_t last_piece;
    } threads[MOST_WORKERS];
    int count;
    struct piece *pieces;
    atomic_size_t next;
    size_t end; // of this round
    double deadline;
};

nib_status nib_add_pieces(struct pool *pool, struct list *pieces, struct piece piece, int64_t count,
                          int64_t step) {
    int64_t bytes_each = count ? piece.bytes / count : 0;
    for (int64_t first = 0; first < count; first += step) {
        piece.range = (nib_range){first, smaller(first + step, count)};
        piece.bytes = bytes_each * (piece.range.end - first);
        NEED(nib_pool_append(pool, pieces, &piece, sizeof piece));
        piece.waits = false;
    }
    return NIB_OK;
}

int64_t nib_rows_for(int64_t weights, int64_t columns, const nib_format *format) {
    enum { BAND = 32 }; // whole bands of a quantizer, and whole words in every convention
    return round_up(divide_up(weights, larger(columns, 1)), larger(format->block_rows, BAND));
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

void *nib_worker_take(struct worker *worker, int64_t bytes) {
    if (worker->buffers_taken == COUNT(worker->buffers)) return NULL;
    struct buffer *buffer = &worker->buffers[worker->buffers_taken++];
    return nib_grow(worker->context, buffer, (size_t)larger(bytes, 1)) == NIB_OK ? buffer->memory
                                                                                 : NULL;
}

nib_status nib_worker_read(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_quantized *quantized) {
    NEED(worker->buffers_taken < COUNT(worker->buffers));
    struct selection selection;
    TRY(nib_select(worker->context, layer, part, NIB_AXES_UNKNOWN, &selection));
    return nib_read_selection(worker->context, &selection,
                              &worker->buffers[worker->buffers_taken++], quantized);
}

void nib_worker_release(struct worker *worker) {
    nib_drop_band(worker->context, &worker->band);
    for (size_t i = 0; i < COUNT(worker->buffers); i++)
        nib_drop(worker->context, &worker->buffers[i]);
}

static void work(void *argument, int index) {
    struct schedule *schedule = argument;
    struct thread *thread = &schedule->threads[index];
    do {
        thread->last_piece = atomic_fetch_add(&schedule->next, 1);
        if (thread->last_piece >= schedule->end) return;
        struct piece *piece = &schedule->pieces[thread->last_piece];
        thread->worker.buffers_taken = 0;
        thread->status = piece->run(&thread->worker, piece);
    } while (thread->status == NIB_OK && now() < schedule->deadline);
}

static nib_status first_failure(nib_context *context, const struct schedule *schedule) {
    const struct thread *first = NULL;
    for (const struct thread *one = schedule->threads; one < schedule->threads + schedule->count;
         one++)
        if (one->status != NIB_OK && (!first || one->last_piece < first->last_piece)) first = one;
    return first ? FAIL(context, first->status, "%s", nib_last_error(first->worker.context))
                 : NIB_OK;
}

static nib_status run_rounds(nib_context *context, struct schedule *schedule, size_t count,
                             nib_progress *progress, void *progress_state) {
    int64_t done = 0, total = 0;
    for (size_t i = 0; i < count; i++) total += schedule->pieces[i].bytes;
    for (size_t first = 0;;) {
        if (progress && !progress(progress_state, done, total))
            return FAIL(context, NIB_CANCELLED, "cancelled");
        if (first == count) return NIB_OK;
        if (schedule->end == first) do
                schedule->end++;
            while (schedule->end < count && !schedule->pieces[schedule->end].waits);
        schedule->next = first;
        schedule->deadline = now() + ROUND_SECONDS;
        TRY(nib_run_tasks(context, schedule->count, work, schedule));
        TRY(first_failure(context, schedule));
        if (nib_watch_has_fired(context)) return nib_watch_check(context, NIB_OK);
        for (; first < schedule->next && first < schedule->end; first++) {
            const struct piece *piece = &schedule->pieces[first];
            done += piece->bytes;
            if (!piece->sum) continue;
            piece->sum->error += piece->energy.error;
            piece->sum->total += piece->energy.total;
            piece->sum->is_estimate |= piece->energy.is_estimate;
        }
    }
}

nib_status nib_run_pieces(nib_context *context, const struct list *pieces, nib_progress *progress,
                          void *progress_state) {
    struct schedule schedule = {.count = (int)smaller(nib_threads(context), MOST_WORKERS),
                                .pieces = pieces->items};
    nib_context_options options = {.size = sizeof options, .threads = 1, .isa = nib_isa(context)};
    nib_status status = NIB_OK;
    for (int i = 0; i < schedule.count && status == NIB_OK; i++)
        status = nib_context_create(&options, &schedule.threads[i].worker.context);
    if (status == NIB_OK)
        status = run_rounds(context, &schedule, pieces->count, progress, progress_state);
    for (int i = 0; i < schedule.count; i++) {
        struct worker *worker = &schedule.threads[i].worker;
        nib_worker_release(worker);
        nib_context_destroy(worker->context);
    }
    return status;
}
