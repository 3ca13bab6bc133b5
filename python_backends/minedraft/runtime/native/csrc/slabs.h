// bfloat16 weights in 12 bits, without loss, for CPUs with a bfloat16 dot product.
//
// Reading the weights bounds a small pass. A weight's high byte, its sign and most of its exponent,
// takes few values, so it is stored as a 4-bit index into its group's table. The rare others are patched in.
//
// A unit is one pair of inputs for a group's outputs, in three parts: the low bytes of panels 0 and 1, those of
// panels 2 and 3, and a vector whose bytes hold an index for each of those two. A slab is a run of units.
//
// An L1 cache of 48 KB (Zen 5) holds an unpacked slab of 16 KB and the next ones, which come in one stream. One of
// 32 KB (Zen 4) does not, so with `small_l1` slabs are longer and wait in the L2, and each part is a stream of its own.
#pragma once

#include "linear.h"

#define TABLE_SIZE 16
#define UNIT_WEIGHTS (2 * GROUP * LANES)
#define SHORT_SLAB_PAIRS 64
#define LONG_SLAB_PAIRS 128
#define LINE 64
#define STREAM_SKEW (21 * LINE)  // keeps the streams in different cache sets

INLINE long slab_pairs(int small_l1) { return small_l1 ? LONG_SLAB_PAIRS : SHORT_SLAB_PAIRS; }
INLINE long unit_step(int small_l1) { return (small_l1 ? 1 : 3) * sizeof(vi); }
INLINE long part_step(int small_l1, long units) { return small_l1 ? units * sizeof(vi) + STREAM_SKEW : sizeof(vi); }

struct SlabGroup {
    uint8_t table[TABLE_SIZE];
    int64_t first_patch;
};

// A group's patches go short slab by short slab, and end with one at INT32_MAX.
struct Patch {
    int32_t place;  // among the group's unpacked weights: [pairs][GROUP][LANES][2]
    uint8_t high;
};

Task stage_for_slabs, run_slabs;
