"""Reads text that arrives in chunks, for recursive-descent parsers that are written as generators.

A read yields until the text so far decides its result, so no parser's result can depend on chunk boundaries.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields to wait for the next chunk

WHITESPACE = " \t\r\n"

_SPACES = re.compile(f"[{WHITESPACE}]*")
_ANYTHING = re.compile(".*", re.DOTALL)
_MAX_REREADS = 8  # for each character, on average


class MismatchError(Exception):
    """The text is not in the form that the parser expected."""


class Reader:
    """A cursor over a stream of text. It keeps only what is unread, and what an open `attempt` has read."""

    def __init__(self) -> None:
        self._text, self._position = "", 0
        self._ended = False
        self._recorded: list[str] = []
        self._open_attempts = 0
        self._offset = self._furthest = self._reread = 0  # in characters of the whole stream
        self.ran_out = False  # the text ended where the latest attempt could have gone on

    def add(self, text: str, *, final: bool) -> None:
        self._text, self._position, self._ended = self._text[self._position :] + text, 0, final

    @property
    def may_attempt(self) -> bool:
        """False once failed attempts have read so much that more of them would take quadratic time."""
        return self._reread <= _MAX_REREADS * self._furthest

    def attempt(self, reading: Reading[T]) -> Reading[T | None]:
        """Returns the result of `reading`. On a mismatch, moves back to where it began and returns None."""
        start, self.ran_out = self.mark(), False
        self._open_attempts += 1
        try:
            return (yield from reading)
        except MismatchError:
            self._rewind(start)
            return None
        finally:
            self._open_attempts -= 1
            if not self._open_attempts:
                self._recorded.clear()

    def mark(self) -> int:
        """The present position, for `since`. It is valid until the enclosing attempt ends."""
        return len(self._recorded)

    def since(self, mark: int) -> str:
        return "".join(self._recorded[mark:])

    def at_end(self) -> Reading[bool]:
        while self._position == len(self._text) and not self._ended:
            yield
        return self._position == len(self._text)

    def peek(self, *literals: str) -> Reading[str]:
        """Returns the first of `literals` that comes next, without reading it, or else an empty string."""
        for literal in literals:
            while literal.startswith(ahead := self._text[self._position : self._position + len(literal)]):
                if ahead == literal:
                    return literal
                if self._ended:
                    self.ran_out = True
                    break
                yield
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """Reads and returns the first of `literals` that comes next, if any does."""
        return self._take(len((yield from self.peek(*literals))))

    def expect(self, *literals: str) -> Reading[str]:
        """Reads and returns the first of `literals` that comes next. One of them must."""
        if not (found := (yield from self.accept(*literals))):
            raise MismatchError
        return found

    def close(self, literal: str) -> Reading[None]:
        """Reads a closing tag, or as much of it as there is before the text ends."""
        self.ran_out = False
        if not (yield from self.accept(literal)):
            if not self.ran_out:
                raise MismatchError
            yield from self.rest()

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads the longest run of `characters`, a pattern of the form `[...]*`."""
        parts = []
        while True:
            found = characters.match(self._text, self._position)
            assert found is not None
            parts.append(self._take(found.end() - self._position))
            if self._position < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def rest(self) -> Reading[str]:
        return self.run(_ANYTHING)

    def until(self, markers: tuple[str, ...], write: Callable[[str], None]) -> Reading[str]:
        """Passes the text before the next marker to `write`, as it arrives.

        Returns the marker without reading it, or an empty string at the end of the text.
        """
        while True:
            found = _search_pattern(markers, not self._ended).search(self._text, self._position) if markers else None
            if text := self._take((found.start() if found else len(self._text)) - self._position):
                write(text)
            if found and found[0] in markers:
                return found[0]
            if self._ended:
                return ""
            yield

    def _take(self, length: int) -> str:
        text = self._text[self._position : self._position + length]
        self._position += length
        self._offset += length
        self._furthest = max(self._furthest, self._offset)
        if self._open_attempts:
            self._recorded.append(text)
        return text

    def _rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._recorded[mark:]
        self._offset -= len(text)
        self._reread += len(text)
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0


@functools.cache
def _search_pattern(markers: tuple[str, ...], partial: bool) -> re.Pattern[str]:
    """Matches any marker. With `partial`, it also matches the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))} if partial else set()
    return re.compile("|".join([*map(re.escape, markers), *(rf"{re.escape(start)}\Z" for start in sorted(starts))]))
