"""The interface for sampling, which each device implements. The default methods are in plain torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.runtime.backends.reference_filters import apply_filters
from minedraft.runtime.input_batch import LogitRows
from minedraft.runtime.transfer import upload, upload_lists

NO_TOKEN = -1  # see `SamplingBackend.commit`
NUM_PARAMS = 8


class SamplingTables(NamedTuple):
    """Each request's sampling state, in contiguous arrays on the device with one row for each slot."""

    # float32: temperature; log(min_p), top_k, top_p; the repetition, frequency and presence penalties; the bias count
    params: Tensor
    noise_keys: Tensor  # see `SamplingBackend.sample`; the position is the request's `position_offset`
    # Each entry adds a value to one token's logit at positions below its end. min_tokens adds minus infinity.
    bias_ids: Tensor
    bias_ends: Tensor
    bias_values: Tensor
    token_counts: Tensor  # see `penalize`; right only for requests with penalties


@dataclass(slots=True)
class SamplingBatch:
    """Says which steps of the sampler any row of a batch needs. The host knows that without asking the device."""

    slots: Tensor  # for each row of logits
    random: bool = False
    penalties: bool = False
    num_biases: int = 0
    num_candidates: int = 0  # how many of the best tokens the filters must look at; 0 if no row has a filter
    num_logprobs: int = 0  # 1 for the sampled token alone, and one more for each alternative
    filtered_rows: list[int] | None = None  # the rows with a filter; None if all may have one


class SamplingBackend(ABC):
    """Samples tokens by the Gumbel-max trick, with the noise that noise.py defines."""

    @abstractmethod
    def sample(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the argmax of each float32 row plus its noise, and that token's probability in the sum's softmax.

        `keys` is int32 [rows, 5]: whether the row has noise, then the four words of its key for `gumbel_noise`.
        The probability is NaN if the row has a NaN or plus infinity, or only minus infinity. The token is always
        a valid id.
        """

    def process_and_sample(
        self, logits: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Runs `process` and then `sample`. It overwrites `logits`."""
        self.process(logits, tables, batch, positions, drafts)
        return self.sample(logits, _noise_keys(tables, batch, positions))

    def runners_up(
        self, scores: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, best: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the `count` tokens that `sample` ranks after each row's `best`, and their probabilities without it.

        Both are [rows, count]. `scores` are processed logits, and are overwritten.
        """
        keys, tokens, probabilities = _noise_keys(tables, batch, positions), [best], list[Tensor]()
        for _ in range(count):
            token, probability = self.sample(scores.scatter_(1, tokens[-1][:, None], -torch.inf), keys)
            tokens.append(token)
            # `sample` gives a share of the tokens that are left.
            probabilities.append(probability * (1 - sum(probabilities)) if probabilities else probability)
        return torch.stack(tokens[1:], dim=1), torch.stack(probabilities, dim=1)

    def process(
        self, logits: Tensor, tables: SamplingTables, batch: SamplingBatch, positions: Tensor, drafts: Tensor | None
    ) -> None:
        """Applies the logit processors in place. `Sampler.sample` describes the arguments."""
        slots = batch.slots
        if width := batch.num_biases:
            ids, ends, values = (
                each[:, :width].index_select(0, slots)
                for each in (tables.bias_ids, tables.bias_ends, tables.bias_values)
            )
            logits.scatter_add_(1, ids.long(), values.masked_fill_(positions[:, None] >= ends, 0))
        if not (batch.penalties or batch.random):
            return
        params = tables.params.index_select(0, slots)
        if batch.penalties:
            self._penalize_with_drafts(logits, tables.token_counts, slots, params[:, 4:7].contiguous(), drafts)
        if batch.random:
            logits /= params[:, :1]
        if batch.num_candidates and batch.filtered_rows is not None:
            rows = upload(batch.filtered_rows, logits.device, np.int64)
            logits.index_copy_(0, rows, apply_filters(logits[rows], params[rows, 1:4], batch.num_candidates))
        elif batch.num_candidates:
            apply_filters(logits, params[:, 1:4], batch.num_candidates)

    def apply_penalties(self, logits: Tensor, token_counts: Tensor, slots: Tensor, penalties: Tensor) -> None:
        """Applies `penalize` in place. Row i of `logits` uses row `slots[i]` of `token_counts`."""
        logits.copy_(penalize(logits, token_counts[:, : logits.shape[1]].index_select(0, slots), penalties))

    def commit(
        self, sampled: Tensor, confidences: Tensor, rows: LogitRows, tokens: Tensor, token_counts: Tensor | None
    ) -> Tensor:
        """Accepts drafts, and writes the committed tokens to their slots of `tokens` and `token_counts`.

        A sampled token is committed if its logits were finite, and every draft before it equals the token committed
        at that draft's position. So the output is the verifier's own tokens, whatever the drafts are. Returns int32
        [logits]: the token if it is committed, and otherwise NO_TOKEN.
        """
        input_ids = rows.input_ids.index_select(0, rows.indices).tolist() if rows.max_drafts else []
        results, kept = list[int](), list[int]()
        columns = sampled.tolist(), confidences.tolist(), rows.depths.tolist()
        for index, (token, confidence, depth) in enumerate(zip(*columns, strict=True)):
            reached = depth == 0 or (depth > 0 and results[-1] == input_ids[index])
            if reached and confidence >= 0:  # which is false for NaN
                kept.append(index)
            else:
                token = NO_TOKEN
            results.append(token)
        packed, where = upload_lists(sampled.device, results, kept)
        slots, positions, values = rows.slots, rows.positions, packed
        if len(kept) < len(results):
            slots, positions, values = (each.index_select(0, where) for each in (slots, positions, values))
        tokens.index_put_((slots, positions), values)
        if token_counts is not None:
            count_output_tokens(token_counts, slots, values)
        return packed

    def _penalize_with_drafts(
        self, logits: Tensor, counts: Tensor, slots: Tensor, penalties: Tensor, drafts: Tensor | None
    ) -> None:
        if drafts is None:
            self.apply_penalties(logits, counts, slots, penalties)
            return
        # The counts cover only committed tokens, so the logits of the drafts are redone with the drafts counted.
        # Padding stands for token 0, whose count is right too, so every duplicate writes the same value.
        ids = drafts.clamp(min=0).long()
        occurrences = (ids[:, :, None] == drafts[:, None, :]).sum(2, dtype=torch.int32)
        redone = penalize(logits.gather(1, ids), counts[slots[:, None], ids] + 2 * occurrences, penalties)
        self.apply_penalties(logits, counts, slots, penalties)
        logits.scatter_(1, ids, redone)


def _noise_keys(tables: SamplingTables, batch: SamplingBatch, positions: Tensor) -> Tensor:
    keys = tables.noise_keys.index_select(0, batch.slots)
    if batch.random:
        keys[:, 3].add_(positions)
    return keys


def count_output_tokens(token_counts: Tensor, slots: Tensor, token_ids: Tensor) -> None:
    """Adds one occurrence of each token to the output of its slot."""
    indices = slots.long() * token_counts.shape[1] + token_ids
    token_counts.view(-1).index_add_(0, indices, torch.full_like(token_ids, 2))


def penalize(logits: Tensor, token_counts: Tensor, penalties: Tensor) -> Tensor:
    """Returns the logits after the penalties, which are [rows, 3]: repetition, frequency and presence.

    A token's count is twice its occurrences in the output, plus 1 if it occurs in the prompt.
    """
    repetition, frequency, presence = penalties[:, :, None].unbind(1)
    logits = torch.where(token_counts > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return torch.where(token_counts > 1, logits - ((token_counts >> 1) * frequency + presence), logits)
