// The description of a model for llama.c. ../abi.py declares the same structures for Python.
#pragma once

#include "activation.h"
#include "delta_rule.h"
#include "experts.h"
#include "latent.h"
#include "lora.h"

typedef struct {
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;                    // per head, or NULL
    const float *attention_output_norm, *mlp_output_norm;  // before the residual connection, or NULL
    const float *cos_sin_cache;                            // [positions][cos, sin][rotary_dim / 2], or NULL for no RoPE
    const DeltaNet *delta_net;  // if set, it replaces attention: `qkv_proj` also gives z, and `gates_proj` gives b and a
    const Moe *moe;             // if set, it replaces `gate_up_proj` and `down_proj`
    const LatentAttention *latent;  // if set, `qkv_proj` gives the rows that latent.h describes
    Linear qkv_proj, gates_proj, o_proj, gate_up_proj, down_proj;
    Attention attention;
    const Lora *qkv_lora, *gates_lora, *o_lora, *gate_up_lora, *down_lora;  // or NULL
} Layer;

typedef struct {
    const Layer *layers;
    const float *final_norm;
    // For each hidden state to return: the number of layers before it, or layer_count + 1 for the final norm's output.
    const int32_t *output_depths;
    const float *query_scales;  // [positions], or NULL
    Linear lm_head;
    int32_t layer_count, output_count, rotary_dim, activation;
    int32_t gated_attention;  // each head's query is followed by a gate, whose sigmoid multiplies the head's result
    float epsilon;
    float residual_scale;              // multiplies what attention and the MLP add to the residual stream
    float logit_scale, logit_softcap;  // softcap 0: none
    const Lora *lm_head_lora;          // or NULL
    const AdapterRows *token_adapters, *logit_adapters;  // of the next pass, or NULL if it has no adapter
} Llama;

void rms_norm(const float *x, const float *weight, long count, float epsilon, float *out);

// Runs one forward pass. `hidden` holds the embeddings, [tokens][width], and is overwritten. `logits_indices` lists, in
// ascending order, the tokens whose logits go to logits[logits_count][vocabulary].
// `hidden_states` receives [tokens][output_count][width]. `committed_ends` is for md_delta_rule.
// Siblings must have logits, and their `sibling_kv` has a part for each layer. Latent and recurrent layers take no siblings.
EXPORT void md_llama(ThreadPool *pool, const Llama *model, const AttentionMetadata *metadata, const int32_t *committed_ends, float *hidden,
                     const int32_t *logits_indices, int logits_count, float *logits, float *hidden_states);

// Writes the keys and values of `token`, a sibling in the last pass, to the cache of every layer. They replace the other draft's.
EXPORT void md_store_sibling(ThreadPool *pool, const Llama *model, const AttentionMetadata *metadata, int token);
