"""The target model: one pass over a batch, keeping drafts for as long as it would have picked them."""

import time
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from minedraft.errors import GrammarError
from minedraft.protocol import Batch, Row, Verdict, WorkerInfo
from minedraft.runtime.layout import Span, upload
from minedraft.runtime.model import Model
from minedraft.sampling.grammar import Matchers
from minedraft.sampling.picking import Pick, answer_so_far, describe_logprobs, penalty_context, pick_tokens
from minedraft.sampling.processors import keep_allowed


class VerifierWorker:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._matchers = Matchers()

    def describe(self) -> WorkerInfo:
        return self.model.info

    def close(self) -> None:
        self.model.close()

    @torch.inference_mode()
    def verify(self, batch: Batch, drafts: Sequence[Tensor]) -> tuple[Verdict, Tensor | None]:
        with self.model.current():
            return self._verify(batch, drafts)

    def _verify(self, batch: Batch, drafts: Sequence[Tensor]) -> tuple[Verdict, Tensor | None]:
        started, rows = time.perf_counter(), batch.rows
        tokens = self.model.gather_tokens(rows, drafts)
        spans = [Span(row.start, row.end, row.blocks, row.num_drafts + 1 if row.picks else 0) for row in rows]
        self._matchers.next_call()
        # Read before the pass, so that the masks are made while a GPU computes.
        fed = tokens.tolist() if any(row.sampling.grammar for row in rows) else []
        logits, features = self.model.run(tokens, spans)
        edges = [0, *accumulate(span.end - span.start for span in spans)]

        verdict = Verdict([])
        picks: list[Pick] = []
        masked: dict[int, int] = {}  # by row: the positions that its grammar reaches
        logprobs: dict[int, Tensor] = {}
        for index, (row, span) in enumerate(zip(rows, spans, strict=True)):
            if not span.wanted:
                continue
            if row.sampling.logprobs is not None:  # of the model itself, before any processor
                logprobs[index] = logits[len(picks) : len(picks) + span.wanted].log_softmax(dim=1)
            if row.sampling.grammar:
                answer = answer_so_far(row, fed[edges[index] : edges[index + 1]])
                masked[index], reason = self._constrain(logits[len(picks) :], row, answer)
                if not masked[index]:
                    verdict.dead_ends[index] = reason
            context = penalty_context(row, tokens, edges[index], edges[index + 1])
            picks += (
                Pick(row.sampling, position, context) for position in range(row.end - row.num_drafts, row.end + 1)
            )
        # One read for both, since each waits for the device.
        fed_then_picked = torch.cat([tokens, pick_tokens(self.model.kernels, logits, picks)[0]]).tolist()

        first = len(tokens)
        for index, (row, span, end) in enumerate(zip(rows, spans, edges[1:], strict=True)):
            own, proposed = fed_then_picked[first : first + span.wanted], fed_then_picked[end - row.num_drafts : end]
            first += span.wanted
            accepted = next(
                (i for i, pair in enumerate(zip(own, proposed, strict=False)) if pair[0] != pair[1]), len(proposed)
            )
            verdict.tokens.append(own[: max(1, min(accepted + 1, masked.get(index, span.wanted)))])
            if index in logprobs:
                verdict.logprobs[index] = describe_logprobs(
                    logprobs[index], verdict.tokens[-1], row.sampling.logprobs or 0
                )
        sent = None
        if features is not None and any(row.keep_features for row in rows):
            sent = self._confirmed(features, rows, edges, verdict)
        verdict.seconds = time.perf_counter() - started
        return verdict, sent

    def _constrain(self, logits: Tensor, row: Row, answer: list[int]) -> tuple[int, str]:
        """Masks the row's positions while its drafts keep to the grammar. Returns how many, and why no more."""
        for depth in range(row.num_drafts + 1):
            try:
                keep_allowed(
                    logits[depth], self._matchers.allowed(row.sampling, answer[: len(answer) - row.num_drafts + depth])
                )
            except GrammarError as error:
                return depth, str(error)
        return row.num_drafts + 1, ""

    def _confirmed(self, features: Tensor, rows: list[Row], edges: list[int], verdict: Verdict) -> Tensor:
        """The confirmed positions' features, then each row's `last` if the drafter needs that; as flat bytes."""
        verdict.feature_counts = [
            (len(row.tokens) + max(0, len(own) - 1)) * row.keep_features
            for row, own in zip(rows, verdict.tokens, strict=True)
        ]
        kept = [range(edge, edge + count) for edge, count in zip(edges, verdict.feature_counts, strict=False) if count]
        columns = features.shape[1] - self.model.hidden_size * (self.model.info.needs.final == "last")
        parts = [
            features[:, :columns].index_select(0, upload([index for each in kept for index in each], features.device)),
            features[:, columns:].index_select(0, upload([each[-1] for each in kept], features.device)),
        ]
        return torch.cat([part.flatten() for part in parts]).to(self.model.dtype).view(torch.uint8)
