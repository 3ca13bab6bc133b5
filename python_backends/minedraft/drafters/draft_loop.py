"""The loop that makes one draft after another. It runs eagerly, and CUDA graphs capture the same code."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minedraft.drafters.proposer import DraftStep, DraftStepInput, State
from minedraft.protocol import DraftRow, WorkerInfo
from minedraft.runtime.attention_metadata import AttentionMetadata
from minedraft.runtime.backends.sampling import SamplingBatch
from minedraft.runtime.model_runner import ModelRunner
from minedraft.sampling.sampler import Sampler


def kv_end(row: DraftRow, info: WorkerInfo) -> int:
    """Returns the end of the positions that have a block for this round: its drafts write KV up to there."""
    return row.end + (max(row.max_new_drafts - 1, info.draft_block_size) if row.max_new_drafts else 0)


@dataclass
class DraftLoop:
    """One round in progress. Each tensor has a row for each sequence that is still drafting."""

    model: ModelRunner
    draft_step: DraftStep
    sampler: Sampler
    sampling: SamplingBatch
    num_steps: int
    state: State
    previous: Tensor  # the latest token
    last_positions: Tensor  # of the first pass
    sampled_positions: Tensor  # of the first draft
    block_tables: Tensor
    drafts: Tensor | None  # the uncommitted tokens so far, padded; kept only for the penalties
    depth: int = 0
    scores: Tensor = field(init=False)  # of the last step, after the logit processors

    def step(self, restrict: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Makes one draft for each row, and returns the tokens and their confidences.

        `restrict` removes from the logits the tokens that cannot be drafted.
        """
        depth = self.depth
        last, sampled = self.last_positions, self.sampled_positions
        last, sampled = (last + depth, sampled + depth) if depth else (last, sampled)
        context = self.model.forward_context(AttentionMetadata.uniform(last, self.block_tables))
        scores, self.state, confidences = self.draft_step(
            self.state, DraftStepInput(depth, self.num_steps, self.previous, context)
        )
        self.scores = restrict(scores)
        self.previous, probabilities = self.sampler.sample(self.scores, self.sampling, sampled, self.drafts)
        if self.sampling.penalties:
            new = self.previous.int()[:, None]
            self.drafts = new if self.drafts is None else torch.cat([self.drafts, new], dim=1)
        self.depth += 1
        return self.previous, probabilities if confidences is None else confidences

    def keep_rows(self, rows: Tensor, sampling: SamplingBatch) -> None:
        """Goes on with only these rows, which `sampling` describes."""
        self.sampling = sampling
        self.state = tuple(each.index_select(0, rows) for each in self.state)
        self.previous = self.previous.index_select(0, rows)
        self.last_positions = self.last_positions.index_select(0, rows)
        self.sampled_positions = self.sampled_positions.index_select(0, rows)
        self.block_tables = self.block_tables.index_select(1, rows)
        self.drafts = None if self.drafts is None else self.drafts.index_select(0, rows)
