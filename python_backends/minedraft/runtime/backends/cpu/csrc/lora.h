// LoRA. ../lora.py declares the same structures for Python, and ../../lora.py describes their arrays.
#pragma once

#include "kernels.h"

#define LORA_TILE 16

// Every adapter's matrices for one linear layer.
typedef struct {
    const char *a, *b;  // their rows end in zeros, up to a multiple of 64 elements
    const float *scales;
    const int32_t *spans;   // [adapters + 1][parts][first, rank]
    const int32_t *bounds;  // [parts + 1]
    int32_t a_stride, b_stride, inputs, outputs, parts, max_rank, dtype;
} Lora;

typedef struct {
    const int32_t *adapters;  // [rows]
    const int32_t *tiles;     // [max_tiles][LORA_TILE]: rows with the same adapter, and then -1
    int32_t max_tiles;
} AdapterRows;

// Adds each row's scale * B * A * x to y[rows][outputs]. It does nothing if `lora` or `adapter_rows` is NULL.
EXPORT void md_lora(ThreadPool *pool, const Lora *lora, const AdapterRows *adapter_rows, const float *x, int rows, float *y);
// The same from shrunk[rows][parts][max_rank], which is A * x.
EXPORT void md_lora_expand(ThreadPool *pool, const Lora *lora, const AdapterRows *adapter_rows, const float *shrunk, int rows, float *y);
