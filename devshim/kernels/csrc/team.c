/* Runs tasks on torch's own OpenMP threads. They spin after each operator, so a second pool would fight them. */
#include "team.h"

#include <stdlib.h>

#include "kernel.h"

enum { CACHE_LINE = 64 };

static GompParallel *gomp_parallel;
static KmpForkCall *kmp_fork_call;

typedef struct {
    Task *task;
    void *context;
    int64_t count, scratch_bytes, next;
} Team;

void use_threads(GompParallel *gomp, KmpForkCall *kmp) {
    gomp_parallel = gomp;
    kmp_fork_call = kmp;
}

static void work(void *shared) {
    Team *team = shared;
    char *memory = malloc((size_t)team->scratch_bytes + CACHE_LINE);
    if (!memory) return; /* The other threads take its share. */
    void *scratch = memory + (CACHE_LINE - (uintptr_t)memory % CACHE_LINE);
    for (int64_t index; (index = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->count;)
        team->task(team->context, index, scratch);
    free(memory);
}

static void work_for_kmp(int32_t *global_thread, int32_t *local_thread, void *shared) {
    (void)global_thread, (void)local_thread;
    work(shared);
}

enum Status run_tasks(Task *task, void *context, int64_t count, int64_t threads, int64_t scratch_bytes) {
    static KmpLocation location = {.flags = 2, .source = ";unknown;unknown;0;0;;"};
    Team team = {task, context, count, scratch_bytes, 0};
    /* The team is always whole: GNU OpenMP ends the threads that a smaller one leaves out. */
    if (threads > 1 && count > 1 && gomp_parallel)
        gomp_parallel(work, &team, (unsigned)threads, 0);
    else if (threads > 1 && count > 1 && kmp_fork_call)
        kmp_fork_call(&location, 1, work_for_kmp, &team); /* torch has given this runtime its thread count. */
    else
        work(&team);
    return team.next >= count ? DONE : NO_MEMORY;
}
