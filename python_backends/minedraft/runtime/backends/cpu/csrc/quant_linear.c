// Linear layers over quantised weights. A task is a block of outputs. For each group of inputs, its rows are computed
// in tiles that keep their integer sums in registers. The first tile decodes the weights, and saves them for the others.
#include "quant_linear.h"

#include "amx.h"

#define TILE_ROWS (STAGED_BYTES == 1 ? 6 : 4)
#define BLOCK_PANELS (QUANT_OUTPUTS / LANES)  // vectors of outputs
#define PREFETCH_BYTES (256 * LANES)  // how far ahead, when one tile reads the weights straight through

// The work of some rows on one group of one block.
typedef struct {
    const char *scales, *steps;
    char *unpacked;  // where to save the decoded weights in the 8-bit layout, or NULL
    const char *staged;
    const InputGroup *groups;
    float *sums;  // [rows][QUANT_OUTPUTS]
    int inputs;
    const char *ahead;  // what to prefetch
    long ahead_stride;
} QuantTile;

// How many vectors of outputs fit in registers in a tile of `rows` rows.
INLINE int tile_panels(int rows) { return LANES == 16 || rows == 1 ? BLOCK_PANELS : 2; }

// In each lane, adds the products of unsigned weights and the 4 bytes of signed inputs at `x`. Those bytes are a whole
// quad with VNNI. Otherwise they are a quad's even inputs (`part` 0) or its odd inputs (`part` 1).
#if STAGED_BYTES == 2
INLINE vi add_products(vi sums, vi weights, const char *x, int part) {
    typedef uint16_t Words VECTOR(4 * LANES);
    if (part) weights = (vi)((Words)weights >> 8);
    else weights &= 0x00ff00ff;
    return in_register(dot_int16(weights, splat_pair(x), sums));  // or GCC reorders the additions, and spills
}
#elif defined(__AVX512VNNI__)
// Assembly, because with the intrinsic GCC moves and spills the sums of a full tile.
INLINE vi add_products(vi sums, vi weights, const char *x, int part) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat_int(*(const int32_t *)x)));
    return sums;
}
#else
INLINE vi add_products(vi sums, vi weights, const char *x, int part) {
    for (int i = 0; i < 4 * LANES; i++) sums[i / 4] += ((vb)weights)[i] * (int8_t)x[i % 4];
    return sums;
}
#endif

typedef vi TileSums[TILE_ROWS][BLOCK_PANELS];

// Adds the products of one quad of each row's inputs.
INLINE void add_quad(TileSums sums, const vi weights[BLOCK_PANELS], const char *x, int rows) {
    UNROLL for (int part = 0; part < STAGED_BYTES; part++) {
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int p = 0; p < tile_panels(rows); p++)
                sums[r][p] = add_products(sums[r][p], weights[p], x + r * STAGED_ROW_BYTES + 4 * part, part);
        __asm__("" ::: "memory");  // reloading a plane is cheaper than a spilled sum
    }
}

// Like add_quad, but decodes one vector at a time. AVX2's registers cannot hold a block's weights beside its sums.
INLINE void add_quad_of_one_row(vi sums[BLOCK_PANELS], const char *step, const char *x, int quad, int bits) {
    UNROLL for (int p = 0; p < BLOCK_PANELS; p++) {
        const vi weights = decode_quad(step, p * LANES, quad, bits);
        UNROLL for (int part = 0; part < STAGED_BYTES; part++) sums[p] = add_products(sums[p], weights, x + 4 * part, part);
    }
    __asm__("" ::: "memory");
}

// Adds a group's products, one step of the layout at a time. It saves the decoded weights if other tiles need them.
INLINE void add_steps(TileSums sums, const QuantTile *tile, int column, int rows, int bits) {
    const int panels = tile_panels(rows);
    const char *step = tile->steps, *x = tile->staged, *end = x + tile->inputs * STAGED_BYTES;
    // A narrow tile reads a part of each plane, but prefetches consecutive lines. On Zen 3 those arrive a quarter faster.
    const char *ahead = tile->ahead + tile->inputs / STEP_INPUTS * bits * tile->ahead_stride * column / QUANT_OUTPUTS;
    const long ahead_stride = CEIL_DIV(tile->ahead_stride, BLOCK_PANELS / panels);
    char *unpacked = tile->unpacked;
    for (; x < end; x += STEP_INPUTS * STAGED_BYTES, step += bits * PLANE_BYTES) {
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) {
            if (quad * bits / 8 != (quad + 1) * bits / 8) {
                UNROLL for (int i = 0; i < panels * (int)sizeof(vi); i += LINE) __builtin_prefetch(ahead + i, 0, 2);
                ahead += ahead_stride;
            }
            if (LANES == 8 && rows == 1) {
                add_quad_of_one_row(sums[0], step, x + 4 * quad * STAGED_BYTES, quad, bits);
                continue;
            }
            vi weights[BLOCK_PANELS];
            UNROLL for (int p = 0; p < panels; p++) weights[p] = decode_quad(step, column + p * LANES, quad, bits);
            if (bits < 8 && 2 * rows > TILE_ROWS && unpacked) {
                UNROLL for (int p = 0; p < panels; p++) *(vi *)(unpacked + 4 * (column + p * LANES)) = weights[p];
                unpacked += PLANE_BYTES;
            }
            add_quad(sums, weights, x + 4 * quad * STAGED_BYTES, rows);
        }
    }
}

// Like add_steps, for 8-bit weights. It is not unrolled, which on Zen 5 reads memory a tenth faster. With many rows, the
// staged inputs and the float sums do not stay in the L1, so it prefetches this tile's sums and the next tile's inputs.
INLINE void add_planes(TileSums sums, const QuantTile *tile, int rows) {
    const char *plane = tile->steps, *x = tile->staged, *end = x + tile->inputs, *ahead = tile->ahead;
    const long ahead_stride = tile->ahead_stride;
    const char *next_x = x + rows * STAGED_ROW_BYTES, *float_sums = (const char *)tile->sums;
    _Pragma("GCC unroll 1") for (; x < end; x += 4, plane += PLANE_BYTES, ahead += ahead_stride) {
        __builtin_prefetch(next_x, 0, 3);
        __builtin_prefetch(float_sums, 0, 3);
        next_x += 4 * TILE_ROWS, float_sums += 4 * TILE_ROWS;
        UNROLL for (int i = 0; i < PLANE_BYTES; i += LINE) __builtin_prefetch(ahead + i, 0, 2);
        vi weights[BLOCK_PANELS];
        UNROLL for (int p = 0; p < BLOCK_PANELS; p++) weights[p] = decode_quad(plane, p * LANES, 0, 8);
        add_quad(sums, weights, x, rows);
    }
}

// Computes tile_panels(rows) vectors of outputs from `column` on. `rows` and `bits` are constants after inlining.
INLINE void compute_tile(const QuantTile *tile, int column, int rows, int bits) {
    const int panels = tile_panels(rows);
    TileSums sums;
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int p = 0; p < panels; p++) sums[r][p] = splat_int(tile->groups[r].start);
    if (STAGED_BYTES == 1 && bits == 8) add_planes(sums, tile, rows);
    else add_steps(sums, tile, column, rows, bits);

    float *out = tile->sums + column;
    vf scales[BLOCK_PANELS];
    UNROLL for (int p = 0; p < panels; p++) scales[p] = load_bf16(tile->scales + 2 * (column + p * LANES));
    UNROLL for (int r = 0; r < rows; r++) {
        const float input_scale = tile->groups[r].scale;
        UNROLL for (int p = 0; p < panels; p++) add_group(out + r * QUANT_OUTPUTS + p * LANES, sums[r][p], scales[p], input_scale);
    }
}

#define CASE(n, bits) case n: if (n <= TILE_ROWS) compute_tile(tile, column, MIN(n, TILE_ROWS), bits); break
#define TILE_KERNEL(bits)                                                                                                \
    static void tile_##bits(const QuantTile *tile, int rows) {                                                           \
        _Pragma("GCC unroll 1") for (int column = 0; column < QUANT_OUTPUTS; column += tile_panels(rows) * LANES)        \
            switch (rows) { CASE(1, bits); CASE(2, bits); CASE(3, bits); CASE(4, bits); CASE(5, bits); CASE(6, bits); }  \
    }
TILE_KERNEL(4)
TILE_KERNEL(5)
TILE_KERNEL(6)
TILE_KERNEL(8)

typedef void TileKernel(const QuantTile *tile, int rows);
static TileKernel *const tile_kernels[] = {[4] = tile_4, [5] = tile_5, [6] = tile_6, [8] = tile_8};

static void compute_block(const void *argument, int task_index, int thread) {
    const QuantJob *job = argument;
    const QuantizedMatrix *matrix = job->matrix;
    const BlockTask task = task_at(task_index, job->rows, job->row_parts);
    const int rows = task.rows, bits = matrix->bits, groups = group_count(matrix), tiles = CEIL_DIV(rows, TILE_ROWS);
    const int short_rows = rows / tiles, long_tiles = rows % tiles;
    _Alignas(64) float sums[QUANT_BLOCK_ROWS * QUANT_OUTPUTS];
    _Alignas(64) char unpacked[QUANT_GROUP * QUANT_OUTPUTS];
    memset(sums, 0, rows * QUANT_OUTPUTS * sizeof(float));

    // The tiles share the prefetching of the next group, so that it arrives evenly during this one's arithmetic.
    const long distance = tiles == 1 && tile_panels(rows) == BLOCK_PANELS ? PREFETCH_BYTES : group_bytes(QUANT_GROUP, bits);
    const long stride = CEIL_DIV(bits * PLANE_BYTES, bits + 8 * (tiles - 1));
    for (int group = 0; group < groups; group++) {
        const char *address = group_address(matrix, task.block, group);
        QuantTile tile = {.scales = address, .steps = address + SCALE_BYTES, .inputs = group_inputs(matrix, group), .ahead_stride = stride};
        tile.ahead = tile.steps + distance;
        tile.unpacked = bits < 8 && tiles > 1 ? unpacked : NULL;
        for (int i = 0; i < SCALE_BYTES; i += 64) __builtin_prefetch(address + distance + i, 0, 2);

        for (int i = 0, row = 0, tile_bits = bits; i < tiles; i++) {
            const int count = short_rows + (i < long_tiles), last = group == groups - 1;
            const long index = group * job->rows + task.first_row + row;
            tile.staged = job->staged + index * STAGED_ROW_BYTES;
            tile.groups = job->groups + index;
            tile.sums = sums + row * QUANT_OUTPUTS;
            if (last) prefetch_block_outputs(&job->out, task.first_row + row, count, task.block);
            tile_kernels[tile_bits](&tile, count);
            for (int r = 0; last && r < count; r++) finish_row(&job->out, task.first_row + row + r, task.block, tile.sums + r * QUANT_OUTPUTS);
            row += count;
            tile.ahead += tile.inputs / STEP_INPUTS * tile_bits * stride;
            if (tile.unpacked) tile.steps = tile.unpacked;
            tile_bits = 8;
        }
    }
}

// A matrix may have fewer outputs than its layer, as a drafter's smaller vocabulary does. The others are -infinity.
static void fill_absent_outputs(const void *argument, int row, int thread) {
    const QuantJob *job = argument;
    const long outputs = job->out.stride;
    for (long i = job->matrix->outputs; i < outputs; i += LANES) store_some(job->out.y + row * outputs + i, outputs - i, splat(-__builtin_inff()));
}

EXPORT void md_quantized_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate) {
    QuantJob job = {.pool = pool, .matrix = (const QuantizedMatrix *)linear->weight};
    const int blocks = CEIL_DIV(job.matrix->outputs, QUANT_OUTPUTS);
    for (long i = 0, passes = CEIL_DIV(rows, QUANT_BLOCK_ROWS); i < passes; i++) {
        const long first = i * rows / passes;
        job.rows = (i + 1) * rows / passes - first;
        job.x = x + first * linear->inputs;
        job.out = (Outputs){y + first * linear->outputs, linear->bias, linear->outputs, job.matrix->outputs, accumulate};
        // With many threads, a narrow layer has too few blocks, so its rows are divided too.
        job.row_parts = MAX(1, MIN(CEIL_DIV(2 * thread_count(pool), blocks), job.rows / AMX_ROWS));
        stage_quantized_inputs(&job);
        Task *compute = compute_block;
#if HAS_AMX
        // Integer sums are exact, so the choice of AMX changes no bits. Its tiles would be mostly empty for a few rows.
        if (job.rows > TILE_ROWS) compute = compute_blocks_on_amx;
#endif
        parallel_for(pool, blocks * job.row_parts, compute, &job);
        if (job.matrix->outputs < linear->outputs) parallel_for(pool, job.rows, fill_absent_outputs, &job);
    }
}
