"""Tracks which requests and blocks a worker already knows, so that each call sends only the changes."""

from minedraft.protocol import NewRequest, StateUpdate
from minedraft.scheduling.cache.block_pool import NO_BLOCK
from minedraft.scheduling.sequence import KVState, Sequence


class StateTracker:
    """Assigns one worker's request slots, and collects the `StateUpdate` for its next call."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._states: dict[int, KVState] = {}  # by slot
        self.reset()

    def reset(self) -> None:
        """Sends every request again when it is next scheduled. After an error, the worker's state is unknown."""
        for state in self._states.values():
            state.slot, state.sent_capacity = None, 0
        self._states.clear()
        self._free_slots: list[int] = []
        self._update = StateUpdate(reset=True)

    def send_blocks(self, sequence: Sequence, state: KVState) -> int:
        """Sends the blocks that the worker lacks, and the request itself if it is new. Returns its slot."""
        if (slot := state.slot) is None:
            slot = state.slot = self._free_slots.pop() if self._free_slots else len(self._states)
            self._states[slot] = state
            state.num_sent_tokens = len(sequence.tokens)
            self._update.new_requests.append(
                NewRequest(slot, sequence.tokens.copy(), sequence.sampling, sequence.adapter)
            )
        if state.sent_capacity < state.capacity:
            for group, table in enumerate(state.block_tables):
                for index in range(state.sent_capacity // self._block_size, len(table)):
                    if table[index] != NO_BLOCK:
                        self._update.new_blocks.append((group, slot, index, table[index]))
            state.sent_capacity = state.capacity
        return slot

    def send_tokens(self, sequence: Sequence, state: KVState) -> int:
        """Like `send_blocks`, and also sends the tokens committed since the last call."""
        if (slot := state.slot) is None or state.sent_capacity < state.capacity:
            slot = self.send_blocks(sequence, state)
        if new_tokens := sequence.tokens[state.num_sent_tokens :]:
            self._update.new_tokens.append((slot, new_tokens))
            state.num_sent_tokens += len(new_tokens)
        return slot

    def free(self, state: KVState) -> None:
        if state.slot is not None:
            del self._states[state.slot]
            self._free_slots.append(state.slot)
            self._update.freed_slots.append(state.slot)
            state.slot = None

    def take_update(self) -> StateUpdate:
        update, self._update = self._update, StateUpdate()
        return update
