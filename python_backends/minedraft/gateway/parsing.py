"""Splits an answer into reasoning, content and tool calls, alike however its text is cut into chunks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from minedraft.gateway.tools import call_opening

THINK = "<think>"
_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_FIELDS = {
    "reasoning": {"open_pattern": rf"\A\s*{THINK}\s*", "close_pattern": r"\s*</think>\s*"},
    "content": {},
}
# As text and with its closing tag, so that a call that is not JSON can be handed back as content.
_CALLS = {
    "open_pattern": rf"\s*{_CALL}",
    "close_pattern": rf"(?<={_CALL_END})\s*",
    "content_args": {"strip": False},
}
_TEMPLATES = {
    with_calls: load_response_template({"start_anchor": "unused", "fields": fields})
    for with_calls, fields in ((False, _FIELDS), (True, _FIELDS | {"calls": _CALLS}))
}


@dataclass
class Piece:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)  # OpenAI's `function` objects


class Parser:
    """All of the text is content."""

    def feed(self, text: str, *, final: bool) -> Piece:
        return Piece(text)


class HermesParser(Parser):
    """`thinking` says that the chat template has opened the reasoning already."""

    def __init__(self, *, with_calls: bool, thinking: bool) -> None:
        self._parser = ResponseParser(_TEMPLATES[with_calls], prefix="")
        self._parser.feed(THINK * thinking)

    def feed(self, text: str, *, final: bool) -> Piece:
        piece, events = Piece(), self._parser.feed(text)
        events += self._parser.finalize()[1] if final else []
        for event in events:
            match event["type"], event["field"]:
                case "region_chunk", "content":
                    piece.content += event["text"]
                case "region_chunk", "reasoning":
                    piece.reasoning += event["text"]
                case "region_close", "calls":
                    calls = _calls(event["value"].removesuffix(_CALL_END))
                    piece.calls += calls
                    piece.content += "" if calls else _CALL + event["value"]
        return piece


class ForcedParser(Parser):
    """For the grammar of `tools.call_grammar`: lines that call these functions, or else content."""

    def __init__(self, names: Iterable[str]) -> None:
        self._openings = [call_opening(name) for name in names]
        self._held = ""
        self._is_content = False

    def feed(self, text: str, *, final: bool) -> Piece:
        piece = Piece()
        self._held += text
        while self._held and not self._is_content:
            line, ended, rest = self._held.partition("\n")
            if not any(line[: len(each)] == each[: len(line)] for each in self._openings):
                self._is_content = True
            elif not (ended or final):
                return piece
            elif calls := _calls(line):
                piece.calls += calls
                self._held = rest
            else:  # it was cut off
                self._is_content = True
        piece.content, self._held = self._held, ""
        return piece


def _calls(text: str) -> list[dict[str, str]]:
    """Empty unless `text` is a call, or a list of them as SmolLM2 writes it."""
    try:
        value: Any = json.loads(text)
    except (ValueError, RecursionError):
        return []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return []
        arguments = call.get("arguments", call.get("parameters")) or {}
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.append({"name": call["name"], "arguments": written})
    return calls
