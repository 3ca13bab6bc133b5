"""A cache manager for each kind of layer. It knows which blocks a sequence needs, and what counts as a prefix hit."""

from collections.abc import Callable, Iterable

from minedraft.protocol import KVCacheGroup
from minedraft.scheduling.cache.block_pool import NO_BLOCK, BlockPool

# From a block's index in a sequence to its hash.
HashOf = Callable[[int], bytes]


class FullAttentionManager:
    """Manages the block tables of layers that attend to the whole context."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size

    def new_table(self) -> list[int]:
        return []

    def num_missing_blocks(self, table: list[int], num_tokens: int) -> int:
        """Returns how many more blocks a sequence holds at most on its way to `num_tokens`."""
        return max(0, -(-num_tokens // self.block_size) - len(table))

    def allocate(self, table: list[int], num_blocks: int) -> None:
        """Extends the table to `num_blocks`."""
        while len(table) < num_blocks:
            table.append(self.pool.allocate())

    def free(self, table: list[int], num_blocks: int) -> None:
        """Cuts the table to `num_blocks`. The last block is freed first, so a prefix is evicted after its suffix."""
        while len(table) > num_blocks:
            if (block := table.pop()) != NO_BLOCK:
                self.pool.free(block)

    def commit(self, table: list[int], start: int, end: int, hash_of: HashOf) -> None:
        """Handles blocks start..end, which have just become full of committed tokens."""
        for index in range(start, end):
            self.pool.cache(table[index], hash_of(index))

    def match_prefix(self, start: int, limit: int, hash_of: HashOf) -> int:
        """Returns how many blocks, up to `limit`, a sequence that has `start` blocks can skip to."""
        return next((index for index in range(start, limit) if not self.pool.has(hash_of(index))), limit)

    def reuse_prefix(self, table: list[int], num_blocks: int, hash_of: HashOf) -> None:
        """Extends the table to `num_blocks`, which `match_prefix` has allowed, from the prefix cache."""
        for index in range(len(table), num_blocks):
            table.append(self.pool.reuse(hash_of(index)))

    def audit(self, tables: Iterable[list[int]]) -> None:
        """Raises if a block is leaked or wrongly shared. `tables` are all that hold blocks."""
        self.pool.audit(tables)


class SlidingWindowManager(FullAttentionManager):
    """Manages the block tables of sliding-window layers, and frees the blocks that leave the window."""

    def __init__(self, pool: BlockPool, block_size: int, window: int, max_tokens_in_flight: int) -> None:
        super().__init__(pool, block_size)
        self._window = window
        self._max_blocks = min(pool.num_blocks, (window + max_tokens_in_flight) // block_size + 3)

    def num_missing_blocks(self, table: list[int], num_tokens: int) -> int:
        num_held = len(table) - table.count(NO_BLOCK)
        return min(super().num_missing_blocks(table, num_tokens), max(0, self._max_blocks - num_held))

    def commit(self, table: list[int], start: int, end: int, hash_of: HashOf) -> None:
        super().commit(table, start, end, hash_of)
        self._free_before_window(table, start, end)

    def match_prefix(self, start: int, limit: int, hash_of: HashOf) -> int:
        # Only the blocks inside the window must be cached, so a longer prefix can hit where a shorter one misses.
        end = limit
        for index in reversed(range(start, limit)):
            if index < self._first_block(end):
                break
            if not self.pool.has(hash_of(index)):
                end = index
        return end

    def reuse_prefix(self, table: list[int], num_blocks: int, hash_of: HashOf) -> None:
        start = len(table)
        table += [NO_BLOCK] * (self._first_block(num_blocks) - start)
        super().reuse_prefix(table, num_blocks, hash_of)
        self._free_before_window(table, start, num_blocks)

    def _first_block(self, num_blocks: int) -> int:
        """Returns the first block that the token after `num_blocks` full blocks attends to."""
        return max(0, num_blocks * self.block_size + 1 - self._window) // self.block_size

    def _free_before_window(self, table: list[int], start: int, end: int) -> None:
        for index in range(self._first_block(start), self._first_block(end)):
            if table[index] != NO_BLOCK:
                self.pool.free(table[index])
                table[index] = NO_BLOCK


def manager_for(
    group: KVCacheGroup, block_size: int, max_tokens_in_flight: int, *, keep_cached: bool
) -> FullAttentionManager:
    pool = BlockPool(group.num_blocks, keep_cached=keep_cached)
    if group.window:
        return SlidingWindowManager(pool, block_size, group.window, max_tokens_in_flight)
    return FullAttentionManager(pool, block_size)
