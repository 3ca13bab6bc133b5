#!/usr/bin/env python3
"""Check that the gateway reads back the reasoning, content and tool calls that a chat template writes.

Each template renders some messages of an assistant. The gateway's parser then reads that text whole, one character at
a time, and cut in two at every place. It needs no weights and no server, and exits with 1 if anything differs.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from minedraft.bench.report import table
from minedraft.engine.inputs.chat import describe_template, render_chat
from minedraft.gateway.formats.events import Content, Reasoning, ToolCall
from minedraft.gateway.formats.families import choose_format
from minedraft.gateway.prepared_chat import PreparedChat
from minedraft_client import ServerInfo

Json = dict[str, Any]
Parts = tuple[str, str, list[tuple[str, Json]]]  # reasoning, content, and each call's name and arguments

_QUESTION = {"role": "user", "content": "What is the weather?"}
_TYPES = {"city": "string", "code": "string", "days": "integer", "metric": "boolean", "hours": "array", "at": "object"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _PARAMETERS}}
    for name in ("get_weather", "get-time")
]
_TYPED = {"city": "Zürich 🦉", "code": "12", "days": 3, "metric": True, "hours": [1, "a"], "at": {"x": 1.5}}
_AWKWARD = {"city": 'a "b" \\ <c>\n  </tool_call> [TOOL_CALLS] }'}
_THOUGHT = "It needs a tool.\n\n1 < 2, so <tool_call> may help."
_MESSAGES: list[Parts] = [
    ("", "It is mild.\n\n    {a: [1]}", []),
    (_THOUGHT, "It is mild.", []),
    ("", "", [("get_weather", _TYPED)]),
    ("", "", [("get-time", {})]),
    (_THOUGHT, "", [("get_weather", _AWKWARD)]),
    ("", "I will look.", [("get_weather", _TYPED)]),
    (_THOUGHT, "", [("get_weather", _TYPED), ("get-time", _AWKWARD)]),
]
# The server stops at these, and at the tokenizer's EOS, so the parser never sees them.
_END_TOKENS = ("<|call|>", "<|tool_response>", "<|observation|>", "<|eom_id|>", "<eos>")


class Template:
    """A chat template, and what the gateway makes of it."""

    def __init__(self, path: Path) -> None:
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
            bos_token="<bos>",
            eos_token="<eos>",
            chat_template=path.read_text(encoding="utf-8-sig"),
        )
        options = {"enable_thinking": True}
        self.server = ServerInfo(**describe_template(self._tokenizer, options))
        self._chat = PreparedChat(self.server, [_QUESTION], {}, tools=_TOOLS, template_options=options)
        self._prompt = self._render()
        self._turn_end = self._render({"role": "assistant", "content": "ANSWER"}).rpartition("ANSWER")[2].strip()

    def write(self, parts: Parts) -> tuple[str, Parts]:
        """Returns the text that a model would generate for a message, and the parts that the template kept."""
        reasoning, content, calls = parts
        tool_calls = [
            {"id": f"abcd0000{index}", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
        whole = self._render(
            {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}
        )
        prompt, opened = self._prompt, choose_format(self.server).open_reasoning(self.server.generation_prompt)
        if opened and not whole.startswith(prompt.rstrip()):
            # The prompt opens reasoning that the template drops from earlier turns. A model has to close it.
            rest = whole.removeprefix(prompt.rstrip().removesuffix(opened[0])).lstrip().removeprefix(opened[1])
            text = reasoning + opened[1] + rest
        else:
            text = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071 (these are not paths)
        for end in filter(None, (*_END_TOKENS, self._turn_end)):
            # In Harmony, what ends the answer differs from what ends reasoning, so the first one ends the turn.
            text = text.partition(end)[0]
        if calls and content and choose_format(self.server).harmony:  # its template writes this text as reasoning
            reasoning, content = content, ""
        kept_calls = [call for call in calls if call[0] in text]
        return text, (reasoning * (reasoning in text), content * (content in text), kept_calls)

    def read(self, text: str, cuts: Sequence[int]) -> Parts:
        parser, edges = self._chat.parser(), [0, *cuts, None]
        events = [
            event
            for start, end in pairwise(edges)
            for event in parser.feed(text[start:end], "stop" if end is None else None)
        ]
        return (
            "".join(each.text for each in events if isinstance(each, Reasoning)),
            "".join(each.text for each in events if isinstance(each, Content)),
            [(each.name, json.loads(each.arguments)) for each in events if isinstance(each, ToolCall)],
        )

    def _render(self, answer: Json | None = None) -> str:
        options = {**self._chat.parameters["chat_template_kwargs"], "add_generation_prompt": answer is None}
        return render_chat(self._tokenizer, [*self._chat.messages, *filter(None, [answer])], options)


def all_cuts(length: int) -> Iterator[Sequence[int]]:
    yield from ([], range(1, length))
    yield from ([cut] for cut in range(1, length))


def check(path: Path) -> tuple[list[str], bool]:
    """Returns the template's row of the table, and whether it passed. Prints each message that differs."""
    template, written, failures = Template(path), [], 0
    for parts in _MESSAGES:
        text, kept = template.write(parts)
        written.append(kept)
        for cuts in all_cuts(len(text)):
            if (read := template.read(text, cuts)) != kept:
                print(f"{path.name}, cut at {cuts}:\n  text {text!r}\n  wrote {kept}\n  read  {read}")
                failures += 1
                break
    chosen = choose_format(template.server)
    counts = [sum(bool(kept[0]) for kept in written), sum(len(kept[2]) for kept in written), failures]
    row = [path.name, "harmony" if chosen.harmony else chosen.calls.name, *map(str, counts)]
    return row, counts[1] > 0 and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a checkpoint's chat_template.jinja")
    rows, passed = zip(*map(check, parser.parse_args().files), strict=True)
    print(table(["Template", "Format", "Reasoning blocks written", "Calls written", "Messages that differ"], [*rows]))
    if not all(passed):
        raise SystemExit("A template's text was not read back.")


if __name__ == "__main__":
    main()
