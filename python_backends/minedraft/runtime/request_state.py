"""Each request's tokens and block tables, in arrays on the worker's device with one row for each slot."""

import math

import numpy as np
import torch
from torch import Tensor

from minedraft.checkpoints.state_table import save_entry
from minedraft.errors import WorkerError
from minedraft.protocol import StateUpdate, WorkerInfo
from minedraft.runtime.transfer import upload_lists


def with_slots(array: Tensor, num_slots: int) -> Tensor:
    """Returns a copy of `array` that is extended with zeros to `num_slots` rows."""
    shape = num_slots, *array.shape[1:]
    # numpy's zeros take no memory until they are written.
    is_cpu = array.device.type == "cpu"
    extended = torch.from_numpy(np.zeros(shape, array.numpy().dtype)) if is_cpu else array.new_zeros(shape)
    extended[: len(array)].copy_(array)
    return extended


def slots_needed(update: StateUpdate, num_slots: int) -> int:
    """Returns `num_slots`, or a larger size if the update needs one. The engine's max_num_seqs may be the larger."""
    needed = max([request.slot + 1 for request in update.new_requests], default=0)
    if needed > num_slots + len(update.new_requests):  # the orchestrator takes a new slot only when all are in use
        raise WorkerError("a new request's slot is out of range")
    return num_slots if needed <= num_slots else max(needed, 2 * num_slots)


class RequestStates:
    """Applies the orchestrator's updates.

    A slot's row of `array` has its tokens, and then its block table for each cache group. Every entry is a valid
    token or block id at all times, because the kernels do not check their indices. An update reaches the device with
    the next pass's inputs: whoever builds those calls `flush` or `take_writes`.
    """

    def __init__(self, info: WorkerInfo, device: torch.device, num_slots: int) -> None:
        self.info, self.device = info, device
        self._pool_sizes = [group.num_blocks for group in info.groups]
        # A recurrent group's table also names saved states, with negative entries.
        self._lowest_entries = [
            save_entry(group.num_saved_states) + 1 if group.recurrent else 0 for group in info.groups
        ]
        self.max_drafts = next((group.max_drafts for group in info.groups if group.recurrent), math.inf)
        self._max_blocks = -(-info.max_model_len // info.block_size)
        # The token sampled at the last position of the context goes one past it.
        self.max_tokens = info.max_model_len + 1
        self.row_width = self.max_tokens + len(self._pool_sizes) * self._max_blocks
        self.array = torch.zeros(0, self.row_width, dtype=torch.int32, device=device)
        self._resize(num_slots)
        self._indices, self._values = list[int](), list[int]()  # the writes to `flat` that are still on the host
        self._num_received: dict[int, int] = {}  # by slot in use: the tokens that came from the orchestrator

    def has_slots(self, slots: list[int]) -> bool:
        return self._num_received.keys() >= set(slots)

    def apply(self, update: StateUpdate) -> None:
        self.flush()  # one scatter must not write an entry twice
        if update.reset:
            self._num_received.clear()
        for slot in update.freed_slots:
            del self._num_received[slot]
        if update.new_requests:
            self._resize(slots_needed(update, len(self.array)))
            self._num_received.update({request.slot: 0 for request in update.new_requests})
        if update.new_requests or update.new_tokens:
            self._append([(request.slot, request.tokens) for request in update.new_requests] + update.new_tokens)
        if update.new_blocks:
            self._set_blocks(update.new_blocks)

    def take_writes(self, limit: int) -> tuple[list[int], list[int]]:
        """Hands over the pending writes, as indices into `flat` and values. More than `limit` are flushed instead."""
        if len(self._indices) > limit:
            self.flush()
        writes = self._indices, self._values
        self._indices, self._values = [], []
        return writes

    def flush(self) -> None:
        """Queues the pending writes on the device."""
        if self._indices:
            indices, values = upload_lists(self.device, self._indices, self._values)
            self._indices, self._values = [], []
            self.flat.index_put_((indices,), values)

    def _resize(self, num_slots: int) -> None:
        if num_slots > len(self.array):
            self.array = with_slots(self.array, num_slots)
            self.flat, self.tokens = self.array.view(-1), self.array[:, : self.max_tokens]
            # [cache groups, slots, blocks]
            self.block_tables = self.array[:, self.max_tokens :].unflatten(1, (-1, self._max_blocks)).transpose(0, 1)

    def _append(self, runs: list[tuple[int, list[int]]]) -> None:
        width, vocab_size = self.row_width, self.info.vocab_size
        indices: list[int] = []
        tokens: list[int] = []
        for slot, run in runs:
            start = self._num_received[slot]
            self._num_received[slot] = start + len(run)
            if slot < 0 or start + len(run) > self.max_tokens:
                raise WorkerError("a request's tokens do not fit the context")
            indices += range(slot * width + start, slot * width + start + len(run))
            tokens += run
        # The target's embedding table may be padded further than a drafter's, and it can sample from the padding.
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            tokens = [token if 0 <= token < vocab_size else 0 for token in tokens]
        self._indices += indices
        self._values += tokens

    def _set_blocks(self, entries: list[tuple[int, int, int, int]]) -> None:
        width = self._max_blocks
        for group, slot, index, block in entries:
            lowest = self._lowest_entries[group] if index else 0
            if not (lowest <= block < self._pool_sizes[group] and 0 <= index < width and slot in self._num_received):
                raise WorkerError("an update names a block that does not exist")
            self._indices.append(slot * self.row_width + self.max_tokens + group * width + index)
            self._values.append(block)
