"""One pass of the verifier: prepare the inputs, run the model, sample, accept drafts, and start the read-back."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import msgspec
import numpy as np
import torch
from torch import Tensor

from minedraft.errors import GrammarError, WorkerError
from minedraft.protocol import StateUpdate, VerifyBatch, VerifyOutput, VerifyRow
from minedraft.runtime.backends.sampling import NO_TOKEN
from minedraft.runtime.cuda_graphs.host_guard import HostWorkError
from minedraft.runtime.input_batch import InputBatch, LogitRows, ranges_ending_at, repeat_each
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.request_state import RequestStates
from minedraft.runtime.transfer import DeviceEvent, start_download, upload, upload_lists
from minedraft.sampling.logprobs import pack_logprobs
from minedraft.sampling.sampler import Sampler
from minedraft.sampling.state import SamplingStates
from minedraft.sampling.token_rules import Matcher
from minedraft.sampling.unpacking import unpack_logprobs
from minedraft.workers.sampler_graphs import SamplerGraphs
from minedraft.workers.scoring import PromptScores, score_prompts
from minedraft.workers.siblings import SiblingBatch

logger = logging.getLogger(__name__)

_Download = tuple[Tensor, DeviceEvent]  # a host copy, and the event after which it has its values


@dataclass
class LaunchedPass:
    """A pass whose work is queued on the device. `output` waits for it."""

    model: ModelRunner
    rows: list[VerifyRow]
    logit_starts: list[int]  # [rows + 1]: the index of each row's first sampled logit, then their number
    started: DeviceEvent
    ended: DeviceEvent = field(init=False)
    # The pass's one read-back: a token or NO_TOKEN for each logit, then the packed logprobs.
    packed: Tensor = field(init=False)
    num_logprobs: dict[int, int] = field(default_factory=dict)  # by row, if it has any
    grammars: dict[int, Matcher] = field(default_factory=dict)  # by row
    grammar_errors: dict[int, str] = field(default_factory=dict)
    prompt_scores: PromptScores | None = None
    hidden_states: Tensor | None = None
    sibling_rows: list[int] = field(default_factory=list)
    _output: VerifyOutput | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def output(self) -> VerifyOutput:
        """The first call, from either thread, also gives the tokens to their grammars."""
        with self._lock:
            if self._output is None:
                self.model.wait(self.ended)
                self._output = output = self._unpack()
                for index, grammar in self.grammars.items():
                    grammar.append(output.tokens[index])
                    output.forced[index] = grammar.forced()
            return self._output

    def _unpack(self) -> VerifyOutput:
        rows, starts = self.rows, self.logit_starts
        logprobs_start = starts[-1]
        values = (self.packed[:logprobs_start] if self.num_logprobs else self.packed).tolist()
        output = VerifyOutput(
            [values[start:end] for start, end in pairwise(starts)], grammar_errors=self.grammar_errors
        )
        output.sibling_rows = self.sibling_rows
        for index, tokens in enumerate(output.tokens) if NO_TOKEN in values else ():
            if NO_TOKEN in tokens:
                # Logits that are not finite after a draft only end the row's tokens there: a stop token may come
                # first. If the sequence goes on, its next pass has those logits first.
                del tokens[tokens.index(NO_TOKEN) :]
                if not tokens:
                    output.non_finite.append(index)
        if self.num_logprobs:
            counts = [rows[index].num_drafts + 1 for index in self.num_logprobs]
            parts = np.split(
                self.packed.numpy()[logprobs_start:].reshape(sum(counts), -1), np.cumsum(counts[:-1], dtype=int)
            )
            for (index, num_logprobs), part in zip(self.num_logprobs.items(), parts, strict=True):
                output.logprobs[index] = unpack_logprobs(part, output.tokens[index], num_logprobs - 1)
        if self.prompt_scores:
            output.prompt_logprobs = self.prompt_scores.unpack()
        return output


class PassLauncher:
    """Owns the verifier's request state, and queues passes on the device. For one thread, in inference mode."""

    @torch.inference_mode()
    def __init__(self, model: ModelRunner, *, to_host: bool = False) -> None:
        self._model, self.device, self._to_host = model, model.device, to_host
        self.requests = RequestStates(model.info, model.device, model.max_num_seqs)
        self._sampling = SamplingStates(model.info.vocab_size, model.device, model.max_num_seqs)
        self._sampler = Sampler(model.backend.sampling, self._sampling)
        self._previous_with_grammars: LaunchedPass | None = None  # its tokens have not reached its grammars
        self._state_is_valid = True
        self._adapters: dict[int, int] = {}  # by slot
        self.graphs: SamplerGraphs | None = None
        # Under tensor parallelism the inputs are broadcast, and every rank takes part in the output head.
        if model.graphs and not model.leader:
            try:
                self.graphs = SamplerGraphs(model, model.graphs, self.requests, self._sampler)
            except HostWorkError as reason:
                logger.warning("verifier: its output head runs without CUDA graphs, since in its code %s", reason)
            model.info = msgspec.structs.replace(model.info, graphs=len(model.graphs))

    def apply_only(self, update: StateUpdate) -> None:
        """Applies the update of a batch that is discarded."""
        with self._model.on_compute_stream():
            self._apply(update)
        self._state_is_valid = True

    def launch(self, batch: VerifyBatch, drafts: Sequence[Tensor]) -> LaunchedPass:
        """Queues the pass. Unless it has grammars, this does not wait for the device."""
        model, rows = self._model, batch.rows
        with model.on_compute_stream():
            num_logits = num_sampled = [row.num_drafts + 1 if row.sample else 0 for row in rows]
            if scores := any(row.num_scored for row in rows):
                num_logits = [row.num_scored + count for row, count in zip(rows, num_sampled, strict=True)]
            launched = LaunchedPass(model, rows, [0, *accumulate(num_sampled)], model.record_event())
            self._apply(batch.update)
            siblings = self._sibling_batch(rows, drafts)
            self._select_adapters(rows, num_logits)
            if batch.inline_drafts:
                drafts = [*drafts, upload(batch.inline_drafts, self.device)]
            if grammars := self._sampling.grammars:
                launched.grammars = {
                    index: grammars[row.slot] for index, row in enumerate(rows) if row.sample and row.slot in grammars
                }
            logits = None  # a graph leaves the output head to the sampler's graph
            if self.graphs and self.graphs.inputs.fits(rows, drafts):
                static = self.graphs.inputs
                static.build(rows, num_logits, drafts)
                host_ids = self._download_for_grammars(launched, static.padded.inputs.input_ids)
                hidden_states = static.forward()
                logit_rows = static.logit_rows(sum(num_logits))
                if scores:
                    logits = static.padded.logits(logit_rows.indices)
            else:
                inputs = InputBatch.build(self.requests, rows, num_logits, drafts)
                host_ids = self._download_for_grammars(launched, inputs.input_ids)
                output = siblings.execute(inputs) if siblings else model.execute(inputs.input_ids, inputs.metadata)
                (logits, hidden_states), logit_rows = output, inputs.logit_rows
            if scores:
                assert logits is not None
                launched.prompt_scores, logits, logit_rows = score_prompts(
                    rows, num_sampled, logits, logit_rows, self.requests.tokens, self._sampling.prompt_logprobs
                )

            self._advance_grammars(launched)
            tokens = None
            if launched.logit_starts[-1]:
                slots = repeat_each([row.slot for row in rows], num_sampled)
                tokens = self._sample(launched, slots, logit_rows, logits, host_ids, siblings)
            else:
                launched.packed = torch.zeros(0, dtype=torch.int32)
            if hidden_states is not None and any(row.return_hidden_states for row in rows):
                selected = self._select_hidden_states(hidden_states, launched, tokens).view(torch.uint8)
                launched.hidden_states = start_download(selected) if self._to_host else selected
            launched.ended = model.record_event()
        self._state_is_valid = True
        return launched

    def _apply(self, update: StateUpdate) -> None:
        # After a failure a block table may be stale, and the next pass would write to another request's blocks.
        if not (self._state_is_valid or update.reset):
            raise WorkerError("an earlier pass has failed")
        self._state_is_valid = False
        if update.reset:
            self._previous_with_grammars = None
        for request in update.new_requests:
            if not 0 <= request.adapter <= len(self._model.info.adapters):
                raise WorkerError("a request names an adapter that does not exist")
            self._adapters[request.slot] = request.adapter
        self.requests.apply(update)
        self._sampling.apply(update)

    def _sibling_batch(self, rows: list[VerifyRow], drafts: Sequence[Tensor]) -> SiblingBatch | None:
        if not (slots := [row.slot for row in rows if row.siblings]):
            return None
        if any(slot in self._sampling.grammars or self._sampling.num_logprobs(slot) for slot in slots):
            raise WorkerError("a row with a grammar or logprobs cannot have siblings")
        return SiblingBatch(self._model, rows, drafts)

    def _select_adapters(self, rows: list[VerifyRow], num_logits: list[int]) -> None:
        if self._model.adapters:
            adapters = [self._adapters.get(row.slot, 0) for row in rows]
            of_siblings = repeat_each(adapters, [len(row.siblings) for row in rows])
            lengths, ones = [row.end - row.start for row in rows], [1] * len(of_siblings)
            self._model.adapters.select(adapters + of_siblings, lengths + ones, num_logits + ones)

    def _advance_grammars(self, launched: LaunchedPass) -> None:
        """Gives the previous pass's tokens to their grammars. The device runs this pass's forward meanwhile."""
        if previous := self._previous_with_grammars:
            previous.output()
        self._previous_with_grammars = launched if launched.grammars else None

    def _download_for_grammars(self, launched: LaunchedPass, input_ids: Tensor) -> _Download | None:
        """Starts to read the input ids back, if a grammar must see drafts. That does not wait for the forward pass."""
        if not any(launched.rows[index].num_drafts for index in launched.grammars):
            return None
        return start_download(input_ids), self._model.record_event()

    def _sample(
        self,
        launched: LaunchedPass,
        slots: list[int],
        rows: LogitRows,
        logits: Tensor | None,
        host_ids: _Download | None,
        siblings: SiblingBatch | None,
    ) -> Tensor:
        """Samples, accepts, updates the request state and starts the read-back. Returns `Sampler.verify`'s tokens."""
        batch = self._sampling.batch(slots, rows.slots)
        if logits is None:
            assert self.graphs is not None
            if self.graphs.fits(len(slots)) and not (launched.grammars or batch.num_logprobs):
                tokens = self.graphs.run(len(slots), processed=self._sampling.any_processed(slots))
                launched.packed = start_download(tokens)
                return tokens
            logits = self.graphs.inputs.padded.logits(rows.indices)
        logprobs = self._raw_logprobs(launched, slots, logits) if batch.num_logprobs else None
        if launched.grammars:
            rows = self._apply_grammars(launched, rows, logits, host_ids)
        packed = tokens = self._sampler.verify(logits, batch, rows, self.requests.tokens)
        if siblings:
            launched.sibling_rows = siblings.accept(self._sampler, tokens, launched.logit_starts, self.requests.tokens)
        if logprobs is not None:
            values, indices = logprobs
            chosen = tokens.index_select(0, indices).clamp_(min=0).long()
            packed = torch.cat([tokens, pack_logprobs(values, chosen, batch.num_logprobs - 1).flatten()])
        launched.packed = start_download(packed)
        return tokens

    def _raw_logprobs(self, launched: LaunchedPass, slots: list[int], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the model's own logprobs, before any processor, for the logits that want them, and their indices."""
        wanted = self._sampling.num_logprobs
        launched.num_logprobs = {
            index: wanted(row.slot) for index, row in enumerate(launched.rows) if row.sample and wanted(row.slot)
        }
        indices = upload([index for index, slot in enumerate(slots) if wanted(slot)], logits.device)
        return logits.index_select(0, indices).log_softmax(dim=1), indices

    def _apply_grammars(
        self, launched: LaunchedPass, rows: LogitRows, logits: Tensor, host_ids: _Download | None
    ) -> LogitRows:
        """Masks each position that the grammar reaches. Returns `rows` with nothing to commit at the others."""
        input_ids: list[int] = []
        if host_ids:
            self._model.wait(host_ids[1])
            input_ids = host_ids[0].tolist()
        ends = list(accumulate(row.end - row.start for row in launched.rows))
        indices, masks, unreached = [], [], list[int]()
        for index, grammar in launched.grammars.items():
            first, end = launched.logit_starts[index : index + 2]
            drafts = input_ids[ends[index] - launched.rows[index].num_drafts : ends[index]]
            for depth in range(end - first):
                try:
                    masks.append(grammar.allowed(drafts[:depth]))
                except GrammarError as error:
                    if not depth:
                        launched.grammar_errors[index] = str(error)
                    unreached += range(first + max(depth, 1), end)
                    break
                indices.append(first + depth)
        if indices:
            # The mask is added, so that it hides no NaN.
            allowed = upload(np.stack(masks), logits.device, np.bool_)
            logits.index_add_(0, upload(indices, logits.device), torch.where(allowed, 0.0, -torch.inf))
        if unreached:
            return rows._replace(depths=rows.depths.index_fill(0, upload(unreached, logits.device, np.int64), -1))
        return rows

    def _select_hidden_states(self, hidden_states: Tensor, launched: LaunchedPass, tokens: Tensor | None) -> Tensor:
        """Returns a flat copy of the hidden states of every position of the rows that asked for them.

        If the head takes the final state only for a row's last accepted position, those follow, one for each row.
        """
        model, rows, starts = self._model, launched.rows, launched.logit_starts
        width = hidden_states.shape[1] - model.hidden_size * (model.info.hidden_state_spec.final == "last")
        chosen = [index for index, row in enumerate(rows) if row.return_hidden_states]
        if len(chosen) == len(rows) and width == hidden_states.shape[1]:
            return hidden_states.flatten().to(model.dtype, copy=True)
        lengths = [row.end - row.start for row in rows]
        ends = list(accumulate(lengths))
        indices, lasts, first_logits, last_logits = upload_lists(
            model.device,
            ranges_ending_at([ends[index] for index in chosen], [lengths[index] for index in chosen]),
            [ends[index] - 1 - rows[index].num_drafts for index in chosen],
            [starts[index] if rows[index].sample else 0 for index in chosen],
            [starts[index + 1] - 1 if rows[index].sample else 0 for index in chosen],
        )
        if tokens is not None and width < hidden_states.shape[1]:
            committed = (tokens != NO_TOKEN).cumsum(0)
            lasts = lasts + committed.index_select(0, last_logits) - committed.index_select(0, first_logits)
        parts = hidden_states[:, :width].index_select(0, indices), hidden_states[:, width:].index_select(0, lasts)
        return torch.cat([part.flatten() for part in parts]).to(model.dtype)
