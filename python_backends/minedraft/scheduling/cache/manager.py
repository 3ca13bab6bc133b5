"""Allocates one worker's KV cache, across all its cache groups."""

import hashlib
from array import array
from collections.abc import Iterable
from functools import partial

from minedraft.protocol import WorkerInfo
from minedraft.scheduling.cache.layer_managers import FullAttentionManager, manager_for
from minedraft.scheduling.cache.recurrent import RecurrentManager, StateTable
from minedraft.scheduling.sequence import KVState, Sequence
from minedraft.scheduling.state_tracker import StateTracker

_SAVES = b"state after "  # among pending hashes: the recurrent state after that block will be saved


class KVCacheManager:
    """Gives sequences their blocks in every cache group, and finds cached prefixes.

    A freed block can be allocated again at once, even if a pass in flight writes to it: a worker runs its passes in
    order, so the new owner's pass comes later.
    """

    def __init__(self, info: WorkerInfo, max_pass_tokens: int, *, prefix_caching: bool, hash_shift: int = 0) -> None:
        """`hash_shift` is 1 for a draft head, whose KV at a position also depends on the next token."""
        self._max_pass_tokens, self._prefix_caching, self._hash_shift = max_pass_tokens, prefix_caching, hash_shift
        self.block_size = info.block_size
        self.tracker = StateTracker(info.block_size)
        self.reset(info)

    def reset(self, info: WorkerInfo) -> None:
        """Starts over with an empty cache. No sequence may hold a block."""
        self.managers = [
            RecurrentManager(group, self.block_size, prefix_caching=self._prefix_caching)
            if group.recurrent
            else manager_for(group, self.block_size, 2 * self._max_pass_tokens, keep_cached=self._prefix_caching)
            for group in info.groups
        ]
        self.pools = [manager.pool for manager in self.managers]
        last = self.managers[-1]
        self.recurrent = last if isinstance(last, RecurrentManager) else None  # such a group is always the last
        self._kv_managers = self.managers[:-1] if self.recurrent else self.managers
        self._kv_pools = [manager.pool for manager in self._kv_managers]
        self.max_drafts = min(group.max_drafts for group in info.groups)  # that a row can take back
        self.tracker.reset()

    @property
    def num_available(self) -> int:
        """The number of blocks that every group of KV can still allocate."""
        pools = self._kv_pools
        return pools[0].num_available if len(pools) == 1 else min(pool.num_available for pool in pools)

    @property
    def usage(self) -> float:
        """The share of blocks in use, in the fullest group."""
        return max(1 - pool.num_available / pool.num_blocks for pool in self.pools)

    def max_capacity(self, state: KVState) -> int:
        """Returns the positions that `state` could hold if it took every available block."""
        if self.recurrent and not (state.capacity or self.recurrent.pool.num_available):
            return 0
        return state.capacity + self.num_available * self.block_size

    def num_missing_blocks(self, state: KVState, num_tokens: int) -> list[int]:
        """Returns, for each group, the further blocks that `state` needs to compute `num_tokens`."""
        return [manager.num_missing_blocks(table, num_tokens) for manager, table in self._tables(state)]

    def can_allocate(self, num_blocks: list[int]) -> bool:
        """Returns whether each group has that many blocks available."""
        return all(count <= pool.num_available for count, pool in zip(num_blocks, self.pools, strict=True))

    def allocate(self, state: KVState, num_tokens: int) -> None:
        """Makes `state` hold `num_tokens`, which must not exceed `max_capacity`."""
        if num_tokens > state.capacity:
            num_blocks = -(-num_tokens // self.block_size)
            for manager, table in self._tables(state):
                manager.allocate(table, num_blocks)
            state.capacity = num_blocks * self.block_size

    def allocate_up_to(self, state: KVState, num_tokens: int) -> int:
        """Makes `state` hold as many of `num_tokens` as the available blocks allow, and returns how many that is."""
        if num_tokens > state.capacity:
            self.allocate(state, num_tokens := min(num_tokens, self.max_capacity(state)))
        return num_tokens

    def truncate(self, state: KVState, num_tokens: int) -> None:
        """Takes back everything scheduled past `num_tokens`, such as rejected drafts, and frees its blocks."""
        state.num_scheduled = num_tokens
        if num_tokens <= state.capacity - self.block_size:
            num_blocks = -(-num_tokens // self.block_size)
            for manager, table in self._tables(state):
                manager.free(table, num_blocks)
            state.capacity = num_blocks * self.block_size
            state.sent_capacity = min(state.sent_capacity, state.capacity)

    def free(self, state: KVState) -> None:
        """Frees all its blocks and its slot in the worker."""
        self.truncate(state, 0)
        state.num_computed = state.num_cached_blocks = 0
        self.tracker.free(state)

    def commit(self, sequence: Sequence, state: KVState, num_computed: int) -> None:
        """Records that `num_computed` committed tokens have their KV, and caches the blocks that are now full."""
        state.num_computed = num_computed
        if (num_full := num_computed // self.block_size) > state.num_cached_blocks:
            self._hash(sequence, state, num_full - 1)
            for manager, table in zip(self.managers, state.block_tables, strict=True):
                manager.commit(table, state.num_cached_blocks, num_full, state.block_hashes.__getitem__)
            state.num_cached_blocks = num_full

    def match_prefix(self, sequence: Sequence, state: KVState, limit: int | None = None) -> int:
        """Returns how many tokens, up to `limit`, `state` would have computed after `reuse_prefix`."""
        if state.num_computed != state.capacity:  # its last block is partly filled, or a pass is in flight
            return state.num_computed
        return self._match(self.managers, sequence, state, limit) * self.block_size

    def reuse_prefix(self, sequence: Sequence, state: KVState, limit: int | None = None) -> int:
        """Takes the cached blocks that continue `state`. Returns the number of tokens gained."""
        if self.recurrent and state.num_computed == state.capacity:
            num_kv_hits = self._match(self._kv_managers, sequence, state, limit)
            hash_of = partial(self._hash, sequence, state)
            self.recurrent.plan_saves(self._state_table(state), sequence.prompt_length, num_kv_hits, hash_of)
        num_tokens = self.match_prefix(sequence, state, limit)
        if gained := num_tokens - state.num_computed:
            state.num_cached_blocks = num_tokens // self.block_size
            for manager, table in self._tables(state):
                manager.reuse_prefix(table, state.num_cached_blocks, partial(self._hash, sequence, state))
            state.num_computed = state.num_scheduled = state.capacity = num_tokens
        return gained

    def next_hash(self, sequence: Sequence, state: KVState) -> bytes | None:
        """Returns the hash of the block that `state` could reuse next, if another sequence computed it."""
        if state.num_computed != state.capacity or state.capacity + self.block_size >= len(sequence.tokens):
            return None
        return self._hash(sequence, state, state.capacity // self.block_size)

    def pending_hashes(self, sequence: Sequence, state: KVState) -> list[bytes]:
        """Returns the hashes of the blocks that `state` has yet to compute, and of the states that it will save."""
        indices = self._pending_indices(sequence, state)
        hashes = [self._hash(sequence, state, index) for index in indices]
        if self.recurrent and hashes:
            counts = self._state_table(state).save_after
            hashes += [_SAVES + state.block_hashes[count - 1] for count in counts if count - 1 in indices]
        return hashes

    def must_wait(self, sequence: Sequence, state: KVState, pending_hashes: set[bytes]) -> bool:
        """Returns whether others are about to compute a prefix that it can reuse. Call `reuse_prefix` first."""
        next_hash = self.next_hash(sequence, state)
        if not (self.recurrent and self.recurrent.saved.num_blocks and next_hash and pending_hashes):
            return next_hash in pending_hashes and not self.recurrent
        # It also waits for the KV, which shows where the prompts diverge and so where a state is worth saving.
        num_kv_hits = self._state_table(state).num_kv_hits
        for index in self._pending_indices(sequence, state):
            block_hash = self._hash(sequence, state, index)
            if _SAVES + block_hash in pending_hashes or (index == num_kv_hits and block_hash in pending_hashes):
                return True
        return False

    def audit(self, states: list[KVState]) -> None:
        """Raises if a block is leaked or wrongly shared. `states` are all that hold blocks."""
        for group, manager in enumerate(self.managers):
            manager.audit(state.block_tables[group] for state in states if state.block_tables)

    def _tables(self, state: KVState) -> Iterable[tuple[FullAttentionManager, list[int]]]:
        state.block_tables = state.block_tables or [manager.new_table() for manager in self.managers]
        return zip(self.managers, state.block_tables, strict=True)

    def _state_table(self, state: KVState) -> StateTable:
        *_, (_, table) = self._tables(state)
        assert isinstance(table, StateTable)
        return table

    def _match(
        self, managers: list[FullAttentionManager], sequence: Sequence, state: KVState, limit: int | None
    ) -> int:
        """Returns the blocks that `state` would have if it reused the longest prefix that all `managers` have."""
        start = state.capacity // self.block_size
        end = (len(sequence.tokens) - 1 if limit is None else min(limit, len(sequence.tokens) - 1)) // self.block_size
        proposed = None
        # One group may shorten the match to a length at which another group misses, so repeat until all agree.
        while start < end != proposed:
            proposed = end
            for manager in managers:
                end = manager.match_prefix(start, end, partial(self._hash, sequence, state))
        return max(start, end)

    def _pending_indices(self, sequence: Sequence, state: KVState) -> range:
        return range(state.num_computed // self.block_size, (len(sequence.tokens) - 1) // self.block_size)

    def _hash(self, sequence: Sequence, state: KVState, index: int) -> bytes:
        # The hash is cryptographic, because a collision would give one request another request's KV.
        hashes = state.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            tokens = array("i", sequence.tokens[start : start + self.block_size + self._hash_shift]).tobytes()
            hashes.append(hashlib.blake2b(tokens, key=hashes[-1] if hashes else sequence.salt, digest_size=16).digest())
        return hashes[index]
