"""Incremental detokenization, and stop strings."""

import re
from collections.abc import Sequence
from typing import Any

_REPLACEMENT = "\ufffd"  # what a decoder writes for incomplete or invalid UTF-8
_MAX_CHAR_TOKENS = 4  # one character is at most four bytes, so it spans at most four tokens
_MAX_WINDOW = 16  # in tokens; a longer window is shortened as soon as it yields text
_PROBE_HEAD = _MAX_WINDOW + 2 * _MAX_CHAR_TOKENS
_PROBE_TAIL = 2 * _MAX_CHAR_TOKENS
_MAX_TAIL_SLACK = 256  # in characters
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's name for a byte
# A byte-level tokenizer names a visible Latin-1 byte by its own character, and the others by U+0100 onwards.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL_ALPHABET = {
    chr(0x100 + _INVISIBLE_BYTES.index(byte) if byte in _INVISIBLE_BYTES else byte): byte for byte in range(256)
}


class Vocabulary:
    """Decodes the token ids of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        # Use the backend directly: transformers' clean-up of spaces would rewrite text that was already sent.
        self._backend = tokenizer.backend_tokenizer
        self.special_ids = frozenset(
            id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.special
        )
        self._token_bytes: dict[int, bytes] = {}

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def has(self, id_: int) -> bool:
        """Whether the tokenizer knows this id. An embedding table may be padded with ids that it does not."""
        return self._backend.id_to_token(id_) is not None

    def token_bytes(self, id_: int) -> bytes:
        """The bytes that a token stands for in the middle of a text. They may be only part of a character."""
        if (data := self._token_bytes.get(id_)) is None:
            data = self._token_bytes[id_] = self._find_bytes(id_)
        return data

    def _find_bytes(self, id_: int) -> bytes:
        alone = self.decode([id_])
        if _REPLACEMENT in alone:
            name = self._backend.id_to_token(id_)
            if byte := _FALLBACK_BYTE.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_LEVEL_ALPHABET for character in name):
                return bytes(_BYTE_LEVEL_ALPHABET[character] for character in name)
        # SentencePiece strips the leading space of a text's first token, so decode the token after itself.
        return self.decode([id_, id_])[len(alone) :].encode()


# This is not built on tokenizers' DecodeStream (0.23), which has no flush, raises when a byte-fallback run turns
# invalid, repeats a prompt that ends inside a character, and takes quadratic time on a run of invalid UTF-8.
class Detokenizer:
    """Turns one sequence's tokens into text, a token at a time, in time linear in their number.

    It decodes a short window of recent tokens and returns the text that is new. The window starts before the new
    token, so that the token keeps its leading space. Trailing replacement characters are held back, because a later
    token may complete them.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool) -> None:
        self.vocabulary = vocabulary
        self.holding_back = False
        self._skipped_ids = vocabulary.special_ids if skip_special else frozenset()
        self._window: list[int] = []
        self._emitted = ""  # the start of the window's text that was already returned, or belongs to the prompt
        self._reset_window([id_ for id_ in prompt[-2 * _MAX_WINDOW :] if id_ not in self._skipped_ids])

    def skips(self, token: int) -> bool:
        """Whether the token is left out of the text."""
        return token in self._skipped_ids or not self.vocabulary.has(token)

    def push(self, token: int) -> str:
        """Appends a token, and returns the text that it completes."""
        if self.skips(token):
            return ""
        self._window.append(token)
        if len(self._window) > _PROBE_HEAD + _PROBE_TAIL and not self._last_token_adds_text():
            return ""
        text = self.vocabulary.decode(self._window)
        new_text = self._emit(text.rstrip(_REPLACEMENT))
        holding_back = self.holding_back = text.endswith(_REPLACEMENT)
        if len(self._window) > _MAX_WINDOW and (new_text or not holding_back):
            self._reset_window(self._window)
            if holding_back:
                self._emitted = self._emitted.rstrip(_REPLACEMENT)
        return new_text

    def flush(self) -> str:
        """Returns the replacement characters that were held back. Call it after the last token."""
        return self._emit(self.vocabulary.decode(self._window))

    def _emit(self, text: str) -> str:
        """Returns the part of the window's text that is new, and marks it as emitted."""
        if self._emitted.startswith(text):
            return ""
        # The prompt may end inside a character, which is new text once it is complete. A byte-fallback decoder may
        # also replace a whole run of bytes after one invalid byte; what was emitted of that run is not sent again.
        start = len(self._emitted.rstrip(_REPLACEMENT))
        while start < len(self._emitted) and text[start : start + 1] == _REPLACEMENT:
            start += 1
        self._emitted = text
        return text[start:]

    def _reset_window(self, tokens: list[int]) -> None:
        """Makes the last few of `tokens` the window, and marks their text as emitted."""
        # Start on a character boundary: with byte fallback, one stray byte would invalidate the bytes after it.
        for count in range(_MAX_CHAR_TOKENS, 2 * _MAX_CHAR_TOKENS):
            self._window = tokens[-count:]
            self._emitted = self.vocabulary.decode(self._window)
            if not self._emitted.startswith(_REPLACEMENT):
                break

    def _last_token_adds_text(self) -> bool:
        """Whether the last token ends a long run of replacement characters, found without decoding the whole run.

        The window's tail holds the bytes that the token may complete. Its head holds the run's first invalid byte,
        after which a byte-fallback decoder replaces valid bytes too.
        """
        omitted = len(self._window) - _PROBE_HEAD - _PROBE_TAIL
        omitted -= omitted % 3  # the run may be the valid three-byte encoding of U+FFFD itself, a byte to a token
        probe = self._window[:_PROBE_HEAD] + self._window[_PROBE_HEAD + omitted :]
        before, after = (self.vocabulary.decode(ids).rstrip(_REPLACEMENT) for ids in (probe[:-1], probe))
        return len(after) > max(len(before), len(self._emitted))


class TextStream:
    """Buffers one sequence's text, ends it at the first stop string, and holds back text that may begin one."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], include_stop: bool) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._max_stop_length = max(map(len, stops), default=0)
        self._include_stop = include_stop
        # The unsent text is `_parts` and then `_tail`. Only `_tail` can hold the start of a stop string.
        self._parts: list[str] = []
        self._tail = ""
        self.stop_string: str | None = None  # the one that ended the text

    def push(self, token: int, *, may_stop: bool = False) -> bool:
        """Appends a token. Returns whether it completes a stop string, which is checked only with `may_stop`."""
        if (excess := len(self._tail) - self._max_stop_length) > _MAX_TAIL_SLACK:  # appending copies the whole tail
            self._parts.append(self._tail[:excess])
            self._tail = self._tail[excess:]
        old_length = len(self._tail)
        self._tail += self._decode(token)
        if may_stop:
            found = ((self._tail.find(stop, max(0, old_length - len(stop) + 1)), stop) for stop in self._stops)
            if match := min((match for match in found if match[0] >= 0), default=None):
                start, self.stop_string = match
                self._tail = self._tail[: start + len(match[1]) if self._include_stop else start]
        return self.stop_string is not None

    def skip(self) -> None:
        """Appends a token that is hidden from the text."""

    def take(self, *, final: bool) -> str:
        """Removes and returns the text that is safe to send. With `final`, nothing is held back."""
        if final and self.stop_string is None:
            self._tail += self._detokenizer.flush()
        end = len(self._tail) if final or not self._stops else self._partial_stop_start()
        text = "".join(self._parts) + self._tail[:end]
        self._parts.clear()
        self._tail = self._tail[end:]
        return text

    def _decode(self, token: int) -> str:
        return self._detokenizer.push(token)

    def _partial_stop_start(self) -> int:
        """The start of the tail's longest suffix that begins a stop string, or the tail's length if none does."""
        end = len(self._tail)
        for start in range(max(0, end + 1 - self._max_stop_length), end):
            suffix = self._tail[start:]
            if any(stop.startswith(suffix) for stop in self._stops):
                return start
        return end
