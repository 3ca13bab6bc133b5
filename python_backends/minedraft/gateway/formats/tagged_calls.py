"""Reads the tool call formats whose strings are not escaped: Qwen's XML, GLM and Gemma 4.

A value may hold its own closing tag, so a tag ends a value only where the rest of a call can follow it.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from minedraft.gateway.formats.events import ToolCall
from minedraft.gateway.formats.json_calls import Schemas, decode, read_closing_tag, read_name, skip_to_closing_quote
from minedraft.gateway.formats.reader import WHITESPACE, MismatchError, Reader, Reading

_XML_KEY = re.compile(r"[^<>\n]*")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r'[^:<{}\[\],"\n]*')
_GEMMA_LITERAL = re.compile(r"[\w+\-.]*")
_MAX_DEPTH = 64
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # Jinja writes these
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def read_qwen_xml(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, a part on each line."""
    yield from reader.expect("<tool_call>")
    yield from reader.spaces()
    yield from reader.expect("<function=")
    name, arguments = (yield from read_name(reader)), []
    yield from reader.expect(">")
    more = yield from _next_qwen_parameter(reader)
    while more:
        key = yield from reader.run(_XML_KEY)
        yield from reader.expect(">")
        on_own_lines = bool((yield from reader.accept("\n")))

        def after_tag(last_part: str, on_own_lines: bool = on_own_lines) -> Reading[bool]:
            if on_own_lines and not last_part.endswith("\n") and not (yield from reader.peek("\n")):
                raise MismatchError
            return (yield from _next_qwen_parameter(reader))

        value, more = yield from _read_value(reader, "</parameter>", after_tag)
        arguments.append((key, value.removesuffix("\n")))
    return [ToolCall(name, _typed_arguments(arguments, schemas.get(name, {})))]


def _next_qwen_parameter(reader: Reader) -> Reading[bool]:
    """Reads the start of a parameter and returns True, or reads the end of the call."""
    yield from reader.spaces()
    if (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
        return True
    yield from read_closing_tag(reader, "</tool_call>")
    return False


def read_glm(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`, with or without newlines."""
    yield from reader.expect("<tool_call>")
    name, arguments = (yield from read_name(reader)), []
    more = yield from _next_glm_argument(reader)
    if not more and name not in schemas:  # any word between the two tags would otherwise be a call
        raise MismatchError
    while more:
        key = yield from reader.run(_XML_KEY)
        yield from reader.expect("</arg_key>")
        yield from reader.spaces()
        yield from reader.expect("<arg_value>")
        value, more = yield from _read_value(reader, "</arg_value>", lambda _: _next_glm_argument(reader))
        arguments.append((key, value))
    return [ToolCall(name, _typed_arguments(arguments, schemas.get(name, {})))]


def _next_glm_argument(reader: Reader) -> Reading[bool]:
    yield from reader.spaces()
    return (yield from reader.expect("<arg_key>", "</tool_call>")) == "<arg_key>"


def read_gemma4(reader: Reader, schemas: Schemas) -> Reading[list[ToolCall]]:
    """`<|tool_call>call:NAME{KEY:VALUE}<tool_call|>`: JSON with bare keys, and `<|"|>` around strings."""
    yield from reader.expect("<|tool_call>")
    yield from reader.expect("call:")
    name = yield from read_name(reader)
    if not (yield from reader.peek("{")):
        raise MismatchError
    arguments = yield from _gemma_value(reader, 0)
    decode(arguments, msgspec.Raw)
    yield from read_closing_tag(reader, "<tool_call|>")
    return [ToolCall(name, arguments)]


def _gemma_value(reader: Reader, depth: int) -> Reading[str]:
    """Reads one value, and returns it as JSON text."""
    yield from reader.spaces()
    if (yield from reader.peek(_GEMMA_QUOTE, '"')):
        return (yield from _gemma_string(reader, ",", "}", "]"))
    if not (opening := (yield from reader.accept("{", "["))):
        if not (literal := (yield from reader.run(_GEMMA_LITERAL))):
            raise MismatchError
        return _PYTHON_LITERALS.get(literal, literal)
    if depth == _MAX_DEPTH:
        raise MismatchError
    closing, items = "}" if opening == "{" else "]", []
    yield from reader.spaces()
    ended = bool((yield from reader.accept(closing)))
    while not ended:
        key = (yield from _gemma_key(reader)) if opening == "{" else ""
        items.append(key + (yield from _gemma_value(reader, depth + 1)))
        yield from reader.spaces()
        ended = (yield from reader.expect(",", closing)) == closing
    return opening + ", ".join(items) + closing


def _gemma_key(reader: Reader) -> Reading[str]:
    yield from reader.spaces()
    if (yield from reader.peek(_GEMMA_QUOTE, '"')):
        key = yield from _gemma_string(reader, ":")
    else:
        key = _quoted((yield from reader.run(_GEMMA_KEY)))
    yield from reader.expect(":")
    return f"{key}: "


def _gemma_string(reader: Reader, *followers: str) -> Reading[str]:
    start = reader.mark()
    if (yield from reader.expect(_GEMMA_QUOTE, '"')) == '"':
        yield from skip_to_closing_quote(reader)
        return reader.since(start)

    def after_tag(_: str) -> Reading[bool]:
        yield from reader.spaces()
        if not (yield from reader.peek(*followers)):
            raise MismatchError
        return True

    return _quoted((yield from _read_value(reader, _GEMMA_QUOTE, after_tag))[0])


def _read_value(reader: Reader, tag: str, after_tag: Callable[[str], Reading[bool]]) -> Reading[tuple[str, bool]]:
    """Reads text up to the first `tag` after which `after_tag` matches. Returns the text, and that result.

    `after_tag` is given the end of the text before the tag.
    """
    parts = [""]
    while (yield from reader.until((tag,), parts.append)):
        yield from reader.expect(tag)
        if (result := (yield from reader.attempt(after_tag(parts[-1])))) is not None:
            return "".join(parts), result
        parts.append(tag)
    raise MismatchError


def _typed_arguments(arguments: list[tuple[str, str]], schema: Mapping[str, Any]) -> str:
    """Writes the arguments as a JSON object. The text does not tell `1` from `"1"`, so the function's schema does."""
    candidates, items = _expand(schema, schema), []
    properties = [each["properties"] for each in candidates if isinstance(each.get("properties"), dict)]
    for key, text in arguments:
        declared = [each[key] for each in properties if key in each]
        declared = declared or [each.get("additionalProperties") for each in candidates]
        items.append(f"{_quoted(key)}: {_typed_value(text, _types(_expand(declared, schema)))}")
    return "{" + ", ".join(items) + "}"


def _typed_value(text: str, types: set[str]) -> str:
    """Returns `text` as it is if it is JSON of an allowed type other than string, and otherwise as a JSON string."""
    literal = text.strip(WHITESPACE)
    literal = _PYTHON_LITERALS.get(literal, literal)
    try:
        kind = _JSON_TYPES[type(decode(literal, Any))]
    except MismatchError:
        return _quoted(text)
    return literal if kind != "string" and (kind in types or "string" not in types) else _quoted(text)


def _expand(schemas: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schemas, and all that they lead to through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    found: dict[int, Mapping[str, Any]] = {}
    pending = [schemas]
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, Mapping) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [schema.get(name) for name in ("anyOf", "oneOf", "allOf")]
            if isinstance(reference := schema.get("$ref"), str):
                target: Any = root
                for name in reference.split("/")[1:]:
                    target = target.get(name) if isinstance(target, Mapping) else None
                pending.append(target)
    return list(found.values())


def _types(schemas: list[Mapping[str, Any]]) -> set[str]:
    """The JSON types that any of the schemas names, with integers as numbers."""
    types: set[str] = set()
    for schema in schemas:
        declared, options = schema.get("type", []), schema.get("enum")
        types.update(map(str, declared if isinstance(declared, list) else [declared]))
        values = options if isinstance(options, list) else [schema["const"]] if "const" in schema else []
        types.update(_JSON_TYPES[type(value)] for value in values)
        if schema.get("nullable"):
            types.add("null")
    return {"number" if each == "integer" else each for each in types}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
