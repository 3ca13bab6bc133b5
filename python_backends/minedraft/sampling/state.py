"""Each request's sampling parameters and penalty counts, in arrays on the device with one row for each slot."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import NewRequest, SamplingParams, StateUpdate
from minedraft.runtime.backends.sampling import NUM_PARAMS, SamplingBatch, SamplingTables, count_output_tokens
from minedraft.runtime.request_state import slots_needed, with_slots
from minedraft.runtime.transfer import upload, upload_lists
from minedraft.sampling.grammar import GrammarMatcher
from minedraft.sampling.token_rules import Matcher, RuleMatcher

_MAX_BIASES = 8448  # a request's limits for logit_bias and stop_token_ids, and room for the model's own end tokens
_NO_END = 2**31 - 1


class _Needs(NamedTuple):
    """One request's part in the fields of `SamplingBatch`."""

    random: bool = False
    penalties: bool = False
    num_biases: int = 0
    num_candidates: int = 0
    num_logprobs: int = 0


class SamplingStates:
    """Applies the orchestrator's updates. Token ids beyond the vocabulary are ignored: a drafter's may be smaller."""

    def __init__(self, vocab_size: int, device: torch.device, num_slots: int) -> None:
        def empty(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(0, width, dtype=dtype, device=device)

        self.vocab_size, self.device = vocab_size, device
        width = min(2 * vocab_size, _MAX_BIASES)
        self.tables = SamplingTables(
            params=empty(NUM_PARAMS, torch.float32),
            noise_keys=empty(5, torch.int32),
            bias_ids=empty(width, torch.int32),
            bias_ends=empty(width, torch.int32),
            bias_values=empty(width, torch.float32),
            token_counts=empty(vocab_size, torch.int32),
        )
        # On the host:
        self.grammars: dict[int, Matcher] = {}  # by slot, for requests with a grammar or token rules
        self.prompt_logprobs: dict[int, int] = {}  # by slot: the alternatives to report for each prompt token
        self._needs: list[_Needs] = []
        self._resize(num_slots)

    def apply(self, update: StateUpdate) -> None:
        for slot in list(self.grammars) if update.reset else update.freed_slots:
            self.grammars.pop(slot, None)
        if update.new_requests:
            self._resize(slots_needed(update, len(self._needs)))
            self._add(update.new_requests)
        counted_slots, counted_ids = list[int](), list[int]()
        for slot, tokens in update.new_tokens:
            if slot in self.grammars:
                self.grammars[slot].append(tokens)
            if self._needs[slot].penalties:
                counted_ids += [token for token in tokens if token < self.vocab_size]
                counted_slots += [slot] * (len(counted_ids) - len(counted_slots))
        if counted_ids:
            count_output_tokens(self.tables.token_counts, *upload_lists(self.device, counted_slots, counted_ids))

    def batch(self, slots: list[int], slots_on_device: Tensor) -> SamplingBatch:
        """Describes a batch whose rows of logits belong to these slots."""
        distinct = {self._needs[slot] for slot in set(slots)}
        batch = SamplingBatch(slots_on_device, *map(max, zip(*distinct, strict=True)))
        if batch.num_candidates and not all(needs.num_candidates for needs in distinct):
            batch.filtered_rows = [row for row, slot in enumerate(slots) if self._needs[slot].num_candidates]
        return batch

    def any_processed(self, slots: list[int]) -> bool:
        """Returns whether any of these requests has a logit processor other than the temperature."""
        distinct = {self._needs[slot] for slot in slots}
        return any(needs.penalties or needs.num_biases or needs.num_candidates for needs in distinct)

    def any_batch(self, slots: Tensor, *, processed: bool) -> SamplingBatch:
        """Describes a batch of unknown requests, for a CUDA graph. Without `processed` they have only a temperature."""
        if not processed:
            return SamplingBatch(slots, random=True)
        return SamplingBatch(slots, True, True, self.tables.bias_ids.shape[1], self.vocab_size)

    def num_logprobs(self, slot: int) -> int:
        return self._needs[slot].num_logprobs

    def _resize(self, num_slots: int) -> None:
        if num_slots > len(self._needs):
            self.tables = SamplingTables(*(with_slots(table, num_slots) for table in self.tables))
            self._needs += [_Needs()] * (num_slots - len(self._needs))

    def _add(self, requests: list[NewRequest]) -> None:
        params, keys = [], []
        for request in requests:
            slot, given = request.slot, request.sampling
            random = given.temperature > 0
            filters = (given.min_p, given.top_k, given.top_p) if random else (0.0, 0, 1.0)
            penalties = given.repetition_penalty, given.frequency_penalty, given.presence_penalty
            keys.append((random, given.seed & 0xFFFFFFFF, given.seed >> 32, given.position_offset, given.choice))
            if has_penalties := penalties != (1, 0, 0):
                self._count_tokens(slot, request.tokens, given.prompt_length)
            if matcher := _matcher(given):
                self.grammars[slot] = matcher
                matcher.append(request.tokens[given.prompt_length :])
            num_biases, num_candidates = self._set_biases(slot, given), self._num_candidates(*filters)
            params.append((given.temperature or 1.0, *filters, *penalties, num_biases))
            self.prompt_logprobs[slot] = given.prompt_logprobs or 0
            num_logprobs = 0 if given.logprobs is None else 1 + given.logprobs
            self._needs[slot] = _Needs(random, has_penalties, num_biases, num_candidates, num_logprobs)
        slots = upload([request.slot for request in requests], self.device, np.int64)
        new_params = upload(params, self.device, np.float32)
        new_params[:, 1].copy_(new_params[:, 1].contiguous().log())
        self.tables.params.index_copy_(0, slots, new_params)
        self.tables.noise_keys.index_copy_(0, slots, upload(np.array(keys, np.uint32).view(np.int32), self.device))

    def _num_candidates(self, min_p: float, top_k: int, top_p: float) -> int:
        if 0 < top_k < self.vocab_size:
            return top_k
        return self.vocab_size if top_p < 1 else int(min_p > 0)

    def _count_tokens(self, slot: int, tokens: list[int], prompt_length: int) -> None:
        ids = np.array(tokens)
        prompt, output = (part[part < self.vocab_size] for part in (ids[:prompt_length], ids[prompt_length:]))
        counts = 2 * np.bincount(output, minlength=self.vocab_size)
        counts[prompt] |= 1
        self.tables.token_counts[slot].copy_(upload(counts, self.device))

    def _set_biases(self, slot: int, given: SamplingParams) -> int:
        entries = [(token, given.min_length, -np.inf) for token in given.end_ids]
        entries += [(token, _NO_END, value) for token, value in given.logit_bias]
        entries = [entry for entry in entries if entry[0] < self.vocab_size]
        if len(entries) > self.tables.bias_ids.shape[1]:
            raise WorkerError(f"a request biases or bans {len(entries)} tokens, which is too many")
        if num_stale := self._needs[slot].num_biases:
            self.tables.bias_ids[slot, :num_stale].zero_()
            self.tables.bias_ends[slot, :num_stale].zero_()
        if entries:
            ids, ends, values = zip(*entries, strict=True)
            self.tables.bias_ids[slot, : len(ids)].copy_(upload(ids, self.device))
            self.tables.bias_ends[slot, : len(ids)].copy_(upload(ends, self.device))
            self.tables.bias_values[slot, : len(ids)].copy_(upload(values, self.device, np.float32))
        return len(entries)


def _matcher(given: SamplingParams) -> Matcher | None:
    grammar = GrammarMatcher(given.grammar, given.min_length - given.prompt_length) if given.grammar else None
    return RuleMatcher(given.token_rules, grammar) if given.token_rules else grammar
