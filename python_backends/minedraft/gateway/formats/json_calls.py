"""Reads the tool call formats whose arguments are JSON: Hermes, Llama 3, Mistral, DeepSeek and Kimi.

Arguments are returned as the model wrote them. A closing tag inside a JSON string does not end a call.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from minedraft.gateway.formats.events import ToolCall
from minedraft.gateway.formats.reader import MismatchError, Reader, Reading

Schemas = Mapping[str, Mapping[str, Any]]  # each function's `parameters`, by its name

# The tags that open a section, open a call, follow its name, close it and close the section.
DEEPSEEK = tuple(f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))
KIMI = (
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)

_NAME = re.compile(r"[^\s<>\[\]{}]*")
_BETWEEN_STRINGS = re.compile(r"[ \t\r\n,:0-9+\-.Eaeflnrstu]*")  # punctuation, numbers, true, false and null
_IN_STRING = re.compile(r'[^"\\\n]*')


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    """A call as a JSON object. An object with any other key is no call, since that key would be lost."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    id: Any = None
    type: Any = None


def read_hermes(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`<tool_call>{"name": NAME, "arguments": JSON}</tool_call>`. SmolLM2 writes a list of such objects."""
    yield from reader.expect("<tool_call>")
    yield from reader.spaces()
    calls = []
    while True:
        calls += _calls_in((yield from read_json(reader)))
        yield from reader.spaces()
        if not (yield from reader.peek("{")):
            break
    if not (yield from reader.peek("<tool_call>")):  # a model may leave out the closing tag between two calls
        yield from reader.close("</tool_call>")
    return calls


def read_llama(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`{"name": NAME, "parameters": JSON}`, perhaps after `<|python_tag|>`. Semicolons separate calls."""
    yield from reader.accept("<|python_tag|>")
    calls = [(yield from _llama_call(reader, schemas))]
    while call := (yield from reader.attempt(_llama_call(reader, schemas, ";", ","))):
        calls.append(call)
    return calls


def _llama_call(reader: Reader, schemas: Schemas, *separators: str) -> Reading[ToolCall]:
    yield from reader.spaces()
    yield from reader.accept(*separators)
    yield from reader.spaces()
    start = reader.mark()
    yield from reader.expect("{")
    yield from reader.spaces()
    # Fail at the first key if possible, so that an answer in JSON still streams.
    yield from reader.expect('"name"', '"type"', '"parameters"', '"arguments"')
    yield from _skip_to_closing_bracket(reader)
    call = decode(reader.since(start), _Call)
    # No tag marks this object as a call, so it must name a function and have arguments.
    if call.name not in schemas or not (call.arguments or call.parameters):
        raise MismatchError
    return _to_event(call)


def read_mistral(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`[TOOL_CALLS]` and then a JSON list of calls, `NAME[CALL_ID]ID[ARGS]JSON`, or `NAME[ARGS]JSON`."""
    yield from reader.expect("[TOOL_CALLS]")
    yield from reader.spaces()
    if (yield from reader.peek("[", "{")):
        return _calls_in((yield from read_json(reader)))
    name = yield from read_name(reader)
    if (yield from reader.accept("[CALL_ID]")):
        yield from read_name(reader)
    if not (yield from reader.accept("[ARGS]")) and name not in schemas:
        raise MismatchError
    return [ToolCall(name, (yield from read_arguments(reader)))]


def read_deepseek(reader: Reader, schemas: Schemas, *, fenced: bool) -> Reading[list[ToolCall]]:
    """One call of a section. V3.1 writes `NAME<sep>JSON`; V3 and R1 write `function<sep>NAME` and `fenced` JSON."""
    name = yield from _read_section_head(reader, DEEPSEEK)
    if fenced:
        name = yield from read_name(reader)
        yield from reader.spaces()
        yield from reader.expect("```json", "```")
    arguments = yield from read_arguments(reader)
    if fenced:
        yield from reader.spaces()
        yield from reader.close("```")
    yield from _read_section_tail(reader, DEEPSEEK)
    return [ToolCall(name, arguments)]


def read_kimi(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """One call of a section: `functions.NAME:INDEX<|tool_call_argument_begin|>JSON`."""
    name = re.sub(r"^functions\.|:\d+$", "", (yield from _read_section_head(reader, KIMI)))
    arguments = yield from read_arguments(reader)
    yield from _read_section_tail(reader, KIMI)
    if not name:
        raise MismatchError
    return [ToolCall(name, arguments)]


def _read_section_head(reader: Reader, tags: tuple[str, ...]) -> Reading[str]:
    """Reads a call up to its separator, and the section's opening tag if this is its first. Returns the name."""
    section_begin, call_begin, separator, _, _ = tags
    yield from reader.accept(section_begin)
    yield from reader.spaces()
    yield from reader.expect(call_begin)
    name = yield from read_name(reader)
    yield from reader.spaces()
    yield from reader.expect(separator)
    return name


def _read_section_tail(reader: Reader, tags: tuple[str, ...]) -> Reading[None]:
    """Reads a call's closing tag, and the section's if this is its last."""
    *_, call_end, section_end = tags
    yield from read_closing_tag(reader, call_end)
    yield from reader.attempt(read_closing_tag(reader, section_end))


def read_closing_tag(reader: Reader, tag: str) -> Reading[None]:
    yield from reader.spaces()
    yield from reader.close(tag)


def read_name(reader: Reader) -> Reading[str]:
    yield from reader.spaces()
    if not (name := (yield from reader.run(_NAME))):
        raise MismatchError
    return name


def read_arguments(reader: Reader) -> Reading[str]:
    """Reads and validates a JSON object or list."""
    yield from reader.spaces()
    text = yield from read_json(reader)
    decode(text, msgspec.Raw)
    return text


def read_json(reader: Reader) -> Reading[str]:
    """Reads a JSON object or list to its closing bracket, without validating it."""
    start = reader.mark()
    yield from reader.expect("{", "[")
    yield from _skip_to_closing_bracket(reader)
    return reader.since(start)


def _skip_to_closing_bracket(reader: Reader) -> Reading[None]:
    depth = 1
    while depth:
        yield from reader.run(_BETWEEN_STRINGS)
        found = yield from reader.expect('"', "}", "{", "]", "[")
        if found == '"':
            yield from skip_to_closing_quote(reader)
        else:
            depth += 1 if found in "{[" else -1


def skip_to_closing_quote(reader: Reader) -> Reading[None]:
    while True:
        yield from reader.run(_IN_STRING)
        if (yield from reader.expect('"', "\\")) == '"':
            return
        yield from reader.accept('"', "\\")


def decode(text: str, kind: Any) -> Any:
    """Decodes JSON as `kind`. Anything else is a mismatch."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError):
        raise MismatchError from None


def _calls_in(text: str) -> list[ToolCall]:
    """Decodes one call object, or a list of them."""
    value = decode(text, _Call | list[_Call])
    if value == []:
        raise MismatchError
    return [_to_event(call) for call in (value if isinstance(value, list) else [value])]


def _to_event(call: _Call) -> ToolCall:
    if not call.name or (call.arguments and call.parameters):
        raise MismatchError
    arguments = bytes(call.arguments or call.parameters).decode()
    if arguments.startswith('"'):  # JSON text in a string, as in OpenAI's API
        arguments = decode(arguments, str)
    return ToolCall(call.name, "{}" if arguments in ("", "null") else arguments)
