"""The logit processors and the pick inside a drafter's graph, with every request's settings in static buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.runtime.kernels import Kernels
from minedraft.sampling.filters import filter_settings, filters, floors
from minedraft.sampling.picking import Pick, noise_keys
from minedraft.sampling.processors import add_bias


class StaticSampler:
    """Unlike the verifier's, its top-k and top-p look only at the likeliest tokens, which can only cost a draft."""

    def __init__(self, kernels: Kernels, rows: int, vocab_size: int, device: torch.device) -> None:
        self._kernels = kernels
        self._keys = torch.zeros(rows, 5, dtype=torch.int32, device=device)
        # The filters' four, the three penalties, and the drafts that may not end the answer.
        self._settings = torch.ones(rows, 8, device=device)
        self._unknown = torch.zeros(vocab_size, device=device)  # minus infinity for ids that the target lacks
        self._bias, self._counts = torch.zeros(2, rows, vocab_size, device=device)
        self._ends, self._seen = torch.zeros(2, rows, vocab_size, dtype=torch.bool, device=device)

    def load(self, picks: Sequence[Pick], target_vocab_size: int) -> bool:
        """For each row's first draft. False if no row needs more than its temperature and noise."""
        settings = [
            (
                *filter_settings(each),
                each.repetition_penalty,
                each.presence_penalty,
                each.frequency_penalty,
                each.min_length - position,
            )
            for each, position, _ in picks
        ]
        self._settings[: len(picks)].copy_(torch.tensor(settings), non_blocking=True)
        self._keys[: len(picks)].copy_(noise_keys(picks), non_blocking=True)
        self._unknown[target_vocab_size:].fill_(-torch.inf)
        if not any(pick.adjusted or filters(pick.sampling) for pick in picks):
            return False
        for table in (self._bias, self._counts, self._ends, self._seen):
            table[: len(picks)].zero_()
        size = len(self._unknown)
        for row, (sampling, position, context) in enumerate(picks):
            add_bias(self._bias[row], sampling)
            if position < sampling.min_length:
                self._ends[row, [id_ for id_ in sampling.end_ids if id_ < size]] = True
            if context is not None:
                known = context < size
                ids, answer = context.where(known, 0), slice(sampling.prompt_length, position)
                self._seen[row, context[known]] = True
                self._counts[row].index_add_(0, ids[answer], known[answer].float())
        return True

    def pick(self, scores: Tensor, depth: int, processed: bool) -> tuple[Tensor, Tensor]:
        """For each depth in turn, after `load`."""
        rows = len(scores)
        settings, keys, seen, counts = (each[:rows] for each in (self._settings, self._keys, self._seen, self._counts))
        temperature, _, _, _, repetition, presence, frequency, unended = settings[:, :, None].unbind(1)
        if processed:
            scores = (scores + self._bias[:rows]).masked_fill(self._ends[:rows] & (unended > depth), -torch.inf)
            scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
            scores = scores - (counts * frequency + counts.clamp(max=1) * presence)
        scores = torch.addcdiv(self._unknown, scores, temperature)
        if processed:
            scores = scores.masked_fill(scores < floors(scores, settings[:, :4])[0], -torch.inf)
        tokens, confidence = self._kernels.pick(scores, keys)
        keys[:, 3].add_(1)  # the position
        if processed:
            seen.scatter_(1, tokens[:, None], True)
            counts.scatter_add_(1, tokens[:, None], torch.ones_like(temperature))
        return tokens, confidence
