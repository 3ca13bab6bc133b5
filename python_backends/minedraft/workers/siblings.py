"""Verifies siblings: the drafter's next best tokens at the positions of a row's drafts.

The drafts and their siblings form a tree whose side branches are one token long. If the verifier's token at the first
rejected draft is one of its siblings, the pass has the logits after that token too, and so yields one more token.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import VerifyRow
from minedraft.runtime.backends.sampling import NO_TOKEN
from minedraft.runtime.forward_context import ModelOutput, SiblingForward
from minedraft.runtime.input_batch import InputBatch, LogitRows
from minedraft.runtime.model_runner import ModelRunner
from minedraft.runtime.transfer import upload, upload_lists
from minedraft.sampling.sampler import Sampler


class SiblingBatch:
    """The siblings of one pass. It reads tokens on the host, which only a CPU can do without waiting."""

    def __init__(self, model: ModelRunner, rows: list[VerifyRow], drafts: Sequence[Tensor]) -> None:
        if not model.info.verifies_siblings:
            raise WorkerError("this model cannot verify siblings")
        sent = [token for tensor in drafts for token in tensor.tolist()]
        self._model, self._rows = model, rows
        # For each sibling:
        self._row_indices, self._depths, self._tokens = list[int](), list[int](), list[int]()
        for index, row in enumerate(rows):
            for depth, offset in sorted(row.siblings):
                if not (row.sample and 0 <= depth < row.num_drafts and 0 <= offset < len(sent)):
                    raise WorkerError("a row names siblings that do not exist")
                self._row_indices.append(index)
                self._depths.append(depth)
                self._tokens.append(min(max(sent[offset], 0), model.info.vocab_size - 1))
        owners = zip(self._row_indices, self._depths, strict=True)
        self._positions = [rows[index].end - rows[index].num_drafts + depth for index, depth in owners]

    def execute(self, inputs: InputBatch) -> ModelOutput:
        """Runs the pass with the siblings after its other tokens. Returns the output for those other tokens."""
        self._first_token = first = len(inputs.input_ids)
        self._metadata = inputs.metadata.with_siblings(self._positions, self._row_indices)
        input_ids = torch.cat([inputs.input_ids, upload(self._tokens, self._model.device)])
        self._output = self._model.execute(input_ids, self._metadata)
        logits, hidden_states = self._output
        return ModelOutput(logits[: -len(self._tokens)], None if hidden_states is None else hidden_states[:first])

    def accept(self, sampler: Sampler, committed: Tensor, logit_starts: list[int], request_tokens: Tensor) -> list[int]:
        """Commits the token after each sibling that the verifier has sampled. Returns the rows of those siblings.

        `committed` is the result of `Sampler.verify`, and gets the new tokens. Each sibling's KV and hidden states
        replace those of its draft, so the pass ends as if the drafter had proposed the sibling.
        """
        values = committed.tolist()
        matches: dict[int, int] = {}  # the sibling of each row that has a match
        for sibling, (index, depth) in enumerate(zip(self._row_indices, self._depths, strict=True)):
            place = logit_starts[index] + depth
            if values[place : place + 2] == [self._tokens[sibling], NO_TOKEN]:
                matches[index] = sibling
        if not matches:
            return []
        token_ends = list(accumulate(row.end - row.start for row in self._rows))
        sampled = self._sample_after(list(matches.values()), sampler, request_tokens)
        for (index, sibling), token in zip(matches.items(), sampled, strict=True):
            depth, source = self._depths[sibling], self._first_token + sibling
            committed[logit_starts[index] + depth + 1] = token
            cast(SiblingForward, self._model.forward).store_sibling(self._metadata, source)
            if (hidden_states := self._output.hidden_states) is not None:
                hidden_states[token_ends[index] - self._rows[index].num_drafts + depth] = hidden_states[source]
        return [index for index, token in zip(matches, sampled, strict=True) if token != NO_TOKEN]

    def _sample_after(self, siblings: list[int], sampler: Sampler, request_tokens: Tensor) -> list[int]:
        """The siblings are committed by now, so each is sampled as a row of plain decoding."""
        slots = [self._rows[self._row_indices[each]].slot for each in siblings]
        first_logit = len(self._output.logits) - len(self._tokens)
        indices, slots_on_device, positions, zeros = upload_lists(
            self._model.device,
            [first_logit + each for each in siblings],
            slots,
            [self._positions[each] + 1 for each in siblings],
            [0] * len(siblings),
        )
        rows = LogitRows(zeros, zeros, slots_on_device, positions, zeros, max_drafts=0)
        logits, batch = self._output.logits.index_select(0, indices), sampler.states.batch(slots, slots_on_device)
        return sampler.verify(logits, batch, rows, request_tokens).tolist()
