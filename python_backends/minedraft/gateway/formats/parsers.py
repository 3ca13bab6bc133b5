"""Splits one choice's text into reasoning, content and tool calls, in time linear in its length."""

import secrets
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from minedraft.gateway.formats.events import Content, Event, Reasoning, ToolCall
from minedraft.gateway.formats.json_calls import Schemas, read_json
from minedraft.gateway.formats.reader import WHITESPACE, Reader, Reading
from minedraft.gateway.tool_prompts import call_prefix

Tags = tuple[str, str]  # the opening and the closing tag of reasoning


@dataclass(frozen=True)
class CallFormat:
    """How a family writes tool calls within its text."""

    name: str
    openers: tuple[str, ...]  # a call starts with one of these
    read: Callable[[Reader, Schemas], Reading[list[ToolCall]]]
    example: str = ""  # shown to the model if its template does not describe tools
    untagged: bool = False  # a call at the start of the output needs no opener


class TextWriter:
    """Turns text into events of one kind, without the whitespace that only sets it off from markup.

    That is the whitespace between markup and either end of the text. A first line keeps its indentation.
    """

    def __init__(self, kind: type[Content | Reasoning], events: list[Event], *, hold_spaces: bool = True) -> None:
        self._kind, self._events, self._hold_spaces = kind, events, hold_spaces
        self._spaces: list[str] = []  # held back until other text follows
        self._started = self._after_markup = False

    def write(self, text: str) -> None:
        if not (body := text.rstrip(WHITESPACE)) and (self._hold_spaces or not self._started):
            self._spaces.append(text)
            return
        body = body if self._hold_spaces else text
        text, self._spaces = "".join(self._spaces) + body, [text[len(body) :]]
        if self._after_markup and not self._started:
            start = len(text) - len(text.lstrip(WHITESPACE))
            text = text[text.rfind("\n", 0, start) + 1 or start :]
        self._started, self._after_markup = True, False
        self._events.append(self._kind(text))

    def markup(self) -> None:
        """Notes that a tag or a call stood here."""
        self._after_markup = True

    def end(self) -> None:
        if not self._after_markup and (text := "".join(self._spaces)):
            self._events.append(self._kind(text))
        self._spaces = []


class Parser:
    """The base parser, which treats all text as content."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None  # in OpenAI's terms, once the output has ended
        self.single_call = False  # report only the first call
        self.short_call_ids = False
        self.grammar_tags: Tags | None = None  # the request's `reasoning_tags`
        self._events: list[Event] = []
        self._num_calls = 0
        self._call_cut_off = False
        self._reader = Reader()
        self._reading = self._read_all()

    def feed(self, text: str, finish_reason: str | None) -> list[Event]:
        """Parses the next chunk, and returns the events that it completes. With a finish reason, nothing is held."""
        self._parse(text, final=finish_reason is not None)
        events: list[Event] = []
        for kind, group in groupby(self._events, type):
            if kind is not ToolCall:
                events.append(kind("".join(each.text for each in group)))  # type: ignore[union-attr]
                continue
            for call in group:
                assert isinstance(call, ToolCall)
                if not (self.single_call and self._num_calls):
                    events.append(replace(call, id=self._new_call_id()))
                    self._num_calls += 1
        self._events.clear()
        self.finish_reason = finish_reason
        if finish_reason == "stop" and (self._call_cut_off or self._num_calls):
            self.finish_reason = "length" if self._call_cut_off else "tool_calls"
        return events

    def _parse(self, text: str, *, final: bool) -> None:
        self._reader.add(text, final=final)
        next(self._reading, None)

    def _read_all(self) -> Reading[None]:
        """Reads the reasoning that a grammar lets come first, if there is any, and then the rest."""
        if self.grammar_tags:
            opening, closing = self.grammar_tags
            if not opening or (yield from self._reader.accept(opening)):
                yield from self._read_reasoning(tag := closing.rstrip())
                if separator := closing.removeprefix(tag):
                    yield from self._reader.attempt(self._reader.close(separator))
        yield from self._read()

    def _read(self) -> Reading[None]:
        """Reads the whole output, and appends to `_events`."""
        yield from self._reader.until((), lambda text: self._events.append(Content(text)))

    def _read_reasoning(self, closing_tag: str, *, mid_text: bool = False) -> Reading[None]:
        reasoning = TextWriter(Reasoning, self._events)
        if not mid_text:
            reasoning.markup()
        if (yield from self._reader.until((closing_tag,), reasoning.write)):
            yield from self._reader.expect(closing_tag)
            reasoning.markup()
        reasoning.end()

    def _new_call_id(self) -> str:
        if self.short_call_ids:
            return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Start:
    """Where the prompt leaves off."""

    open_reasoning: Tags | None = None  # the prompt has opened reasoning with these tags
    after_reasoning: bool = False  # the prompt ends with a closing tag
    mid_text: bool = False  # the output continues the prompt's text


class TagParser(Parser):
    """Parses a leading reasoning block, and then content with calls. Whatever is not a whole call is content."""

    def __init__(self, reasoning: Iterable[Tags], calls: CallFormat, schemas: Schemas, start: Start) -> None:
        super().__init__()
        self._reasoning, self._calls, self._schemas, self._start = dict(reasoning), calls, schemas, start
        self._content = TextWriter(Content, self._events, hold_spaces=bool(schemas))

    def _read(self) -> Reading[None]:
        reader, content, start = self._reader, self._content, self._start
        if start.after_reasoning:
            content.markup()
        if start.open_reasoning:
            yield from self._read_reasoning(start.open_reasoning[1], mid_text=start.mid_text)
            content.markup()
        elif not start.mid_text:
            spaces = yield from reader.spaces()
            if opener := (yield from reader.accept(*self._reasoning)):
                yield from self._read_reasoning(self._reasoning[opener])
                content.markup()
            else:
                content.write(spaces)
        if self._schemas and self._calls.untagged and not start.mid_text:
            yield from self._read_calls()
        while opener := (yield from reader.until(self._calls.openers if self._schemas else (), content.write)):
            if not (reader.may_attempt and (yield from self._read_calls())):
                content.write((yield from reader.expect(opener)))
        content.end()

    def _read_calls(self) -> Reading[bool]:
        if calls := (yield from self._reader.attempt(self._calls.read(self._reader, self._schemas))):
            self._events += calls
            self._content.markup()
        return bool(calls)


class ForcedCallParser(Parser):
    """Parses output that follows `call_grammar`: one call on each line, or else content if that is allowed.

    A call that is cut off is left out, and the finish reason is then `length`.
    """

    def __init__(self, names: Iterable[str], *, allow_content: bool) -> None:
        super().__init__()
        self._names = {call_prefix(name): name for name in names}
        self._allow_content = allow_content

    def _read(self) -> Reading[None]:
        reader, is_call = self._reader, not self._allow_content
        while not (yield from reader.at_end()):
            is_call = is_call or bool((yield from reader.peek(*self._names)))
            if call := (yield from reader.attempt(self._read_call())):
                self._events.append(call)
            elif is_call and reader.ran_out:
                self._call_cut_off = True
                yield from reader.rest()
            else:
                yield from super()._read()

    def _read_call(self) -> Reading[ToolCall]:
        name = self._names[(yield from self._reader.expect(*self._names))]
        arguments = yield from read_json(self._reader)
        yield from self._reader.expect("}")
        yield from self._reader.close("\n")
        return ToolCall(name, arguments)
