// A layer of latent attention (MLA), for llama.c. ../latent.py declares the same structure for Python, and
// ../../../layers/latent.py explains the method.
//
// A token's row of `projected` has its queries, or their low-rank form if there is a `query_proj`; then its latent; and
// then its rotary key. A head's query is `keys->inputs` plain values and then as many as the rotary key has.
#pragma once

#include "experts.h"

typedef struct {
    SerialPools serial;
    const Linear *keys, *values;            // [heads]: from a plain query to a latent, and from a latent to a value
    const float *query_norm, *latent_norm;  // the first is NULL without a `query_proj`
    Linear query_proj;
    const Lora *query_lora;  // or NULL
    int32_t interleaved;  // RoPE turns adjacent pairs, and otherwise the two halves
    float epsilon;
} LatentAttention;

// Normalises and rotates the end of each row in place, and stores it in the cache.
void store_latents(ThreadPool *pool, const LatentAttention *layer, const Attention *attention, const AttentionMetadata *metadata,
                   const float *cos_sin_cache, Heads projected);

// Writes out[tokens][heads][values->outputs]. It does not use the FORWARD_SCRATCH of `pool`.
void attend_latents(ThreadPool *pool, const LatentAttention *layer, const Attention *attention, const AttentionMetadata *metadata,
                    const AdapterRows *adapters, const float *cos_sin_cache, Heads projected, float *out);
