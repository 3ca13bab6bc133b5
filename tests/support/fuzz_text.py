"""Fuzz targets for the parsers of tool calls and reasoning. Each function is one execution, and raises on a fault."""

import functools
import json
import re

import jinja2
from hypothesis import strategies as st

from minedraft.gateway.formats.events import Content, Reasoning, ToolCall
from minedraft.gateway.formats.families import choose_format
from minedraft.gateway.formats.parsers import ForcedCallParser
from minedraft_client import ServerInfo
from support.templates import DEEPSEEK, FAMILIES

_PLAIN = [
    "a",
    "word",
    " ",
    "  ",
    "\n",
    "\t",
    "é",
    "🦉",
    "<",
    ">",
    "|",
    "[",
    "]",
    "{",
    "}",
    '"',
    "\\",
    ",",
    ":",
    "1",
    "true",
]
_TAGS = [
    *("<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=text>", "</parameter>", "<think>"),
    *("</think>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|channel>thought", "<channel|>", "<|end|>"),
    *("<|call|>", "<|channel|>", "<|message|>", "<|start|>assistant", " to=functions.f", "<|python_tag|>", "```"),
    *("<|tool_call_begin|>", "<|tool_call_end|>", '{"name": "f", "arguments": ', "call:f{", *DEEPSEEK.values()),
]
# These formats do not escape strings, so a string that holds what follows a value cannot be written in them.
_AMBIGUOUS = {
    "qwen_xml": r"</parameter>\s*(<parameter=|</function>)",
    "glm": r"</arg_value>\s*(<arg_key>|</tool_call>)",
    "gemma4": r'<\|"\|>\s*[,}\]]',
}
_TYPES = {"text": "string", "count": "integer", "size": "number", "flag": "boolean", "none": "null", "data": "array"}
SCHEMAS = {"f": {"properties": {name: {"type": kind} for name, kind in _TYPES.items()}}, "get-time": {}}
# A checkpoint's own format, which no built-in one reads.
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open_pattern": r"\s*<function=(?P<name>\w+)>",
            "close": "</function>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def parse(parser, text, cuts=(), reason="stop"):
    """Feeds `text` in chunks. Returns the reasoning, the content, and each call's name and arguments."""
    edges = [0, *sorted(cuts), None]
    events = [
        event
        for start, end in zip(edges, edges[1:], strict=False)  # noqa: RUF007
        for event in parser.feed(text[start:end], reason if end is None else None)
    ]
    texts = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Content))
    return *texts, [(each.name, each.arguments) for each in events if isinstance(each, ToolCall)]


def message(content="", calls=(), reasoning=""):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"id": f"abcd0000{index}", "function": function} for index, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": tool_calls}


@functools.cache
def _writer(family):
    environment = jinja2.Environment()
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(FAMILIES[family].message)


def write(family, *arguments, **keywords):
    return _writer(family).render(m=message(*arguments, **keywords))


@functools.cache
def output_format(family):
    if family == "own":
        return choose_format(ServerInfo(response_template=RESPONSE_TEMPLATE))
    sample = write(family, calls=[("sample", {"text": "x"})])
    server = ServerInfo(template_takes_tools=True, chat_template=FAMILIES[family].template, sample_call=sample)
    return choose_format(server)


def _text(rng, pieces, limit=8):
    return "".join(rng.choices(pieces, k=rng.randint(0, limit)))


def _string(rng, family):
    while re.search(_AMBIGUOUS.get(family, "(?!)"), text := _text(rng, _PLAIN + _TAGS)):
        pass
    return text


def _calls(rng, family):
    def arguments():
        values = {
            "text": _string(rng, family),
            "count": rng.randint(-(2**70), 2**70),
            "size": rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30),
            "flag": rng.random() < 0.5,
            "none": None,
            "data": [{"a b": _text(rng, _PLAIN), "c": []}, 1],
        }
        return {name: values[name] for name in rng.sample(list(values), rng.randint(0, len(values)))}

    count = rng.randint(0, 3 if FAMILIES[family].parallel else 1)
    return [("f", arguments()) if rng.random() < 0.8 else ("get-time", {}) for _ in range(count)]


def _damaged(rng, text):
    for _ in range(rng.randint(0, 4)):
        start = rng.randint(0, len(text))
        end = rng.choice([start, start + rng.randint(1, 12), start, len(text)])
        text = text[:start] + _text(rng, _PLAIN + _TAGS, 3) + text[end:]
    return text


def _parse_any_way(rng, make, text):
    """Checks that chunking changes nothing and that no text is invented. Returns the parse."""
    whole = parse(make(), text)
    cuts = range(len(text)) if rng.random() < 0.3 else rng.choices(range(len(text) + 1), k=rng.randint(1, 12))
    assert parse(make(), text, cuts) == whole, (text, cuts)
    for part in whole[:2]:
        characters = iter(text)
        assert all(each in characters for each in part.replace("\n", "")), text
    return whole


def tool_calls(rng, family=None):
    family = family or rng.choice(list(FAMILIES))
    make = functools.partial(output_format(family).parser, SCHEMAS)
    calls = _calls(rng, family)
    content = _text(rng, _PLAIN).strip() if FAMILIES[family].content_with_calls or not calls else ""
    text = write(family, content, calls)
    _, parsed_content, parsed = _parse_any_way(rng, make, text)
    assert (parsed_content, [(name, json.loads(each)) for name, each in parsed]) == (content, calls), text

    text = "x" * (rng.random() < 0.3) + _damaged(rng, text)
    _, content, parsed = _parse_any_way(rng, make, text)
    has_other_markup = family == "harmony" or text.lstrip().startswith(("<think>", "[THINK]", "<|channel>thought"))
    assert parsed or has_other_markup or content == text, text

    lines = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    text = "\n".join(lines)
    text = text[: rng.randint(0, len(text))]
    _, content, parsed = _parse_any_way(rng, lambda: ForcedCallParser(SCHEMAS, allow_content=False), text)
    assert (content, len(parsed)) == ("", sum(line in lines for line in text.split("\n"))), text
    _parse_any_way(rng, lambda: ForcedCallParser(SCHEMAS, allow_content=True), _damaged(rng, text))

    text = "x" + _damaged(rng, '\n<function=f>{"text": "a"}</function>' * rng.randint(0, 2))
    _, content, parsed = _parse_any_way(rng, lambda: output_format("own").parser(SCHEMAS), text)
    assert parsed or "[THINK]" in text or content == text, text


def reasoning(rng, family=None):
    family = family or rng.choice(list(FAMILIES))
    opening, closing = FAMILIES[family].reasoning
    format_, schemas = output_format(family), rng.choice([SCHEMAS, {}])
    ends = ("<|end|>", "<|call|>") if family == "harmony" else (closing.strip(),)
    thought = "x" + _text(rng, [each for each in _PLAIN + _TAGS if each not in ends]).rstrip()
    pieces = _PLAIN if schemas else [each for each in _PLAIN + _TAGS if family != "harmony" or each not in ends]
    content = "y" + _text(rng, pieces)
    text = write(family, content, reasoning=thought)
    assert _parse_any_way(rng, lambda: format_.parser(schemas), text) == (thought, content, []), text
    if family != "harmony":  # the prompt opens the reasoning
        parsed = _parse_any_way(rng, lambda: format_.parser(schemas, opening), text.removeprefix(opening))
        assert parsed == (thought, content, []), text

    prefix, mid_text = rng.choice(["", opening, opening + "a", closing.strip()]), rng.random() < 0.3
    _parse_any_way(rng, lambda: format_.parser(schemas, prefix, mid_text=mid_text), _damaged(rng, text))
    text = _damaged(rng, f"[THINK]{thought}[/THINK]{content}")
    _parse_any_way(rng, lambda: output_format("own").parser(schemas), text)


TARGETS = {
    "tool-calls": (st.randoms(use_true_random=True), tool_calls),
    "reasoning": (st.randoms(use_true_random=True), reasoning),
}
