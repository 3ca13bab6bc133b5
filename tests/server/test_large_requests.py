"""Large and slow requests, and many connections, do not hold up other clients. scripts/request_sizes.py times them."""

import contextlib
import json
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from minedraft.engine.metrics import definitions as names
from minedraft.gateway import bodies
from minedraft.gateway.app import Gateway
from minedraft.gateway.options import HttpOptions
from minedraft.gateway.server import running_gateway
from minedraft.launch.addresses import listen
from minedraft_client import Client, Completion, InvalidRequestError
from support.http import call
from support.servers import MINEDRAFT, eventually

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
PROMPTS = {"prompt": ["x"] * 128}


@pytest.mark.parametrize(
    ("path", "make_body", "param"),
    [
        ("completions", lambda: PROMPTS | {"stop": "x" * 2_000_000}, "stop"),
        ("completions", lambda: PROMPTS | {"logit_bias": dict.fromkeys(range(600_000), 1)}, "logit_bias"),
        ("completions", lambda: {"prompt": ["x", "y" * 300_000]}, "prompt"),
        ("completions", lambda: {"prompt": [[]] * 600_000}, "prompt"),
        ("chat/completions", lambda: {"messages": HI * 450_000}, "messages"),
        ("chat/completions", lambda: {"messages": HI * 17_000}, "messages"),
        ("chat/completions", lambda: {"messages": HI, "tools": [{"function": {"name": "f"}}] * 80_000}, "tools"),
        ("chat/completions", lambda: {"messages": HI, "documents": [{"text": "x" * 2_000_000}]}, "documents"),
        (
            "chat/completions",
            lambda: {"messages": HI, "chat_template_kwargs": {"a": "x" * (2 << 20)}},
            "chat_template_kwargs",
        ),
        ("responses", lambda: {"input": HI * 17_000}, "input"),
        ("responses", lambda: {"input": "x" * 300_000}, "input"),
        ("messages", lambda: {"messages": HI, "max_tokens": 1, "stop_sequences": ["x" * 2_000_000]}, "stop_sequences"),
    ],
    ids=range(12),
)
def test_the_gateway_refuses_an_oversized_field_without_asking_the_server(
    tiny_server, gateway_url, path, make_body, param
):
    before = tiny_server.requests_received()
    reply = call(gateway_url, f"/v1/{path}", make_body())
    message = reply.json["error"]["message"]
    assert reply.status == 400 and message.startswith(f"{param} ") and "the limit is" in message
    assert tiny_server.requests_received() - before <= 1  # it may ask for the server's description


def test_large_parameters_are_tried_with_one_prompt_first(tiny_server, gateway_url):
    before = tiny_server.requests_received()
    reply = call(gateway_url, "/v1/completions", PROMPTS | {"logit_bias": dict.fromkeys(range(49_000), 1)})
    assert (reply.status, reply.json["error"]["param"]) == (400, "logit_bias")
    assert tiny_server.requests_received() - before <= 2

    stops = [f"{index:1024}" for index in range(256)]
    reply = call(gateway_url, "/v1/completions", {"prompt": ["x"] * 20, "stop": stops, "max_tokens": 1})
    assert [choice["index"] for choice in reply.json["choices"]] == list(range(20))


def slow_grammar(name):
    return {"regex": f"{name}?" * 50_000}


def test_a_simple_grammar_overtakes_slow_ones(tiny_server):
    with Client(tiny_server.grpc, timeout=200) as client, ThreadPoolExecutor(12) as pool:
        before = tiny_server.requests_received()
        slow = [pool.submit(client.generate, "x", structured_outputs=slow_grammar(name)) for name in "abcdefghijkl"]
        eventually(lambda: tiny_server.requests_received() >= before + 12)
        assert client.generate("x", structured_outputs={"choice": ["yea", "nay"]}).text in ("yea", "nay")
        assert not all(each.done() for each in slow)
        assert all("too complex" in str(each.exception()) for each in slow)


def test_cancelled_requests_are_not_compiled(tiny_server):
    before, received = tiny_server.settled(), tiny_server.requests_received()
    with Client(tiny_server.grpc, timeout=200) as client:
        streams = [client.stream("x", structured_outputs=slow_grammar(name)) for name in "ABCDEFGHIJKLMNOPQRSTUVWX"]
        eventually(lambda: tiny_server.requests_received() >= received + len(streams))
        for stream in streams:
            stream.cancel()
        with pytest.raises(InvalidRequestError):  # it waits behind all the others
            client.generate("x", structured_outputs=slow_grammar("z"))
    refused = tiny_server.settled().get(names.REJECTIONS, "invalid") - before.get(names.REJECTIONS, "invalid")
    assert 1 <= refused <= len(streams) / 2


def test_a_long_conversation_is_rendered_like_a_short_one(tiny_server, tiny_oracle):
    """It is rendered in a child process."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": f"é{index}"} for index in range(1001)]
    expected = tiny_oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    with Client(tiny_server.grpc) as client:
        assert client.detokenize(client.tokenize(messages).token_ids) == expected
        with pytest.raises(InvalidRequestError, match=r"^messages\[1001\] "):
            client.tokenize([*messages, {"content": "no role"}])


def test_a_text_far_beyond_the_context_is_refused_from_its_start(tiny_server):
    with Client(tiny_server.grpc) as client, pytest.raises(InvalidRequestError, match="has more than 8448 tokens"):
        client.generate("word " * 50_000)


def test_large_outputs_arrive_whole_and_in_order(tiny_server):
    """They are built off the sending thread."""
    request = {"n": 16, "logprobs": 20, "max_tokens": 16, "seed": 1, "ignore_eos": True}
    with Client(tiny_server.grpc) as client:
        streamed = Completion.join(client.stream("x", **request))
        small = client.generate("x", **request | {"logprobs": None})
    assert [each.token_ids for each in streamed.choices] == [each.token_ids for each in small.choices]
    whole = tiny_server.generate(text_input="x", return_logprobs=True, return_token_ids=True, **request)[1]
    assert [json.loads(each) for each in whole["token_ids"]] == [each.token_ids for each in small.choices]
    assert {len(json.loads(each)) for each in whole["logprobs"]} == {len(streamed.choices[0].logprobs)} == {16}


def connect(stack, url):
    return stack.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60))


def test_more_idle_connections_than_open_files_lock_no_client_out(tiny_server):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    command = ["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *MINEDRAFT, "gateway", "--url", tiny_server.grpc]
    with subprocess.Popen(
        [*command, "--port", "0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as gateway:
        try:
            url = gateway.stdout.readline().split()[-1]
            with contextlib.ExitStack() as stack:
                idle = [connect(stack, url) for _ in range(1040)]
                assert call(url, "/v1/completions", {"prompt": "x"}).status == 200
                assert idle[0].recv(1) == b""  # it was closed to make room
        finally:
            gateway.terminate()
        assert "Too many open files" not in gateway.stderr.read()


@pytest.mark.parametrize("scarce", ["connections", "memory"])
def test_requests_beyond_a_limit_get_503_until_others_end(tiny_server, monkeypatch, scarce):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 250_000)
    options = HttpOptions(max_connections=2 if scarce == "connections" else 100)
    request = {"prompt": "x", "max_tokens": 1, "user": "x" * 100_000}
    with (
        listen("127.0.0.1", 0, "openai") as listener,
        running_gateway(Gateway(tiny_server.grpc, None, None), listener, 1, options),
    ):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 200000\r\n\r\n"
                connect(stack, url).sendall(head + b" " * 100_000)
            assert call(url, "/health").status == 200
            eventually(lambda: call(url, "/v1/completions", request).status == 503)
        eventually(lambda: call(url, "/v1/completions", request).status == 200)


@pytest.mark.parametrize(
    ("forbidden", "working"),
    [
        ({"stop_token_ids": "[9]"}, {"stop_token_ids": [9]}),
        ({"stop": None}, {"sampling_parameters": '{"stop": null, "stop_token_ids": "[9]"}'}),
        (
            {"max_tokens": None},
            {"sampling_parameters": '{"max_tokens": null, "stop_token_ids": [9], "logit_bias": {"9": 100}}'},
        ),
        ({"seed": 2**63}, {"seed": str(2**63)}),
        ({"logit_bias": {"9": 1}}, {"logit_bias": '{"9": 1}'}),
    ],
    ids=range(5),
)
def test_what_triton_forbids_on_generate_has_the_documented_alternative(tiny_server, forbidden, working):
    status, answer = tiny_server.generate(text_input="x", **forbidden)
    # Triton itself refuses all but the seed, which it rounds.
    assert status in (400, 500) and ("INVALID_ARG: " in answer["error"]) == ("seed" in forbidden)
    assert "seed" not in forbidden or "as a string" in answer["error"]
    assert tiny_server.generate(text_input="x", **working)[0] == 200
