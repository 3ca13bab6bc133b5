"""Accounts for one worker's KV blocks, with a prefix cache."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from minedraft.scheduling.sequence import Progress, Sequence


class BlockPool:
    """A block is free, in use, or cached: unused, but found by its hash until it is needed for something else."""

    def __init__(self, num_blocks: int, block_size: int, *, keep_cached: bool = True, shift: int = 0) -> None:
        """`shift` is 1 where a position's KV also depends on the token after it."""
        self._shift = shift
        self.block_size = block_size
        self._keep_cached = keep_cached
        self.reset(num_blocks)

    def reset(self, num_blocks: int) -> None:
        """Forgets every block. No sequence may hold one."""
        self.num_blocks = num_blocks
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # the next to go is first
        self._users = [0] * num_blocks
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def missing(self, progress: Progress, tokens: int) -> int:
        """Blocks that `progress` lacks to hold `tokens`."""
        return max(0, -(-tokens // self.block_size) - len(progress.blocks))

    def room(self, progress: Progress) -> int:
        """Tokens that `progress` could hold if it took every available block."""
        return (len(progress.blocks) + self.available) * self.block_size

    def grow(self, progress: Progress, tokens: int) -> None:
        for _ in range(self.missing(progress, tokens)):
            if not self._free:
                self._forget(self._cached.popitem(last=False)[0])
            block = self._free.pop()
            self._users[block] = 1
            progress.blocks.append(block)

    def shrink(self, progress: Progress, tokens: int) -> None:
        # From the end, so that a cached prefix outlives what follows it.
        while (len(progress.blocks) - 1) * self.block_size >= tokens:
            block = progress.blocks.pop()
            self._users[block] -= 1
            if self._users[block]:
                continue
            if self._keep_cached and block in self._hash_of:
                self._cached[block] = None
            else:
                self._forget(block)

    def release(self, progress: Progress) -> None:
        self.shrink(progress, 0)
        progress.computed = progress.published = 0

    def publish(self, sequence: Sequence, progress: Progress) -> None:
        """Lets others find the blocks that are full of computed, committed tokens."""
        full = progress.computed // self.block_size
        for index in range(progress.published, full):
            digest = self._hash(sequence, progress, index)
            if digest not in self._by_hash:
                self._by_hash[digest] = progress.blocks[index]
                self._hash_of[progress.blocks[index]] = digest
        progress.published = full

    def adopt(self, sequence: Sequence, progress: Progress, limit: int | None = None) -> int:
        """Takes what others have computed of `sequence`, up to `limit`. Returns the tokens gained."""
        before, end = progress.computed, self.findable(sequence, progress)
        while progress.computed < (end if limit is None else min(end, limit)):
            block = self._by_hash[progress.hashes[len(progress.blocks)]]
            self._cached.pop(block, None)
            self._users[block] += 1
            progress.blocks.append(block)
            progress.computed += self.block_size
            progress.published = len(progress.blocks)
        return progress.computed - before

    def findable(self, sequence: Sequence, progress: Progress) -> int:
        """How far `progress` could get by adopting; always short of the last token."""
        end, size = progress.computed, self.block_size
        if end == len(progress.blocks) * size:
            while end + size < len(sequence.tokens) and self._hash(sequence, progress, end // size) in self._by_hash:
                end += size
        return end

    def next_hash(self, sequence: Sequence, progress: Progress) -> bytes | None:
        """The hash of the block that `progress` could adopt next."""
        index = len(progress.blocks)
        if progress.computed != index * self.block_size or progress.computed + self.block_size >= len(sequence.tokens):
            return None
        return self._hash(sequence, progress, index)

    def coming_hashes(self, sequence: Sequence, progress: Progress, start: int | None = None) -> list[bytes]:
        """The hashes that `progress` will publish once it has caught up, or all those from `start` on."""
        indices = range(
            (progress.computed if start is None else start) // self.block_size,
            (len(sequence.tokens) - 1) // self.block_size,
        )
        return [self._hash(sequence, progress, index) for index in indices]

    def audit(self, holders: Iterable[Progress]) -> None:
        """Raises unless `holders` account for every block in use, and share only full, published blocks."""
        held = Counter(block for progress in holders for block in progress.blocks)
        if sorted([*held, *self._free, *self._cached]) != list(range(self.num_blocks)):
            raise RuntimeError("a KV block is leaked, or both free and in use")
        for block, count in held.items():
            if count != self._users[block] or (count > 1 and block not in self._hash_of):
                raise RuntimeError(f"KV block {block} has the wrong owners")

    def _forget(self, block: int) -> None:
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._by_hash[digest]
        self._free.append(block)

    def _hash(self, sequence: Sequence, progress: Progress, index: int) -> bytes:
        # Cryptographic, since a collision would hand one request another's KV.
        hashes = progress.hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            tokens = array("i", sequence.tokens[start : start + self.block_size + self._shift]).tobytes()
            hashes.append(hashlib.blake2b(tokens, key=hashes[-1] if hashes else sequence.salt, digest_size=16).digest())
        return hashes[index]
