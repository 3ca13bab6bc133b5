// Latent attention (MLA) between a layer's first projection and its last.
#include "llama.h"

typedef struct {
    const LatentAttention *layer;
    const Attention *attention;
    const AttentionMetadata *metadata;
    const float *cos_sin_cache;
    Heads projected, queries;
    float *low_rank;  // [tokens][query_proj.inputs]
    float *absorbed;  // [tokens][heads][head_dim]: the queries for the cached rows
    float *attended;  // the same shape; the start of each head is a weighted sum of latents
    float *out;
} Job;

static void rotate(const Job *job, int token, const float *x, float *out) {
    const long half = (job->attention->head_dim - job->layer->keys->outputs) / 2;
    const long step = job->layer->interleaved ? 2 : 1, partner = job->layer->interleaved ? 1 : half;
    const float *cosines = job->cos_sin_cache + job->metadata->positions[token] * 2 * half, *sines = cosines + half;
    for (long i = 0; i < half; i++) {
        const float first = x[i * step], second = x[i * step + partner];
        out[i * step] = first * cosines[i] - second * sines[i];
        out[i * step + partner] = second * cosines[i] + first * sines[i];
    }
}

static void prepare_latent(const void *argument, int token, int thread) {
    const Job *job = argument;
    const long latent = job->layer->keys->outputs;
    float *row = (float *)job->projected.data + token * job->projected.stride;
    rms_norm(row, job->layer->latent_norm, latent, job->layer->epsilon, row);
    rotate(job, token, row + latent, row + latent);
}

void store_latents(ThreadPool *pool, const LatentAttention *layer, const Attention *attention, const AttentionMetadata *metadata,
                   const float *cos_sin_cache, Heads projected) {
    projected.data += projected.stride - attention->head_dim;
    parallel_for(pool, metadata->tokens, prepare_latent, &(Job){layer, attention, metadata, cos_sin_cache, projected});
    md_store(pool, attention, metadata, projected, projected);
}

static void normalise_query(const void *argument, int token, int thread) {
    const Job *job = argument;
    const long rank = job->layer->query_proj.inputs;
    rms_norm(job->projected.data + token * job->projected.stride, job->layer->query_norm, rank, job->layer->epsilon, job->low_rank + token * rank);
}

// Multiplies rows that are not adjacent, on the calling thread alone.
static void multiply_head(const Job *job, int thread, const Linear *matrix, Heads x, float *y, long y_stride) {
    ThreadPool *alone = job->layer->serial[thread];
    const long tokens = job->metadata->tokens, inputs = matrix->inputs, outputs = matrix->outputs;
    float *gathered = get_scratch(alone, FORWARD_SCRATCH, 4 * tokens * (inputs + outputs)), *products = gathered + tokens * inputs;
    for (long token = 0; token < tokens; token++) memcpy(gathered + token * inputs, x.data + token * x.stride, 4 * inputs);
    md_linear(alone, matrix, gathered, tokens, products, 0);
    for (long token = 0; token < tokens; token++) memcpy(y + token * y_stride, products + token * outputs, 4 * outputs);
}

static void absorb_keys(const void *argument, int head, int thread) {
    const Job *job = argument;
    const Linear *matrix = &job->layer->keys[head];
    const long dim = job->attention->head_dim, stride = job->attention->heads * dim;
    const Heads x = {job->queries.data + head * (matrix->inputs + dim - matrix->outputs), job->queries.stride};
    float *y = job->absorbed + head * dim;
    multiply_head(job, thread, matrix, x, y, stride);
    for (long token = 0; token < job->metadata->tokens; token++)
        rotate(job, token, x.data + token * x.stride + matrix->inputs, y + token * stride + matrix->outputs);
}

static void expand_values(const void *argument, int head, int thread) {
    const Job *job = argument;
    const Linear *matrix = &job->layer->values[head];
    const long dim = job->attention->head_dim, heads = job->attention->heads;
    multiply_head(job, thread, matrix, (Heads){job->attended + head * dim, heads * dim}, job->out + head * matrix->outputs, heads * matrix->outputs);
}

void attend_latents(ThreadPool *pool, const LatentAttention *layer, const Attention *attention, const AttentionMetadata *metadata,
                    const AdapterRows *adapters, const float *cos_sin_cache, Heads projected, float *out) {
    const Linear *query_proj = &layer->query_proj;
    const long tokens = metadata->tokens, width = (long)attention->heads * attention->head_dim;
    Job job = {layer, attention, metadata, cos_sin_cache, .projected = projected, .queries = projected, .out = out};
    job.absorbed = get_scratch(layer->serial[thread_count(pool)], FORWARD_SCRATCH, 4 * tokens * (2 * width + query_proj->inputs + query_proj->outputs));
    job.attended = job.absorbed + tokens * width;
    job.low_rank = job.attended + tokens * width;
    if (layer->query_norm) {
        float *queries = job.low_rank + tokens * query_proj->inputs;
        parallel_for(pool, tokens, normalise_query, &job);
        md_linear(pool, query_proj, job.low_rank, tokens, queries, 0);
        md_lora(pool, layer->query_lora, adapters, job.low_rank, tokens, queries);
        job.queries = (Heads){queries, query_proj->outputs};
    }
    parallel_for(pool, attention->heads, absorb_keys, &job);
    md_attend(pool, attention, metadata, (Heads){job.absorbed, width}, NULL, job.attended);
    parallel_for(pool, attention->heads, expand_values, &job);
}
