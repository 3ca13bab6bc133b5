// Paged attention. A task is one KV head for a span: some consecutive queries of one sequence.
//
// It computes all the span's scores, chunk by chunk, and then the softmax weights and the weighted values. An online
// softmax would save the buffer of scores, but would round differently.
#include "attention_direct.h"
#include "attention_span.h"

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
    int slices;  // of CHUNK dimensions of a head
    Row *workspaces;
    long workspace_rows;  // for each thread
} Job;

INLINE int last_seen(const Job *job, int token) { return job->bounds ? job->bounds[2 * token + 1] : job->metadata->positions[token]; }

INLINE int first_seen(const Job *job, int token) {
    const int window = job->attention->window;
    return MAX(0, job->bounds ? job->bounds[2 * token] : window ? last_seen(job, token) + 1 - window : 0);
}

// The queries low..high, and the positions first..end that any of them sees.
typedef struct {
    int low, high, first, end;
} QueryTile;

INLINE QueryTile query_tile(const SpanState *s, int index, int paired) {
    QueryTile tile = {index * s->count / s->tiles, (index + 1) * s->count / s->tiles, INT32_MAX, 0};
    if (uses_amx(paired)) tile.low = index * AMX_ROWS, tile.high = MIN(tile.low + AMX_ROWS, s->count);
    for (int q = tile.low; q < tile.high; q++) tile.first = MIN(tile.first, s->queries[q].first), tile.end = MAX(tile.end, s->queries[q].end);
    return tile;
}

INLINE void compute_scores(const Job *job, SpanState *s, const QueryTile *tiles, int paired) {
    const int words = ROUND_UP(job->attention->head_dim, term_alignment(paired)) >> paired;
    Row *scores = s->scores;
    for (int start = s->range.first / CHUNK * CHUNK; start < s->range.end; start += CHUNK, scores += s->padded) {
        DirectChunk chunk;
        if (s->direct) start_chunk(&chunk, &s->range, start, 0, s->tiles);
        else (is_latent(job->attention) ? pack_latent_keys : pack_keys)(&s->range, start, s->panel);
        for (const QueryTile *tile = tiles; tile < tiles + s->tiles; tile++) {
            const int low = tile->low, high = tile->high, first = MAX(0, tile->first - start), end = MIN(CHUNK, tile->end - start);
            if (first >= end) continue;
            const float *x = s->inputs + low * s->query_words;
            if (s->direct) multiply_keys(&chunk, &(DirectTile){high - low, first, end, x, s->query_words, scores + low});
            else multiply_panel(x, s->query_words, high - low, s->panel, words, end, scores + low, 0, paired);
            for (int q = low; q < high; q++) mask_scores(job->attention, &s->queries[q], start, scores[q], paired);
        }
        if (s->direct) finish_chunk(&chunk);
    }
}

INLINE void sum_values(const Job *job, SpanState *s, const QueryTile *tiles, int paired) {
    const Attention *a = job->attention;
    const float scale = score_scale(a);
    const int alignment = term_alignment(paired);
    const Row *scores = s->scores;
    memset(s->sums, 0, job->slices * s->padded * sizeof(Row));
    for (int start = s->range.first / CHUNK * CHUNK; start < s->range.end; start += CHUNK, scores += s->padded) {
        DirectChunk chunk;
        if (s->direct) start_chunk(&chunk, &s->range, start, 1, s->tiles);
        else pack_values(&s->range, start, s->panel);
        for (const QueryTile *tile = tiles; tile < tiles + s->tiles; tile++) {
            const int low = tile->low, high = tile->high, first = MAX(0, tile->first - start), end = MIN(CHUNK, tile->end - start);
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
    s.slices = job->slices, s.query_words = job->slices * CHUNK >> paired;
    s.padded = uses_amx(paired) ? s.tiles * AMX_ROWS : s.count;
    s.direct = reads_directly(a, s.tiles, paired);
    s.panel = job->workspaces + thread * job->workspace_rows;
    s.weights = s.panel + job->slices * CHUNK;
    s.spare = s.weights + AMX_ROWS;
    s.sibling_scores = s.spare + AMX_ROWS;
    s.inputs = s.sibling_scores[s.padded];
    s.sums = (Row *)s.inputs + job->slices * s.padded;
    s.scores = s.sums + job->slices * s.padded;
    s.range = (KvRange){a, block_table(a, job->metadata, span.first / group), kv_head, paired, INT32_MAX, 0};
    s.first_sibling = span.count;
    for (int q = 0; q < span.count; q++) {
        const long token = (span.first + q) / group, head = kv_head * group + (span.first + q) % group;
        const float *source = job->queries.data + token * job->queries.stride + head * dim;
        Query *query = &s.queries[q];
        *query = (Query){first_seen(job, token), last_seen(job, token) + 1, 0, job->out + (token * a->heads + head) * dim, splat(-INFINITY)};
        s.range.first = MIN(s.range.first, query->first), s.range.end = MAX(s.range.end, query->end);
        if ((query->sibling_kv = sibling_kv(a, job->metadata, token, kv_head))) {
            s.first_sibling = MIN(s.first_sibling, q);
            query->position = query->end - 1, query->end = query->position / CHUNK * CHUNK;
        }
#if HAS_BF16_DOT
        if (paired) round_to_bf16(source, dim, s.inputs + q * s.query_words);
#endif
        if (!paired) memcpy(s.inputs + q * s.query_words, source, 4L * dim);
    }
    QueryTile tiles[s.tiles];
    for (int i = 0; i < s.tiles; i++) tiles[i] = query_tile(&s, i, paired);

    compute_scores(job, &s, tiles, paired);
    score_siblings(&s);
    for (int q = 0; q < span.count; q++) s.queries[q].max_score = max_lanes(s.queries[q].maxima);
    sum_values(job, &s, tiles, paired);
    sum_sibling_values(&s);

    vi not_a_number = {0};
    for (int q = 0; q < span.count; q++) {
        float total = sum_lanes(s.queries[q].totals);
        if (a->sinks) total += expf(a->sinks[kv_head * group + (span.first + q) % group] - s.queries[q].max_score * score_scale(a));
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
        int last = 0;
        for (end = first; end < metadata->tokens && metadata->request_indices[end] == metadata->request_indices[first]; end++)
            last = MAX(last, last_seen(job, end));
        const long chunks = last / CHUNK - first_seen(job, first) / CHUNK + 1, queries = (end - first) * group;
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
    Span *spans = get_scratch(pool, SPAN_SCRATCH, sizeof(Span) * metadata->tokens * (attention->heads / attention->kv_heads));
    long score_rows = 0;
    const int count = make_spans(&job, thread_count(pool), spans, &score_rows);
    job.spans = spans;
    job.workspace_rows = job.slices * (CHUNK + 2 * MAX_QUERIES) + 2 * AMX_ROWS + MAX_QUERIES + score_rows;
    job.workspaces = get_scratch(pool, ATTENTION_SCRATCH, thread_count(pool) * job.workspace_rows * sizeof(Row));
    parallel_for(pool, attention->kv_heads * count, attend_task, &job);
}
