// Runs the experts of an MoE layer. The (row, choice) pairs are sorted by expert, so each expert's weights are read once.
//
// md_linear gives a row the same bits in any batch and on any pool, and a row's outputs are added in the order of its
// choices. So the result does not depend on the batch, or on how the experts are divided between threads.
#include "experts.h"

#define MEMORY_BOUND_ROWS 16  // reading an expert's weights takes about as long as multiplying this many rows by them

typedef struct {
    const Experts *experts;
    const AdapterRows *adapters;
    const float *x, *weights;
    float *y;
    long width;
    int top_k, accumulate;
    int *starts;     // [experts + 1]: each one's first place
    int *rows;       // for each place: its row
    int *places;     // for each pair: its place
    int *alone;      // the experts that each run on one thread
    float *outputs;  // [places][width]
} Job;

// One expert's share of a job.
typedef struct {
    const Job *job;
    const int *rows;
    long inner;
    float *inputs, *gate_up, *activated;
} Run;

static void gather_row(const void *argument, int row, int thread) {
    const Run *run = argument;
    const long width = run->job->width;
    memcpy(run->inputs + row * width, run->job->x + run->rows[row] * width, 4 * width);
}

static void activate_row(const void *argument, int row, int thread) {
    const Run *run = argument;
    const ExpertActivation a = run->job->experts->activation;
    const long inner = run->inner;
    const float *gates = run->gate_up + 2 * row * inner, *ups = gates + inner;
    const vf limit = splat(a.limit);
    for (long i = 0; i < inner; i += LANES) {
        vf gate = load_some(gates + i, inner - i, 0), up = load_some(ups + i, inner - i, 0);
        gate = blend(gate > limit, limit, gate);
        up = blend(up > limit, limit, blend(up < -limit, -limit, up));
        store_some(run->activated + row * inner + i, inner - i, gate * sigmoid(gate * (gate * a.cubic * gate + a.slope)) * (up + a.offset));
    }
}

// Describes the adapters of one expert's rows. `room` holds 1 + LORA_TILE integers for each row.
static AdapterRows tile_adapters(const Run *run, int rows, int expert, int count, int32_t *room) {
    int32_t *tiles = memset(room + rows, -1, 4L * rows * LORA_TILE);
    int tile = -1, filled = 0;
    for (int row = 0; row < rows; row++) {
        const int adapter = run->job->adapters->adapters[run->rows[row]];
        room[row] = adapter ? (adapter - 1) * count + expert + 1 : 0;
        if (!adapter) continue;
        if (tile < 0 || filled == LORA_TILE || room[row] != room[tiles[tile * LORA_TILE]]) tile++, filled = 0;
        tiles[tile * LORA_TILE + filled++] = row;
    }
    return (AdapterRows){room, tiles, tile + 1};
}

// Runs one expert on `pool`, with the buffers of `thread`.
static void run_expert(const Job *job, int expert, ThreadPool *pool, int thread) {
    const Experts *experts = job->experts;
    const long first = job->starts[expert], rows = job->starts[expert + 1] - first;
    Run run = {.job = job, .rows = job->rows + first, .inner = experts->down[expert].inputs};
    run.inputs = get_scratch(experts->serial[thread], FORWARD_SCRATCH, 4 * rows * (job->width + 3 * run.inner + 1 + LORA_TILE));
    run.gate_up = run.inputs + rows * job->width;
    run.activated = run.gate_up + 2 * rows * run.inner;
    const int routed = experts->routed_lora.count;
    const ExpertLora lora = !job->adapters ? (ExpertLora){0} : expert < routed ? experts->routed_lora : experts->shared_lora;
    AdapterRows adapters = {0};
    if (lora.gate_up || lora.down)
        adapters = tile_adapters(&run, rows, expert < routed ? expert : 0, lora.count, (int32_t *)(run.activated + rows * run.inner));
    parallel_for(pool, rows, gather_row, &run);
    md_linear(pool, &experts->gate_up[expert], run.inputs, rows, run.gate_up, 0);
    md_lora(pool, lora.gate_up, &adapters, run.inputs, rows, run.gate_up);
    parallel_for(pool, rows, activate_row, &run);
    md_linear(pool, &experts->down[expert], run.activated, rows, job->outputs + first * job->width, 0);
    md_lora(pool, lora.down, &adapters, run.activated, rows, job->outputs + first * job->width);
}

static void run_alone(const void *argument, int task, int thread) {
    const Job *job = argument;
    run_expert(job, job->alone[task], job->experts->serial[thread], thread);
}

static void sum_row(const void *argument, int row, int thread) {
    const Job *job = argument;
    const long width = job->width, first = (long)row * job->top_k;
    float *y = job->y + row * width;
    for (long i = 0; i < width; i += LANES) {
        vf sum = {0};
        for (long pair = first; pair < first + job->top_k; pair++)
            sum += load_some(job->outputs + job->places[pair] * width + i, width - i, 0) * job->weights[pair];
        if (job->accumulate) sum += load_some(y + i, width - i, 0);
        store_some(y + i, width - i, sum);
    }
}

// A counting sort, which keeps each expert's rows in order.
static void sort_pairs(const Job *job, const int32_t *indices, int pairs) {
    const int count = job->experts->count;
    memset(job->starts, 0, (count + 1) * sizeof(int));
    for (int pair = 0; pair < pairs; pair++) job->starts[indices[pair]]++;
    for (int expert = 1; expert <= count; expert++) job->starts[expert] += job->starts[expert - 1];
    for (int pair = pairs - 1; pair >= 0; pair--) {
        job->places[pair] = --job->starts[indices[pair]];
        job->rows[job->places[pair]] = pair / job->top_k;
    }
}

// An estimate of an expert's time, which is 0 if no row chose it.
static long cost_of(const Job *job, int expert) {
    const long rows = job->starts[expert + 1] - job->starts[expert];
    return rows ? (rows + MEMORY_BOUND_ROWS) * job->experts->down[expert].inputs : 0;
}

void md_experts(ThreadPool *pool, const Experts *experts, const AdapterRows *adapters, const float *x, int rows, int top_k,
                const float *weights, const int32_t *indices, float *y, int accumulate) {
    const long count = experts->count, pairs = (long)rows * top_k, width = experts->down->outputs, threads = thread_count(pool);
    Job job = {.experts = experts, .adapters = adapters, .x = x, .weights = weights, .y = y, .width = width, .top_k = top_k, .accumulate = accumulate};
    job.outputs = get_scratch(experts->serial[threads], LINEAR_SCRATCH, 4 * (pairs * (width + 2) + 2 * count + 1));
    job.rows = (int *)(job.outputs + pairs * width), job.places = job.rows + pairs;
    job.alone = job.places + pairs, job.starts = job.alone + count;
    sort_pairs(&job, indices, pairs);

    // An expert on one thread needs no barriers. But a costly one, or the last few, would leave the other threads idle.
    long total = 0, alone = 0;
    for (int expert = 0; expert < count; expert++) total += cost_of(&job, expert);
    for (int expert = 0; expert < count; expert++) {
        const long cost = cost_of(&job, expert);
        if (2 * threads * cost > total) run_expert(&job, expert, pool, 0);
        else if (cost) job.alone[alone++] = expert;
    }
    while (alone % threads) run_expert(&job, job.alone[--alone], pool, 0);
    parallel_for(pool, alone, run_alone, &job);
    parallel_for(pool, rows, sum_row, &job);
}

typedef struct {
    SerialPools serial;
    const Linear *matrices;
    const float *x;
    float *y;
    long rows;
} GroupedJob;

static void multiply_group(const void *argument, int group, int thread) {
    const GroupedJob *job = argument;
    const Linear *matrix = &job->matrices[group];
    md_linear(job->serial[thread], matrix, job->x + group * job->rows * matrix->inputs, job->rows, job->y + group * job->rows * matrix->outputs, 0);
}

void md_grouped_linear(ThreadPool *pool, SerialPools serial, const Linear *matrices, int groups, const float *x, int rows, float *y) {
    parallel_for(pool, groups, multiply_group, &(GroupedJob){serial, matrices, x, y, rows});
}
