"""Prompt lookup: find the longest end of a sequence that occurred earlier in it, and copy what followed."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minedraft.drafters.method import Drafted
from minedraft.protocol import Batch, WorkerInfo
from minedraft.settings import WorkerSettings

_POOL_TOKENS = 1 << 20


class Ngram:
    """Its pages hold token ids, so it is scheduled, cached and rolled back exactly as a draft model is."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._shortest, self._longest = settings.prompt_lookup_min, settings.prompt_lookup_max
        blocks = settings.num_kv_blocks or _POOL_TOKENS // settings.block_size
        self._pages = np.zeros((blocks, settings.block_size), np.int32)
        self.info = WorkerInfo(
            name="ngram",
            folder="",
            device=settings.device,
            vocab_size=0,
            max_model_len=min(settings.max_model_len or _POOL_TOKENS, self._pages.size),
            block_size=settings.block_size,
            num_blocks=blocks,
            kv_bytes_per_token=self._pages.itemsize,
            kernels="numpy",
            pass_seconds=((1, 1e-4), (256, 2e-3)),  # a first guess, which the planner corrects
            method="ngram",
            block=1,
        )

    def draft(self, batch: Batch, forwarded: Sequence[Tensor]) -> Drafted:
        earlier = [token for tensor in forwarded for token in tensor.tolist()]
        drafts = np.zeros((len(batch.rows), max(1, *(row.picks for row in batch.rows))), np.int32)
        confidences = []
        for own, row in zip(drafts, batch.rows, strict=True):
            tokens = self._pages[row.blocks].reshape(-1)
            tokens[row.start : row.end] = row.tokens + earlier[row.draft_offset : row.draft_offset + row.num_drafts]
            length, following = self._look_up(tokens[: row.end]) if row.picks else (0, tokens)
            count = row.picks if length else 0
            own[:count] = np.resize(following, count)  # past the sequence's end, the copy repeats itself
            # Like a model, it has taken in every draft but the last.
            tokens[row.end : row.end + max(0, count - 1)] = own[: max(0, count - 1)]
            changed = row.start // self.info.block_size
            self._pages[row.blocks[changed:]] = tokens.reshape(len(row.blocks), -1)[changed:]
            # Only the order matters: the planner learns how often each confidence passes.
            confidences.append([matched / (matched + 2) for matched in range(length, length + count)])
        return torch.from_numpy(drafts), confidences

    def _look_up(self, tokens: NDArray[np.int32]) -> tuple[int, NDArray[np.int32]]:
        """The length of the match, or 0, and the tokens after its latest occurrence."""
        ends, length, latest = np.arange(len(tokens) - 1), 0, 0
        while length < min(self._longest, len(tokens)):
            ends = ends[ends >= length]
            ends = ends[tokens[ends - length] == tokens[-1 - length]]
            if not len(ends):
                break
            length, latest = length + 1, int(ends[-1])
        return (length if length >= self._shortest else 0), tokens[latest + 1 :]
