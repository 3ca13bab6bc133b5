// A thread pool for jobs that take microseconds. The caller runs tasks too, and waits only for tasks that
// have started, so a worker thread that is descheduled before it joins a job delays nothing.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "amx.h"
#include "kernels.h"

// How long an idle worker spins before it sleeps. It covers the gap between the passes of one drafter call.
#define SPIN_NANOSECONDS 200000
// A worker steals from only this many others. If all read every queue, the traffic would grow with the square of their number.
#define STOLEN_QUEUES 8
#define HUGE_PAGE (2 << 20)

// Each thread starts on its own range of tasks, which keeps its memory reads sequential, and then steals from the others.
typedef struct Worker {
    _Alignas(LINE) atomic_int next;
    atomic_int active;  // it may be running a task
    int end, index;
    struct Worker *queue;  // whose tasks it is running
    pthread_t thread;
    ThreadPool *pool;
} Worker;

struct ThreadPool {
    int size;
    Task *run;
    const void *job;
    atomic_uint generation;  // odd while a job is open
    atomic_int sleeping, closing;
    void *scratch[SCRATCH_COUNT];
    size_t scratch_bytes[SCRATCH_COUNT];
    Worker workers[];
};

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void spin_pause(unsigned spins) {
    if (spins % 256 == 0) sched_yield();
    else _mm_pause();
}

int claim_task(ThreadPool *pool, int thread) {
    Worker *queue = pool->workers[thread].queue;
    int task;
    return queue->next < queue->end && (task = atomic_fetch_add(&queue->next, 1)) < queue->end ? task : -1;
}

// The caller, thread 0, visits every queue, so every task runs even if no worker joins.
static void run_tasks(ThreadPool *pool, int thread) {
    for (int i = 0; i < (thread ? MIN(1 + STOLEN_QUEUES, pool->size) : pool->size); i++) {
        pool->workers[thread].queue = &pool->workers[(thread + i) % pool->size];
        for (int task; (task = claim_task(pool, thread)) >= 0;) pool->run(pool->job, task, thread);
    }
}

static unsigned wait_for_generation(ThreadPool *pool, unsigned seen) {
    long deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; pool->generation == seen; spins++) {
        spin_pause(spins);
        if (spins % 64 == 0 && nanoseconds() > deadline) {
            pool->sleeping++;
            syscall(SYS_futex, &pool->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            pool->sleeping--;
        }
    }
    return pool->generation;
}

static void wake_workers(ThreadPool *pool) {
    pool->generation++;
    if (pool->sleeping) syscall(SYS_futex, &pool->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *worker_main(void *argument) {
    Worker *self = argument;
    ThreadPool *pool = self->pool;
    configure_tiles(AMX_ROWS);
    for (unsigned seen = 0;;) {
        seen = wait_for_generation(pool, seen);
        if (pool->closing) return NULL;
        if (seen % 2 == 0) continue;
        // Set `active` before checking `generation` again. The caller does the reverse, so either it
        // waits for this thread or this thread sees that the job is closed.
        self->active = 1;
        if (pool->generation == seen) run_tasks(pool, self->index);
        atomic_store_explicit(&self->active, 0, memory_order_release);
    }
}

void parallel_for(ThreadPool *pool, int tasks, Task *run, const void *job) {
    configure_tiles(AMX_ROWS);
    if (pool->size == 1 || tasks <= 1) {
        Worker *only = pool->workers[0].queue = &pool->workers[0];
        only->next = 0, only->end = tasks;
        for (int task; (task = claim_task(pool, 0)) >= 0;) run(job, task, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    for (long i = 0; i < pool->size; i++) {
        atomic_store_explicit(&pool->workers[i].next, i * tasks / pool->size, memory_order_relaxed);
        pool->workers[i].end = (i + 1) * tasks / pool->size;
    }
    wake_workers(pool);
    run_tasks(pool, 0);
    pool->generation++;
    for (int i = 1; i < pool->size; i++)
        for (unsigned spins = 1; pool->workers[i].active; spins++) spin_pause(spins);
}

int thread_count(const ThreadPool *pool) { return pool->size; }

void *get_scratch(ThreadPool *pool, enum Scratch which, size_t bytes) {
    if (bytes > pool->scratch_bytes[which]) {
        free(pool->scratch[which]);
        // Kernels write columns of wide matrices, which would miss the TLB in small pages.
        const size_t alignment = bytes < HUGE_PAGE / 2 ? LINE : HUGE_PAGE;
        pool->scratch_bytes[which] = ROUND_UP(bytes + bytes / 4, alignment);
        pool->scratch[which] = aligned_alloc(alignment, pool->scratch_bytes[which]);
        if (!pool->scratch[which]) abort();
        if (alignment == HUGE_PAGE) madvise(pool->scratch[which], pool->scratch_bytes[which], MADV_HUGEPAGE);
    }
    return pool->scratch[which];
}

// The pool is smaller than `size` if the system refuses threads.
EXPORT ThreadPool *md_thread_pool_create(int size) {
    size_t bytes = sizeof(ThreadPool) + size * sizeof(Worker);
    ThreadPool *pool = memset(aligned_alloc(64, bytes), 0, bytes);
    for (pool->size = 1; pool->size < size; pool->size++) {
        Worker *worker = &pool->workers[pool->size];
        worker->index = pool->size;
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, worker_main, worker)) break;
    }
    return pool;
}

EXPORT void md_thread_pool_destroy(ThreadPool *pool) {
    pool->closing = 1;
    wake_workers(pool);
    for (int i = 1; i < pool->size; i++) pthread_join(pool->workers[i].thread, NULL);
    for (int i = 0; i < SCRATCH_COUNT; i++) free(pool->scratch[i]);
    free(pool);
}

EXPORT int md_lanes(void) { return LANES; }
EXPORT long md_l1_bytes(void) { return sysconf(_SC_LEVEL1_DCACHE_SIZE); }
