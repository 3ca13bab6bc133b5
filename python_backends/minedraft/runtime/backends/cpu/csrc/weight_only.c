// Stages the inputs of a linear layer over the weights of weight_only.h, and divides its work.
// A task is one block of outputs. For each slab of inputs it decodes the scales once, and runs its rows in tiles.
#include "weight_only.h"

#define PASS_ROWS 96        // the most rows for one read of the weights
#define MIN_TASK_SLABS 64   // fewer are not worth waking a thread for
#define MAX_DECODING_TILES 2  // for more tiles than this, a slab is decoded once into a buffer
#define PREFETCH_BYTES (256 * LANES)  // how far ahead, when one tile reads the codes straight through
#define SCALE_PREFETCH_GROUPS 16

typedef struct {
    const Linear *linear;
    const BlockedMatrix *matrix;
    const float *x;
    Outputs out;
    int rows, row_parts, slabs;
    int task_slabs;      // how many a staging task does
    StagedSlab *staged;  // [slabs][rows]
} Job;

static void stage_fp8(const float *x, StagedSlab *out) {
    for (int i = 0; i < SLAB_INPUTS; i += 2 * LANES) {
        const vf first = load(x + i) * FP8_INPUT_SCALE, second = load(x + i + LANES) * FP8_INPUT_SCALE;
#if HAS_BF16_DOT
        *(vi *)(out->values + 2 * i) = pack_bf16(first, second);
#else
        *(vf *)(out->values + 4 * i) = first, *(vf *)(out->values + 4 * (i + LANES)) = second;
#endif
    }
    out->scale = FP8_SUM_SCALE;
}

static void stage_integers(const BlockedMatrix *matrix, const float *x, StagedSlab *out) {
    typedef int32_t Bits __attribute__((may_alias));
    typedef int16_t Narrow VECTOR(2 * LANES);
    // Compared as integers, so that a NaN wins and reaches the outputs.
    union { int32_t bits; float value; } largest = {.value = 1e-30f};
    for (int i = 0; i < SLAB_INPUTS; i++) largest.bits = MAX(largest.bits, ((const Bits *)x)[i] & INT32_MAX);
    const float inverse = INT16_MAX / largest.value;
    out->scale = largest.value / INT16_MAX;
    for (int first = 0, group = 0; first < SLAB_INPUTS; first += matrix->group, group++) {
        vi totals = {0};
        for (int i = first; i < first + matrix->group; i += LANES) {
            const vi rounded = (vi)((vu)(load(x + i) * inverse + 0x1.8p23f) - 0x4b400000);
            *(Narrow *)(out->values + 2 * i) = __builtin_convertvector(rounded, Narrow);
            totals += rounded;
        }
        uint32_t total = 0;
        for (int i = 0; i < LANES; i++) total += totals[i];
        out->starts[group] = total * matrix->least_level;
        out->sums[group] = (int32_t)total * out->scale;
    }
}

static void stage_task(const void *argument, int task, int thread) {
    const Job *job = argument;
    const BlockedMatrix *matrix = job->matrix;
    for (int i = task * job->task_slabs; i < MIN((task + 1) * job->task_slabs, job->rows * job->slabs); i++) {
        const long row = i / job->slabs, slab = i % job->slabs, first = slab * SLAB_INPUTS, count = MIN(SLAB_INPUTS, matrix->inputs - first);
        const float *x = job->x + row * job->linear->inputs, *inputs = x + first;
        float gathered[SLAB_INPUTS];
        if (matrix->order || count < SLAB_INPUTS) {
            for (long j = 0; j < SLAB_INPUTS; j++) gathered[j] = j >= count ? 0 : x[matrix->order ? matrix->order[first + j] : first + j];
            inputs = gathered;
        }
        StagedSlab *out = job->staged + slab * job->rows + row;
        if (matrix->kind == CODES_FP8) stage_fp8(inputs, out);
        else stage_integers(matrix, inputs, out);
    }
}

INLINE vi load_signed_bytes(const char *p) {
#if LANES == 8
    return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)p));
#elif defined(__AVX512F__)
    return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)p));
#else
    vi out;
    for (int i = 0; i < LANES; i++) out[i] = (int8_t)p[i];
    return out;
#endif
}

INLINE vf widen_e4m3(vi bytes) {
    const vi magnitude = bytes & 127;
    const vf size = blend(magnitude < 8, __builtin_convertvector(magnitude, vf) * 0x1p-9f, (vf)((magnitude << 20) + (120 << 23)));
    return (vf)((vi)size | (bytes & INT32_MIN));
}

// Loads the values of a block of outputs for one group, or for one block of inputs.
INLINE void load_scales(const Scales *scales, long block, long index, vf out[BLOCK_PANELS]) {
    const long size = scales->type == SCALE_F32 ? 4 : scales->type <= SCALE_F16 ? 2 : 1, bytes = size * BLOCK_OUTPUTS;
    const char *p = scales->data + (block * scales->count + index) * bytes;
    for (long i = 0; i < bytes; i += LINE) __builtin_prefetch(p + SCALE_PREFETCH_GROUPS * bytes + i, 0, 3);
#define CASE(type, value) case type: UNROLL for (int i = 0; i < BLOCK_PANELS; i++) out[i] = value; return
    switch (scales->type) {
        CASE(SCALE_F32, load(p + 4 * i * LANES));
        CASE(SCALE_BF16, load_bf16(p + 2 * i * LANES));
        CASE(SCALE_F16, load_f16(p + 2 * i * LANES));
        CASE(SCALE_INT8, __builtin_convertvector(load_signed_bytes(p + i * LANES), vf));
        CASE(SCALE_E4M3, widen_e4m3(load_signed_bytes(p + i * LANES)));
        CASE(SCALE_E8M0, maximum((vf)((load_signed_bytes(p + i * LANES) & 255) << 23), splat(0x1p-127f)));
        default: __builtin_unreachable();
    }
}

// Multiplies `groups` rows of `values` by the factors of the block that input `first` is in, if there are any.
INLINE void multiply_by_block(const BlockedMatrix *matrix, const Scales *factors, long block, int first, int groups, vf (*values)[BLOCK_PANELS]) {
    if (!factors->data) return;
    vf factor[BLOCK_PANELS];
    load_scales(factors, block, matrix->block ? first / matrix->block : 0, factor);
    for (int group = 0; group < groups; group++) UNROLL for (int p = 0; p < BLOCK_PANELS; p++) values[group][p] *= factor[p];
}

// Computes the `scales` and `shifts` of a tile, for `count` inputs from `first` on.
static void decode_scales(const BlockedMatrix *matrix, long block, int first, int count, vf (*scales)[BLOCK_PANELS], vf (*shifts)[BLOCK_PANELS]) {
    const int shift = __builtin_ctz(matrix->group), first_group = first >> shift, groups = (count + matrix->group - 1) >> shift;
    for (int group = 0; group < groups; group++) load_scales(&matrix->scales, block, first_group + group, scales[group]);
    multiply_by_block(matrix, &matrix->block_scales, block, first, groups, scales);
    if (matrix->offsets.data) {
        for (int group = 0; group < groups; group++) load_scales(&matrix->offsets, block, first_group + group, shifts[group]);
        multiply_by_block(matrix, &matrix->block_offsets, block, first, groups, shifts);
    } else if (matrix->zero_points.data) {
        for (int group = 0; group < groups; group++) {
            load_scales(&matrix->zero_points, block, first_group + group, shifts[group]);
            UNROLL for (int p = 0; p < BLOCK_PANELS; p++) shifts[group][p] *= -scales[group][p];
        }
    }
}

static void compute_block(const void *argument, int task_index, int thread) {
    const Job *job = argument;
    const BlockedMatrix *matrix = job->matrix;
    const BlockTask task = task_at(task_index, job->rows, job->row_parts);
    const int block = task.block, first_row = task.first_row, rows = task.rows, low = low_bits(matrix->kind), high = high_bits(matrix->kind);
    const int fp8 = matrix->kind == CODES_FP8, tiles = CEIL_DIV(rows, weight_only_rows(fp8)), short_rows = rows / tiles, long_tiles = rows % tiles;
    const long inputs = ROUND_UP(matrix->inputs, PADDED_INPUTS), ahead_share = plane_bytes(SLAB_INPUTS, low) / tiles;
    _Alignas(LINE) float totals[PASS_ROWS * BLOCK_OUTPUTS];
    _Alignas(LINE) vf scales[SLAB_GROUPS][BLOCK_PANELS], shifts[SLAB_GROUPS][BLOCK_PANELS];
    _Alignas(LINE) char decoded[2 * SLAB_INPUTS * BLOCK_OUTPUTS];
#ifdef FAST_SUBNORMALS
    // Another library may have made this thread read subnormal numbers as zero.
    const unsigned control = _mm_getcsr();
    _mm_setcsr(control & ~_MM_DENORMALS_ZERO_MASK);
#endif
    memset(totals, 0, rows * BLOCK_OUTPUTS * sizeof(float));
    // The tiles share the prefetching of later codes, so that those arrive evenly during this slab's arithmetic.
    WeightOnlyTile tile = {.matrix = matrix, .scales = (float *)scales, .ahead_step = CEIL_DIV(4 * BLOCK_OUTPUTS, tiles)};
    if (matrix->offsets.data || matrix->zero_points.data) tile.shifts = (float *)shifts;

    for (int slab = 0; slab < job->slabs; slab++) {
        const int first = slab * SLAB_INPUTS, last = slab == job->slabs - 1;
        tile.inputs = MIN(SLAB_INPUTS, inputs - first);
        tile.codes = matrix->codes + plane_bytes(block * inputs + first, low);
        tile.high_bits = matrix->high_bits + plane_bytes(block * inputs + first, high);
        tile.ahead = tile.codes + (tiles > 1 || weight_only_panels(rows, fp8) < BLOCK_PANELS ? 2 * plane_bytes(SLAB_INPUTS, low) : PREFETCH_BYTES);
        for (long i = 0, bytes = plane_bytes(SLAB_INPUTS, high); i < bytes; i += LINE) __builtin_prefetch(tile.high_bits + 2 * bytes + i, 0, 2);
        decode_scales(matrix, block, first, tile.inputs, scales, shifts);
        if (tiles > MAX_DECODING_TILES) {
            weight_only_decode(&tile, decoded);
            tile.decoded = decoded;
        }
        for (int i = 0, row = 0, count; i < tiles; i++, row += count, tile.ahead += ahead_share) {
            count = short_rows + (i < long_tiles);
            tile.x = job->staged + (long)slab * job->rows + first_row + row;
            tile.totals = totals + row * BLOCK_OUTPUTS;
            if (last) prefetch_block_outputs(&job->out, first_row + row, count, block);
            weight_only_tile(&tile, count);
            for (int r = 0; last && r < count; r++) finish_row(&job->out, first_row + row + r, block, tile.totals + r * BLOCK_OUTPUTS);
        }
    }
#ifdef FAST_SUBNORMALS
    _mm_setcsr(control);
#endif
}

void weight_only_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate) {
    const int threads = thread_count(pool), passes = CEIL_DIV(rows, PASS_ROWS);
    long column = 0;
    for (const BlockedMatrix *matrix = (const BlockedMatrix *)linear->weight; matrix; column += matrix->outputs, matrix = matrix->next) {
        Job job = {.linear = linear, .matrix = matrix};
        const float *bias = linear->bias ? linear->bias + column : NULL;
        const int blocks = CEIL_DIV(matrix->outputs, BLOCK_OUTPUTS);
        job.slabs = CEIL_DIV(matrix->inputs, SLAB_INPUTS);
        for (long pass = 0; pass < passes; pass++) {
            const long first = pass * rows / passes;
            job.rows = (pass + 1) * rows / passes - first;
            job.x = x + first * linear->inputs;
            job.out = (Outputs){y + first * linear->outputs + column, bias, linear->outputs, matrix->outputs, accumulate};
            job.staged = get_scratch(pool, LINEAR_SCRATCH, job.rows * job.slabs * sizeof(StagedSlab));
            job.task_slabs = MAX(MIN_TASK_SLABS, CEIL_DIV(job.rows * job.slabs, 4 * threads));
            parallel_for(pool, CEIL_DIV(job.rows * job.slabs, job.task_slabs), stage_task, &job);
            // With many threads, a narrow layer has too few blocks, so its rows are divided too.
            job.row_parts = MAX(1, MIN(CEIL_DIV(2 * threads, blocks), job.rows / (2 * WEIGHT_ONLY_TILE_ROWS)));
            parallel_for(pool, blocks * job.row_parts, compute_block, &job);
        }
    }
}
