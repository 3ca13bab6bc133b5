"""The cache manager of recurrent layers: one state for each running sequence, and saved states for prefix hits."""

from collections.abc import Iterable

from minedraft.checkpoints.state_table import is_save, restore_entry, save_entry, saved_state_of
from minedraft.protocol import KVCacheGroup
from minedraft.scheduling.cache.block_pool import BlockPool
from minedraft.scheduling.cache.layer_managers import FullAttentionManager, HashOf

# A long prompt or output saves its state this often, so that preemption or a next turn recomputes little.
_SAVE_INTERVAL_TOKENS = 256
# A chat template may rewrite this many of a prompt's last tokens in the next turn, as Qwen3.5's drops `<think>`.
_REWRITTEN_TOKENS = 8


class StateTable(list[int]):
    """A block table as checkpoints/state_table.py describes it, and where its sequence will save its state."""

    save_after: frozenset[int] = frozenset()  # counts of blocks
    num_kv_hits: int = 0  # the blocks of its prefix whose KV was cached at the last look


class RecurrentManager(FullAttentionManager):
    """`pool` has the states of running sequences. Saved states have a pool of their own, and never block admission.

    A saved state fits only a prefix of exactly its length. It is read once, into the sequence's own state.
    """

    def __init__(self, group: KVCacheGroup, block_size: int, *, prefix_caching: bool) -> None:
        super().__init__(BlockPool(group.num_blocks, keep_cached=False), block_size)
        # Kept even without prefix caching, when only the other choices of a request can find them.
        self.saved = BlockPool(group.num_saved_states, keep_cached=True)
        self._interval = max(2, _SAVE_INTERVAL_TOKENS // block_size) if prefix_caching else 0

    def new_table(self) -> list[int]:
        return StateTable()

    def plan_saves(self, table: StateTable, prompt_length: int, num_kv_hits: int, hash_of: HashOf) -> None:
        """Chooses to save near the prompt's end, and where the prompt leaves one whose KV is cached."""
        ends = (prompt_length - 1 - back for back in (0, _REWRITTEN_TOKENS if self._interval else 0))
        counts = {num_kv_hits, *(end // self.block_size for end in ends)}
        table.save_after = frozenset(count for count in counts if count > 1 and not self.saved.has(hash_of(count - 1)))
        table.num_kv_hits = num_kv_hits

    def num_missing_blocks(self, table: list[int], num_tokens: int) -> int:
        return int(num_tokens > 0 and not table)

    def allocate(self, table: list[int], num_blocks: int) -> None:
        assert isinstance(table, StateTable)
        if not table:
            table.append(self.pool.allocate())
        for count in range(len(table) + 1, num_blocks + 1):
            saves = (count in table.save_after or self._is_periodic(count)) and self.saved.num_available
            table.append(save_entry(self.saved.allocate()) if saves else 0)

    def free(self, table: list[int], num_blocks: int) -> None:
        self._release(table, num_blocks, len(table))
        if table and not num_blocks:
            self.pool.free(table[0])
        del table[num_blocks:]

    def commit(self, table: list[int], start: int, end: int, hash_of: HashOf) -> None:
        assert isinstance(table, StateTable)
        for index in range(start, end):
            if is_save(table[index]):
                self.saved.cache(saved_state_of(table[index]), hash_of(index))
                # One long sequence must not evict the states of all the others.
                earlier = index + 1 - self._interval
                if self._is_periodic(index + 1) and earlier > 0 and earlier not in table.save_after:
                    self.saved.evict_next(hash_of(earlier - 1))
        self._release(table, max(0, start - 1), end)  # the entry before `start` may be the one that was restored

    def match_prefix(self, start: int, limit: int, hash_of: HashOf) -> int:
        if not (start or self.pool.num_available):
            return start
        return next((count for count in range(limit, start, -1) if self.saved.has(hash_of(count - 1))), start)

    def reuse_prefix(self, table: list[int], num_blocks: int, hash_of: HashOf) -> None:
        self._release(table, max(0, len(table) - 1), len(table))
        if not table:
            table.append(self.pool.allocate())
        table += [0] * (num_blocks - 1 - len(table))
        table.append(restore_entry(self.saved.reuse(hash_of(num_blocks - 1))))

    def audit(self, tables: Iterable[list[int]]) -> None:
        tables = list(tables)
        self.pool.audit(table[:1] for table in tables)
        self.saved.audit([saved_state_of(entry) for entry in table if entry < 0] for table in tables)

    def _is_periodic(self, num_blocks: int) -> bool:
        return bool(self._interval) and num_blocks % self._interval == 0

    def _release(self, table: list[int], start: int, end: int) -> None:
        """Lets go of the saved states of these entries. The worker keeps the entries, where no later pass looks."""
        for index in range(start, end):
            if table[index] < 0:
                self.saved.free(saved_state_of(table[index]))
                table[index] = 0
