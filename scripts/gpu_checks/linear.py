"""Times the batch-invariant matrix product against cuBLAS, in the shapes of the target's layers.

The last two columns are for the weights of quantised checkpoints, with 16-bit inputs.
"""

import torch
from torch.nn import functional

from gpu_checks.limits import UNCACHED_BYTES, Card, seconds_of
from gpu_checks.options import Options
from gpu_checks.report import Figures, Recorder
from minedraft.checkpoints.formats.stored import Encoding, Rows, StoredWeight
from minedraft.runtime.backends.blocked_matrix import BlockedMatrix
from minedraft.runtime.backends.cuda.dequantize import operands
from minedraft.runtime.backends.cuda.linear import linear, new_arrivals
from minedraft.runtime.backends.cuda.weight_only import weight_only_linear

_ROWS = (1, 64, 256, 4096)
_AWQ, _FP8 = Encoding(4, tuple(range(16)), group=128), Encoding(8, fp8=True, group=128)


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
        "awq_microseconds": _quantised_seconds(x, outputs, _AWQ, options) * 1e6,
        "fp8_microseconds": _quantised_seconds(x, outputs, _FP8, options) * 1e6,
    }


def _quantised_seconds(x: torch.Tensor, outputs: int, encoding: Encoding, options: Options) -> float:
    inputs, device = x.shape[1], x.device
    codes = torch.randint(2**encoding.bits, (outputs, inputs), dtype=torch.uint8, device=device)
    scales = torch.rand(outputs, -(-inputs // encoding.group), device=device)
    rows = Rows(codes, scales) if encoding.fp8 else Rows(codes, scales.half(), scales.mul(16).char())
    stored = StoredWeight(outputs, inputs, encoding, lambda start, stop: rows.map(lambda each: each[start:stop]))
    matrix = BlockedMatrix.pack(stored, lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))
    (tensors, constants), arrivals = operands(matrix), new_arrivals(device)
    count = 1 if options.rehearsal or len(x) > 512 else max(1, UNCACHED_BYTES // matrix.nbytes)
    copies = [[None if each is None else each.clone() for each in tensors] for _ in range(count)]

    def multiply() -> list[torch.Tensor]:
        return [weight_only_linear(x, copy, constants, outputs, None, arrivals) for copy in copies]

    return seconds_of(multiply, options) / count
