// bfloat16 weights in 12 bits, without loss, for CPUs with a bfloat16 dot product.
//
// Reading the weights bounds a small pass. A weight's high byte, its sign and most of its exponent,
// takes few values, so it is stored as a 4-bit index into its group's table. The rare others are patched in.
//
// A unit is one pair of inputs for a group's outputs: the low bytes of panels 0 and 1, those of
// panels 2 and 3, and a vector whose bytes hold an index for each of those two. A slab is SLAB_PAIRS units.
#pragma once

#include "linear.h"

#define TABLE_SIZE 16
#define UNIT_BYTES (3 * sizeof(vi))
#define UNIT_WEIGHTS (2 * GROUP * LANES)
#define SLAB_PAIRS 64  // 16 KB once unpacked, which stays in the L1 cache for every row

struct SlabGroup {
    uint8_t table[TABLE_SIZE];
    int64_t first_patch;
};

// A group's patches go slab by slab, and end with one at INT32_MAX.
struct Patch {
    int32_t place;  // among the group's unpacked weights: [pairs][GROUP][LANES][2]
    uint8_t high;
};

Task stage_for_slabs, run_slabs;
