// Attention straight over pages. A task is one KV head of a span of one sequence's
// tokens; a tile is up to TILE_QUERIES of its queries, which share each read of a page.
#include <math.h>

#include "kernels.h"

#define TILE_QUERIES 4
#define SPAN_TOKENS 16
#define MOST_VECTORS 4

typedef struct {
    const Attention *attention;
    const Pass *pass;
    Heads queries, keys, values;
    const int32_t *bounds;
    float *out;
    const int32_t *span_starts;  // [spans + 1]
    int spans;
    float *scores;  // [threads][TILE_QUERIES][score_stride], indexed by position
    long score_stride;
} Job;

typedef struct {
    const float *query[TILE_QUERIES];
    float *out[TILE_QUERIES], *scores[TILE_QUERIES];
    int firsts[TILE_QUERIES], lasts[TILE_QUERIES];
    const int32_t *table;
    int kv_head, first, end;  // first..end covers the positions that any of the queries sees
} Tile;

INLINE int first_visible(const Attention *a, int position) { return a->window ? MAX(0, position + 1 - a->window) : 0; }

// In elements, for keys and values alike.
INLINE long page_offset(const Attention *a, int block, int kv_head) {
    return ((long)block * a->kv_heads + kv_head) * a->head_dim * a->block_size;
}

INLINE vf load_cached(const char *p, int kind) { return kind == F32 ? load(p) : kind == BF16 ? load_bf16(p) : load_f16(p); }

INLINE void store_cached(char *pool, long offset, float value, int kind) {
    if (kind == F32) ((float *)pool)[offset] = value;
    else ((uint16_t *)pool)[offset] = kind == BF16 ? float_to_bf16(value) : _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

INLINE void store_head(const Job *job, int kv_head, int kind) {
    const Attention *a = job->attention;
    const Pass *pass = job->pass;
    const long dim = a->head_dim, size = a->block_size;
    for (int token = 0; token < pass->tokens; token++) {
        int position = pass->positions[token], slot = position % size;
        long page = page_offset(a, pass->tables[(long)pass->owners[token] * pass->table_width + position / size], kv_head);
        const float *key = job->keys.data + token * job->keys.stride + kv_head * dim;
        const float *value = job->values.data + token * job->values.stride + kv_head * dim;
        for (long d = 0; d < dim; d++) store_cached(a->keys, page + d * size + slot, key[d], kind);
        for (long d = 0; d < dim; d++) store_cached(a->values, page + slot * dim + d, value[d], kind);
    }
}

// Lanes past a page's end hold rubbish, which the next vector or the mask overwrites.
INLINE void score(const Attention *a, const Tile *tile, int queries, int vectors, int kind) {
    const long size = a->block_size, bytes = kind_bytes(kind);
    for (int position = tile->first - tile->first % size; position < tile->end;) {
        const char *keys[MOST_VECTORS], *values[MOST_VECTORS];
        int starts[MOST_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            starts[v] = position;
            int source = position < tile->end ? position : starts[0], slot = source % size;
            long offset = (page_offset(a, tile->table[source / size], tile->kv_head) + slot) * bytes;
            keys[v] = a->keys + offset;
            values[v] = a->values + offset;
            position += MIN(LANES, size - slot);
        }
        vf sums[TILE_QUERIES][MOST_VECTORS] = {0};
        for (long d = 0; d < a->head_dim; d++) {
            UNROLL for (int v = 0; v < vectors; v++) {
                __builtin_prefetch(values[v] + d * size * bytes, 0, 2);
                vf key = load_cached(keys[v] + d * size * bytes, kind);
                UNROLL for (int q = 0; q < queries; q++) sums[q][v] = fmadd(key, splat(tile->query[q][d]), sums[q][v]);
            }
        }
        UNROLL for (int v = 0; v < vectors; v++)
            UNROLL for (int q = 0; q < queries; q++) *(vf *)(tile->scores[q] + starts[v]) = sums[q][v] * a->scale;
    }
}

// Turns one query's scores into unnormalised weights, zero outside its view, and returns their sum.
static float soften(const Attention *a, const Tile *tile, int q) {
    float *scores = tile->scores[q];
    int first = tile->firsts[q], end = tile->lasts[q] + 1;
    int low = tile->first - tile->first % LANES, high = ROUND_UP(tile->end, LANES);
    if (a->softcap) for (int i = first; i < end; i++) scores[i] = tanhf(scores[i] / a->softcap) * a->softcap;
    for (int i = low; i < first; i++) scores[i] = -INFINITY;
    for (int i = end; i < high; i++) scores[i] = -INFINITY;
    float most = max_of(scores + low, high - low);
    vf total = {0};
    for (int i = low; i < high; i += LANES) total += *(vf *)(scores + i) = exp_negative(load(scores + i) - most);
    return sum_lanes(total);
}

INLINE void mix(const Attention *a, const Tile *tile, const float *totals, int queries, int vectors, int kind) {
    const long size = a->block_size, dim = a->head_dim, bytes = kind_bytes(kind);
    for (long d = 0; d < dim; d += vectors * LANES) {
        long columns[MOST_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) columns[v] = (d + v * LANES < dim ? d + v * LANES : d) * bytes;
        vf sums[TILE_QUERIES][MOST_VECTORS] = {0};
        for (int position = tile->first; position < tile->end;) {
            int slot = position % size, page_end = MIN(tile->end, position - slot + size);
            const char *row = a->values + (page_offset(a, tile->table[position / size], tile->kv_head) + slot * dim) * bytes;
            for (; position < page_end; position++, row += dim * bytes) {
                UNROLL for (int v = 0; v < vectors; v++) {
                    vf value = load_cached(row + columns[v], kind);
                    UNROLL for (int q = 0; q < queries; q++) sums[q][v] = fmadd(value, splat(tile->scores[q][position]), sums[q][v]);
                }
            }
        }
        UNROLL for (int v = 0; v < vectors; v++) {
            long column = d + v * LANES;
            if (column < dim) UNROLL for (int q = 0; q < queries; q++) store_some(tile->out[q] + column, dim - column, sums[q][v] / totals[q]);
        }
    }
}

INLINE void attend_tile(const Attention *a, const Tile *tile, int queries, int kind) {
    const int vectors = LANES == 16 || queries <= 2 ? MOST_VECTORS : 2;  // what the registers hold
    float totals[TILE_QUERIES];
    score(a, tile, queries, vectors, kind);
    for (int q = 0; q < queries; q++) totals[q] = soften(a, tile, q);
    mix(a, tile, totals, queries, vectors, kind);
}

INLINE void attend_span(const Job *job, int task, int thread, int kind) {
    const Attention *a = job->attention;
    const Pass *pass = job->pass;
    // A block's heads are adjacent in memory, so they take their turns one after the other.
    const int group = a->heads / a->kv_heads, span = task / a->kv_heads, start = job->span_starts[span];
    const int count = (job->span_starts[span + 1] - start) * group;
    Tile tile = {.table = pass->tables + (long)pass->owners[start] * pass->table_width, .kv_head = task % a->kv_heads};
    for (int done = 0; done < count; done += TILE_QUERIES) {
        int queries = MIN(TILE_QUERIES, count - done);
        for (int q = 0; q < queries; q++) {
            long token = start + (done + q) / group, head = tile.kv_head * group + (done + q) % group;
            tile.query[q] = job->queries.data + token * job->queries.stride + head * a->head_dim;
            tile.out[q] = job->out + (token * a->heads + head) * a->head_dim;
            tile.scores[q] = job->scores + (thread * TILE_QUERIES + q) * job->score_stride;
            tile.lasts[q] = job->bounds ? job->bounds[2 * token + 1] : pass->positions[token];
            tile.firsts[q] = job->bounds ? MAX(0, job->bounds[2 * token]) : first_visible(a, tile.lasts[q]);
        }
        tile.first = tile.firsts[0];
        tile.end = tile.lasts[queries - 1] + 1;
#define CASE(n) case n: attend_tile(a, &tile, n, kind); break
        switch (queries) { CASE(1); CASE(2); CASE(3); CASE(4); }
    }
}

#define FOR_KIND(name, kind)                                                                              \
    static void store_##name(const void *job, int task, int thread) { store_head(job, task, kind); }      \
    static void attend_##name(const void *job, int task, int thread) { attend_span(job, task, thread, kind); }
FOR_KIND(f32, F32)
FOR_KIND(bf16, BF16)
FOR_KIND(f16, F16)

void md_store(Team *team, const Attention *attention, const Pass *pass, Heads keys, Heads values) {
    static Task *const storers[] = {[F32] = store_f32, [BF16] = store_bf16, [F16] = store_f16};
    Job job = {.attention = attention, .pass = pass, .keys = keys, .values = values};
    team_run(team, attention->kv_heads, storers[attention->kind], &job);
}

void md_attend(Team *team, const Attention *attention, const Pass *pass, Heads queries, const int32_t *bounds, float *out) {
    static Task *const attenders[] = {[F32] = attend_f32, [BF16] = attend_bf16, [F16] = attend_f16};
    Job job = {.attention = attention, .pass = pass, .queries = queries, .bounds = bounds, .out = out};
    job.score_stride = ROUND_UP((long)pass->table_width * attention->block_size, LANES) + (MOST_VECTORS + 1) * LANES;
    long score_count = team_size(team) * TILE_QUERIES * job.score_stride;
    job.scores = team_scratch(team, ATTENTION_SCRATCH, 4 * (score_count + pass->tokens + 1));

    int32_t *starts = (int32_t *)(job.scores + score_count);
    for (int token = 0; token < pass->tokens; token++)
        if (!token || pass->owners[token] != pass->owners[token - 1] || token - starts[job.spans - 1] == SPAN_TOKENS)
            starts[job.spans++] = token;
    starts[job.spans] = pass->tokens;
    job.span_starts = starts;

    team_run(team, attention->kv_heads * job.spans, attenders[attention->kind], &job);
}
