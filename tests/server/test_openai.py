"""The OpenAI gateway in front of a real server, called through the official SDK."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from minedraft.engine.metrics import definitions as names
from minedraft_client import Client
from support.schemas import SCHEMAS
from support.servers import gateway_for

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
ENDLESS = {"model": "tiny", "n": 16, "max_tokens": 2000, "extra_body": {"ignore_eos": True}}


class Place(pydantic.BaseModel):
    north: bool


class Weather(pydantic.BaseModel):
    place: Place  # so that its schema has a $ref


TOOLS = [openai.pydantic_function_tool(Weather, name="weather"), {"type": "function", "function": {"name": "time"}}]


@pytest.fixture
def sdk(gateway_url):
    with openai.OpenAI(base_url=gateway_url, api_key="none", max_retries=0) as client:
        yield client


def streamed(sdk, **request):
    """Streams a chat completion, and returns what the SDK assembles from its chunks."""
    with sdk.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def whole(sdk, **request):
    return sdk.chat.completions.create(**request)


def test_only_the_served_model_is_listed(sdk):
    assert [(model.id, model.max_model_len) for model in sdk.models.list()] == [("tiny", 8448)]
    assert sdk.models.retrieve("tiny").object == "model"


@pytest.mark.parametrize("ask", [whole, streamed])
def test_chat_returns_the_targets_text_with_usage_and_logprobs(sdk, tiny_oracle, ask):
    prompt = tiny_oracle.chat("Hi")
    ids = tiny_oracle.greedy(prompt, 20)
    answer = ask(sdk, messages=HI, logprobs=True, top_logprobs=3, **GREEDY)
    (choice,), usage = answer.choices, answer.usage
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        tiny_oracle.decode(ids),
        "length",
    )
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 20, len(prompt) + 20)
    drafts = usage.completion_tokens_details
    assert drafts.accepted_prediction_tokens > 0 and drafts.rejected_prediction_tokens > 0
    expected = tiny_oracle.logits(prompt, ids).log_softmax(1).topk(3).values
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    tops = [top.logprob for each in choice.logprobs.content for top in each.top_logprobs]
    assert tops == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("ask", [whole, streamed])
def test_choices_end_each_for_its_own_reason(sdk, tiny_server, ask):
    sampling = {"n": 6, "seed": 2, "temperature": 2, "logit_bias": {2: 5}, "max_tokens": 12}
    with Client(tiny_server.grpc) as client:
        expected = [(choice.text, choice.finish_reason) for choice in client.chat(HI, **sampling).choices]
    answer = ask(sdk, model="tiny", messages=HI, max_completion_tokens=sampling.pop("max_tokens"), **sampling)
    assert [(choice.message.content or "", choice.finish_reason) for choice in answer.choices] == expected
    assert {reason for _, reason in expected} == {"stop", "length"}


def test_completions_take_text_tokens_and_several_prompts(sdk, tiny_oracle, slow_generation):
    expected = [tiny_oracle.decode(tiny_oracle.greedy(tiny_oracle.encode(text), 20)) for text in ("one", "two")]
    answer = sdk.completions.create(prompt=["one", "two"], n=2, echo=True, **GREEDY)
    assert [each.text for each in answer.choices] == ["one" + expected[0]] * 2 + ["two" + expected[1]] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (6, 80)

    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": 2}
    *chunks, last = sdk.completions.create(prompt=tiny_oracle.encode("one"), **options, **GREEDY)
    assert len(chunks) > 1 and "".join(chunk.choices[0].text for chunk in chunks) == expected[0]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert sum(len(chunk.choices[0].logprobs.token_logprobs) for chunk in chunks) == last.usage.completion_tokens == 20


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}], ids=["required", "named"]
)
def test_a_forced_tool_call_is_valid_and_can_be_sent_back_with_its_result(sdk, ask, choice):
    tools = TOOLS if ask is whole else TOOLS[:1]  # the SDK's stream wants only strict tools
    request = {"model": "tiny", "tools": tools, "temperature": 0}
    (answer,) = ask(sdk, messages=HI, tool_choice=choice, logit_bias={2: 100}, **request).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content) == ("tool_calls", None) and call.id.startswith("call_")
    assert (
        call.function.name == "time"
        if call.function.arguments == "{}"
        else Weather.model_validate_json(call.function.arguments)
    )
    history = [*HI, answer.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert whole(sdk, messages=history, max_tokens=1, **request).usage.prompt_tokens > 400


@pytest.mark.parametrize("ask", [whole, streamed])
def test_reasoning_and_calls_in_the_hermes_format_are_separated(sdk, ask):
    """A `choice` constraint with one option forces the random model to produce this text."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"place": {"north": true}}}\n</tool_call>'
    said = {"structured_outputs": {"choice": [f"<think>\nIs it cold?\n</think>\n\nLet me look.\n{call}\n{call}"]}}
    (answer,) = ask(sdk, model="tiny", messages=HI, tools=TOOLS[:1], extra_body=said).choices
    assert (answer.message.reasoning_content, answer.message.content) == ("Is it cold?", "Let me look.")
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in answer.message.tool_calls]
    assert (calls, answer.finish_reason) == ([("weather", {"place": {"north": True}})] * 2, "tool_calls")


def test_a_response_format_together_with_tools_allows_either(sdk):
    request = {
        "model": "tiny",
        "messages": HI,
        "tools": TOOLS[:1],
        "response_format": Place,
        "logit_bias": {2: 100},
    }
    answer = sdk.chat.completions.parse(n=32, seed=0, temperature=50, **request)
    kinds = {
        type(each.message.parsed or each.message.tool_calls[0].function.parsed_arguments) for each in answer.choices
    }
    assert kinds == {Place, Weather}


@pytest.mark.slow
def test_seeded_requests_match_their_schemas_and_give_the_same_tokens_with_speculation(sdk, tiny_server):
    def ask(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        request = {"response_format": wanted, "seed": seed, "temperature": seed % 3 * 0.6, "max_tokens": 100}
        messages = [{"role": "user", "content": f"Question {seed}"}]
        direct, answer = client.chat(messages, **request), whole(sdk, model="tiny", messages=messages, **request)
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
            direct.text,
            direct.finish_reason,
        )
        if direct.finish_reason == "stop":
            jsonschema.validate(json.loads(direct.text), schema)
        return direct

    answers = {}
    with Client(tiny_server.grpc) as client, ThreadPoolExecutor(16) as pool:
        for mode in ("plain", "parallel"):
            with tiny_server.in_mode(mode):
                answers[mode] = list(pool.map(ask, range(50)))
    assert [each.token_ids for each in answers["parallel"]] == [each.token_ids for each in answers["plain"]]
    assert sum(each.finish_reason == "stop" for each in answers["plain"]) >= 40
    assert all(each.accepted_tokens for each in answers["parallel"]) and not any(
        each.draft_tokens for each in answers["plain"]
    )


def test_the_ensemble_takes_tensorrt_llms_guided_decoding_inputs(tiny_server):
    guide = {
        "guided_decoding_guide_type": "regex",
        "guided_decoding_guide": "[0-9]{4}",
        "exclude_input_in_output": True,
    }
    text = tiny_server.generate("ensemble", text_input="x", max_tokens=9, **guide)[1]["text_output"]
    assert len(text) == 4 and text.isdecimal()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "param", "code"),
    [
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"top_p": 3}, 400, "top_p", None),
        ({"messages": []}, 400, "messages", None),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, 400, "messages", "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "x" * (17 << 20)}]}, 413, None, None),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "what"}}}},
            400,
            "response_format",
            None,
        ),
        ({"tool_choice": "required"}, 400, "tool_choice", None),
        (
            {
                "tool_choice": "required",
                "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": 5}}}],
            },
            400,
            "tools[0]",
            None,
        ),
        ({"extra_body": {"colour": "red"}}, 400, "colour", None),
    ],
    ids=range(9),
)
def test_errors_have_openais_format_and_status_codes(sdk, stream, change, status, param, code):
    with pytest.raises(openai.APIStatusError) as caught:
        sdk.chat.completions.create(**{"model": "tiny", "messages": HI, "stream": stream} | change)
    error = caught.value
    assert (error.status_code, error.type, error.param, error.code) == (status, "invalid_request_error", param, code)


def test_an_unknown_route_gives_404_and_an_unreachable_server_503(sdk):
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        sdk.embeddings.create(model="tiny", input="x")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with (
            gateway_for(f"grpc://127.0.0.1:{unused.getsockname()[1]}") as url,
            pytest.raises(openai.InternalServerError) as caught,
        ):
            sdk.with_options(base_url=url).completions.create(model="tiny", prompt="x")
    assert (caught.value.status_code, caught.value.type) == (503, "server_error")


def test_a_client_that_disconnects_frees_its_blocks(sdk, tiny_server, slow_generation):
    before = tiny_server.settled()
    with sdk.chat.completions.create(messages=HI, stream=True, **ENDLESS) as stream:
        next(iter(stream))
    with pytest.raises(openai.APITimeoutError):
        sdk.completions.create(prompt=["a", "b"], timeout=1, **ENDLESS)
    after = tiny_server.settled()
    assert after.get(names.FINISHED, "abort") - before.get(names.FINISHED, "abort") == 3 * 16
    assert after.get(names.BLOCKS_USED) == 0
