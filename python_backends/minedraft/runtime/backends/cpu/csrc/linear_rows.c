// Reads whole rows back from packed 16- and 32-bit weights, so that a tied embedding table needs no copy of its own.
#include "slabs.h"

static void read_panel_row(const Linear *linear, long row, float *out) {
    const long inputs = linear->inputs, first = row / LANES * ROUND_UP(inputs, 2) * LANES, lane = row % LANES;
    const uint16_t *halves = (const uint16_t *)linear->weight + first;
    for (long i = 0; i < inputs; i++) {
        if (linear->dtype == F32) out[i] = ((const float *)linear->weight)[first + i * LANES + lane];
        else if (linear->dtype == F16) out[i] = _cvtsh_ss(halves[i * LANES + lane]);
        else out[i] = bf16_to_float(halves[(i / 2 * LANES + lane) * 2 + i % 2]);
    }
}

// Undoes `pack_group` of slab_packing.c for one output.
static void read_slab_row(const Linear *linear, long row, float *out) {
    const long pairs = CEIL_DIV(linear->inputs, 2), output = row % GROUP_OUTPUTS, streams = in_streams(linear->small_l1);
    const long step = unit_step(streams), part = part_step(streams, CEIL_DIV(linear->outputs, GROUP_OUTPUTS) * pairs);
    const int panel = output / LANES, word = output % LANES * 2, half = panel / 2;
    const SlabGroup *group = &linear->groups[row / GROUP_OUTPUTS];
    const uint8_t *units = (const uint8_t *)linear->weight + row / GROUP_OUTPUTS * pairs * step + word / 8 * 16 + panel % 2 * 8 + word % 8;
    for (long i = 0; i < linear->inputs; i++) {
        const uint8_t *unit = units + i / 2 * step + i % 2;
        out[i] = bf16_to_float(group->table[unit[2 * part] >> 4 * half & 15] << 8 | unit[half * part]);
    }
    for (const Patch *patch = linear->patches + group->first_patch; patch->place != INT32_MAX; patch++) {
        const long i = patch->place / UNIT_WEIGHTS * 2 + patch->place % 2;
        if (patch->place % UNIT_WEIGHTS / 2 == output && i < linear->inputs)
            out[i] = bf16_to_float(patch->high << 8 | units[i / 2 * step + i % 2 + half * part]);
    }
}

// out[count][inputs] = the weights of the outputs that `rows` lists.
EXPORT void md_linear_rows(const Linear *linear, const int64_t *rows, long count, float *out) {
    for (long i = 0; i < count; i++) (linear->groups ? read_slab_row : read_panel_row)(linear, rows[i], out + i * linear->inputs);
}
