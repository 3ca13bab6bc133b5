"""The gateway's parsers of reasoning and tool calls."""

import json
import random

import pytest

from minedraft.gateway.formats.families import choose_format
from minedraft.gateway.formats.parsers import ForcedCallParser
from minedraft.gateway.formats.reader import Reader
from minedraft_client import ServerInfo
from support import fuzz_text
from support.fuzz_text import RESPONSE_TEMPLATE, SCHEMAS, output_format, parse, write
from support.templates import FAMILIES

CALL = '{"name": "f", "arguments": {"a": "é"}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
PARSED = ("f", '{"a": "é"}')


def parse_both_ways(make, text):
    whole = parse(make(), text)
    assert parse(make(), text, range(len(text))) == whole
    return whole


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", [fuzz_text.tool_calls, fuzz_text.reasoning])
def test_any_message_comes_back_as_it_went_in_however_it_is_cut(target, family):
    rng = random.Random(0)
    for _ in range(12):
        target(rng, family)


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", "\n<think>\nhm\n</think>\n\nyes", ("hm", "yes", [])),
        ("hermes", "<think>hm</think>\n    code\n", ("hm", "    code\n", [])),
        ("hermes", "<think>cut o", ("cut o", "", [])),
        ("hermes", f"ok\n<tool_call>\n{CALL}\n</tool_call>\n{TAGGED}\n", ("", "ok", [PARSED] * 2)),
        ("hermes", f"before {TAGGED} after", ("", "before  after", [PARSED])),
        ("hermes", f"Use <tool_call> so:\n{TAGGED}", ("", "Use <tool_call> so:", [PARSED])),
        ("hermes", f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [PARSED] * 2)),
        ("hermes", f"<tool_call>{CALL}<tool_call>{CALL}</tool_", ("", "", [PARSED] * 2)),
        ("hermes", f"<think>{TAGGED}</think>", (TAGGED, "", [])),
        ("hermes", TAGGED.replace("é", "</tool_call>"), ("", "", [("f", '{"a": "</tool_call>"}')])),
        ("hermes", TAGGED.replace('"é"', "[1.10, 1e400]"), ("", "", [("f", '{"a": [1.10, 1e400]}')])),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ("", "", [("f", '{"a": 1}')])),
        ("llama3", f"<|python_tag|>{CALL}; {CALL}", ("", "", [PARSED] * 2)),
        ("mistral_args", 'Hm.[TOOL_CALLS]f{"a": "é"}', ("", "Hm.", [PARSED])),
        ("glm", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>é</arg_value>\n</tool_call>", ("", "", [PARSED])),
        ("qwen_xml", "<tool_call><function=f><parameter=a>é</parameter></function>", ("", "", [PARSED])),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"a": "é"}<|call|>', ("", "", [PARSED])),
        ("harmony", "<|channel|>analysis<|message|>a<|end|>b<|end|><|start|>assistant<|chan", ("a<|end|>b", "", [])),
        ("own", '[THINK] hm[/THINK]\nok <function=f>{"a": "é"}</function>\n', ("hm", "ok", [PARSED])),
    ],
)
def test_calls_and_reasoning_are_separated_from_content(family, text, expected):
    assert parse_both_ways(lambda: output_format(family).parser(SCHEMAS), text) == expected


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "  plain <b> text\n"),
        ("hermes", "about <think> tags"),
        ("hermes", "a \n<tool_call> oops </tool_call>\n b"),
        ("hermes", ' <tool_call>{"name": "f", "argu'),
        ("hermes", '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000 + "]" * 5000),
        ("llama3", '{"name": "Ann", "parameters": {}}'),
        ("llama3", '{"name": "f"}'),
        ("llama3", f"Write {CALL}"),
        ("mistral_args", "[TOOL_CALLS] is a token [ARGS]"),
        ("glm", "<tool_call>word</tool_call>"),
        ("qwen_xml", "<tool_call>\n<function=f>\n<parameter=text>\ncut o"),
        ("gemma4", "<|tool_call>call:f{a:" + "[" * 5000),
        ("harmony", " to be <|end|> or not"),
        ("own", "a \n<function=f>{oops</function> b <function=f>"),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_looks_like_a_call_stays_as_it_was_written(family, text):
    assert parse_both_ways(lambda: output_format(family).parser(SCHEMAS), text) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 12\n", " 12\n"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "true", "true"),
        ({"$ref": "#/properties/a"}, '{"b": [1]}', {"b": [1]}),
    ],
)
def test_an_unquoted_value_gets_the_type_that_its_schema_gives(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    for family in ("qwen_xml", "glm"):
        ((_, arguments),) = parse(output_format(family).parser(schemas), write(family, calls=[("f", {"a": text})]))[2]
        assert json.loads(arguments) == {"a": value}


@pytest.mark.parametrize("allow_content", [False, True])
@pytest.mark.parametrize("reason", ["stop", "length"])
def test_a_forced_call_that_is_cut_off_is_left_out(allow_content, reason):
    for length in range(1, len(CALL)):
        parser = ForcedCallParser(["f"], allow_content=allow_content)
        assert parse(parser, f"{CALL}\n{CALL[:length]}", reason=reason) == ("", "", [PARSED])
        assert parser.finish_reason == "length"


@pytest.mark.parametrize("family", ["llama3", None])
def test_an_answer_in_json_streams_once_it_cannot_be_a_call(family):
    parser = output_format(family).parser(SCHEMAS) if family else ForcedCallParser(["f"], allow_content=True)
    texts = [[event.text for event in parser.feed(chunk, None)] for chunk in ('{"n', "ote", '"')]
    assert texts == [[], ['{"note'], ['"']]


def test_a_response_template_comes_first_unless_a_built_in_format_reads_the_same():
    def choose(template):
        sample = write("hermes", calls=[("sample", {"text": "x"})])
        return choose_format(ServerInfo(template_takes_tools=True, sample_call=sample, response_template=template))

    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    fields = {"tool_calls": calls, "content": {}, "thinking": {"open": "<think>", "close": "</think>"}}
    assert choose(RESPONSE_TEMPLATE).template
    assert choose({"start_anchor": "a", "fields": fields | {"thinking": {"open": "<hm>", "close": "</hm>"}}}).template
    for template in ({"start_anchor": "a", "fields": fields}, {"fields": "invalid"}):
        assert parse(choose(template).parser(SCHEMAS), TAGGED.replace("é", "</tool_call>"))[2]


def test_a_response_template_does_not_repeat_the_end_of_the_prompt():
    for prefix, expected in [("Yes, ", ("", "a[/THINK]b", [])), ("<|start|>assistant\n[THINK]", ("a", "b", []))]:
        assert parse(output_format("own").parser(SCHEMAS, prefix), "a[/THINK]b") == expected


@pytest.mark.parametrize("chunk", [5, None])
@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        ("hermes", "<think>", "word "),
        ("hermes", "a", "    "),
        ("hermes", '<tool_call>{"a": "', "word "),
        ("hermes", "", '<tool_call>{"a": "'),
        ("qwen_xml", "", "<tool_call><function=f><parameter=a>"),
        ("gemma4", "", '<|tool_call>call:f{a:<|"|>'),
        ("harmony", "", '<|end|><|channel|>x to=f<|message|>["'),
    ],
)
def test_parsing_takes_linear_time(monkeypatch, family, start, repeated, chunk):
    """Counts the characters that are read, and those that are copied when a chunk is added."""
    work, take, add = [], Reader._take, Reader.add
    monkeypatch.setattr(Reader, "_take", lambda self, length: work.append(length) or take(self, length))
    monkeypatch.setattr(
        Reader, "add", lambda self, text, final: add(self, text, final=final) or work.append(len(self._text))
    )
    text = start + repeated * 300
    parse(output_format(family).parser(SCHEMAS), text, range(0, len(text), chunk or len(text)))
    assert len(text) < sum(work) < 16 * len(text)
