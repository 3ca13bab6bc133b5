"""Parses output with a checkpoint's own response template, through transformers' `ResponseParser`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from minedraft.gateway.formats.events import Content, Reasoning, ToolCall
from minedraft.gateway.formats.json_calls import Schemas
from minedraft.gateway.formats.parsers import Parser, TextWriter

_CALLS = "tool_calls"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MAX_CHUNK = 1024  # `ResponseParser` searches all of its unread text again after each tag


class ResponseTemplate:
    """A response template, split so that no text is lost. Raises ValueError if it is invalid.

    `ResponseParser` raises on a call that it cannot decode, and that call's text is then gone. So one template only
    finds the regions and returns their raw text, and the checkpoint's own decodes each call by itself.
    """

    def __init__(self, specification: Mapping[str, Any]) -> None:
        self.own = load_response_template(dict(specification))
        self.has_reasoning = any(name in self.own.fields for name in _REASONING_FIELDS)
        fields = {name: _raw_field(field, is_call=name == _CALLS) for name, field in self.own.fields.items()}
        anchor = {"start_anchor_pattern": self.own.start_anchor_re.pattern}
        self.regions = load_response_template({**anchor, "fields": fields})


def _raw_field(field: Any, *, is_call: bool) -> dict[str, Any]:
    """A field with the same delimiters, whose value is a list of the texts that make up its region."""
    raw: dict[str, Any] = {"content_args": {"strip": False}, "transform": ["{content}"]}
    if field.open_re:
        raw["open_pattern"] = f"(?P<raw_open>{field.open_re.pattern})"
        raw["transform"].insert(0, "{raw_open}")
    if is_call and field.open_re:
        raw["open_pattern"] += "(?P<raw_close>)"  # its value if the output ends inside the call
        raw["transform"].append("{raw_close}")
    if field.close_re:
        raw["close_pattern"] = f"(?P<raw_close>{field.close_re.pattern})"
    return raw


class TemplateParser(Parser):
    """Parses one output. `prefix` is the end of the prompt, which may have opened a region."""

    def __init__(self, template: ResponseTemplate, schemas: Schemas, prefix: str) -> None:
        super().__init__()
        self._template = template
        self._tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        self._parser = ResponseParser(template.regions, prefix=prefix)
        self._content, self._reasoning = TextWriter(Content, self._events), TextWriter(Reasoning, self._events)
        self._reasoning.markup()
        if any(each["type"] == "region_close" and each["field"] != "content" for each in self._parser.initial_events):
            self._content.markup()
        # `ResponseParser` holds back the end of the prefix if a tag may start there, and later returns it as output.
        held = ResponseParser(template.regions, prefix=prefix).finalize()[1]
        self._held = "".join(event["text"] for event in held if event["type"] == "region_chunk")

    def _parse(self, text: str, *, final: bool) -> None:
        for start in range(0, len(text), _MAX_CHUNK):
            self._handle(self._parser.feed(text[start : start + _MAX_CHUNK]))
        if final:
            self._handle(self._parser.finalize()[1])
            self._content.end()

    def _handle(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and field != _CALLS:
                writer = self._reasoning if field in _REASONING_FIELDS else self._content
                writer.write(self._without_prefix(event["text"]))
            elif kind == "region_close" and field in _REASONING_FIELDS:
                self._content.markup()
            elif kind == "region_close" and field == _CALLS:
                text = "".join(event["value"])
                output = self._without_prefix(text)
                if calls := self._decode_calls(text):
                    self._events += calls
                    self._content.markup()
                else:
                    self._content.write(output)

    def _without_prefix(self, text: str) -> str:
        held = self._held
        self._held = held[len(text) :] if held.startswith(text) else ""
        return "" if held.startswith(text) else text.removeprefix(held)

    def _decode_calls(self, text: str) -> list[ToolCall]:
        """The calls in a region, or none if it does not hold valid calls or the request has no tools."""
        if not self._tools:
            return []
        try:
            found = parse_response(text, self._template.own, prefix="", tools=self._tools)[_CALLS]
            calls = []
            for group in found if isinstance(found, list) else [found]:
                for call in group if isinstance(group, list) else [group]:
                    function = call.get("function", call)
                    arguments = function.get("arguments", function.get("parameters")) or {}
                    encoded = arguments if isinstance(arguments, str) else _to_json(arguments)
                    calls.append(ToolCall(msgspec.convert(function["name"], str), encoded))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):  # the text may be anything
            return []
        return calls


def _to_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
