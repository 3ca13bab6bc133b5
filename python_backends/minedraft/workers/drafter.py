"""The drafter's side of the worker protocol."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.drafters.draft_model import draft_with_model
from minedraft.protocol import Batch, Proposal, WorkerInfo
from minedraft.runtime.model import Model


class DrafterWorker:
    def __init__(self, model: Model) -> None:
        self.model = model

    def describe(self) -> WorkerInfo:
        return self.model.info

    @torch.inference_mode()
    def draft(self, batch: Batch, drafts: Sequence[Tensor]) -> tuple[Proposal, Tensor]:
        started = time.perf_counter()
        made, confidences = draft_with_model(self.model, batch, drafts)
        guesses = made[:, 0].tolist() if batch.report_guesses else []
        # Flat and dense: Triton reads a strided tensor as if it were dense, without an error.
        flat = made.to(torch.int32).contiguous().view(-1)
        return Proposal(confidences, made.shape[1], guesses, time.perf_counter() - started), flat
