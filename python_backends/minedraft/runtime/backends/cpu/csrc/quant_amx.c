// Quantised linear layers on AMX. Four tiles hold one group's integer sums, for 32 rows and half a block of outputs.
//
// The tile unit runs beside the vector units, so the other work is spread between its products: scaling the previous
// sums, decoding the next group's weights over those just used, and prefetching the slab after the next.
#include "amx.h"
#include "prefetch.h"
#include "quant_linear.h"

#if HAS_AMX

#define HALF_OUTPUTS (QUANT_OUTPUTS / 2)
#define PAIR_ROWS (2 * AMX_ROWS)
#define SLAB_BYTES (8 * PAGE)  // enough pages for prefetch.h

// The groups of a task that are prefetched together. After a thread's last slab, `task` is -1.
typedef struct {
    int task, first, end;
} Slab;

INLINE Slab slab_at(const QuantJob *job, int task, int first) {
    const int groups = SLAB_BYTES / (group_bytes(QUANT_GROUP, job->matrix->bits) - SCALE_BYTES);
    return (Slab){task, first, MIN(first + groups, group_count(job->matrix))};
}

INLINE Slab next_slab(const QuantJob *job, Slab slab, int thread) {
    if (slab.task < 0) return slab;
    if (slab.end < group_count(job->matrix)) return slab_at(job, slab.task, slab.end);
    return slab_at(job, claim_task(job->pool, thread), 0);
}

// The stored weights of one group of a task. It has no inputs if there is no such task.
typedef struct {
    const char *scales;
    int inputs, bits;
} Group;

INLINE Group group_at(const QuantJob *job, int task, int index) {
    if (task < 0) return (Group){0};
    const int block = task_at(task, job->rows, job->row_parts).block;
    return (Group){group_address(job->matrix, block, index), group_inputs(job->matrix, index), job->matrix->bits};
}

INLINE Prefetcher prefetcher_of(const QuantJob *job, Slab slab) {
    if (slab.task < 0) return (Prefetcher){0};
    const Group first = group_at(job, slab.task, slab.first), last = group_at(job, slab.task, slab.end - 1);
    return start_prefetching(first.scales, last.scales + group_bytes(last.inputs, last.bits) - first.scales);
}

INLINE void unpack_bits(const char *steps, int first_input, int column, char *unpacked, int bits) {
    for (int input = first_input; input < first_input + AMX_ROW_BYTES; input += STEP_INPUTS)
        UNROLL for (int quad = 0; quad < STEP_QUADS; quad++)
            UNROLL for (int i = 0; i < HALF_OUTPUTS; i += LANES)
                *(vi *)(unpacked + (input / 4 + quad) * PLANE_BYTES + 4 * (column + i)) =
                    decode_quad(steps + input / STEP_INPUTS * bits * PLANE_BYTES, column + i, quad, bits);
}

// Decodes one tile of inputs, for the half from `column` on, to the 8-bit layout. 8-bit weights are used in place.
INLINE void unpack(Group group, int first_input, int column, char *unpacked) {
    if (group.bits == 4) unpack_bits(group.scales + SCALE_BYTES, first_input, column, unpacked, 4);
    if (group.bits == 5) unpack_bits(group.scales + SCALE_BYTES, first_input, column, unpacked, 5);
    if (group.bits == 6) unpack_bits(group.scales + SCALE_BYTES, first_input, column, unpacked, 6);
}

// A thread's working memory.
typedef struct {
    vi exact[PAIR_ROWS][2];  // the tiles' sums
    float sums[QUANT_BLOCK_ROWS][QUANT_OUTPUTS];
    char unpacked[QUANT_GROUP * QUANT_OUTPUTS];
} Buffers;

// The rows of Buffers.exact that are still to be scaled. `row` and `end` count from the task's first row.
typedef struct {
    BlockTask task;
    int group, column, row, end;
    vf scales[2];
} Unscaled;

// Adds up to `count` more rows to the float sums, and stores the rows that this completes.
INLINE void scale_rows(const QuantJob *job, Buffers *buffers, Unscaled *left, int count) {
    const InputGroup *inputs = job->groups + left->group * job->rows + left->task.first_row;
    const int last = left->column && left->group == group_count(job->matrix) - 1;
    for (const int end = MIN(left->row + count, left->end); left->row < end; left->row++) {
        const InputGroup input = inputs[left->row];
        float *sums = buffers->sums[left->row] + left->column;
        if (left->group == 0) memset(sums, 0, HALF_OUTPUTS * sizeof(float));
        UNROLL for (int i = 0; i < 2; i++)
            add_group(sums + i * LANES, buffers->exact[left->row % PAIR_ROWS][i] + input.start, left->scales[i], input.scale);
        if (last) finish_row(&job->out, left->task.first_row + left->row, left->task.block, buffers->sums[left->row]);
    }
}

// Computes Buffers.exact for one or `two` tiles of rows at `x`, having scaled the `previous` ones. For each tile of inputs
// it prefetches `lines`, and unpacks `refill` over the weights that it has used.
INLINE void multiply_half(const QuantJob *job, Buffers *buffers, Group group, int column, const char *x, int two, Unscaled *previous,
                          Prefetcher *ahead, int lines, Group refill) {
    const char *weights = (group.bits == 8 ? group.scales + SCALE_BYTES : buffers->unpacked) + 4 * column;
    tile_zero(0); tile_zero(1); tile_zero(2); tile_zero(3);
    for (int input = 0; input < group.inputs; input += AMX_ROW_BYTES, weights += AMX_ROWS * PLANE_BYTES) {
        tile_load(4, x + input, QUANT_GROUP);
        tile_load(6, weights, PLANE_BYTES); tile_dot_int8_uint8(0, 4, 6);
        tile_load(7, weights + AMX_ROW_BYTES, PLANE_BYTES); tile_dot_int8_uint8(1, 4, 7);
        prefetch_lines(ahead, lines / 2);
        if (two) {
            tile_load(5, x + AMX_ROWS * QUANT_GROUP + input, QUANT_GROUP);
            tile_dot_int8_uint8(2, 5, 6); tile_dot_int8_uint8(3, 5, 7);
        }
        if (input < refill.inputs) unpack(refill, input, column, buffers->unpacked);
        prefetch_lines(ahead, lines - lines / 2);
        // The last tile of inputs takes all that remain, because the stores below overwrite them.
        scale_rows(job, buffers, previous, input + AMX_ROW_BYTES < group.inputs ? PAIR_ROWS * AMX_ROW_BYTES / QUANT_GROUP : PAIR_ROWS);
    }
    const long stride = sizeof buffers->exact[0];
    tile_store(0, &buffers->exact[0][0], stride); tile_store(1, &buffers->exact[0][1], stride);
    if (two) { tile_store(2, &buffers->exact[AMX_ROWS][0], stride); tile_store(3, &buffers->exact[AMX_ROWS][1], stride); }
    for (int input = group.inputs; input < refill.inputs; input += AMX_ROW_BYTES) unpack(refill, input, column, buffers->unpacked);
}

// The rows that fill a last tile hold other inputs. They affect only their own sums, which are never read.
void compute_blocks_on_amx(const void *argument, int first_task, int thread) {
    const QuantJob *job = argument;
    _Alignas(LINE) Buffers buffers;
    Slab slab = slab_at(job, first_task, 0), next = next_slab(job, slab, thread);
    for (int i = 0; i < 2; i++) {
        Prefetcher ahead = prefetcher_of(job, i ? next : slab);
        prefetch_lines(&ahead, ahead.bytes / LINE);
    }
    Group group = group_at(job, first_task, 0);
    for (int input = 0; input < group.inputs; input += AMX_ROW_BYTES)
        for (int column = 0; column < QUANT_OUTPUTS; column += HALF_OUTPUTS) unpack(group, input, column, buffers.unpacked);

    Unscaled unscaled = {0};
    while (slab.task >= 0) {
        const Slab later = next_slab(job, next, thread);
        const BlockTask task = task_at(slab.task, job->rows, job->row_parts);
        const int inputs = MIN(slab.end * QUANT_GROUP, padded_inputs(job->matrix)) - slab.first * QUANT_GROUP;
        Prefetcher ahead = prefetcher_of(job, later);
        const int lines = CEIL_DIV(ahead.bytes / LINE, 2 * CEIL_DIV(task.rows, PAIR_ROWS) * (inputs / AMX_ROW_BYTES));
        for (int index = slab.first; index < slab.end; index++) {
            const Group following = index + 1 < slab.end ? group_at(job, slab.task, index + 1) : group_at(job, next.task, next.first);
            for (int row = 0; row < task.rows; row += PAIR_ROWS) {
                const int end = MIN(row + PAIR_ROWS, task.rows);
                const char *x = job->staged + ((long)index * job->rows + task.first_row + row) * QUANT_GROUP;
                if (index == group_count(job->matrix) - 1) prefetch_block_outputs(&job->out, task.first_row + row, end - row, task.block);
                for (int column = 0; column < QUANT_OUTPUTS; column += HALF_OUTPUTS) {
                    multiply_half(job, &buffers, group, column, x, end - row > AMX_ROWS, &unscaled, &ahead, lines,
                                  end == task.rows ? following : (Group){0});
                    const char *scales = group.scales + 2 * column;
                    unscaled = (Unscaled){task, index, column, row, end, {load_bf16(scales), load_bf16(scales + 2 * LANES)}};
                }
            }
            group = following;
        }
        slab = next, next = later;
    }
    scale_rows(job, &buffers, &unscaled, PAIR_ROWS);
}

#endif
