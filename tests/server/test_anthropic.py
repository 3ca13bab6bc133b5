"""Anthropic's Messages API in front of a real server, called through its SDK."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.http import call
from support.scripted import ENDS_SOON, REASONS_AND_CALLS, SCHEMA, saying

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "weather", "input_schema": SCHEMA}]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def sdk(gateway_url):
    with anthropic.Anthropic(base_url=gateway_url.removesuffix("/v1"), api_key="none", max_retries=0) as client:
        yield client


def whole(sdk, max_tokens=500, **request):
    return Message.model_validate(sdk.messages.create(model="tiny", max_tokens=max_tokens, **request).to_dict())


def streamed(sdk, max_tokens=500, **request):
    with sdk.messages.stream(model="tiny", max_tokens=max_tokens, **request) as stream:
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize("prefill", ["", "Well,"])
def test_a_message_has_the_targets_text_and_continues_a_prefill(sdk, tiny_oracle, ask, prefill):
    prompt = tiny_oracle.chat("Hi") + tiny_oracle.encode(prefill)
    message = ask(sdk, 20, messages=[*HI, {"role": "assistant", "content": prefill}], extra_body=GREEDY)
    assert [block.text for block in message.content] == [tiny_oracle.decode(tiny_oracle.greedy(prompt, 20))]
    assert (message.stop_reason, prompt_tokens(message), message.usage.output_tokens) == ("max_tokens", len(prompt), 20)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_gives_the_model_the_prompt_that_chat_completions_would(sdk, gateway_url, ask):
    request = {
        "tools": TOOLS,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    }
    first = ask(sdk, messages=HI, extra_body=saying(REASONS_AND_CALLS), **request)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Is it cold?", "Let me look.", "tool_use")
    assert [(each.name, each.input) for each in calls] == [("weather", {"north": True})] * 2 and thinking.signature

    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "snow"} for each in calls]
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = ask(sdk, messages=history, extra_body=saying("It snows."), **request)
    assert (last.content[0].text, last.stop_reason) == ("It snows.", "end_turn") and last.usage.cache_read_input_tokens

    tool_calls = [{"id": each.id, "function": {"name": "weather", "arguments": '{"north": true}'}} for each in calls]
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HI,
            {"role": "assistant", "content": "Let me look.", "reasoning": "Is it cold?", "tool_calls": tool_calls},
            *({"role": "tool", "tool_call_id": each.id, "content": "snow"} for each in calls),
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    }
    counted = sdk.messages.count_tokens(model="tiny", messages=history, **request).input_tokens
    assert counted == prompt_tokens(last) == call(gateway_url, "/tokenize", chat).json["count"]


def test_every_event_has_the_type_that_the_sdk_declares(gateway_url):
    request = {"messages": HI, "max_tokens": 500, "tools": TOOLS, "stream": True, **saying(REASONS_AND_CALLS)}
    reply, adapter = call(gateway_url, "/v1/messages", request), pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_python(event) for event in reply.events]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop") and b"[DONE]" not in reply.body
    for kind in ("content_block_start", "content_block_stop"):
        assert [event.index for event in events if event.type == kind] == [0, 1, 2, 3]


@pytest.mark.parametrize("ask", [whole, streamed])
def test_the_stop_sequence_is_reported(sdk, ask):
    message = ask(sdk, messages=HI, stop_sequences=["four", "two"], extra_body=saying("one two three"))
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "two")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}], ids=["any", "named"])
def test_a_forced_call_matches_its_schema(sdk, choice):
    (block,) = whole(sdk, messages=HI, tools=TOOLS, tool_choice=choice, extra_body=ENDS_SOON).content
    assert (block.name, list(block.input)) == ("weather", ["north"])


def test_structured_output_is_parsed_by_the_sdk(sdk):
    class Place(pydantic.BaseModel):
        north: bool

    message = sdk.messages.parse(model="tiny", max_tokens=50, messages=HI, output_format=Place)
    assert isinstance(message.parsed_output, Place)


@pytest.mark.parametrize(
    ("change", "status", "kind", "start"),
    [
        ({"model": "other"}, 404, "not_found_error", "the model"),
        ({"max_tokens": -1}, 400, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": ["x" * 2000]}, 400, "invalid_request_error", "stop_sequences"),
        ({"messages": [{"role": "user", "content": [{"type": "other"}]}]}, 400, "invalid_request_error", "messages[0]"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "tools[0].type"),
        ({"system": "x" * (17 << 20)}, 413, "request_too_large", "the body"),
    ],
    ids=range(6),
)
def test_errors_have_anthropics_format(sdk, change, status, kind, start):
    with pytest.raises(anthropic.APIStatusError) as caught:
        sdk.messages.create(**{"model": "tiny", "max_tokens": 1, "messages": HI, "stream": True} | change)
    error = caught.value
    assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
    assert error.body["error"]["message"].startswith(start) and error.request_id
