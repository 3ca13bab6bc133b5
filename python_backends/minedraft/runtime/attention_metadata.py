"""Describes a packed batch to the attention layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.runtime.transfer import upload, upload_lists


class SequenceSpan(NamedTuple):
    """Positions start..end of a sequence that belongs to no request, as in warm-up."""

    start: int
    end: int
    blocks: list[int]  # the first also names its recurrent state
    num_logits: int  # of its last tokens
    num_drafts: int = 0  # of its last tokens, which a later pass may compute again


@dataclass(frozen=True)
class AttentionMetadata:
    """int32 tensors on the model's device. The tokens of a sequence are adjacent and in order."""

    positions: Tensor  # [tokens]
    request_indices: Tensor  # [tokens]: each token's sequence
    query_start_loc: Tensor  # [sequences + 1]: each sequence's first token, then the number of tokens
    block_tables: Tensor  # [cache groups, sequences, blocks]
    logits_indices: Tensor  # the tokens that need logits, ascending
    # [sequences]: the position of each sequence's first draft, or else its end. None if all tokens are drafts.
    committed_ends: Tensor | None = None
    # Tokens after all the sequences, for a `SiblingForward`. Each shares its position with a draft of its sequence.
    num_siblings: int = field(default=0, kw_only=True)

    @classmethod
    def of(
        cls, spans: Sequence[SequenceSpan], device: torch.device | None = None, num_groups: int = 1
    ) -> "AttentionMetadata":
        """Describes `spans`, each with the same blocks in every cache group."""
        positions: list[int] = []
        request_indices: list[int] = []
        logits_indices: list[int] = []
        starts = [0]
        tables = np.zeros((num_groups, len(spans), max(len(span.blocks) for span in spans)), np.int32)
        for index, span in enumerate(spans):
            positions += range(span.start, span.end)
            request_indices += [index] * (span.end - span.start)
            starts.append(len(positions))
            logits_indices += range(len(positions) - span.num_logits, len(positions))
            tables[:, index, : len(span.blocks)] = span.blocks
        committed_ends = [span.end - span.num_drafts for span in spans]
        fields = positions, request_indices, starts, tables, logits_indices, committed_ends
        return cls(*(upload(each, device) for each in fields))

    @classmethod
    def uniform(cls, first_positions: Tensor, block_tables: Tensor, length: int = 1) -> "AttentionMetadata":
        """Describes `length` drafts of each sequence, all with logits. A CUDA graph can capture this."""
        indices = torch.arange(len(first_positions) * length + 1, dtype=torch.int32, device=first_positions.device)
        tokens = indices[:-1]
        if length == 1:
            return cls(first_positions, tokens, indices, block_tables, tokens)
        positions = (first_positions[:, None] + indices[:length]).flatten()
        return cls(positions, tokens // length, indices[::length].contiguous(), block_tables, tokens)

    def with_siblings(self, positions: list[int], request_indices: list[int]) -> "AttentionMetadata":
        """Adds siblings, all with logits. Those of a sequence must be adjacent, and their positions must not fall."""
        first, count = len(self.positions), len(positions)
        added = upload_lists(self.positions.device, positions, request_indices, list(range(first, first + count)))
        return replace(
            self,
            positions=torch.cat([self.positions, added[0]]),
            request_indices=torch.cat([self.request_indices, added[1]]),
            logits_indices=torch.cat([self.logits_indices, added[2]]),
            num_siblings=count,
        )

    def tensors(self) -> tuple[Tensor, ...]:
        """Returns its tensors in the order of its fields."""
        fields = self.positions, self.request_indices, self.query_start_loc, self.block_tables, self.logits_indices
        return fields if self.committed_ends is None else (*fields, self.committed_ends)
