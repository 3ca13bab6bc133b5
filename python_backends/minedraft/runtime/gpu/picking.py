"""The argmax of each row of scores plus its Gumbel noise, which runtime/noise.py defines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COUNTERS = 512  # for each program; a counter serves four tokens


@triton.jit
def gumbel(word):
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.9999999403953552)
    # -log(1 - v). The language has no log1p, and the largest noise comes from the smallest v.
    series = 1 / 6
    for power in tl.static_range(5, 0, -1):
        series = 1 / power + uniform * series
    return -tl.log(tl.where(uniform < 0.0625, uniform * series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["keys"])
def pick_chunk_kernel(scores, stride, count, keys, bests, totals, winners, COUNTERS: tl.constexpr):
    """For each chunk of each row: its highest score, its softmax's sum relative to that, and that score's token."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    counters, lanes = chunk * COUNTERS + tl.arange(0, COUNTERS), tl.arange(0, 4)[None, :]
    tokens = 4 * counters[:, None] + lanes
    values = tl.load(scores + row * stride + tokens, tokens < count, float("-inf"))
    key = keys + 5 * row
    if tl.load(key) != 0:
        low, high = tl.load(key + 1).to(tl.uint32, bitcast=True), tl.load(key + 2).to(tl.uint32, bitcast=True)
        zeros = tl.zeros([COUNTERS], tl.int32)
        seed = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
        a, b, c, d = tl.philox(seed, counters, zeros + tl.load(key + 3), zeros + tl.load(key + 4), zeros, 10)
        pair = tl.where(lanes == 0, a[:, None], b[:, None]), tl.where(lanes == 2, c[:, None], d[:, None])
        values += gumbel(tl.where(lanes < 2, pair[0], pair[1]))
    best = tl.max(values)
    place = row * tl.num_programs(1) + chunk
    tl.store(bests + place, best)
    tl.store(totals + place, tl.sum(tl.exp(values - tl.maximum(best, -1e30))))
    tl.store(winners + place, tl.min(tl.where(values == best, tokens, count - 1)))


@triton.jit
def pick_row_kernel(bests, totals, winners, chunks, count, tokens, confidence, CHUNKS: tl.constexpr):
    row, each = tl.program_id(0), tl.arange(0, CHUNKS)
    real, places = each < chunks, row * chunks + each
    own = tl.load(bests + places, real, float("-inf"))
    best = tl.max(own)
    tl.store(tokens + row, tl.min(tl.where(real & (own == best), tl.load(winners + places, real, 0), count - 1)))
    tl.store(confidence + row, 1 / tl.sum(tl.load(totals + places, real, 0.0) * tl.exp(own - best)))


def _results(scores: Tensor, _keys: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return scores.new_empty(len(scores), dtype=torch.long), scores.new_empty(len(scores))


@torch.library.custom_op("minedraft::pick", mutates_args=())
def pick(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    rows, count = scores.shape
    chunks = triton.cdiv(count, 4 * _COUNTERS)
    parts = [scores.new_empty((rows, chunks), dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    tokens, confidence = _results(scores)
    if rows:
        pick_chunk_kernel[rows, chunks](scores, scores.stride(0), count, keys, *parts, _COUNTERS)
        pick_row_kernel[(rows,)](*parts, chunks, count, tokens, confidence, triton.next_power_of_2(chunks))
    return tokens, confidence


pick.register_fake(_results)
