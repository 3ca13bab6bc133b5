// Writes the format of slabs.h. `weight` is [outputs][inputs], padded to whole groups and pairs.
#include "slabs.h"

#if HAS_SLABS

typedef struct {
    const uint16_t *weight;
    long inputs;
    SlabGroup *groups;
    uint8_t *units;
    Patch *patches;
    long unit_step, part_step;
} Packing;

// Fills a group's table with its most frequent high bytes, and leaves the number of the group's patches in `first_patch`.
static void choose_table(const void *argument, int group, int thread) {
    const Packing *job = argument;
    const long size = GROUP_OUTPUTS * job->inputs;
    const uint16_t *weight = job->weight + group * size;
    int32_t partial[8][256] = {0}, counts[256] = {0};  // 8 histograms, so that increments do not wait for each other
    for (long i = 0; i < size; i += 8) UNROLL for (int j = 0; j < 8; j++) partial[j][weight[i + j] >> 8]++;
    for (int j = 0; j < 8; j++) for (int high = 0; high < 256; high++) counts[high] += partial[j][high];

    SlabGroup *out = &job->groups[group];
    out->first_patch = size + 1;
    for (int i = 0; i < TABLE_SIZE; i++) {
        int best = 0;
        for (int high = 1; high < 256; high++) if (counts[high] > counts[best]) best = high;
        out->table[i] = best;
        out->first_patch -= counts[best];
        counts[best] = -1;
    }
}

static void pack_group(const void *argument, int group, int thread) {
    const Packing *job = argument;
    const long inputs = job->inputs, step = job->unit_step, part = job->part_step;
    uint8_t *units = job->units + group * (inputs / 2) * step, indices[256];
    Patch *patch = job->patches + job->groups[group].first_patch;
    memset(indices, TABLE_SIZE, sizeof indices);
    for (int i = 0; i < TABLE_SIZE; i++) indices[job->groups[group].table[i]] = i;

    for (long first = 0; first < inputs; first += 2 * SHORT_SLAB_PAIRS) {
        for (int output = 0; output < GROUP_OUTPUTS; output++) {
            const uint16_t *row = job->weight + ((long)group * GROUP_OUTPUTS + output) * inputs;
            const int panel = output / LANES, word = output % LANES * 2, half = panel / 2;
            const int byte = word / 8 * 16 + panel % 2 * 8 + word % 8;  // where `join_bytes` looks for it
            uint8_t *unit = units + first / 2 * step + byte;
            for (long input = first, end = MIN(inputs, first + 2 * SHORT_SLAB_PAIRS); input < end; input += 2, unit += step) {
                UNROLL for (int i = 0; i < 2; i++) {
                    const int value = row[input + i], index = indices[value >> 8];
                    unit[half * part + i] = value;
                    if (index < TABLE_SIZE) unit[2 * part + i] |= index << 4 * half;
                    else *patch++ = (Patch){input / 2 * UNIT_WEIGHTS + 2 * output + i, value >> 8};
                }
            }
        }
    }
    patch->place = INT32_MAX;
}

// Fills `groups`, and returns how many patches md_pack_slabs will write.
EXPORT long md_plan_slabs(ThreadPool *pool, const uint16_t *weight, int outputs, int inputs, SlabGroup *groups) {
    Packing job = {weight, inputs, groups};
    parallel_for(pool, outputs / GROUP_OUTPUTS, choose_table, &job);
    long total = 0;
    for (int i = 0; i < outputs / GROUP_OUTPUTS; i++) {
        long count = groups[i].first_patch;
        groups[i].first_patch = total;
        total += count;
    }
    return total;
}

// Writes the units and patches. `units` must be zeroed.
EXPORT void md_pack_slabs(ThreadPool *pool, const uint16_t *weight, int outputs, int inputs, SlabGroup *groups, uint8_t *units,
                          Patch *patches, int small_l1) {
    const long count = (long)outputs * inputs / UNIT_WEIGHTS;
    Packing job = {weight, inputs, groups, units, patches, unit_step(in_streams(small_l1)), part_step(in_streams(small_l1), count)};
    parallel_for(pool, outputs / GROUP_OUTPUTS, pack_group, &job);
}

#endif
