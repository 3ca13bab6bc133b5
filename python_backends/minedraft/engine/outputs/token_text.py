"""Assigns a sequence's text to its tokens, for logprobs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from minedraft.engine.outputs.detokenizer import Detokenizer, TextStream


@dataclass
class TokenText:
    """What one token adds to the output."""

    text: str  # the characters that it completes
    data: bytes
    ends_character: bool


class TokenTextStream(TextStream):
    """A text stream that is taken as whole tokens, whose strings and bytes each join to the text.

    A token waits while a stop string may still cut its text.
    """

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], include_stop: bool) -> None:
        super().__init__(detokenizer, stops, include_stop)
        # The unsent tokens are `_safe` and then `_waiting`. No stop string can cut the text of `_safe`.
        self._safe: list[TokenText] = []
        self._waiting: deque[TokenText] = deque()
        self._safe_characters = 0  # at the start of `_waiting`

    def skip(self) -> None:
        self._waiting.append(TokenText("", b"", not self._detokenizer.holding_back))

    def take_tokens(self, *, final: bool) -> list[TokenText]:
        """Removes and returns the tokens that are safe to send. With `final`, it returns all of them."""
        text, count = self.take(final=final), 0
        self._safe_characters += len(text)
        while self._waiting and len(self._waiting[0].text) <= self._safe_characters:
            self._safe.append(token := self._waiting.popleft())
            self._safe_characters -= len(token.text)
            if token.ends_character or not self._stops:  # an incomplete character may yet begin a stop string
                count = len(self._safe)
        if self.stop_string is not None:
            length = sum(len(token.text) for token in self._safe[count:]) + self._safe_characters
            _truncate([*self._safe[count:], *self._waiting], length)
        elif final and self._safe_characters:  # the output ends inside a character
            last = next((token for token in reversed(self._safe) if token.data), self._safe[-1])
            last.text += text[-self._safe_characters :]
        if final:
            return [*self._safe, *self._waiting]
        tokens = self._safe[:count]
        del self._safe[:count]
        return tokens

    def _decode(self, token: int) -> str:
        detokenizer = self._detokenizer
        was_holding_back = detokenizer.holding_back
        text = detokenizer.push(token)
        # The text knows whether the decoder stripped a leading space, so use the token's own bytes only if needed.
        partial = (was_holding_back or detokenizer.holding_back) and not detokenizer.skips(token)
        data = detokenizer.vocabulary.token_bytes(token) if partial else text.encode()
        self._waiting.append(TokenText(text, data, not detokenizer.holding_back))
        return text


def _truncate(tokens: list[TokenText], length: int) -> None:
    """Cuts the strings and bytes of `tokens` so that they join to the first `length` characters."""
    data, start = "".join(token.text for token in tokens)[:length].encode(), 0
    for token in tokens:
        token.text = token.text[:length]
        length -= len(token.text)
        # A replacement character is longer than the invalid byte behind it, so the last token takes what is left.
        end = len(data) if token is tokens[-1] else start + len(token.data)
        token.data, start = data[start:end], end
