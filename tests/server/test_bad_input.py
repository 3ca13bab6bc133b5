"""Malformed, extreme and oversized requests are rejected, and harm no other request."""

import contextlib
import http.client
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minedraft.engine.inputs import limits, structured
from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.engine.metrics import definitions as names
from minedraft.gateway.apis.chat import ChatBody
from minedraft.gateway.apis.completions import CompletionBody
from minedraft_client import Client, InvalidRequestError
from support.http import call
from support.scripted import ENDS_SOON

scalars = st.sampled_from(
    [
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        20,
        128,
        259,
        260,
        2**31,
        2**64,
        -(2**63),
        1e-5,
        1e-30,
        1e6,
        1e308,
        "",
        "\x00",
        "nan",
        "{",
    ]
) | st.text(max_size=6)
words = st.sampled_from(
    ["type", "json", "regex", "choice", "grammar", "role", "content", "function", "name", "5", "tool_calls", "$ref"]
)
values = st.recursive(
    scalars | words, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3), max_leaves=6
)
extremes = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from([1e-5, 1e6]),
        "top_p": st.just(1e-30),
        "top_k": st.sampled_from([1, 2**31]),
        "min_p": st.just(1),
        "repetition_penalty": st.sampled_from([1e-3, 1e3]),
        "frequency_penalty": st.just(-2),
        "n": st.just(limits.MAX_CHOICES),
        "logit_bias": st.just({str(id_): -100 for id_ in range(260)}),
        "stop": st.just(["x" * limits.MAX_STOP_STRING_LENGTH] * 20),
        "min_tokens": st.just(16),
        "seed": st.just(2**64 - 1),
        "guided_regex": st.sampled_from(
            ["(a|b)*a(a|b){200}", "[^\\s\\S]", "x{1000000}", "a?" * 50_000, "(", "\\p{Han}+"]
        ),
    },
)


def arbitrary_values_for(*keys):
    """A strategy for objects that give up to two of `keys` arbitrary JSON values."""
    return st.dictionaries(st.sampled_from(sorted(keys)), values, max_size=2)


PARAMETERS = (*SamplingParameters.__struct_fields__, *structured.KEYS, "id", "best_of")
prompts = st.one_of(
    st.fixed_dictionaries({"text_input": st.text(max_size=20) | st.just("y" * 9000)}),
    st.fixed_dictionaries({"input_ids": st.lists(st.integers(-1, 260), max_size=4)}),
    st.fixed_dictionaries(
        {
            "messages": values.map(json.dumps)
            | st.lists(arbitrary_values_for("role", "content", "tool_calls"), max_size=2).map(json.dumps)
        }
    ),
)


@contextlib.contextmanager
def beside_a_healthy_stream(server, oracle):
    """Repeats a valid request during the block, and checks that it is unharmed and that no block leaks."""
    expected, stop = oracle.greedy([9, 8, 7], 200), threading.Event()

    def stream():
        with Client(server.grpc, timeout=120) as client:
            while True:
                assert client.generate([9, 8, 7], temperature=0, max_tokens=200, ignore_eos=True).token_ids == expected
                if stop.is_set():
                    return

    before = server.settled()
    with ThreadPoolExecutor(1) as pool:
        healthy = pool.submit(stream)
        try:
            yield
        finally:
            stop.set()
        healthy.result()
    after = server.settled()
    assert (after.get(names.FAILURES), after.get(names.BLOCKS_USED)) == (before.get(names.FAILURES), 0)


@pytest.mark.slow
def test_any_request_gets_an_answer_or_invalid_arg(tiny_server, tiny_oracle, gateway_url):
    seen = Counter()

    @settings(max_examples=120)
    @given(prompts, extremes, arbitrary_values_for(*PARAMETERS))
    def to_triton(prompt, extreme, arbitrary):
        body = {**prompt, "stream": True, "sampling_parameters": json.dumps(extreme | arbitrary)}
        with tiny_server.post("orchestrator", body, "generate_stream") as response:
            first = response.readline().decode()
        assert (response.status, "INVALID_ARG: " in first) in ((200, False), (400, True)), first
        seen["triton", response.status] += 1

    @settings(max_examples=120)
    @given(
        st.booleans(),
        arbitrary_values_for(*PARAMETERS, *ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, "timeout"),
    )
    def to_gateway(chat, arbitrary):
        usual = {"messages": [{"role": "user", "content": "Hi"}]} if chat else {"prompt": "Hi"}
        with contextlib.closing(http.client.HTTPConnection(urlsplit(gateway_url).netloc, timeout=60)) as connection:
            connection.request(
                "POST", f"/v1/{'chat/' * chat}completions", json.dumps(usual | arbitrary | {"stream": True})
            )
            response = connection.getresponse()
            assert response.status == 200 or json.loads(response.read())["error"]["type"] == "invalid_request_error"
        seen["gateway", response.status] += 1

    with beside_a_healthy_stream(tiny_server, tiny_oracle):
        to_triton()
        to_gateway()
    assert all(seen[api, status] >= 5 for api in ("triton", "gateway") for status in (200, 400)), seen


def places(value, path=()):
    """The path of every value inside this JSON."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, child in children for found in ((*path, key), *places(child, (*path, key)))]


FUNCTION = {"name": "f", "arguments": "{}"}
TEXT = [{"type": "text", "text": "a"}]
FULL_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "function_call": FUNCTION},
            {"role": "function", "content": "b"},
            {"role": "assistant", "reasoning": "c", "tool_calls": [{"id": "1", "function": FUNCTION}]},
            {"role": "tool", "tool_call_id": "1", "content": "d"},
        ],
        "functions": [{"name": "f", "parameters": {}}],
        "documents": [{"text": "e"}],
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "id": "r", "summary": TEXT},
            {"type": "function_call", "call_id": "1", **FUNCTION},
            {"type": "function_call_output", "call_id": "1", "output": TEXT},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
        "text": {"format": {"type": "json_schema", "schema": {}}},
        "previous_response_id": None,
        "top_logprobs": 1,
        "max_output_tokens": 1,
    },
    "/v1/messages": {
        "system": TEXT,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": TEXT}]},
            {"role": "assistant", "content": "b"},
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
        "max_tokens": 1,
    },
    "/tokenize": {"prompt": "a", "messages": [], "add_special_tokens": True},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.slow
@pytest.mark.parametrize("route", FULL_BODIES)
def test_any_value_anywhere_in_a_body_gets_an_answer_or_a_client_error(gateway_url, route):
    assert call(gateway_url, route, FULL_BODIES[route]).status == 200

    @settings(max_examples=150)
    @given(st.sampled_from(places(FULL_BODIES[route])), values)
    def send(path, value):
        body = parent = json.loads(json.dumps(FULL_BODIES[route]))
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        reply = call(gateway_url, route, body | ENDS_SOON)
        assert reply.status == 200 or (reply.status in (400, 404) and reply.json["error"]["message"]), reply.body

    send()


def peak_growth(server, work):
    """How many bytes each server process's peak memory grows by during `work()`."""
    server.probe.reset_peak_memory()
    before = server.probe.peak_memory()
    work()
    return {name: peak - before[name] for name, peak in server.probe.peak_memory().items()}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("prompt", "parameters", "field"),
    [
        ("words " * 400_000, {}, "text_input"),
        ([{"role": "user", "content": "x" * 2_000_000}], {}, "messages"),
        ([5] * 500_000, {}, "input_ids"),
        ("x", {"stop": ["x" * 2_000_000]}, "sampling_parameters"),
        ("x", {"stop": [str(each) for each in range(257)]}, "stop"),
        ("x", {"stop": "x" * 1025}, "stop"),
        ("x", {"stop_token_ids": [5] * 4097}, "stop_token_ids"),
        ("x", {"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias"),
        ("x", {"chat_template_kwargs": nested(65)}, "sampling_parameters"),
        ("x", {"structured_outputs": {"json": {"enum": list(range(60_000))}}}, "structured_outputs.json"),
    ],
    ids=range(10),
)
def test_input_past_a_limit_is_refused_before_it_costs_memory(tiny_server, prompt, parameters, field):
    """Tokenizing the first prompt would take hundreds of megabytes."""

    def refused():
        with Client(tiny_server.grpc) as client, pytest.raises(InvalidRequestError, match=f"^{field} .*the limit is"):
            client.generate(prompt, timeout=30, **parameters)

    assert max(peak_growth(tiny_server, refused).values()) < 24 << 20


def test_memory_for_a_long_prompt_grows_no_faster_than_its_length(tiny_server, tiny_oracle):
    report = tiny_server.probe.control()
    for length in (2000, 8000):
        prompt, answers = random.Random(length).choices(range(4, 260), k=length), []
        with Client(tiny_server.grpc) as client:
            growth = peak_growth(
                tiny_server,
                lambda: answers.append(client.generate(prompt, temperature=0, max_tokens=100, ignore_eos=True)),  # noqa: B023
            )
        assert answers[0].output_tokens == 100 and answers[0].draft_tokens
        # One head's scores for every pair of tokens would be 256 MB.
        assert max(growth.values()) < length * report.verifier.kv_bytes_per_token + (16 << 20), growth
