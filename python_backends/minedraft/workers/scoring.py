"""Prompt logprobs: scores each token of a prompt with the logits of the position before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from minedraft.protocol import VerifyRow
from minedraft.runtime.input_batch import LogitRows, ranges_ending_at
from minedraft.runtime.transfer import start_download, upload
from minedraft.sampling.logprobs import pack_logprobs


@dataclass
class PromptScores:
    """The prompt logprobs of one pass, on their way to the host."""

    packed: dict[int, Tensor]  # by row

    def unpack(self) -> dict[int, bytes]:
        """Call it once the pass has ended."""
        return {index: packed.numpy().tobytes() for index, packed in self.packed.items()}


def score_prompts(
    rows: list[VerifyRow],
    num_sampled: list[int],
    logits: Tensor,
    logit_rows: LogitRows,
    tokens: Tensor,
    num_top: Mapping[int, int],
) -> tuple[PromptScores, Tensor, LogitRows]:
    """Returns the scores, and then the logits that are left to sample from, with their description.

    Row i has logits for `num_scored` positions and then for `num_sampled[i]`. `tokens` has each slot's tokens, and
    `num_top` its number of alternatives.
    """
    ends = list(accumulate(row.num_scored + count for row, count in zip(rows, num_sampled, strict=True)))
    packed = {}
    for index, row in enumerate(rows):
        if row.num_scored:
            end, after = ends[index] - num_sampled[index], row.end + 1 - num_sampled[index]
            logprobs = logits[end - row.num_scored : end].log_softmax(dim=1, dtype=torch.float32)
            actual = tokens[row.slot, after - row.num_scored : after].long()
            packed[index] = start_download(pack_logprobs(logprobs, actual, num_top[row.slot]))
    kept = upload(ranges_ending_at(ends, num_sampled), logits.device)
    columns = {name: getattr(logit_rows, name) for name in ("indices", "slots", "positions", "depths")}
    kept_rows = logit_rows._replace(**{name: column.index_select(0, kept) for name, column in columns.items()})
    return PromptScores(packed), logits.index_select(0, kept), kept_rows
