// Paged attention. A task is one KV head for a span: some consecutive queries of one sequence.
//
// It computes all the span's scores, chunk by chunk, and then the softmax weights and the weighted values. An online
// softmax would save the buffer of scores, but would round differently.
#include "attention_direct.h"

#include <math.h>

#define MAX_QUERIES 64          // in a span
#define SCORES_BYTES (1 << 20)  // a span is shortened, down to AMX_ROWS queries, to keep its scores within this

// Queries are numbered token * (heads for each KV head) + head.
typedef struct {
    int first, count;
} Span;

typedef struct {
    const Attention *attention;
    const AttentionMetadata *metadata;
    Heads queries;
    const int32_t *bounds;
    float *out;
    const Span *spans;
    int paired;
    int query_words, slices;  // a head's dimensions: as words of a query, and in slices of CHUNK
    Row *workspaces;
    long workspace_rows;  // for each thread
} Job;

typedef struct {
    int first, end;  // the positions that it sees
    float max_score, *out;
    vf maxima, totals;
} Query;

typedef struct {
    KvRange range;
    int direct;                // the products skip the panel
    int count, tiles, padded;  // `padded` is the number of rows in each buffer of queries
    Query queries[MAX_QUERIES];
    float *inputs;  // [padded][query_words]
    Row *panel, *weights, *sums, *scores;  // weights: [a tile]; sums: [slices][padded]; scores: [chunks][padded]
} SpanState;

INLINE int last_seen(const Job *job, int token) { return job->bounds ? job->bounds[2 * token + 1] : job->metadata->positions[token]; }

INLINE int first_seen(const Job *job, int token) {
    const int window = job->attention->window;
    return MAX(0, job->bounds ? job->bounds[2 * token] : window ? last_seen(job, token) + 1 - window : 0);
}

INLINE int tile_start(const SpanState *s, int tile, int paired) {
    return uses_amx(paired) ? MIN(tile * AMX_ROWS, s->count) : tile * s->count / s->tiles;
}

// 2^x for x <= 0, to 1e-4, which is enough before rounding to bfloat16.
INLINE vf rough_exp2(vf x) {
    const vf rounder = splat(0x1.8p23f), shifted = x + rounder, rest = x - (shifted - rounder);
    vf series = fmadd(fmadd(fmadd(splat(0.05500893f), rest, splat(0.24221096f)), rest, splat(0.69328293f)), rest, splat(1));
    return (vf)((x > splat(-110)) & (vi)((vu)series + ((vu)shifted << 23)));
}

// Applies the soft cap and the mask to a query's scores in the chunk from `start`, and updates its maxima.
INLINE void mask_scores(const Attention *a, Query *query, int start, float *scores, int paired) {
    if (a->softcap && paired)
        for (int i = 0; i < CHUNK; i += LANES) *(vf *)(scores + i) = hyperbolic_tangent(load(scores + i) * (a->scale / a->softcap)) * a->softcap;
    else if (a->softcap)
        for (int i = MAX(0, query->first - start); i < MIN(CHUNK, query->end - start); i++) scores[i] = tanhf(scores[i] * a->scale / a->softcap) * a->softcap;
    if (start < query->first || start + CHUNK > query->end)
        UNROLL for (int i = 0; i < CHUNK; i += LANES) {
            const vi positions = lane_indices() + start + i;
            *(vf *)(scores + i) = blend((positions >= query->first) & (positions < query->end), load(scores + i), splat(-INFINITY));
        }
    vf maxima = query->maxima;
    UNROLL for (int i = 0; i < CHUNK; i += LANES) maxima = maximum(maxima, load(scores + i));
    query->maxima = maxima;
}

// Turns a query's scores in one chunk into unnormalised softmax weights, and adds them to its totals.
INLINE void softmax_weights(Query *query, const float *scores, float scale, float *weights, int paired) {
    vf totals = query->totals, chunk[CHUNK / LANES];
    vi not_a_number = {0};
    const float max_score = query->max_score;
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
        vf x = load(scores + v * LANES);
        if (paired) x = (x - max_score) * (scale * 1.44269504f), chunk[v] = rough_exp2(x);
        else x = x * scale - max_score * scale, chunk[v] = exp_negative(x);
        not_a_number |= x != x;  // the exponentials would make it a weight of 0
        totals += chunk[v];
    }
    query->totals = (vf)((vi)totals | not_a_number);
#if HAS_BF16_DOT
    if (paired) {
        UNROLL for (int v = 0; v < CHUNK / LANES; v += 2) ((vi *)weights)[v / 2] = pack_bf16(chunk[v], chunk[v + 1]);
        return;
    }
#endif
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) ((vf *)weights)[v] = chunk[v];
}

INLINE void compute_scores(const Job *job, SpanState *s, int paired) {
    const int words = ROUND_UP(job->attention->head_dim, term_alignment(paired)) >> paired;
    Row *scores = s->scores;
    for (int start = s->range.first / CHUNK * CHUNK; start < s->range.end; start += CHUNK, scores += s->padded) {
        DirectChunk chunk;
        if (s->direct) start_chunk(&chunk, &s->range, start, 0, s->tiles);
        else (is_latent(job->attention) ? pack_latent_keys : pack_keys)(&s->range, start, s->panel);
        for (int tile = 0, low = 0, high; tile < s->tiles; tile++, low = high) {
            high = tile_start(s, tile + 1, paired);
            const int first = MAX(0, s->queries[low].first - start), end = MIN(CHUNK, s->queries[high - 1].end - start);
            if (first >= end) continue;
            const float *x = s->inputs + low * job->query_words;
            if (s->direct) multiply_keys(&chunk, &(DirectTile){high - low, first, end, x, job->query_words, scores + low});
            else multiply_panel(x, job->query_words, high - low, s->panel, words, end, scores + low, 0, paired);
            for (int q = low; q < high; q++) mask_scores(job->attention, &s->queries[q], start, scores[q], paired);
        }
        if (s->direct) finish_chunk(&chunk);
    }
}

INLINE void sum_values(const Job *job, SpanState *s, int paired) {
    const Attention *a = job->attention;
    const float scale = a->softcap ? 1 : a->scale;  // scores are stored unscaled, unless they are capped
    const int alignment = term_alignment(paired);
    const Row *scores = s->scores;
    memset(s->sums, 0, job->slices * s->padded * sizeof(Row));
    for (int start = s->range.first / CHUNK * CHUNK; start < s->range.end; start += CHUNK, scores += s->padded) {
        DirectChunk chunk;
        if (s->direct) start_chunk(&chunk, &s->range, start, 1, s->tiles);
        else pack_values(&s->range, start, s->panel);
        for (int tile = 0, low = 0, high; tile < s->tiles; tile++, low = high) {
            high = tile_start(s, tile + 1, paired);
            const int first = MAX(0, s->queries[low].first - start), end = MIN(CHUNK, s->queries[high - 1].end - start);
            if (first >= end) continue;
            for (int q = low; q < high; q++) softmax_weights(&s->queries[q], scores[q], scale, s->weights[q - low], paired);
            const int word = first / alignment * alignment >> paired, words = (ROUND_UP(end, alignment) >> paired) - word;
            if (s->direct) multiply_values(&chunk, &(DirectTile){high - low, first, end, s->weights[0], CHUNK, s->sums + low, s->padded});
            else for (int slice = 0; slice < job->slices; slice++)
                multiply_panel(&s->weights[0][word], CHUNK, high - low, s->panel + slice * CHUNK + word, words,
                               MIN(CHUNK, a->head_dim - slice * CHUNK), s->sums + slice * s->padded + low, 1, paired);
        }
        if (s->direct) finish_chunk(&chunk);
    }
}

// Returns whether any output is NaN.
INLINE int attend_span(const Job *job, Span span, int kv_head, int thread, int paired) {
    const Attention *a = job->attention;
    const int group = a->heads / a->kv_heads, dim = a->head_dim;
    SpanState s;
    s.count = span.count, s.tiles = CEIL_DIV(span.count, tile_queries(paired));
    s.padded = uses_amx(paired) ? s.tiles * AMX_ROWS : s.count;
    s.direct = reads_directly(a, s.tiles, paired);
    s.panel = job->workspaces + thread * job->workspace_rows;
    s.weights = s.panel + job->slices * CHUNK;
    s.inputs = s.weights[AMX_ROWS];
    s.sums = (Row *)s.inputs + job->slices * s.padded;
    s.scores = s.sums + job->slices * s.padded;
    for (int q = 0; q < span.count; q++) {
        const long token = (span.first + q) / group, head = kv_head * group + (span.first + q) % group;
        const float *source = job->queries.data + token * job->queries.stride + head * dim;
        s.queries[q] = (Query){first_seen(job, token), last_seen(job, token) + 1, 0, job->out + (token * a->heads + head) * dim, splat(-INFINITY)};
#if HAS_BF16_DOT
        if (paired) round_to_bf16(source, dim, s.inputs + q * job->query_words);
#endif
        if (!paired) memcpy(s.inputs + q * job->query_words, source, 4L * dim);
    }
    s.range = (KvRange){a, block_table(a, job->metadata, span.first / group), kv_head, paired, s.queries[0].first, s.queries[span.count - 1].end};

    compute_scores(job, &s, paired);
    for (int q = 0; q < span.count; q++) s.queries[q].max_score = max_lanes(s.queries[q].maxima);
    sum_values(job, &s, paired);

    vi not_a_number = {0};
    for (int q = 0; q < span.count; q++) {
        float total = sum_lanes(s.queries[q].totals);
        if (a->sinks) total += expf(a->sinks[kv_head * group + (span.first + q) % group] - s.queries[q].max_score * (a->softcap ? 1 : a->scale));
        for (int d = 0; d < dim; d += LANES) {
            const vf out = load_some(&s.sums[d / CHUNK * s.padded + q][d % CHUNK], dim - d, 0) / total;
            store_some(s.queries[q].out + d, dim - d, out);
            not_a_number |= out != out;
        }
    }
    return memcmp(&not_a_number, &(vi){0}, sizeof(vi));
}

static int attend(const Job *job, Span span, int kv_head, int thread) {
    return HAS_BF16_DOT && job->paired ? attend_span(job, span, kv_head, thread, 1) : attend_span(job, span, kv_head, thread, 0);
}

static void attend_task(const void *argument, int task, int thread) {
    const Job *job = argument;
    // A block's heads are adjacent in memory, so consecutive tasks take consecutive heads.
    const Span span = job->spans[task / job->attention->kv_heads];
    const int kv_head = task % job->attention->kv_heads;
    // A masked value is multiplied by 0, so one that is not finite reaches queries that do not see it. Alone, they skip it.
    if (attend(job, span, kv_head, thread) && span.count > 1)
        for (int q = 0; q < span.count; q++) attend(job, (Span){span.first + q, 1}, kv_head, thread);
}

// Divides each sequence's queries evenly into spans. Returns their number, and the most rows of scores that one needs.
static int make_spans(const Job *job, int threads, Span *spans, long *score_rows) {
    const AttentionMetadata *metadata = job->metadata;
    const int group = job->attention->heads / job->attention->kv_heads;
    const int share = MIN(MAX_QUERIES, CEIL_DIV((long)metadata->tokens * job->attention->heads, threads));
    int count = 0;
    for (int first = 0, end; first < metadata->tokens; first = end) {
        for (end = first + 1; end < metadata->tokens && metadata->request_indices[end] == metadata->request_indices[first];) end++;
        const long chunks = last_seen(job, end - 1) / CHUNK - first_seen(job, first) / CHUNK + 1, queries = (end - first) * group;
        const long fitting = MAX(1, SCORES_BYTES / (long)sizeof(Row) / chunks / AMX_ROWS) * AMX_ROWS;
        const long parts = CEIL_DIV(queries, MIN(share, fitting));
        for (long i = 0; i < parts; i++) spans[count++] = (Span){first * group + i * queries / parts, (i + 1) * queries / parts - i * queries / parts};
        *score_rows = MAX(*score_rows, chunks * ROUND_UP(CEIL_DIV(queries, parts), AMX_ROWS));
    }
    return count;
}

void md_attend(ThreadPool *pool, const Attention *attention, const AttentionMetadata *metadata, Heads queries, const int32_t *bounds, float *out) {
    Job job = {.attention = attention, .metadata = metadata, .queries = queries, .bounds = bounds, .out = out};
    job.paired = HAS_BF16_DOT && attention->dtype == BF16 && (HAS_AMX || attention->bf16_products);
    job.slices = CEIL_DIV(attention->head_dim, CHUNK);
    job.query_words = job.slices * CHUNK >> job.paired;
    Span *spans = get_scratch(pool, SPAN_SCRATCH, sizeof(Span) * metadata->tokens * (attention->heads / attention->kv_heads));
    long score_rows = 0;
    const int count = make_spans(&job, thread_count(pool), spans, &score_rows);
    job.spans = spans;
    job.workspace_rows = job.slices * (CHUNK + 2 * MAX_QUERIES) + AMX_ROWS + score_rows;
    job.workspaces = get_scratch(pool, ATTENTION_SCRATCH, thread_count(pool) * job.workspace_rows * sizeof(Row));
    parallel_for(pool, attention->kv_heads * count, attend_task, &job);
}
