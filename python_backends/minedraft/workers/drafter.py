"""The drafter's side of the worker protocol."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.drafters.method import Method
from minedraft.protocol import Batch, Proposal, WorkerInfo


class DrafterWorker:
    def __init__(self, method: Method) -> None:
        self.method = method

    def describe(self) -> WorkerInfo:
        return self.method.info

    @torch.inference_mode()
    def draft(self, batch: Batch, forwarded: Sequence[Tensor]) -> tuple[Proposal, Tensor]:
        started = time.perf_counter()
        made, confidences = self.method.draft(batch, forwarded)
        guesses = made[:, 0].tolist() if batch.report_guesses else []
        # Flat and dense, since Triton reads a strided tensor as if it were dense, without an error.
        # A copy, since a graph's buffer is overwritten by the next call.
        flat = made.to(torch.int32, copy=True).contiguous().view(-1)
        return Proposal(confidences, made.shape[1], guesses, time.perf_counter() - started), flat
