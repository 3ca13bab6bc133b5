"""The interface of a gated delta net's recurrence, and the plain torch version that defines it."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from minedraft.checkpoints.state_table import is_restore, is_save, saved_state_of
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.kv_cache import LayerCache, RecurrentCache

QK_EPSILON = 1e-6  # in the L2 norm of queries and keys


class DeltaWeights(NamedTuple):
    """The weights between a gated delta net's projections, as contiguous float32."""

    conv: Tensor  # [conv_size, channels], the oldest token first
    decay_rates: Tensor  # [value_heads]: -exp(A_log)
    dt_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    epsilon: float


class DeltaRule(ABC):
    @abstractmethod
    def run(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        weights: DeltaWeights,
        qkv: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
    ) -> Tensor:
        """Computes the convolution, the recurrence and the gated norm, and updates the sequences' states.

        The last four arguments are the outputs of the input projections, each [tokens, width]. The result is like `z`.
        `qkv`, `b` and `a` are first rounded to the log's dtype, so a replayed token has the inputs that it first had.
        """


class TorchDeltaRule(DeltaRule):
    """Runs one token of one sequence at a time, in float32."""

    def run(
        self,
        cache: LayerCache,
        metadata: AttentionMetadata,
        weights: DeltaWeights,
        qkv: Tensor,
        z: Tensor,
        b: Tensor,
        a: Tensor,
    ) -> Tensor:
        states = cache.recurrent
        assert states is not None
        inputs = torch.cat([qkv, b, a], dim=1).to(states.log.dtype)
        outputs = torch.zeros(len(z), states.spec.value_heads, states.spec.value_dim, device=z.device)
        for index, (first, last) in enumerate(pairwise(metadata.query_start_loc.tolist())):
            table = metadata.block_tables[cache.group, index].tolist()
            if first < last and table[0] < states.num_running:
                start = int(metadata.positions[first])
                committed_end = 0 if metadata.committed_ends is None else int(metadata.committed_ends[index])
                outputs[first:last] = _run_sequence(states, weights, table, inputs[first:last], start, committed_end)
        normed = functional.rms_norm(outputs, outputs.shape[2:], weights.norm, weights.epsilon)
        return (normed.flatten(1) * functional.silu(z.float())).to(z.dtype)


def _run_sequence(
    states: RecurrentCache, weights: DeltaWeights, table: list[int], new: Tensor, start: int, committed_end: int
) -> Tensor:
    """Returns the recurrence's output for the tokens from `start` on, whose inputs are `new`."""
    spec, size, end, history = states.spec, states.log.shape[1], start + len(new), states.spec.conv_size - 1

    def entry_before(position: int) -> int:
        return table[position // states.block_size - 1] if position and position % states.block_size == 0 else 0

    own = source = table[0]
    if is_restore(entry_before(start)):
        source = states.num_running + saved_state_of(entry_before(start))
    length = min(start, int(states.lengths[own])) if source == own else start
    first = max(length, start - states.max_drafts)  # later than `length` only in a graph's steps past a row's drafts
    new_length = max(length, min(end, committed_end) - states.held_back)

    earlier = torch.arange(first - history, start, device=new.device)
    inputs = torch.cat([states.log[source, earlier % size].where(earlier[:, None] >= 0, 0), new])

    def write_log(state: int, low: int, high: int) -> None:
        positions = torch.arange(max(low, first - history), max(low, first - history, high), device=new.device)
        states.log[state, positions % size] = inputs[positions - (first - history)]

    queries, keys, values, betas, decays = _prepare(states, weights, inputs.float())
    matrices = states.matrices[source].view(spec.value_heads, spec.key_dim, spec.value_dim)
    matrices = matrices.clone() if start else torch.zeros_like(matrices)
    outputs = []
    for row, position in enumerate(range(first, end + 1)):
        if position == new_length:
            states.matrices[own], states.lengths[own] = matrices.flatten(1), position
        if position > start and is_save(entry_before(position)):
            saved = states.num_running + saved_state_of(entry_before(position))
            states.matrices[saved] = matrices.flatten(1)
            write_log(saved, position - history, position)
        if position < end:
            matrices = matrices * decays[row, :, None, None]
            update = betas[row, :, None] * (values[row] - (keys[row, :, :, None] * matrices).sum(1))
            matrices += keys[row, :, :, None] * update[:, None]
            outputs.append((queries[row, :, :, None] * matrices).sum(1))
    write_log(own, new_length - history, min(end, new_length + states.max_drafts))
    return torch.stack(outputs[start - first :])


def _prepare(states: RecurrentCache, weights: DeltaWeights, inputs: Tensor) -> tuple[Tensor, ...]:
    """Returns queries, keys, values, betas and decays by value head, for all inputs after the convolution's history."""
    spec, count = states.spec, len(inputs) - (states.spec.conv_size - 1)
    mixed = sum(inputs[tap : tap + count, : spec.channels] * weight for tap, weight in enumerate(weights.conv))
    queries, keys, values = functional.silu(torch.as_tensor(mixed)).split(list(spec.parts), dim=1)
    b, a = inputs[-count:, spec.channels :].chunk(2, dim=1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(1, (spec.key_heads, spec.key_dim))
        x = x * (x.square().sum(2, keepdim=True) + QK_EPSILON).rsqrt()
        return x.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)

    decays = (weights.decay_rates * functional.softplus(a + weights.dt_bias)).exp()
    values = values.unflatten(1, (spec.value_heads, spec.value_dim))
    return unit_heads(queries) * spec.key_dim**-0.5, unit_heads(keys), values, b.sigmoid(), decays
