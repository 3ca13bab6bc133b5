// A lossless 12-bit layout of bfloat16 weights, for CPUs with AVX-512.
//
// A pass with few tokens is limited by memory bandwidth. A weight's high byte (its sign and most of its exponent)
// takes few distinct values, so it is stored as a 4-bit index into a table for its group of outputs. A high byte
// that is not in the table is stored as a patch, which is applied after unpacking.
//
// A unit holds one pair of inputs for a group's outputs, in three vectors: the low bytes of panels 0 and 1, the low
// bytes of panels 2 and 3, and the indices, two to a byte. A slab is a run of units that all rows use before the next.
//
// The layout has two variants:
// - Interleaved: a unit's three vectors are adjacent. For an L1 cache of 48 KB (Zen 5, and Xeons with AMX), which holds
//   a packed slab and the prefetched next one.
// - `streams`: each of the three is a separate array, prefetched into the L2. For an L1 of 32 KB (Zen 4), where a slab
//   unpacks to 32 KB. Also for CPUs without a bfloat16 dot product (Skylake): there a slab unpacks to float32, which
//   is read faster than the L2 can deliver, so it stays at 16 KB.
#pragma once

#include "linear.h"

#define TABLE_SIZE 16
#define UNIT_WEIGHTS (2 * GROUP * LANES)
#define PAIR_WORDS (HAS_BF16_DOT ? 1 : 2)  // 32-bit words in a pair of unpacked weights or staged inputs
#define PAIR_BYTES (4 * PAIR_WORDS)
#define SHORT_SLAB_PAIRS (64 / PAIR_WORDS)
#define LONG_SLAB_PAIRS (HAS_BF16_DOT ? 128 : SHORT_SLAB_PAIRS)
// The most rows for one read of the weights, in each layout.
#define SLAB_BLOCK_ROWS 144
#define STREAMS_BLOCK_ROWS 96
#define STREAM_SKEW (21 * LINE)  // keeps the streams in different cache sets

INLINE int in_streams(int small_l1) { return !HAS_AMX && (!HAS_BF16_DOT || small_l1); }
INLINE long unit_step(int streams) { return (streams ? 1 : 3) * sizeof(vi); }
INLINE long part_step(int streams, long units) { return streams ? units * sizeof(vi) + STREAM_SKEW : sizeof(vi); }

struct SlabGroup {
    uint8_t table[TABLE_SIZE];
    int64_t first_patch;
};

// A group's patches are ordered by short slab. The last one is a sentinel, whose `place` is INT32_MAX.
struct Patch {
    int32_t place;  // an index into the group's weights, [pairs][GROUP][LANES][2]
    uint8_t high;
};

#if HAS_SLABS
// Unpacks a unit whose vectors are `part` bytes apart, to a pair of bfloat16 weights for each output.
INLINE void unpack_unit(const char *unit, long part, vi table, vi pairs[GROUP]) {
    const vi indices = *(const vi *)(unit + 2 * part);
    UNROLL for (int half = 0; half < 2; half++) {
        vi low = in_register(*(const vi *)(unit + half * part));
        vi high = look_up(table, (vi)((vu)indices >> 4 * half) & 0x0f0f0f0f);
        UNROLL for (int i = 0; i < 2; i++) pairs[2 * half + i] = join_bytes(low, high, i);
    }
}

// Runs a job of md_linear, of which only the arguments and the sizes are set. It is in slabs.c, or with AMX in amx_linear.c.
void multiply_slabs(ThreadPool *pool, Job *job);
Task run_interleaved, run_streams;
#endif
