// The convolution, recurrence and gated norm of a gated delta net. ../../delta_rule.py defines the result.
//
// A task has one key head of one sequence, with the value heads that it serves, so no two tasks share a value.
// Tokens are computed one after another by the same operations, whether new or replayed. So the bits do not depend on
// where passes end.
#include "delta_rule.h"

#include <math.h>

#define VECTORS 4
#define STRIP (VECTORS * LANES)  // columns of a matrix, which stay in the L1 cache for all of a pass's tokens
#define QK_EPSILON 1e-6f

typedef struct {
    const int32_t *table;
    int token, start, end;  // its first token in the pass, and its positions
    int first;              // the first position to replay
    int own, source;        // the state that it writes, and the one that it starts from
    int length, new_length;  // the tokens in the matrices, before and after the pass
    long row;                // its first row in `rows`
} Sequence;

typedef struct {
    const DeltaNet *net;
    const DeltaInputs *inputs;
    const Sequence *sequences;
    // [key_heads][num_rows][width]. A row has one token's query, key, values, b and a. `prepare` turns them into the
    // recurrence's inputs, and b and a into beta and the decay.
    float *rows;
    long num_rows, width;
    float *out;
} Job;

// Where a task's part of the queries, keys, values, b or a is.
typedef struct {
    const Heads *input;
    long column, logged, count;  // the first column in `input` and in the log
} Part;

// The table's entry for the state before `position`. checkpoints/state_table.py has the encoding.
INLINE int entry_before(const DeltaNet *net, const int32_t *table, int position) {
    return position && position % net->block_size == 0 ? table[position / net->block_size - 1] : 0;
}
INLINE int saved_state(const DeltaNet *net, int entry, int odd) { return entry < -1 && (entry & 1) == odd ? net->num_running + (-2 - entry) / 2 : -1; }
INLINE int state_to_save(const DeltaNet *net, const int32_t *table, int position) { return saved_state(net, entry_before(net, table, position), 0); }
INLINE int state_to_restore(const DeltaNet *net, const int32_t *table, int position) { return saved_state(net, entry_before(net, table, position), 1); }

INLINE vf silu(vf x) {
    const vf decay = exp_negative((vf)((vu)x | 0x80000000));
    return x * blend(x > splat(0), splat(1), decay) / (decay + 1);
}

INLINE float sum_of_squares(const float *x, long count) {
    vf squares = {0};
    for (long i = 0; i < count; i += LANES) {
        const vf value = load_some(x + i, count - i, 0);
        squares = fmadd(value, value, squares);
    }
    return sum_lanes(squares);
}

static void narrow(const float *restrict x, long count, void *restrict out, int dtype) {
    uint16_t *halves = out;
    if (dtype == F32) memcpy(out, x, 4 * count);
    else if (dtype == BF16) for (long i = 0; i < count; i++) halves[i] = float_to_bf16(x[i]);
    else for (long i = 0; i < count; i++) halves[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
}

static void widen(const void *restrict x, long count, float *restrict out, int dtype) {
    const uint16_t *halves = x;
    if (dtype == F32) memcpy(out, x, 4 * count);
    else if (dtype == BF16) for (long i = 0; i < count; i++) out[i] = bf16_to_float(halves[i]);
    else for (long i = 0; i < count; i++) out[i] = _cvtsh_ss(halves[i]);
}

static char *log_entry(const DeltaNet *net, long state, int position, long column) {
    const long size = net->conv_size - 1 + net->max_drafts, width = 2L * net->key_heads * net->key_dim + net->value_heads * (net->value_dim + 2L);
    return net->log + ((state * size + position % size) * width + column) * dtype_bytes(net->dtype);
}

// Logs the inputs of positions low..high. `row_0` is where the row of position 0 would be.
static void write_log(const Job *job, const Part *parts, const float *row_0, int state, int low, int high) {
    for (int position = MAX(0, low); position < high; position++) {
        const float *x = row_0 + position * job->width;
        for (int i = 0; i < 5; x += parts[i++].count) narrow(x, parts[i].count, log_entry(job->net, state, position, parts[i].logged), job->net->dtype);
    }
}

// Fills a task's rows with the inputs from the log and from this pass, and updates the logs.
static void gather(const Job *job, const Sequence *s, const Part *parts, float *row_0) {
    const DeltaNet *net = job->net;
    const int history = net->conv_size - 1;
    float rounded[job->width];
    for (int position = s->first - history; position < s->end; position++) {
        float *x = row_0 + position * job->width;
        for (int i = 0; i < 5; x += parts[i++].count) {
            const Part *part = &parts[i];
            if (position < 0) {
                memset(x, 0, 4 * part->count);
            } else if (position < s->start) {
                widen(log_entry(net, s->source, position, part->logged), part->count, x, net->dtype);
            } else {
                narrow(part->input->data + (s->token + position - s->start) * part->input->stride + part->column, part->count, rounded, net->dtype);
                widen(rounded, part->count, x, net->dtype);
            }
        }
    }
    for (int position = s->start + 1, saved; position <= s->end; position++)
        if ((saved = state_to_save(net, s->table, position)) >= 0) write_log(job, parts, row_0, saved, position - history, position);
    const int unlogged = s->source == s->own ? s->start : s->first - history;
    write_log(job, parts, row_0, s->own, MAX(unlogged, s->new_length - history), MIN(s->end, s->new_length + net->max_drafts));
}

// Turns a row's inputs into the recurrence's, in place. It reads the rows before it, so it must run backwards.
static void prepare(const Job *job, const Part *parts, float *row) {
    const DeltaNet *net = job->net;
    const long channels = parts[3].logged - parts[3].column;
    float *x = row;
    for (int i = 0; i < 3; x += parts[i++].count) {
        const long count = parts[i].count;
        for (long c = 0; c < count; c += LANES) {
            vf sum = {0};
            for (int tap = 0; tap < net->conv_size; tap++) {
                const vf input = load_some(x + (tap + 1 - net->conv_size) * job->width + c, count - c, 0);
                sum = fmadd(input, load_some(net->conv + tap * channels + parts[i].column + c, count - c, 0), sum);
            }
            store_some(x + c, count - c, silu(sum));
        }
        if (i == 2) continue;
        const float scale = 1 / sqrtf(sum_of_squares(x, count) + QK_EPSILON) / (i == 0 ? sqrtf(count) : 1);
        for (long c = 0; c < count; c++) x[c] *= scale;
    }
    for (long i = 0, count = parts[3].count, head = parts[3].column; i < count; i++, head++) {
        const float a = x[count + i] + net->dt_bias[head];
        x[i] = 1 / (1 + expf(-x[i]));
        x[count + i] = expf(net->decay_rates[head] * (a > 20 ? a : log1pf(expf(a))));
    }
}

INLINE vf load_columns(const float *x, long columns, int v) { return v * LANES < columns ? load_some(x + v * LANES, columns - v * LANES, 0) : splat(0); }

INLINE void store_columns(float *x, long columns, const vf *values) {
    UNROLL for (int v = 0; v < VECTORS; v++) if (v * LANES < columns) store_some(x + v * LANES, columns - v * LANES, values[v]);
}

// Runs all tokens over the columns from `column` on of one head's matrix. `index` counts the task's value heads.
INLINE void run_strip(const Job *job, const Sequence *s, const float *row_0, int head, int index, long column, long columns) {
    const DeltaNet *net = job->net;
    const long dim = net->key_dim, group = net->value_heads / net->key_heads, state_size = dim * net->value_heads * net->value_dim;
    const long values = 2 * dim + index * net->value_dim + column, beta = 2 * dim + group * net->value_dim + index;
    float *const strips = net->matrices + (head * net->value_dim + column) * dim;  // of state 0
    _Alignas(LINE) vf matrix[dim][VECTORS];
    vf recalled[VECTORS] = {0};  // the matrix times the next token's key

    const float *row = row_0 + s->first * job->width;
    for (long i = 0; i < dim; i++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            matrix[i][v] = s->start ? load_columns(strips + s->source * state_size + i * columns, columns, v) : splat(0);
            recalled[v] = fmadd(splat(row[dim + i]), matrix[i][v], recalled[v]);
        }
    const int unchanged = s->start && s->source == s->own && s->new_length == s->length;
    for (int position = s->first;; position++, row += job->width) {
        const int targets[] = {position == s->new_length && !unchanged ? s->own : -1, position > s->start ? state_to_save(net, s->table, position) : -1};
        for (int t = 0; t < 2; t++)
            for (long i = 0; i < dim && targets[t] >= 0; i++) store_columns(strips + targets[t] * state_size + i * columns, columns, matrix[i]);
        if (position == s->end) return;

        const float *next = position + 1 < s->end ? row + job->width : row;
        const vf decay = splat(row[beta + group]);
        vf update[VECTORS], output[VECTORS] = {0};
        UNROLL for (int v = 0; v < VECTORS; v++) {
            update[v] = (load_columns(row + values, columns, v) - recalled[v] * decay) * row[beta];
            recalled[v] = splat(0);
        }
        for (long i = 0; i < dim; i++) {
            const vf query = splat(row[i]), key = splat(row[dim + i]), next_key = splat(next[dim + i]);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const vf cell = matrix[i][v] = fmadd(key, update[v], matrix[i][v] * decay);
                output[v] = fmadd(query, cell, output[v]);
                recalled[v] = fmadd(next_key, cell, recalled[v]);
            }
        }
        if (position >= s->start)
            store_columns(job->out + ((long)(s->token + position - s->start) * net->value_heads + head) * net->value_dim + column, columns, output);
    }
}

static void gated_norm(const Job *job, long token, int head) {
    const DeltaNet *net = job->net;
    const long dim = net->value_dim;
    float *x = job->out + (token * net->value_heads + head) * dim;
    const float *z = job->inputs->z.data + token * job->inputs->z.stride + head * dim, scale = 1 / sqrtf(sum_of_squares(x, dim) / dim + net->epsilon);
    for (long i = 0; i < dim; i += LANES)
        store_some(x + i, dim - i, load_some(x + i, dim - i, 0) * scale * load_some(net->norm + i, dim - i, 0) * silu(load_some(z + i, dim - i, 0)));
}

static void run_key_head(const void *argument, int task, int thread) {
    const Job *job = argument;
    const DeltaNet *net = job->net;
    const DeltaInputs *inputs = job->inputs;
    const Sequence *s = &job->sequences[task / net->key_heads];
    const long key_head = task % net->key_heads, group = net->value_heads / net->key_heads, head = key_head * group, dim = net->key_dim;
    const long keys = net->key_heads * dim, channels = 2 * keys + (long)net->value_heads * net->value_dim;
    const long query = key_head * dim, values = 2 * keys + head * net->value_dim;
    const Part parts[] = {
        {&inputs->qkv, query, query, dim},
        {&inputs->qkv, keys + query, keys + query, dim},
        {&inputs->qkv, values, values, group * net->value_dim},
        {&inputs->b, head, channels + head, group},
        {&inputs->a, head, channels + net->value_heads + head, group},
    };
    float *row_0 = job->rows + (key_head * job->num_rows + s->row + net->conv_size - 1 - s->first) * job->width;
    gather(job, s, parts, row_0);
    for (int position = s->end - 1; position >= s->first; position--) prepare(job, parts, row_0 + position * job->width);
    for (int index = 0; index < group; index++) {
        long column = 0;
        for (; column + STRIP <= net->value_dim; column += STRIP) run_strip(job, s, row_0, head + index, index, column, STRIP);
        if (column < net->value_dim) run_strip(job, s, row_0, head + index, index, column, net->value_dim - column);
        for (int token = s->token; token < s->token + s->end - s->start; token++) gated_norm(job, token, head + index);
    }
}

void md_delta_rule(ThreadPool *pool, const DeltaNet *net, const AttentionMetadata *metadata, const int32_t *committed_ends,
                   const DeltaInputs *inputs, float *out) {
    const long group = net->value_heads / net->key_heads, out_width = (long)net->value_heads * net->value_dim;
    Sequence *sequences = get_scratch(pool, SPAN_SCRATCH, metadata->tokens * sizeof(Sequence));
    Job job = {net, inputs, sequences, .width = 2 * net->key_dim + group * (net->value_dim + 2), .out = out};
    int count = 0;
    for (int token = 0, last; token < metadata->tokens; token = last) {
        const int index = metadata->request_indices[token];
        for (last = token + 1; last < metadata->tokens && metadata->request_indices[last] == index;) last++;
        const int32_t *table = metadata->block_tables + (long)net->group * metadata->group_stride + (long)index * metadata->table_width;
        if (table[0] >= net->num_running) {
            memset(out + token * out_width, 0, 4 * (last - token) * out_width);
            continue;
        }
        Sequence *s = &sequences[count++];
        *s = (Sequence){table, token, metadata->positions[token], metadata->positions[token] + last - token, .own = table[0], .row = job.num_rows};
        const int restored = state_to_restore(net, table, s->start);
        s->source = restored < 0 ? s->own : restored;
        s->length = restored < 0 ? MIN(s->start, net->lengths[s->own]) : s->start;
        s->first = MAX(s->length, s->start - net->max_drafts);
        s->new_length = MAX(s->length, MIN(s->end, committed_ends ? committed_ends[index] : 0) - net->held_back);
        net->lengths[s->own] = s->new_length;
        job.num_rows += net->conv_size - 1 + s->end - s->first;
    }
    job.rows = get_scratch(pool, ATTENTION_SCRATCH, 4 * net->key_heads * job.num_rows * job.width);
    parallel_for(pool, count * net->key_heads, run_key_head, &job);
}
