"""Drafts with a neural network: one pass over the new committed tokens, then one step for each draft."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minedraft.drafters.cuda_graphs import DraftLoopGraphs
from minedraft.drafters.draft_loop import DraftLoop, kv_end
from minedraft.drafters.proposer import DraftStep, DraftStepInput, DraftStepOutput, Proposal, State
from minedraft.drafters.siblings import SiblingFinder
from minedraft.errors import GrammarError, WorkerError
from minedraft.protocol import DraftCommand, DraftRow, WorkerInfo, acceptance_probability
from minedraft.runtime.attention_metadata import SequenceSpan
from minedraft.runtime.cuda_graphs.static_inputs import StaticInputs
from minedraft.runtime.input_batch import NO_DRAFT, InputBatch, ranges_ending_at, repeat_each
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.request_state import RequestStates
from minedraft.runtime.transfer import start_download, to_device, upload, upload_lists
from minedraft.sampling.grammar_cache import BackgroundCompiler
from minedraft.sampling.sampler import Sampler
from minedraft.sampling.state import SamplingStates


def draft_model_step(model: ModelRunner, state: State, step: DraftStepInput) -> DraftStepOutput:
    """The step of a draft model. At depth 0 the first pass has already computed the logits."""
    logits = model.forward(step.previous, step.forward_context, None).logits if step.depth else state[0]
    return DraftStepOutput(logits, ())


def _known(confidences: list[float]) -> list[float]:
    """Replaces NaN, which logits that are not finite give, with 0. Such a draft is still a valid token."""
    return [0.0 if math.isnan(value) else value for value in confidences]


class ModelProposer:
    """Runs a draft model or a draft head. For a head, `example_hidden_state` has the shape of one token's input."""

    @torch.inference_mode()
    def __init__(
        self, model: ModelRunner, step: DraftStep | None = None, example_hidden_state: Tensor | None = None
    ) -> None:
        self.model = model
        self.step = step or partial(draft_model_step, model)
        self.graphs: DraftLoopGraphs | None = None
        self._example_hidden_state = example_hidden_state
        self.requests = RequestStates(model.info, model.device, model.max_num_seqs)
        self._compiler = BackgroundCompiler()
        self.sampler = Sampler(
            model.backend.sampling, SamplingStates(model.info.vocab_size, model.device, model.max_num_seqs)
        )

    @property
    def info(self) -> WorkerInfo:
        return self.model.info

    def capture_graphs(self, max_drafts: int) -> None:
        """Captures the loop for up to `max_drafts` drafts. Raises HostWorkError if its code involves the host."""
        model = self.model
        assert model.graphs is not None
        token = torch.zeros(1, dtype=torch.long, device=model.device)
        state = model.run(token, [SequenceSpan(0, 1, [0], 1)], self._example_hidden_state).logits
        inputs = StaticInputs(model, self.requests, token_shift=int(self._example_hidden_state is not None))
        self.graphs = DraftLoopGraphs(model, model.graphs, inputs, self.step, self.sampler, state, max_drafts)

    def propose(self, command: DraftCommand, forwarded: Sequence[Tensor]) -> Proposal:
        with self.model.on_compute_stream():
            self.requests.apply(command.update)
            self.sampler.states.apply(command.update)
            indices = [index for index, row in enumerate(command.rows) if row.max_new_drafts]
            finder = None
            if command.num_siblings and self.graphs is None:
                finder = SiblingFinder(command, self.sampler, int(self._example_hidden_state is not None))
            if (made := self._run_round(command, forwarded, indices, finder)) is None:
                self.model.wait(self.model.record_event())  # Triton takes the input buffers back after this call
                drafts = torch.zeros(len(command.rows), 1, dtype=torch.int32)
                return Proposal(drafts, drafts, [[] for _ in command.rows])
            drafts, confidences, counts = made
            if len(indices) < len(command.rows):
                padded = drafts.new_zeros(len(command.rows), drafts.shape[1])
                drafts = padded.index_put_((upload(indices, drafts.device),), drafts)
            drafts, siblings = finder.append_to(drafts) if finder else (drafts, [])
            host_drafts = start_download(drafts)
            by_row = (_known(values[:count]) for values, count in zip(self._read(confidences), counts, strict=True))
            of_all_rows = [next(by_row) if row.max_new_drafts else [] for row in command.rows]
            return Proposal(drafts, host_drafts, of_all_rows, siblings)

    def _run_round(
        self, command: DraftCommand, forwarded: Sequence[Tensor], indices: list[int], finder: SiblingFinder | None
    ) -> tuple[Tensor, Tensor, list[int]] | None:
        """Computes each row's new tokens, and drafts for the rows `indices`, if any. Returns as `_run_eagerly` does."""
        info, is_head = self.info, self._example_hidden_state is not None
        rows = [command.rows[index] for index in indices]
        counts = [row.max_new_drafts for row in rows]
        if max(counts, default=0) > info.max_drafts:
            raise WorkerError(f"this drafter makes at most {info.max_drafts} drafts")
        num_logits, earlier = [min(row.max_new_drafts, 1) for row in command.rows], () if is_head else forwarded
        hidden_states = self._gather_hidden_states(command, forwarded[0]) if is_head else None
        graphs = self.graphs if self.graphs and self.graphs.fits(rows, earlier) else None
        if graphs and graphs.inputs.fits(command.rows, earlier):
            graphs.first_pass(command.rows, num_logits, earlier, hidden_states)
        else:
            max_end = max((kv_end(row, info) for row in rows), default=0)
            inputs = InputBatch.build(
                self.requests, command.rows, num_logits, earlier, max_end=max_end, token_shift=int(is_head)
            )
            state = self.model.execute(inputs.input_ids, inputs.metadata, hidden_states).logits
            if rows and graphs:
                graphs.start_from(rows, earlier, state)
            elif rows:
                return self._run_eagerly(self._start_loop(inputs, state, rows, indices), command, indices, finder)
        # Graphs skip grammar masks: fewer drafts are accepted, and the output is unchanged.
        return (*graphs.run(rows, command.target_vocab_size), counts) if rows and graphs else None

    def _start_loop(self, inputs: InputBatch, state: Tensor, rows: list[DraftRow], indices: list[int]) -> DraftLoop:
        """`rows` are those that draft, and `indices` their places in the pass."""
        logit_rows, tables, states = inputs.logit_rows, inputs.metadata.block_tables, self.sampler.states
        if len(indices) < tables.shape[1]:
            tables = tables.index_select(1, upload(indices, self.model.device))
        sampling = states.batch([row.slot for row in rows], logit_rows.slots)
        return DraftLoop(
            self.model,
            self.step,
            self.sampler,
            sampling,
            max(row.max_new_drafts for row in rows),
            (state,),
            inputs.input_ids.index_select(0, logit_rows.indices),
            inputs.metadata.positions.index_select(0, logit_rows.indices),
            logit_rows.positions,
            tables,
            logit_rows.drafts() if sampling.penalties or states.grammars else None,
        )

    def _run_eagerly(
        self, loop: DraftLoop, command: DraftCommand, row_indices: list[int], finder: SiblingFinder | None
    ) -> tuple[Tensor, Tensor, list[int]]:
        """Runs the loop, dropping each row when it is done. Returns the drafts, their confidences and their counts."""
        device, states, early_stop = self.model.device, self.sampler.states, command.early_stop
        rows = [command.rows[index] for index in row_indices]
        drafts, confidences = list[Tensor](), list[Tensor]()
        counts, survival = [0] * len(rows), [1.0] * len(rows)
        active, indices = list(range(len(rows))), None
        # For each row with a grammar: its uncommitted tokens.
        grammar_drafts = {index: list[int]() for index, row in enumerate(rows) if row.slot in states.grammars}
        if grammar_drafts and loop.drafts is not None:
            forwarded = self._read(loop.drafts)
            grammar_drafts = {
                index: [each for each in forwarded[index] if each != NO_DRAFT] for index in grammar_drafts
            }

        def restrict(scores: Tensor) -> Tensor:
            scores = scores[:, : command.target_vocab_size]
            for place, index in enumerate(active) if grammar_drafts else ():
                if index in grammar_drafts:
                    self._apply_grammar(scores[place], rows[index].slot, grammar_drafts[index])
            return scores

        for depth in range(loop.num_steps):
            tokens, values = loop.step(restrict)
            if finder:
                finder.add_step([row_indices[index] for index in active], loop.scores, tokens)
            for column, new in ((drafts, tokens), (confidences, values)):
                column.append(new if indices is None else new.new_zeros(len(rows)).index_put_((indices,), new))
            for index in active:
                counts[index] += 1
            remaining = [index for index in active if depth + 1 < rows[index].max_new_drafts]
            # Only grammars and early stopping need the host to see each step's result.
            for index, token in zip(active, self._read(tokens), strict=True) if remaining and grammar_drafts else ():
                if index in grammar_drafts:
                    grammar_drafts[index].append(token)
            if remaining and early_stop.enabled:
                for index, value in zip(active, _known(self._read(values)), strict=True):
                    survival[index] *= acceptance_probability(value, early_stop.calibration)
                remaining = early_stop.rows_to_continue({index: survival[index] for index in remaining})
            if not remaining:
                break
            if len(remaining) < len(active):
                slots, places = (
                    [rows[index].slot for index in remaining],
                    [bisect_left(active, each) for each in remaining],
                )
                kept, slots_on_device, indices = upload_lists(device, places, slots, remaining)
                loop.keep_rows(kept, states.batch(slots, slots_on_device))
                active = remaining
        return torch.stack(drafts, dim=1).int(), torch.stack(confidences, dim=1), counts

    def _read(self, tensor: Tensor) -> list[Any]:
        on_host = start_download(tensor)
        self.model.wait(self.model.record_event())
        return on_host.tolist()

    def _apply_grammar(self, scores: Tensor, slot: int, drafts: list[int]) -> None:
        """Masks one row. Past the grammar's end, or if a head's vocabulary has no allowed token, any draft will do."""
        grammar = self.sampler.states.grammars[slot]
        if not grammar.is_ready(self._compiler):  # unmasked drafts are only less likely to be accepted
            return
        try:
            allowed = grammar.allowed(drafts)
        except GrammarError:
            return
        scores.masked_fill_(upload(~allowed[: len(scores)], scores.device, np.bool_), -torch.inf)
        scores.masked_fill_(scores.max() == -torch.inf, 0)

    def _gather_hidden_states(self, command: DraftCommand, sent: Tensor) -> Tensor:
        """Returns the target's hidden state for each token. A final state sent once for a row is repeated."""
        assert self._example_hidden_state is not None
        values, rows = to_device(sent, self.model.device).view(self._example_hidden_state.dtype), command.rows
        last_width = self.model.hidden_size * (self.info.hidden_state_spec.final == "last")
        width = self._example_hidden_state.shape[1] - last_width
        size = command.num_hidden_states * width
        lengths, hidden_rows = [row.end - row.start for row in rows], [row.hidden_row for row in rows]
        ends = [row.hidden_offset + row.end - row.start for row in rows]
        if max(ends) > command.num_hidden_states or size + (max(hidden_rows) + 1) * last_width > len(values):
            raise WorkerError("a row names hidden states that were not sent")
        indices = ranges_ending_at(ends, lengths)
        if not last_width and indices == list(range(len(indices))):  # as with one request; it needs no gather
            return values[: len(indices) * width].view(-1, width)
        by_token, by_row = upload_lists(values.device, indices, repeat_each(hidden_rows, lengths))
        hidden_states = values[:size].view(-1, width).index_select(0, by_token)
        if not last_width:
            return hidden_states
        return torch.cat([hidden_states, values[size:].view(-1, last_width).index_select(0, by_row)], dim=1)
