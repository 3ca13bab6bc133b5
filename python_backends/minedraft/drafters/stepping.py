"""The round of every method with a network: take the committed tokens in, then make one draft after another."""

import contextlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from minedraft.drafters.loop_graphs import LoopGraphs
from minedraft.drafters.method import Drafted, State, Stepper, Turn
from minedraft.errors import GrammarError, WorkerError
from minedraft.protocol import Batch, Row, Sampling, WorkerInfo, chance
from minedraft.runtime.layout import Layout, Span, block_tables, upload
from minedraft.runtime.model import Model
from minedraft.sampling.grammar import Matchers
from minedraft.sampling.picking import Pick, answer_so_far, penalty_context, pick_tokens
from minedraft.sampling.processors import keep_allowed


class Stepping:
    """`features` is one token's features as the target sends them, if this is a head."""

    def __init__(self, model: Model, step: Stepper, features: Tensor | None = None) -> None:
        self.model, self.step, self._features = model, step, features
        self.loops: LoopGraphs | None = None
        self._matchers = Matchers()

    @property
    def info(self) -> WorkerInfo:
        return self.model.info

    def draft(self, batch: Batch, forwarded: Sequence[Tensor]) -> Drafted:
        with self.model.current():
            return self._draft(batch, forwarded)

    def _draft(self, batch: Batch, forwarded: Sequence[Tensor]) -> Drafted:
        model, rows = self.model, batch.rows
        fed = self._features is not None
        tokens = model.gather_tokens(rows, () if fed else forwarded)
        # The target's table may be padded further than ours, and it may pick from the padding.
        known = tokens.where(tokens < self.info.vocab_size, 0)
        spans = [Span(row.start, row.end, row.blocks, min(row.picks, 1)) for row in rows]
        state = model.run(known, spans, self._unpack(batch, forwarded[0]) if fed else None).wanted

        confidences: list[list[float]] = [[] for _ in rows]
        live = [index for index, row in enumerate(rows) if row.picks]
        if not live:
            model.finish()
            return tokens.new_zeros(len(rows), 1), confidences
        drafted, edges = [rows[index] for index in live], [0, *accumulate(row.end - row.start for row in rows)]
        if max(row.picks for row in drafted) > self.info.most_drafts:
            raise WorkerError(f"this drafter makes at most {self.info.most_drafts} drafts")
        model.check([Span(0, row.end + max(row.picks - 1, self.info.block), row.blocks, 0) for row in drafted])
        anchors = known.index_select(0, upload([edges[index + 1] - 1 for index in live], model.device))
        # A head's positions lag its tokens by one.
        picks = [
            Pick(row.sampling, row.end + fed, penalty_context(row, tokens, edges[index], edges[index + 1]))
            for index, row in zip(live, drafted, strict=True)
        ]
        self._matchers.next_call()
        if self.loops and self.loops.fits(drafted):  # a graph cannot ask a grammar, which can only cost drafts
            made, own = self.loops(batch, drafted, state, anchors, picks)
        else:
            answers = {
                place: answer_so_far(rows[index], tokens[edges[index] : edges[index + 1]].tolist())
                for place, index in enumerate(live)
                if rows[index].sampling.grammar
            }
            made, own = self._loop(batch, drafted, state, anchors, picks, answers)
        for index, values in zip(live, own, strict=True):
            confidences[index] = values
        if len(live) < len(rows):
            made = made.new_zeros(len(rows), made.shape[1]).index_copy_(0, upload(live, model.device).long(), made)
        return made, confidences

    def _loop(
        self,
        batch: Batch,
        rows: list[Row],
        first: Tensor,
        previous: Tensor,
        picks: list[Pick],
        answers: dict[int, list[int]],
    ) -> Drafted:
        """Without a graph, a row can leave as soon as its confidence falls. `answers` has the rows with a grammar."""
        model, count = self.model, max(row.picks for row in rows)
        drafts = previous.new_zeros(len(rows), count)
        confidences: list[list[float]] = [[] for _ in rows]
        survival = [1.0] * len(rows)  # the chance that all of a row's drafts so far pass
        live, state = list(range(len(rows))), State((first,))
        places, lasts = (
            torch.arange(len(rows), device=model.device),
            upload([row.end - 1 for row in rows], model.device),
        )
        tables = block_tables([row.blocks for row in rows]).to(model.device)
        for depth in range(count):
            turn = Turn(depth, count, previous, model.paged(Layout.uniform(lasts + depth, tables)))
            scores, state, stated = self.step(state, turn)
            now = [_deeper(picks[index], drafts, index, depth) for index in live]
            scores = scores[:, : batch.target_vocab_size]
            for place, index in enumerate(live):
                if index in answers:
                    self._constrain(
                        scores[place], rows[index].sampling, answers[index] + drafts[index, :depth].tolist()
                    )
            previous, confidence = pick_tokens(model.kernels, scores, now)
            drafts[places, depth] = previous
            for index, value in zip(live, (confidence if stated is None else stated).tolist(), strict=True):
                confidences[index].append(value)
                survival[index] *= chance(value, batch.calibration)
            going = batch.worth_drafting_on({index: survival[index] for index in live if depth + 1 < rows[index].picks})
            if not going:
                break
            if len(going) < len(live):
                kept = upload([live.index(index) for index in going], model.device)
                places, lasts, tables, previous, *rest = (
                    each.index_select(0, kept) for each in (places, lasts, tables, previous, *state)
                )
                live, state = going, tuple(rest)
        return drafts, confidences

    def _constrain(self, scores: Tensor, sampling: Sampling, answer: list[int]) -> None:
        """Past the grammar's end, or where a head's smaller vocabulary has no allowed token, any draft will do."""
        with contextlib.suppress(GrammarError):
            keep_allowed(scores, self._matchers.allowed(sampling, answer))
            if scores.max() == -torch.inf:
                scores.zero_()

    def _unpack(self, batch: Batch, sent: Tensor) -> Tensor:
        """A row for each token of the batch. Where only a sequence's last has the final state, the others repeat it."""
        assert self._features is not None
        values, rows = sent.to(self.model.device).view(self._features.dtype), batch.rows
        last_width = self.model.hidden_size * (self.info.needs.final == "last")
        width = self._features.shape[1] - last_width
        every, lasts = values[: batch.feature_count * width], values[batch.feature_count * width :]
        indices = [row.feature_offset + index for row in rows for index in range(len(row.tokens))]
        owners = [row.feature_row for row in rows for _ in row.tokens]
        short = len(every) < batch.feature_count * width or (last_width and (max(owners) + 1) * last_width > len(lasts))
        if short or max(indices) >= batch.feature_count:
            raise WorkerError("a row names features that were not sent")
        features = every.view(-1, width).index_select(0, upload(indices, values.device))
        if not last_width:
            return features
        return torch.cat([features, lasts.view(-1, last_width).index_select(0, upload(owners, values.device))], dim=1)


def _deeper(first: Pick, drafts: Tensor, row: int, depth: int) -> Pick:
    context = None if first.context is None else torch.cat([first.context, drafts[row]])
    return Pick(first.sampling, first.position + depth, context)
