// Writes keys and values to the paged KV cache.
#include "kv_cache.h"

#define TASK_HEADS 32  // a task stores this many heads, of consecutive tokens where it can

typedef struct {
    const Attention *attention;
    const AttentionMetadata *metadata;
    Heads keys, values;
} Job;

INLINE void convert(const float *restrict x, long count, char *restrict out, int dtype) {
    if (dtype == F32) memcpy(out, x, 4 * count);
    else for (long i = 0; i < count; i++) ((uint16_t *)out)[i] = dtype == BF16 ? float_to_bf16(x[i]) : _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
}

// Gives the floats that the cache would return for `x`.
INLINE void round_as_cached(const float *restrict x, long count, float *restrict out, int dtype) {
    _Alignas(LINE) char converted[(count + LANES) * dtype_bytes(dtype)];
    convert(x, count, converted, dtype);
    for (long i = 0; i < count; i += LANES) store_some(out + i, count - i, load_cached(converted + i * dtype_bytes(dtype), dtype));
}

INLINE void store_heads(const Job *job, int task, int dtype) {
    const Attention *a = job->attention;
    const AttentionMetadata *metadata = job->metadata;
    const long dim = a->head_dim, size = a->block_size, bytes = dtype_bytes(dtype), tokens = metadata->tokens;
    _Alignas(LINE) char key[dim * bytes];
    for (long i = (long)task * TASK_HEADS; i < MIN((task + 1L) * TASK_HEADS, tokens * a->kv_heads); i++) {
        const int kv_head = i / tokens, token = i % tokens, position = metadata->positions[token], slot = position % size;
        const float *new_key = job->keys.data + token * job->keys.stride + kv_head * dim;
        const float *new_value = job->values.data + token * job->values.stride + kv_head * dim;
        float *sibling = sibling_kv(a, metadata, token, kv_head);
        if (sibling) {
            round_as_cached(new_key, dim, sibling, dtype), round_as_cached(new_value, dim, sibling + kv_width(a), dtype);
            continue;
        }
        const long block = block_offset(a, block_table(a, metadata, token)[position / size], kv_head);
        convert(new_value, dim, a->values + (block + slot * dim) * bytes, dtype);
        if (is_latent(a)) continue;
        convert(new_key, dim, key, dtype);
        char *column = a->keys + (block + slot) * bytes;
        UNROLL for (long d = 0; d < dim; d++) memcpy(column + d * size * bytes, key + d * bytes, bytes);
    }
}

static void store_f32(const void *job, int task, int thread) { store_heads(job, task, F32); }
static void store_bf16(const void *job, int task, int thread) { store_heads(job, task, BF16); }
static void store_f16(const void *job, int task, int thread) { store_heads(job, task, F16); }

void md_store(ThreadPool *pool, const Attention *attention, const AttentionMetadata *metadata, Heads keys, Heads values) {
    static Task *const tasks[] = {[F32] = store_f32, [BF16] = store_bf16, [F16] = store_f16};
    Job job = {attention, metadata, keys, values};
    parallel_for(pool, CEIL_DIV(metadata->tokens * attention->kv_heads, TASK_HEADS), tasks[attention->dtype], &job);
}
