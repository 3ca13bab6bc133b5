"""Sampling on the GPU kernels: the argmax of each row plus its Gumbel noise, and the acceptance of drafts.

backends/noise.py defines the noise. Each kernel reads a row's parameters from its slot, and no grid depends on values,
so one CUDA graph serves any mix of requests.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minedraft.runtime.backends.cuda.filters import find_thresholds
from minedraft.runtime.backends.cuda.penalties import add_biases, penalize_and_scale
from minedraft.runtime.backends.sampling import NO_TOKEN, SamplingBackend, SamplingBatch, SamplingTables
from minedraft.runtime.input_batch import LogitRows

_COUNTERS = 512  # for each program; a counter serves four tokens
_COMMIT_BLOCK = 128


@triton.jit
def gumbel(word):
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.9999999403953552)
    # -log(1 - v). The language has no log1p, and the largest noise comes from the smallest v.
    series = 1 / 6
    for power in tl.static_range(5, 0, -1):
        series = 1 / power + uniform * series
    return -tl.log(tl.where(uniform < 0.0625, uniform * series, -tl.log(1 - uniform)))


@triton.jit(do_not_specialize=["keys", "slots", "positions", "filtered"])
def sample_chunk_kernel(
    scores, stride, count, keys, slots, positions, thresholds, filtered, bests, totals, winners, COUNTERS: tl.constexpr
):  # fmt: skip
    """For each chunk of each row: its highest score, its softmax's sum relative to that, and that score's token."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    counters, lanes = chunk * COUNTERS + tl.arange(0, COUNTERS), tl.arange(0, 4)[None, :]
    tokens = 4 * counters[:, None] + lanes
    values = tl.load(scores + row * stride + tokens, tokens < count, float("-inf"))
    key = keys + 5 * tl.load(slots + row)
    noisy = tl.load(key) != 0
    if filtered != 0:
        values = tl.where(values < tl.load(thresholds + row), float("-inf"), values)  # a NaN stays
        noisy = noisy & (tl.max(values) > float("-inf"))  # a filter empties most chunks
    if noisy:
        low, high = tl.load(key + 1).to(tl.uint32, bitcast=True), tl.load(key + 2).to(tl.uint32, bitcast=True)
        zeros = tl.zeros([COUNTERS], tl.int32)
        seed = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
        position = tl.load(key + 3) + tl.load(positions + row)
        a, b, c, d = tl.philox(seed, counters, zeros + position, zeros + tl.load(key + 4), zeros, 10)
        pair = tl.where(lanes == 0, a[:, None], b[:, None]), tl.where(lanes == 2, c[:, None], d[:, None])
        values += gumbel(tl.where(lanes < 2, pair[0], pair[1]))
    best = tl.max(values)
    place = row * tl.num_programs(1) + chunk
    tl.store(bests + place, best)
    tl.store(totals + place, tl.sum(tl.exp(values - tl.maximum(best, -1e30))))
    tl.store(winners + place, tl.min(tl.where(values == best, tokens, count - 1)))


@triton.jit
def sample_row_kernel(bests, totals, winners, chunks, count, tokens, confidence, CHUNKS: tl.constexpr):
    row, each = tl.program_id(0), tl.arange(0, CHUNKS)
    real, places = each < chunks, row * chunks + each
    own = tl.load(bests + places, real, float("-inf"))
    best = tl.max(own)
    tl.store(tokens + row, tl.min(tl.where(real & (own == best), tl.load(winners + places, real, 0), count - 1)))
    tl.store(confidence + row, 1 / tl.sum(tl.load(totals + places, real, 0.0) * tl.exp(own - best)))


@triton.jit(do_not_specialize=["indices", "slots", "positions", "depths", "count", "counted"])
def commit_kernel(
    sampled, confidences, input_ids, indices, slots, positions, depths, count, results, tokens, tokens_stride,
    token_counts, counts_stride, counted, NO_TOKEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    logit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = logit < count
    depth, index = tl.load(depths + logit, real, -1), tl.load(indices + logit, real, 0)
    kept = (depth >= 0) & (tl.load(confidences + logit, real, 0.0) >= 0)  # which is false for NaN
    back, deepest = 0, tl.max(depth)
    while back < deepest:
        checked, earlier = back < depth, logit - back - 1
        matches = tl.load(input_ids + index - back, checked, 0) == tl.load(sampled + earlier, checked, 0)
        kept = kept & matches & (tl.load(confidences + earlier, checked, 0.0) >= 0)
        back += 1
    token, slot = tl.load(sampled + logit, real, 0).to(tl.int32), tl.load(slots + logit, real, 0).to(tl.int64)
    tl.store(results + logit, tl.where(kept, token, NO_TOKEN), real)
    tl.store(tokens + slot * tokens_stride + tl.load(positions + logit, real, 0), token, kept)
    if counted != 0:  # a row may commit one token twice
        tl.atomic_add(token_counts + slot * counts_stride + token, tl.full([BLOCK], 2, tl.int32), kept, sem="relaxed")


def _results(scores: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return scores.new_empty(len(scores), dtype=torch.long), scores.new_empty(len(scores))


@torch.library.custom_op("minedraft::sample", mutates_args=())
def _sample(
    scores: Tensor, keys: Tensor, slots: Tensor, positions: Tensor, thresholds: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Row i uses `keys[slots[i]]`, adds `positions[i]` to its position, and leaves out scores below `thresholds[i]`."""
    rows, count = scores.shape
    chunks = triton.cdiv(count, 4 * _COUNTERS)
    parts = [scores.new_empty((rows, chunks), dtype=dtype) for dtype in (torch.float32, torch.float32, torch.int32)]
    tokens, confidence = _results(scores)
    if rows:
        filters = (confidence, 0) if thresholds is None else (thresholds, 1)
        sample_chunk_kernel[rows, chunks](
            scores, scores.stride(0), count, keys, slots, positions, *filters, *parts, _COUNTERS
        )
        sample_row_kernel[(rows,)](*parts, chunks, count, tokens, confidence, triton.next_power_of_2(chunks))
    return tokens, confidence


_sample.register_fake(_results)


def sample(scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """See `SamplingBackend.sample`."""
    rows = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
    sampled: tuple[Tensor, Tensor] = _sample(scores, keys, rows, torch.zeros_like(rows), None)
    return sampled


@torch.library.custom_op("minedraft::commit", mutates_args=("tokens", "token_counts"))
def _commit(
    sampled: Tensor,
    confidences: Tensor,
    input_ids: Tensor,
    indices: Tensor,
    slots: Tensor,
    positions: Tensor,
    depths: Tensor,
    tokens: Tensor,
    token_counts: Tensor | None,
) -> Tensor:
    results = sampled.new_empty(len(sampled), dtype=torch.int32)
    counts = tokens if token_counts is None else token_counts
    commit_kernel[(triton.cdiv(len(sampled), _COMMIT_BLOCK),)](
        *(sampled, confidences, input_ids, indices, slots, positions, depths, len(sampled), results),
        *(tokens, tokens.stride(0), counts, counts.stride(0), int(token_counts is not None), NO_TOKEN, _COMMIT_BLOCK),
    )
    return results


@_commit.register_fake
def _commit_shape(sampled: Tensor, *_: object) -> Tensor:
    return sampled.new_empty(len(sampled), dtype=torch.int32)


class TritonSampling(SamplingBackend):
    def sample(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        return sample(scores, keys)

    def process_and_sample(
        self, logits: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        thresholds = _process(logits, tables, batch, positions, drafts)
        sampled: tuple[Tensor, Tensor] = _sample(logits, tables.noise_keys, batch.slots, positions, thresholds)
        return sampled

    def process(
        self, logits: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None
    ) -> None:
        if (thresholds := _process(logits, tables, batch, positions, drafts)) is not None:
            logits.masked_fill_(logits < thresholds[:, None], -torch.inf)

    def commit(
        self, sampled: Tensor, confidences: Tensor, rows: LogitRows, tokens: Tensor, token_counts: Tensor | None
    ) -> Tensor:
        where = rows.indices, rows.slots, rows.positions, rows.depths
        results: Tensor = _commit(sampled, confidences, rows.input_ids, *where, tokens, token_counts)
        return results


def _process(
    logits: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None
) -> Tensor | None:
    """Applies every processor but the filters, in place. Returns the lowest score that each row's filters keep."""
    if batch.num_biases:
        add_biases(logits, batch.slots, positions, tables.params, tables.bias_ids, tables.bias_ends, tables.bias_values)
    if batch.penalties or batch.random:
        penalize_and_scale(logits, batch.slots, tables.params, tables.token_counts, drafts)
    return find_thresholds(logits, batch.slots, tables.params) if batch.num_candidates else None
