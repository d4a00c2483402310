#include "pools.h"

#include <pthread.h>
#include <stdlib.h>

static void record(struct pool *pool, int count) {
    if (!pool) return;
    pool->calls++;
    if (count > pool->most_tasks) pool->most_tasks = count;
}

void in_order(void *pool, int count, nib_task *task, void *argument) {
    record(pool, count);
    for (int i = 0; i < count; i++) task(argument, i);
}

void in_reverse(void *pool, int count, nib_task *task, void *argument) {
    record(pool, count);
    for (int i = count - 1; i >= 0; i--) task(argument, i);
}

struct job {
    pthread_t thread;
    nib_task *task;
    void *argument;
    int index;
};

static void *run_job(void *argument) {
    const struct job *job = argument;
    job->task(job->argument, job->index);
    return NULL;
}

void on_new_threads(void *pool, int count, nib_task *task, void *argument) {
    record(pool, count);
    struct job jobs[count];
    for (int i = 0; i < count; i++) {
        jobs[i] = (struct job){.task = task, .argument = argument, .index = i};
        if (pthread_create(&jobs[i].thread, NULL, run_job, &jobs[i])) abort();
    }
    for (int i = 0; i < count; i++) pthread_join(jobs[i].thread, NULL);
}
