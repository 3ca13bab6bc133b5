// bfloat16 weights in 12 bits, without loss, for CPUs with AVX-512.
//
// Reading the weights bounds a small pass. A weight's high byte, its sign and most of its exponent,
// takes few values, so it is stored as a 4-bit index into its group's table. The rare others are patched in.
//
// A unit is one pair of inputs for a group's outputs, in three parts: the low bytes of panels 0 and 1, those of
// panels 2 and 3, and a vector whose bytes hold an index for each of those two. A slab is a run of units.
//
// An L1 cache of 48 KB (Zen 5) holds an unpacked slab of 16 KB and the next ones, which come in one stream. One of
// 32 KB (Zen 4) does not, so with `streams` slabs are longer and wait in the L2, and each part is a stream of its own.
// Without a bfloat16 dot product (Skylake) slabs unpack to float32, which is read too fast for the L2: they come in
// streams, but stay at 16 KB.
#pragma once

#include "linear.h"

#define TABLE_SIZE 16
#define UNIT_WEIGHTS (2 * GROUP * LANES)
#define PAIR_WORDS (HAS_BF16_DOT ? 1 : 2)  // of 32 bits, in a pair of unpacked weights or staged inputs
#define SHORT_SLAB_PAIRS (64 / PAIR_WORDS)
#define LONG_SLAB_PAIRS (HAS_BF16_DOT ? 128 : SHORT_SLAB_PAIRS)
#define LINE 64
#define STREAM_SKEW (21 * LINE)  // keeps the streams in different cache sets

INLINE int in_streams(int small_l1) { return !HAS_BF16_DOT || small_l1; }
INLINE long slab_pairs(int streams) { return streams ? LONG_SLAB_PAIRS : SHORT_SLAB_PAIRS; }
INLINE long unit_step(int streams) { return (streams ? 1 : 3) * sizeof(vi); }
INLINE long part_step(int streams, long units) { return streams ? units * sizeof(vi) + STREAM_SKEW : sizeof(vi); }

struct SlabGroup {
    uint8_t table[TABLE_SIZE];
    int64_t first_patch;
};

// A group's patches go short slab by short slab, and end with one at INT32_MAX.
struct Patch {
    int32_t place;  // among the group's weights: [pairs][GROUP][LANES][2]
    uint8_t high;
};

Task stage_for_slabs, run_slabs;
