// Packs and multiplies the panels of attention.h.
#include "attention.h"

INLINE void pack_keys_of(const KvRange *range, int start, Row *panel, int dtype, int paired) {
    const Attention *a = range->attention;
    const long dim = a->head_dim, stride = a->block_size * dtype_bytes(dtype);
    for (int position = MAX(start, range->first), count; position < MIN(start + CHUNK, range->end); position += count) {
        count = MIN(LANES - position % LANES, a->block_size - position % a->block_size);
        const char *keys = a->keys + slot_offset(range, position, 1, dtype), *ahead = address_ahead(range, position, 0, 1, dtype);
        float *out = &panel[0][position - start];
        for (long d = 0; d < dim; d += 2, keys += 2 * stride, ahead += 2 * stride, out += paired ? CHUNK : 2 * CHUNK) {
            __builtin_prefetch(ahead, 0, 2);
            if (2 * stride > LINE) __builtin_prefetch(ahead + stride, 0, 2);
            vf low = load_cached(keys, dtype), high = {0};
            if (d + 1 < dim) high = load_cached(keys + stride, dtype);
            if (paired) store_some(out, count, pair_up(low, high));
            else store_some(out, count, low), store_some(out + CHUNK, count, high);
        }
    }
    if (uses_amx(paired))
        for (long word = CEIL_DIV(dim, 2); word % AMX_ROWS; word++) memset(panel[word], 0, sizeof(Row));
}

// Where the value of each position of a chunk is, and what to prefetch with it. low..high is the padded range.
typedef struct {
    const char *rows[CHUNK], *ahead[CHUNK];
    int low, high;
} ValueRows;

// `zeros` is room for one value and one more vector.
INLINE ValueRows find_value_rows(const KvRange *range, int start, char *zeros, int dtype, int paired) {
    const Attention *a = range->attention;
    const long row_bytes = a->head_dim * dtype_bytes(dtype), alignment = term_alignment(paired);
    const int first = MAX(0, range->first - start), end = MIN(CHUNK, range->end - start);
    ValueRows out;
    for (int i = first, stop; i < end;) {
        stop = MIN(end, i + a->block_size - (start + i) % a->block_size);
        const char *row = a->values + slot_offset(range, start + i, a->head_dim, dtype), *ahead = address_ahead(range, start + i, 1, a->head_dim, dtype);
        for (; i < stop; i++, row += row_bytes, ahead += row_bytes) out.rows[i] = row, out.ahead[i] = ahead;
    }
    out.low = first / alignment * alignment, out.high = ROUND_UP(end, alignment);
    if (out.low < first || out.high > end) memset(zeros, 0, row_bytes + LANES * dtype_bytes(dtype));
    for (int i = out.low; i < first; i++) out.rows[i] = out.ahead[i] = zeros;
    for (int i = end; i < out.high; i++) out.rows[i] = out.ahead[i] = zeros;
    return out;
}

INLINE void pack_values_of(const KvRange *range, int start, Row *panel, int dtype, int paired) {
    const long dim = range->attention->head_dim, bytes = dtype_bytes(dtype);
    _Alignas(LINE) char zeros[(dim + LANES) * bytes];
    const ValueRows values = find_value_rows(range, start, zeros, dtype, paired);
    const char *const *rows = values.rows, *const *ahead = values.ahead;
    for (long slice = 0; slice < dim; slice += CHUNK, panel += CHUNK) {
        const long width = MIN(CHUNK, dim - slice);
        for (int i = values.low; i < values.high; i += 1 + paired) {
            const char *row = rows[i] + slice * bytes, *next_row = rows[i + paired] + slice * bytes;
            UNROLL for (long d = 0; d < CHUNK; d += LANES) {
                if (d >= width) break;
                if (d * bytes % LINE == 0) __builtin_prefetch(ahead[i] + (slice + d) * bytes, 0, 2);
                if (d * bytes % LINE == 0 && paired) __builtin_prefetch(ahead[i + 1] + (slice + d) * bytes, 0, 2);
                vf value = load_cached(row + d * bytes, dtype);
                if (paired) value = pair_up(value, load_cached(next_row + d * bytes, dtype));
                *(vf *)&panel[i >> paired][d] = value;
            }
        }
    }
}

#define FOR_EACH_FORMAT(name)                                                                  \
    void name(const KvRange *range, int start, Row *panel) {                                   \
        if (HAS_BF16_DOT && range->paired) name##_of(range, start, panel, BF16, 1);            \
        else if (range->attention->dtype == BF16) name##_of(range, start, panel, BF16, 0);     \
        else if (range->attention->dtype == F16) name##_of(range, start, panel, F16, 0);       \
        else name##_of(range, start, panel, F32, 0);                                           \
    }
FOR_EACH_FORMAT(pack_keys)
FOR_EACH_FORMAT(pack_values)

// `queries` and `paired` are constants after inlining.
INLINE void multiply_vectors(const float *x, long x_stride, int queries, const Row *panel, int words, int columns, Row *sums,
                             int accumulate, int paired) {
    for (int column = 0; column < columns; column += tile_vectors(queries) * LANES) {
        TileSums tile;
        if (accumulate) start_tile(tile, queries, &sums[0][column]);
        else start_tile(tile, queries, NULL);
        long word = 0;
        _Pragma("GCC unroll 1") do {
            vf row[4];
            UNROLL for (int v = 0; v < tile_vectors(queries); v++) row[v] = (vf)in_register((vi)load(&panel[word][column + v * LANES]));
            add_to_tile(tile, queries, x + word, x_stride, row, paired);
        } while (++word < words);
        store_tile(tile, queries, &sums[0][column]);
    }
}

#if HAS_AMX
static void multiply_tiles(const float *x, long x_stride, const Row *panel, int words, Row *sums, int accumulate) {
    const long stride = sizeof(Row);
    vf *out = (vf *)sums;
    if (accumulate) {
        tile_load(0, out, stride); tile_load(1, out + 1, stride); tile_load(2, out + 2, stride); tile_load(3, out + 3, stride);
    } else {
        tile_zero(0); tile_zero(1); tile_zero(2); tile_zero(3);
    }
    for (int word = 0; word < words; word += AMX_ROWS) {
        const vf *row = (const vf *)panel[word];
        tile_load(4, x + word, 4 * x_stride);
        tile_load(5, row, stride); tile_dot_bf16(0, 4, 5);
        tile_load(6, row + 1, stride); tile_dot_bf16(1, 4, 6);
        tile_load(7, row + 2, stride); tile_dot_bf16(2, 4, 7);
        tile_load(5, row + 3, stride); tile_dot_bf16(3, 4, 5);
    }
    tile_store(0, out, stride); tile_store(1, out + 1, stride); tile_store(2, out + 2, stride); tile_store(3, out + 3, stride);
}
#endif

void multiply_panel(const float *x, long x_stride, int queries, const Row *panel, int words, int columns, Row *sums, int accumulate,
                    int paired) {
#define CASE(n, paired) case n: return multiply_vectors(x, x_stride, n, panel, words, columns, sums, accumulate, paired)
#if HAS_AMX
    if (paired) return multiply_tiles(x, x_stride, panel, words, sums, accumulate);
#elif HAS_BF16_DOT
    if (paired) switch (queries) { CASE(1, 1); CASE(2, 1); CASE(3, 1); CASE(4, 1); CASE(5, 1); CASE(6, 1); }
#endif
    switch (queries) { CASE(1, 0); CASE(2, 0); CASE(3, 0); CASE(4, 0); CASE(5, 0); CASE(6, 0); }
}
