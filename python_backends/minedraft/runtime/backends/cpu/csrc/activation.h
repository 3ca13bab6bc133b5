// Activation functions.
#pragma once

#include "simd.h"

enum Activation { SILU, GELU_TANH };

INLINE vf sigmoid(vf x) {
    const vf decay = exp_negative((vf)((vu)x | 0x80000000));
    return blend(x > splat(0), splat(1), decay) / (decay + 1);
}

// The activation of the gate, times the up projection.
INLINE vf activate(vf gate, vf up, int activation) {
    vf x = gate;
    if (activation == GELU_TANH) x = gate * fmadd(gate * gate, splat(0.07135481627f), splat(1.595769122f));  // (1 + tanh(y)) / 2 is sigmoid(2y)
    return gate * sigmoid(x) * up;
}
