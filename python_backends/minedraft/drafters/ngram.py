"""Prompt lookup: finds the longest suffix of a sequence that occurred earlier in it, and copies what followed."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minedraft.drafters.proposer import Proposal
from minedraft.protocol import DraftCommand, StateUpdate, WorkerInfo
from minedraft.settings import WorkerSettings

_MAX_TOKENS = 1 << 20


class NgramProposer:
    """Keeps each request's tokens. It has no KV cache: its blocks only bound how many tokens it is sent."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._min_length, self._max_length = settings.prompt_lookup_min, settings.prompt_lookup_max
        self._tokens: dict[int, array[int]] = {}  # by slot
        num_blocks = settings.num_kv_blocks or _MAX_TOKENS // settings.block_size
        self.info = WorkerInfo(
            name="ngram",
            folder="",
            device=settings.device,
            vocab_size=0,
            max_model_len=min(settings.max_model_len or _MAX_TOKENS, num_blocks * settings.block_size),
            block_size=settings.block_size,
            num_blocks=num_blocks,
            kv_bytes_per_token=4,
            kernels="numpy",
            pass_seconds=((1, 1e-4), (256, 2e-3)),  # a first guess, which the planner corrects
            method="ngram",
            draft_block_size=1,
        )

    def propose(self, command: DraftCommand, forwarded: Sequence[Tensor]) -> Proposal:
        self._apply(command.update)
        earlier = [token for tensor in forwarded for token in tensor.tolist()]
        drafts = np.zeros((len(command.rows), max(1, *(row.max_new_drafts for row in command.rows))), np.int32)
        confidences: list[list[float]] = []
        for index, row in enumerate(command.rows):
            length = 0
            if row.max_new_drafts:
                tokens = self._tokens[row.slot][: row.end - row.num_drafts]
                tokens.extend(earlier[row.draft_offset : row.draft_offset + row.num_drafts])
                length, following = self._look_up(np.frombuffer(tokens, np.int32))
            if length:  # past the sequence's end, the copy repeats itself
                drafts[index, : row.max_new_drafts] = np.resize(following, row.max_new_drafts)
            # Only the order of these values matters: the planner learns how often each is accepted.
            count = row.max_new_drafts if length else 0
            confidences.append([matched / (matched + 2) for matched in range(length, length + count)])
        tensor = torch.from_numpy(drafts)
        return Proposal(tensor, tensor, confidences)

    def _apply(self, update: StateUpdate) -> None:
        for slot in list(self._tokens) if update.reset else update.freed_slots:
            del self._tokens[slot]
        for request in update.new_requests:
            self._tokens[request.slot] = array("i", request.tokens)
        for slot, tokens in update.new_tokens:
            self._tokens[slot].extend(tokens)

    def _look_up(self, tokens: NDArray[np.int32]) -> tuple[int, NDArray[np.int32]]:
        """Returns the length of the match, or 0, and the tokens after its latest occurrence."""
        ends, length, latest = np.arange(len(tokens) - 1), 0, 0
        while length < min(self._max_length, len(tokens)):
            ends = ends[ends >= length]
            ends = ends[tokens[ends - length] == tokens[-1 - length]]
            if not len(ends):
                break
            length, latest = length + 1, int(ends[-1])
        return (length if length >= self._min_length else 0), tokens[latest + 1 :]
