"""The target model: one pass over a batch, keeping drafts for as long as it would have picked them."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.protocol import Batch, Verdict, WorkerInfo
from minedraft.runtime.layout import Span
from minedraft.runtime.model import Model
from minedraft.sampling.picking import Pick, describe_logprobs, penalty_context, pick_tokens


class VerifierWorker:
    def __init__(self, model: Model) -> None:
        self.model = model

    def describe(self) -> WorkerInfo:
        return self.model.info

    @torch.inference_mode()
    def verify(self, batch: Batch, drafts: Sequence[Tensor]) -> Verdict:
        started = time.perf_counter()
        tokens = self.model.gather_tokens(batch.rows, drafts)
        spans = [Span(row.start, row.end, row.blocks, row.num_drafts + 1 if row.picks else 0) for row in batch.rows]
        logits = self.model.run(tokens, spans)

        picks: list[Pick] = []
        logprobs: dict[int, Tensor] = {}
        computed = tokens.split([span.end - span.start for span in spans])
        for index, (row, span) in enumerate(zip(batch.rows, spans, strict=True)):
            if not span.logits:
                continue
            if row.sampling.logprobs is not None:  # of the model itself, before any processor
                logprobs[index] = logits[len(picks) : len(picks) + span.logits].log_softmax(dim=1)
            context = penalty_context(row, computed[index])
            picks += (
                Pick(row.sampling, position, context) for position in range(row.end - row.num_drafts, row.end + 1)
            )
        picked = pick_tokens(self.model.kernels, logits, picks)[0].tolist()

        verdict = Verdict([])
        fed, fed_end, first = tokens.tolist(), 0, 0
        for index, (row, span) in enumerate(zip(batch.rows, spans, strict=True)):
            fed_end += span.end - span.start
            own = picked[first : first + span.logits]
            first += span.logits
            proposed = fed[fed_end - row.num_drafts : fed_end]
            accepted = next(
                (i for i, pair in enumerate(zip(own, proposed, strict=False)) if pair[0] != pair[1]), len(proposed)
            )
            verdict.tokens.append(own[: accepted + 1])
            if index in logprobs:
                verdict.logprobs[index] = describe_logprobs(
                    logprobs[index], verdict.tokens[-1], row.sampling.logprobs or 0
                )
        verdict.seconds = time.perf_counter() - started
        return verdict
