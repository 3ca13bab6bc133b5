"""The drafter: it runs one round of a proposer for each call."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.drafters.proposer import Proposer
from minedraft.protocol import DraftCommand, DraftOutput, WorkerInfo


class DrafterWorker:
    """With `to_host`, the drafts are returned in host memory."""

    def __init__(self, proposer: Proposer, *, to_host: bool = False) -> None:
        self.proposer, self._to_host = proposer, to_host

    def describe(self) -> WorkerInfo:
        return self.proposer.info

    @torch.inference_mode()
    def draft(self, command: DraftCommand, forwarded: Sequence[Tensor]) -> tuple[DraftOutput, Tensor]:
        started = time.perf_counter()
        drafts, host_drafts, confidences, siblings = self.proposer.propose(command, forwarded)
        first_drafts = host_drafts[:, 0].tolist() if command.return_first_drafts else []
        # `view` fails for a strided tensor. Triton would read one as dense, without an error.
        flat = (host_drafts if self._to_host else drafts).view(-1)
        return DraftOutput(confidences, drafts.shape[1], first_drafts, time.perf_counter() - started, siblings), flat
