"""Finds each draft's siblings: the next best tokens at its position."""

import math

import torch
from torch import Tensor

from minedraft.protocol import DraftCommand
from minedraft.runtime.transfer import upload_lists
from minedraft.sampling.sampler import Sampler


class SiblingFinder:
    """Keeps the scores of a round's steps, and searches them all at once when the round has ended."""

    def __init__(self, command: DraftCommand, sampler: Sampler, token_shift: int) -> None:
        """`token_shift` is 1 for a draft head, whose rows end one position before the sequence does."""
        self._command, self._sampler, self._token_shift = command, sampler, token_shift
        self._scores, self._tokens = list[Tensor](), list[Tensor]()
        self._row_indices, self._depths = list[int](), list[int]()  # for each draft

    def add_step(self, row_indices: list[int], scores: Tensor, tokens: Tensor) -> None:
        """Takes the processed scores and the drafts of the command's rows `row_indices`."""
        self._row_indices += row_indices
        self._depths += [len(self._scores)] * len(row_indices)
        self._scores.append(scores)
        self._tokens.append(tokens)

    def append_to(self, drafts: Tensor) -> tuple[Tensor, list[list[list[float]]]]:
        """Returns `drafts` with the siblings, and their probabilities, both as `DraftOutput` describes them."""
        rows, count = self._command.rows, self._command.num_siblings
        slots = [rows[index].slot for index in self._row_indices]
        owners = list(zip(self._row_indices, self._depths, strict=True))
        slots_on_device, positions, row_indices, depths = upload_lists(
            drafts.device,
            slots,
            [rows[index].end + self._token_shift + depth for index, depth in owners],
            self._row_indices,
            self._depths,
        )
        batch = self._sampler.states.batch(slots, slots_on_device)
        tokens, values = self._sampler.runners_up(
            torch.cat(self._scores), batch, positions, torch.cat(self._tokens), count
        )
        siblings = drafts.new_zeros(*drafts.shape, count).index_put_((row_indices, depths), tokens.int())
        probabilities: list[list[list[float]]] = [[] for _ in rows]
        for index, of_draft in zip(self._row_indices, values.tolist(), strict=True):
            # It is NaN if a filter or a mask has left no such token.
            probabilities[index].append([0.0 if math.isnan(each) else each for each in of_draft])
        return torch.cat([drafts, siblings.flatten(1)], dim=1), probabilities
