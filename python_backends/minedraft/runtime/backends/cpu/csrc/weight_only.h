// Linear layers over the weights of quantised checkpoints, in the layout that ../../blocked_matrix.py describes.
//
// No weight is rounded: a group's levels are multiplied by its inputs, and its scale by their sum. Integer levels take
// inputs rounded to int16, so those sums are exact. FP8 takes inputs as bfloat16 weights do.
#pragma once

#include "output_blocks.h"

enum { WEIGHT_ONLY = QUANTIZED + 1 };  // the dtype of a Linear whose `weight` points to its first BlockedMatrix

#define SLAB_INPUTS 128  // all rows use this many inputs before the next. A row's inputs share a scale within a slab.
#define STEP_INPUTS 16   // also the smallest group
#define SLAB_GROUPS (SLAB_INPUTS / STEP_INPUTS)
#define PADDED_INPUTS 64  // a matrix's inputs are padded to a multiple of this

// ../weight_only.py declares these for Python.
enum Codes { CODES_4, CODES_TABLE, CODES_5, CODES_6, CODES_INT8, CODES_FP8 };
enum ScaleType { SCALE_F32, SCALE_BF16, SCALE_F16, SCALE_INT8, SCALE_E4M3, SCALE_E8M0 };

// A value for each group or block of each output: [blocks of outputs][count][BLOCK_OUTPUTS]. `data` may be NULL.
typedef struct {
    const char *data;
    int32_t type, count;
} Scales;

typedef struct BlockedMatrix {
    const struct BlockedMatrix *next;  // the matrix of the layer's further outputs, or NULL
    const char *codes, *high_bits;
    const int32_t *order;  // the layer's input for each column, or NULL
    Scales scales, zero_points, offsets, block_scales, block_offsets;
    int32_t inputs, outputs, kind;
    int32_t group, block;  // the inputs that share a scale, and a block scale
    int32_t least_level;   // a level is this plus the code, or plus the code's entry in `table`
    uint8_t table[16];
} BlockedMatrix;

// One slab of one row's inputs.
typedef struct {
    _Alignas(LINE) char values[SLAB_INPUTS * (HAS_BF16_DOT ? 2 : 4)];  // int16; for FP8, bfloat16 or float32
    int32_t starts[SLAB_GROUPS];  // each group's sum of `values`, times the least level
    float sums[SLAB_GROUPS];      // each group's sum of inputs
    float scale;                  // turns a sum of products into one of inputs times levels
} StagedSlab;

// FP8 decodes to bfloat16 times 2^-117, which is never subnormal. Its inputs are scaled up so that no product is either.
// The build defines FAST_SUBNORMALS where a subnormal factor does not slow a multiplication. FP8 then decodes to bfloat16
// times 2^-120, in half as many instructions. The products are the same.
#ifdef FAST_SUBNORMALS
#define FP8_INPUT_SCALE 0x1p67f
#else
#define FP8_INPUT_SCALE 0x1p64f
#endif
#define FP8_SUM_SCALE 0x1p53f

// Some rows of one slab of one block of outputs.
typedef struct {
    const BlockedMatrix *matrix;
    const char *codes, *high_bits;
    int inputs;
    const float *scales, *shifts;  // [groups][BLOCK_OUTPUTS]. A weight is its level times the first, plus the second.
    const StagedSlab *x;           // [rows]
    float *totals;                 // [rows][BLOCK_OUTPUTS]
    const char *ahead;             // codes to prefetch
    long ahead_step;
    const char *decoded;  // what weight_only_decode wrote, to be read instead of the codes; or NULL
} WeightOnlyTile;

#define WEIGHT_ONLY_TILE_ROWS 6
#define BLOCK_PANELS (BLOCK_OUTPUTS / LANES)  // vectors of outputs

// The most rows in a tile, and the vectors of outputs that fit in registers with `rows` rows. On AVX2, decoding FP8 takes
// registers from both.
INLINE int weight_only_rows(int fp8) { return WEIGHT_ONLY_TILE_ROWS - (LANES == 8 && fp8); }
INLINE int weight_only_panels(int rows, int fp8) { return LANES == 16 || rows == 1 ? BLOCK_PANELS : rows == 2 && !fp8 ? 4 : 2; }

INLINE int low_bits(int kind) { return kind >= CODES_INT8 ? 8 : 4; }
INLINE int high_bits(int kind) { return kind == CODES_5 ? 1 : kind == CODES_6 ? 2 : 0; }
// The size of some inputs of a block of outputs, in a plane with this many bits of each code.
INLINE long plane_bytes(long inputs, int bits) { return inputs * bits * (BLOCK_OUTPUTS / 8); }

// Writes a tile's levels as 16-bit numbers, [pairs of inputs][BLOCK_OUTPUTS][2], and prefetches as many codes.
void weight_only_decode(const WeightOnlyTile *tile, char *out);
// Adds a tile's products to its totals.
void weight_only_tile(const WeightOnlyTile *tile, int rows);
// md_linear for WEIGHT_ONLY weights.
void weight_only_linear(ThreadPool *pool, const Linear *linear, const float *x, int rows, float *y, int accumulate);
