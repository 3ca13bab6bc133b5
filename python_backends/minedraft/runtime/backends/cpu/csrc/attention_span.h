// The state of one attention task, and the softmax over its queries' scores.
#pragma once

#include <math.h>

#include "attention.h"

#define MAX_QUERIES 64  // in a span

typedef struct {
    int first, end;  // the positions that it sees
    float max_score, *out;
    vf maxima, totals;
    // For a sibling: what `sibling_kv` returns for it, and its position. Its `end` leaves out that position's chunk at first.
    const float *sibling_kv;
    int position;
} Query;

typedef struct {
    KvRange range;
    int direct;                // the products skip the panel
    int count, tiles, padded;  // `padded` is the number of rows in each buffer of queries
    int query_words, slices;   // a head's dimensions: as words of a query, and in slices of CHUNK
    int first_sibling;         // the queries from here on are of siblings
    Query queries[MAX_QUERIES];
    float *inputs;  // [padded][query_words]
    Row *panel, *weights, *sums, *scores;  // weights: [a tile]; sums: [slices][padded]; scores: [chunks][padded]
    Row *sibling_scores, *spare;           // [padded], and [a tile]
} SpanState;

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

// The scores are stored unscaled, unless they are capped.
INLINE float score_scale(const Attention *a) { return a->softcap ? 1 : a->scale; }

// Compute the scores, and add the weighted values, of each sibling's last chunk. See attention_siblings.c.
void score_siblings(SpanState *s);
void sum_sibling_values(SpanState *s);
