"""Parses gpt-oss's Harmony format, in which an answer is a series of messages, each with a channel."""

import re
from dataclasses import dataclass

from minedraft.gateway.formats.events import Content, Reasoning, ToolCall
from minedraft.gateway.formats.json_calls import Schemas, read_arguments, read_name
from minedraft.gateway.formats.parsers import Parser
from minedraft.gateway.formats.reader import MismatchError, Reading

CHANNEL, MESSAGE = "<|channel|>", "<|message|>"

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_WORD = re.compile(r"[\w\-]*")


@dataclass
class _Header:
    text: str = ""  # as it was written
    channel: str = ""  # empty if the output ends before a message begins
    recipient: str = ""


class HarmonyParser(Parser):
    """Returns the `analysis` channel as reasoning, messages to a function as calls, and the rest as content.

    With `mid_text`, the output continues a message of the `final` channel.
    """

    def __init__(self, schemas: Schemas, *, mid_text: bool) -> None:
        super().__init__()
        self._with_calls, self._mid_text = bool(schemas), mid_text
        self._kind: type[Content | Reasoning] = Content
        self._written: set[type] = set()
        self._separator = ""

    def _read(self) -> Reading[None]:
        reader = self._reader
        if not self._mid_text:
            yield from self._read_headers()
        while end := (yield from reader.until(_ENDS, self._write)):
            if not (reader.may_attempt and (yield from self._read_headers())):
                self._write((yield from reader.expect(end)))

    def _read_headers(self) -> Reading[bool]:
        """Reads headers and calls, up to the next message that is text. Returns whether there was a header."""
        reader, found = self._reader, False
        while header := (yield from reader.attempt(self._read_header())):
            found = True
            self._kind = Reasoning if header.channel == "analysis" and not header.recipient else Content
            self._separator = "\n" if self._kind in self._written else ""
            if not header.recipient:
                break
            if not (self._with_calls and (arguments := (yield from reader.attempt(read_arguments(reader))))):
                self._write(header.text)
                break
            self._events.append(ToolCall(header.recipient.removeprefix("functions.") or header.recipient, arguments))
        return found

    def _read_header(self) -> Reading[_Header]:
        """`<|start|>assistant<|channel|>CHANNEL TYPE<|message|>`, with ` to=RECIPIENT` before or after the channel."""
        reader, header = self._reader, _Header()
        first = reader.mark()
        yield from reader.spaces()
        yield from reader.accept(*_ENDS)
        start = reader.mark()
        try:
            yield from reader.accept("<|start|>assistant")
            header.recipient = yield from self._read_recipient()
            yield from reader.expect(CHANNEL)
            header.channel = yield from reader.run(_WORD)
            header.recipient = (yield from self._read_recipient()) or header.recipient
            yield from reader.accept("<|constrain|>")
            yield from reader.spaces()
            yield from reader.run(_WORD)
            yield from reader.expect(MESSAGE)
        except MismatchError:
            if not (reader.ran_out and "<|" in reader.since(first)):
                raise
            yield from reader.rest()  # the output ends inside the header, or with the end of a message
            return _Header()
        header.text = reader.since(start)
        return header

    def _read_recipient(self) -> Reading[str]:
        reader = self._reader
        yield from reader.spaces()
        if not (yield from reader.accept("to=")):
            return ""
        name = "" if (yield from reader.at_end()) else (yield from read_name(reader))
        yield from reader.spaces()
        return name

    def _write(self, text: str) -> None:
        self._events.append(self._kind(self._separator + text))
        self._written.add(self._kind)
        self._separator = ""
