"""Sampling on the native kernels, csrc/sample.c and csrc/penalties.c."""

import torch
from torch import Tensor

from minedraft.runtime.backends.cpu.library import Library
from minedraft.runtime.backends.sampling import SamplingBackend


class CpuSampling(SamplingBackend):
    def __init__(self, library: Library) -> None:
        self._library = library

    def sample(self, scores: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        rows, count = scores.shape
        tokens, confidence = torch.empty(rows, dtype=torch.int64), torch.empty(rows, dtype=torch.float32)
        self._library.functions.md_sample(
            self._library.thread_pool,
            *(scores.data_ptr(), rows, scores.stride(0), count),
            *(keys.data_ptr(), tokens.data_ptr(), confidence.data_ptr()),
        )
        return tokens, confidence

    def apply_penalties(self, logits: Tensor, token_counts: Tensor, slots: Tensor, penalties: Tensor) -> None:
        self._library.functions.md_penalize(
            self._library.thread_pool,
            *(logits.data_ptr(), len(logits), logits.stride(0), logits.shape[1]),
            *(token_counts.data_ptr(), token_counts.stride(0), slots.data_ptr(), penalties.data_ptr()),
        )
