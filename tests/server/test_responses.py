"""The Responses API in front of a real server, called through OpenAI's SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.http import call
from support.scripted import ENDS_SOON, REASONS_AND_CALLS, SCHEMA, saying

TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
GREEDY = {"model": "tiny", "temperature": 0, "max_output_tokens": 20, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def sdk(gateway_url):
    with openai.OpenAI(base_url=gateway_url, api_key="none", max_retries=0) as client:
        yield client


def whole(sdk, **request):
    return Response.model_validate_json(sdk.responses.with_raw_response.create(**request).text)


def streamed(sdk, **request):
    """Returns the final response, after checking it against the events and what the SDK assembles from them."""
    with sdk.responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in response.output]
    return response


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_response_has_the_targets_text_usage_and_logprobs(sdk, tiny_oracle, ask):
    prompt = tiny_oracle.chat("Hi")
    ids = tiny_oracle.greedy(prompt, 20)
    response = ask(sdk, input="Hi", top_logprobs=2, metadata={"a": "b"}, **GREEDY)
    assert (response.output_text, response.metadata) == (tiny_oracle.decode(ids), {"a": "b"})
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(prompt), 20)
    expected = tiny_oracle.logits(prompt, ids).log_softmax(1).max(1).values.tolist()
    assert [each.logprob for each in response.output[0].content[0].logprobs] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_tool_loop_gives_the_model_the_prompt_that_chat_completions_would(sdk, gateway_url, ask):
    request = {"model": "tiny", "tools": TOOLS, "instructions": "Be brief."}
    first = ask(sdk, input="Hi", extra_body=saying(REASONS_AND_CALLS), **request)
    reasoning, message, *calls = first.output
    assert (reasoning.content[0].text, message.content[0].text, first.status) == (
        "Is it cold?",
        "Let me look.",
        "completed",
    )
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [("weather", {"north": True})] * 2
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    tool_calls = [{"id": each.call_id, "function": {"name": each.name, "arguments": each.arguments}} for each in calls]
    chat = {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Let me look.", "reasoning": "Is it cold?", "tool_calls": tool_calls},
            *({"role": "tool", "tool_call_id": each.call_id, "content": "snow"} for each in calls),
        ],
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
    }
    expected = call(gateway_url, "/tokenize", chat).json["count"]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "snow"} for each in calls]
    question, references = {"role": "user", "content": "Hi"}, [{"id": item.id} for item in first.output]
    for history in (
        {"input": [question, *(item.to_dict() for item in first.output), *results]},
        {"input": [question, *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        last = ask(sdk, extra_body=saying("It snows."), **history, **request)
        assert (last.output_text, last.usage.input_tokens) == ("It snows.", expected)
        assert sdk.responses.input_tokens.count(**history, **request).input_tokens == expected


def test_every_event_has_the_type_that_the_sdk_declares(gateway_url):
    request = {"input": "Hi", "tools": TOOLS, "stream": True, "top_logprobs": 1, **saying(REASONS_AND_CALLS)}
    reply, adapter = call(gateway_url, "/v1/responses", request), pydantic.TypeAdapter(ResponseStreamEvent)
    kinds = [adapter.validate_python(event).type for event in reply.events]
    assert (kinds[0], kinds[-1], len(set(kinds))) == ("response.created", "response.completed", 13)
    assert [line[7:] for line in reply.body.decode().splitlines() if line.startswith("event: ")] == kinds


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
    ],
    ids=["required", "named", "allowed"],
)
def test_a_forced_call_matches_its_schema(sdk, choice):
    (item,) = whole(sdk, model="tiny", input="Hi", tools=TOOLS, tool_choice=choice, extra_body=ENDS_SOON).output
    assert (item.type, item.name, list(json.loads(item.arguments))) == ("function_call", "weather", ["north"])


def test_structured_output_is_parsed_by_the_sdk(sdk):
    class Place(pydantic.BaseModel):
        north: bool

    assert isinstance(sdk.responses.parse(model="tiny", input="Hi", text_format=Place).output_parsed, Place)


def test_stored_responses_chain_and_can_be_read_and_deleted(sdk, tiny_oracle):
    first = whole(sdk, model="tiny", input="a", instructions="only once", extra_body=saying("b"))
    second = whole(sdk, model="tiny", input="c", previous_response_id=first.id, extra_body=saying("d"))
    assert sdk.responses.retrieve(first.id).output_text == "b"
    sdk.responses.delete(first.id)
    third = whole(sdk, input="e", previous_response_id=second.id, store=False, **GREEDY)
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate("abcde")]
    prompt = tiny_oracle.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert third.output_text == tiny_oracle.decode(tiny_oracle.greedy(tiny_oracle.encode(prompt), 20))
    for gone in (first.id, third.id):
        with pytest.raises(openai.NotFoundError) as caught:
            whole(sdk, input="f", previous_response_id=gone, **GREEDY)
        assert caught.value.code == "previous_response_not_found"


def test_truncation_keeps_the_end_of_a_long_input(sdk):
    response = whole(
        sdk, model="tiny", input="x" * 9000, truncation="auto", max_output_tokens=8400, extra_body=ENDS_SOON
    )
    assert response.usage.input_tokens == 48


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": "x" * 9000}, "input"),
        ({"input": []}, "input"),
        ({"prompt_logprobs": 1}, "prompt_logprobs"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "what"}}}}, "text.format"),
        ({"background": True}, "background"),
        ({"n": 2}, "n"),
    ],
    ids=range(9),
)
def test_an_error_names_the_field_as_this_api_does(gateway_url, change, param):
    reply = call(gateway_url, "/v1/responses", {"input": "Hi", "stream": True} | change)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert reply.json["error"]["message"].startswith(param)
