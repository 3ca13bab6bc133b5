"""Times the batch-invariant matrix product against cuBLAS, in the shapes of the target's layers."""

import torch
from torch.nn import functional

from gpu_checks.limits import UNCACHED_BYTES, Card, seconds_of
from gpu_checks.options import Options
from gpu_checks.report import Figures, Recorder
from minedraft.runtime.backends.cuda.linear import linear, new_arrivals

_ROWS = (1, 64, 256, 4096)


def run(options: Options, recorder: Recorder) -> None:
    card, shape = Card.measure(options), options.sizes.target
    layers = {  # outputs and inputs
        "QKV": ((shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.hidden),
        "attention output": (shape.hidden, shape.heads * shape.head_dim),
        "gate and up": (2 * shape.intermediate, shape.hidden),
        "down": (shape.hidden, shape.intermediate),
    }
    for layer, (outputs, inputs) in layers.items():
        for rows in _ROWS[:1] if options.rehearsal else _ROWS:
            with recorder.attempt(name := f"{layer}, {rows} tokens"):
                recorder.figures(name, **_measure(rows, outputs, inputs, card, options))


@torch.inference_mode()
def _measure(rows: int, outputs: int, inputs: int, card: Card, options: Options) -> Figures:
    device = torch.device(options.device)
    dtype = torch.float32 if options.rehearsal else torch.bfloat16  # the interpreter has no bfloat16
    count = 1 if options.rehearsal else max(1, UNCACHED_BYTES // (outputs * inputs * dtype.itemsize))
    weights = torch.randn(count, outputs, inputs, dtype=dtype, device=device)
    x, arrivals = torch.randn(rows, inputs, dtype=dtype, device=device), new_arrivals(device)
    seconds = seconds_of(lambda: [linear(x, weight, None, arrivals) for weight in weights], options) / count
    cublas = seconds_of(lambda: [functional.linear(x, weight) for weight in weights], options) / count
    return {
        "microseconds": seconds * 1e6,
        "cublas_microseconds": cublas * 1e6,
        "share_of_bandwidth": weights[0].nbytes / seconds / card.bytes_per_second,
        "share_of_cublas": 2 * rows * outputs * inputs / seconds / card.flops,
    }
