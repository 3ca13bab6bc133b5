"""Compiles grammars for a worker, in the background if asked, and keeps the latest."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import llguidance

from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.protocol import Grammar

STACK_BYTES = 8 << 20  # compiling recurses deeply, and a thread's default stack can be as small as 2 MB
# A verbose error would quote the output. Each optional property that may come next takes four items of a row.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=10_000)


@functools.cache
def token_index(folder: str, vocab_size: int) -> llguidance.LLTokenizer:
    tokenizer = load_tokenizer(folder, Path(folder))
    size = max(vocab_size, max(tokenizer.get_vocab().values()) + 1)
    eos_ids = sorted(read_eos_ids(Path(folder), tokenizer)) or tokenizer.eos_token_id
    # llguidance's `from_tokenizer` would first copy the tokenizer, which takes as long as loading it.
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    return llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=eos_ids)


@functools.lru_cache(maxsize=16)
def compiled(text: str, folder: str, vocab_size: int) -> llguidance.LLMatcher:
    """Returns a matcher at the start of the grammar. It is shared, so callers advance a copy."""
    return llguidance.LLMatcher(token_index(folder, vocab_size), text, log_level=0, limits=_LIMITS)


class BackgroundCompiler:
    """Fills the cache of `compiled` on a thread of its own. llguidance releases the GIL while it compiles."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "minedraft-grammar")
        self._pending: dict[int, Future[object]] = {}  # by the grammar's key

    def submit(self, grammar: Grammar) -> Future[object]:
        if grammar.key not in self.pending():
            threading.stack_size(STACK_BYTES)  # the first call starts the thread
            self._pending[grammar.key] = self._executor.submit(
                compiled, grammar.text, grammar.folder, grammar.vocab_size
            )
        return self._pending[grammar.key]

    def pending(self) -> list[int]:
        """Returns the keys of the grammars that are not compiled yet."""
        if self._pending:
            self._pending = {key: future for key, future in self._pending.items() if not future.done()}
        return list(self._pending)
