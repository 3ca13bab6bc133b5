"""Tokens to text, one token at a time, with stop strings."""

from collections.abc import Sequence
from typing import Any

_UNFINISHED = "\ufffd"  # what a decoder writes for half a character
_CONTEXT_TOKENS = 4  # as many as one character can span


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        # The backend, since transformers' own clean-up of spaces would rewrite text already sent.
        self._backend = tokenizer.backend_tokenizer
        self.special_ids = frozenset(
            id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.special
        )

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def has(self, id_: int) -> bool:
        """False for the padding at the end of an embedding table."""
        return self._backend.id_to_token(id_) is not None


class Detokenizer:
    """Decodes a short window that starts before the new token, so that its leading space survives."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        self._window: list[int] = []
        self._seen = ""  # of the window's text
        self._restart([id_ for id_ in prompt[-8 * _CONTEXT_TOKENS :] if id_ not in self._skipped])

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        if token in self._skipped or not self._vocabulary.has(token):
            return ""
        self._window.append(token)
        text = self._vocabulary.decode(self._window)
        new = self._advance(text.rstrip(_UNFINISHED))
        if not text.endswith(_UNFINISHED) and len(self._window) > 4 * _CONTEXT_TOKENS:
            self._restart(self._window)
        return new

    def flush(self) -> str:
        """What was held back in case a later token completed it."""
        return self._advance(self._vocabulary.decode(self._window))

    def _advance(self, text: str) -> str:
        if self._seen.startswith(text):
            return ""
        # Only half a character at the end of `_seen` can change, unless a byte-fallback decoder
        # gives up on a whole run of bytes; what was sent of that run stays as it was.
        start = len(self._seen.rstrip(_UNFINISHED))
        while start < len(self._seen) and text[start : start + 1] == _UNFINISHED:
            start += 1
        self._seen = text
        return text[start:]

    def _restart(self, tokens: list[int]) -> None:
        # From a whole character: one stray byte would spoil those after it.
        for count in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS):
            self._window = tokens[-count:]
            self._seen = self._vocabulary.decode(self._window)
            if not self._seen.startswith(_UNFINISHED):
                break


class TextStream:
    """Text that is safe to send: it ends before a stop string, and holds back what may begin one."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], include_stop: bool) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._include_stop = include_stop
        self._unsent = ""
        self._stopped = False

    def push(self, token: int, *, may_stop: bool = False) -> bool:
        """True if `token` completes a stop string."""
        old = len(self._unsent)
        self._unsent += self._detokenizer.push(token)
        if may_stop:
            found = ((self._unsent.find(stop, max(0, old - len(stop) + 1)), len(stop)) for stop in self._stops)
            if match := min((match for match in found if match[0] >= 0), default=None):
                self._unsent = self._unsent[: match[0] + match[1] * self._include_stop]
                self._stopped = True
        return self._stopped

    def take(self, *, final: bool) -> str:
        if final and not self._stopped:
            self._unsent += self._detokenizer.flush()
        keep = len(self._unsent) if final else self._first_possible_stop()
        text, self._unsent = self._unsent[:keep], self._unsent[keep:]
        return text

    def _first_possible_stop(self) -> int:
        end = len(self._unsent)
        for start in range(max(0, end + 1 - max(map(len, self._stops), default=1)), end):
            tail = self._unsent[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return end
