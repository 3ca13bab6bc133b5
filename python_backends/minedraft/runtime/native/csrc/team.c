// A thread pool for jobs of microseconds. The caller works too and waits only for tasks that
// have begun, so a helper that has lost its core delays nobody.
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

// Bridges the gap between the passes of one drafter call; after it an idle helper sleeps.
#define SPIN_NANOSECONDS 200000

// Each thread starts on its own run of tasks, which keeps its memory reads sequential.
typedef struct {
    _Alignas(64) atomic_int next;
    int end, index;
    pthread_t thread;
    Team *team;
} Member;

struct Team {
    int size;
    Task *run;
    const void *job;
    atomic_uint generation;  // odd while a job is open
    atomic_int inside, asleep, closing;
    void *scratch[SCRATCH_COUNT];
    size_t scratch_bytes[SCRATCH_COUNT];
    Member members[];
};

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000L + now.tv_nsec;
}

static void relax(unsigned spins) {
    if (spins % 256 == 0) sched_yield();
    else _mm_pause();
}

static void work(Team *team, int thread) {
    for (int i = 0; i < team->size; i++) {
        Member *owner = &team->members[(thread + i) % team->size];
        for (int task; (task = atomic_fetch_add(&owner->next, 1)) < owner->end;) team->run(team->job, task, thread);
    }
}

static unsigned await_change(Team *team, unsigned seen) {
    long deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; team->generation == seen; spins++) {
        relax(spins);
        if (spins % 64 == 0 && nanoseconds() > deadline) {
            team->asleep++;
            syscall(SYS_futex, &team->generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
            team->asleep--;
        }
    }
    return team->generation;
}

static void announce(Team *team) {
    team->generation++;
    if (team->asleep) syscall(SYS_futex, &team->generation, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void *help(void *argument) {
    Member *self = argument;
    Team *team = self->team;
    for (unsigned seen = 0;;) {
        seen = await_change(team, seen);
        if (team->closing) return NULL;
        if (seen % 2 == 0) continue;
        // Enter first, then look again: the caller closes first, then looks at `inside`.
        team->inside++;
        if (team->generation == seen) work(team, self->index);
        team->inside--;
    }
}

void team_run(Team *team, int tasks, Task *run, const void *job) {
    if (team->size == 1 || tasks == 1) {
        for (int task = 0; task < tasks; task++) run(job, task, 0);
        return;
    }
    team->run = run;
    team->job = job;
    for (long i = 0; i < team->size; i++) {
        team->members[i].next = i * tasks / team->size;
        team->members[i].end = (i + 1) * tasks / team->size;
    }
    announce(team);
    work(team, 0);
    team->generation++;
    for (unsigned spins = 1; team->inside; spins++) relax(spins);
}

int team_size(const Team *team) { return team->size; }

void *team_scratch(Team *team, enum Scratch which, size_t bytes) {
    if (bytes > team->scratch_bytes[which]) {
        free(team->scratch[which]);
        team->scratch_bytes[which] = ROUND_UP(bytes + bytes / 4, 64);
        team->scratch[which] = aligned_alloc(64, team->scratch_bytes[which]);
        if (!team->scratch[which]) abort();
    }
    return team->scratch[which];
}

// The team is smaller than `size` if the system refuses threads.
EXPORT Team *md_team_open(int size) {
    size_t bytes = sizeof(Team) + size * sizeof(Member);
    Team *team = memset(aligned_alloc(64, bytes), 0, bytes);
    for (team->size = 1; team->size < size; team->size++) {
        Member *member = &team->members[team->size];
        member->index = team->size;
        member->team = team;
        if (pthread_create(&member->thread, NULL, help, member)) break;
    }
    return team;
}

EXPORT void md_team_close(Team *team) {
    team->closing = 1;
    announce(team);
    for (int i = 1; i < team->size; i++) pthread_join(team->members[i].thread, NULL);
    for (int i = 0; i < SCRATCH_COUNT; i++) free(team->scratch[i]);
    free(team);
}

EXPORT int md_lanes(void) { return LANES; }
EXPORT long md_l1_bytes(void) { return sysconf(_SC_LEVEL1_DCACHE_SIZE); }
