"""Parsing answers, and putting tools into a conversation."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minedraft.engine.chat import describe_template
from minedraft.gateway.bodies import ChatBody
from minedraft.gateway.chat import ChatJob
from minedraft.gateway.parsing import ForcedParser, HermesParser
from minedraft_client import Choice, ServerInfo
from support import models

CALL = '{"name": "f", "arguments": {"a": "é"}}'
PARSED = {"name": "f", "arguments": '{"a": "é"}'}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def parse(parser, chunks):
    pieces = [parser.feed(chunk, final=index == len(chunks)) for index, chunk in enumerate(chunks, 1)]
    reasoning, content = ("".join(getattr(piece, name) for piece in pieces) for name in ("reasoning", "content"))
    return reasoning, content, [call for piece in pieces for call in piece.calls]


def hermes():
    return HermesParser(with_calls=True, thinking=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  plain <b> text\n", ("", "  plain <b> text\n", [])),
        ("\n<think>\nhm\n</think>\n\nyes", ("hm", "yes", [])),
        ("<think>cut o", ("cut o", "", [])),
        ("about <think> tags", ("", "about <think> tags", [])),
        (f"ok\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", ("", "ok", [PARSED] * 2)),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", ("", "", [PARSED] * 2)),
        (f"<tool_call>{CALL}", ("", "", [PARSED])),
        ('<tool_call>{"name": "f", "argu', ("", '<tool_call>{"name": "f", "argu', [])),
        ("<tool_call>oops</tool_call>", ("", "<tool_call>oops</tool_call>", [])),
        (f"<think><tool_call>{CALL}</tool_call></think>", (f"<tool_call>{CALL}</tool_call>", "", [])),
    ],
)
def test_the_hermes_format_whole_and_by_the_letter(text, expected):
    assert parse(hermes(), [text]) == parse(hermes(), list(text)) == expected


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "<", "text", '{"name": "g"}']


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8), st.lists(st.integers(0, 120), max_size=8))
def test_chunking_never_changes_the_parse(fragments, cuts):
    text, edges = "".join(fragments), [0, *sorted(cuts), None]
    chunks = [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    for make in (hermes, lambda: ForcedParser(["f"])):
        assert parse(make(), chunks) == parse(make(), [text])


def test_forced_calls_and_the_content_that_may_stand_in_their_place():
    assert parse(ForcedParser(["f"]), list(f"{CALL}\n{CALL}\n{CALL[:30]}")) == ("", CALL[:30], [PARSED] * 2)
    parser = ForcedParser(["f"])
    assert [parser.feed(text, final=False).content for text in ('{"name": "', "Ann", '"')] == ["", '{"name": "Ann', '"']


def test_a_template_that_opens_the_reasoning_and_takes_tools_is_recognised():
    tokenizer = models.byte_tokenizer()
    assert not describe_template(tokenizer, {})["template_takes_tools"]
    tokenizer.chat_template = "{{ tools | tojson }}" + models.TEMPLATE + "{% if enable_thinking %}<think>\n{% endif %}"
    for thinking in (True, False):
        server = ServerInfo(**describe_template(tokenizer, {"enable_thinking": thinking}))
        call = {"id": "1", "type": "function", "function": dict(PARSED)}
        job = ChatJob(
            "m",
            ChatBody(messages=[{"role": "assistant", "content": None, "tool_calls": [call]}], tools=TOOLS),
            {},
            server,
        )
        assert job.parameters["chat_template_kwargs"] == {"tools": TOOLS}
        assert job.prompts[0][0]["tool_calls"][0]["function"] == json.loads(CALL)
        message = job.whole_choice(0, 0, Choice("hm</think>yes", [5], "stop", None))["message"]
        assert (message.get("reasoning"), message["content"]) == (
            ("hm", "yes") if thinking else (None, "hm</think>yes")
        )
