// The last chunk of attention for siblings: drafts that share their position with another draft of the same sequence.
//
// The cache has the other draft's key and value there. So the chunk is copied to the panel, and the sibling's own replace them.
// That gives the sums, in the same order, that the sibling would have as the only draft. Earlier chunks are the same for all
// of a sequence's tokens, and attention.c computes them together.
//
// Siblings are taken from the last position to the first. None sees a replaced later position, so they share one copy.
#include "attention_span.h"

INLINE uint16_t high_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 16;
}

INLINE void replace_key(const SpanState *s, int column, const float *key) {
    const int dim = s->range.attention->head_dim;
    if (!s->range.paired) for (int d = 0; d < dim; d++) s->panel[d][column] = key[d];
    else for (int d = 0; d < dim; d++) memcpy((char *)&s->panel[d / 2][column] + 2 * (d % 2), &(uint16_t){high_half(key[d])}, 2);
}

INLINE void replace_value(const SpanState *s, int row, const float *value, int slice) {
    const int width = MIN(CHUNK, s->range.attention->head_dim - slice * CHUNK);
    float *out = s->panel[slice * CHUNK + (row >> s->range.paired)];
    value += slice * CHUNK;
    if (!s->range.paired) memcpy(out, value, 4 * width);
    else for (int d = 0; d < width; d++) memcpy((char *)&out[d] + 2 * (row % 2), &(uint16_t){high_half(value[d])}, 2);
}

// Returns the start of the tile that ends at query `high`. A tile has queries of only one sibling.
INLINE int tile_before(const SpanState *s, int high) {
    int low = high - 1;
    while (low && high - low < tile_queries(s->range.paired) && s->queries[low - 1].sibling_kv == s->queries[low].sibling_kv) low--;
    return low;
}

// Both functions put their products in `spare` first, because AMX writes a whole tile of rows.
void score_siblings(SpanState *s) {
    const Attention *a = s->range.attention;
    const int paired = s->range.paired, words = ROUND_UP(a->head_dim, term_alignment(paired)) >> paired;
    for (int high = s->count, low, packed = -1; high > s->first_sibling; high = low) {
        low = tile_before(s, high);
        const int start = s->queries[low].end, column = s->queries[low].position - start;
        if (start != packed) pack_keys(&s->range, packed = start, s->panel);
        replace_key(s, column, s->queries[low].sibling_kv);
        multiply_panel(s->inputs + low * s->query_words, s->query_words, high - low, s->panel, words, column + 1, s->spare, 0, paired);
        memcpy(s->sibling_scores + low, s->spare, (high - low) * sizeof(Row));
        for (int q = low; q < high; q++) {
            s->queries[q].end = s->queries[q].position + 1;
            mask_scores(a, &s->queries[q], start, s->sibling_scores[q], paired);
        }
    }
}

void sum_sibling_values(SpanState *s) {
    const Attention *a = s->range.attention;
    const int paired = s->range.paired, alignment = term_alignment(paired);
    for (int high = s->count, low, packed = -1; high > s->first_sibling; high = low) {
        low = tile_before(s, high);
        const Query *query = &s->queries[low];
        const int start = query->position / CHUNK * CHUNK, row = query->position - start;
        const int word = MAX(0, query->first - start) / alignment * alignment >> paired, words = (ROUND_UP(row + 1, alignment) >> paired) - word;
        if (start != packed) pack_values(&s->range, packed = start, s->panel);
        for (int q = low; q < high; q++) softmax_weights(&s->queries[q], s->sibling_scores[q], score_scale(a), s->weights[q - low], paired);
        for (int slice = 0; slice < s->slices; slice++) {
            Row *sums = s->sums + slice * s->padded + low;
            replace_value(s, row, query->sibling_kv + kv_width(a), slice);
            memcpy(s->spare, sums, (high - low) * sizeof(Row));
            multiply_panel(&s->weights[0][word], CHUNK, high - low, s->panel + slice * CHUNK + word, words,
                           MIN(CHUNK, a->head_dim - slice * CHUNK), s->spare, 1, paired);
            memcpy(sums, s->spare, (high - low) * sizeof(Row));
        }
    }
}
