"""A pool of KV blocks, with reference counts and a prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

# Stands in a block table for a block that has left the sliding window.
NO_BLOCK = -1


class BlockPool:
    """Hands out the blocks of one cache group.

    A block is in use, free, or cached. A cached block has no user, but its hash finds it until it is evicted.
    """

    def __init__(self, num_blocks: int, *, keep_cached: bool) -> None:
        self.num_blocks = num_blocks
        self.num_available = num_blocks  # free or cached
        self._keep_cached = keep_cached
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts = [0] * num_blocks
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def allocate(self) -> int:
        if not self._free:
            self._evict(self._cached.popitem(last=False)[0])
        block = self._free.pop()
        self._ref_counts[block] = 1
        self.num_available -= 1
        return block

    def free(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block]:
            return
        self.num_available += 1
        if self._keep_cached and block in self._hash_by_block:
            self._cached[block] = None
        else:
            self._evict(block)

    def cache(self, block: int, block_hash: bytes) -> None:
        """Lets other sequences find a full block."""
        if (older := self._block_by_hash.get(block_hash)) is not None and older in self._cached:
            # This copy replaces the unused one, which might be evicted before the blocks that will follow this one.
            del self._cached[older]
            self._evict(older)
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def has(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def reuse(self, block_hash: bytes) -> int:
        """Takes a reference to the block with this hash."""
        block = self._block_by_hash[block_hash]
        if not self._ref_counts[block]:
            del self._cached[block]
            self.num_available -= 1
        self._ref_counts[block] += 1
        return block

    def evict_next(self, block_hash: bytes) -> None:
        """Makes the block with this hash the next to be evicted, if it is cached and has no user."""
        if (block := self._block_by_hash.get(block_hash)) is not None and block in self._cached:
            self._cached.move_to_end(block, last=False)

    def audit(self, block_tables: Iterable[list[int]]) -> None:
        """Raises unless the tables account for every block in use, and share only blocks of the prefix cache."""
        held = Counter(block for table in block_tables for block in table if block != NO_BLOCK)
        all_blocks = sorted([*held, *self._free, *self._cached])
        if all_blocks != list(range(self.num_blocks)) or self.num_available != self.num_blocks - len(held):
            raise RuntimeError("a KV block is leaked, or is both free and in use")
        for block, count in held.items():
            if count != self._ref_counts[block] or (count > 1 and block not in self._hash_by_block):
                raise RuntimeError(f"KV block {block} has the wrong reference count")

    def _evict(self, block: int) -> None:
        if (block_hash := self._hash_by_block.pop(block, None)) is not None:
            del self._block_by_hash[block_hash]
        self._free.append(block)
