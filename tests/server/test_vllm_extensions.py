"""vLLM's extra routes, body fields and server options, on a real server."""

import http.client
import json
import secrets
import ssl
import subprocess
from importlib.metadata import version
from urllib.parse import urlsplit

import pytest

from support.http import call
from support.scripted import CALL, ENDS_SOON, SCHEMA, saying
from support.servers import MINEDRAFT, minedraft

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def test_the_tokenizer_routes_agree_with_transformers(gateway_url, tiny_oracle):
    text = "é 🦉<|end|>" * 1000  # longer than the context
    ids = tiny_oracle.encode(text)
    answer = call(gateway_url, "/tokenize", {"model": "tiny", "prompt": text, "return_token_strs": True}).json
    names = tiny_oracle.tokenizer.convert_ids_to_tokens(ids)
    assert answer == {"count": len(ids), "max_model_len": 8448, "tokens": ids, "token_strs": names}
    assert call(gateway_url, "/tokenize", {"messages": HI}).json["tokens"] == tiny_oracle.chat("Hi")
    assert call(gateway_url, "/tokenize", {"prompt": ""}).json["tokens"] == []
    for tokens, expected in ((ids, text), ([], "")):
        assert call(gateway_url, "/detokenize", {"tokens": tokens}).json == {"prompt": expected}
    assert call(gateway_url, "/detokenize", {"tokens": [260]}).json["error"]["param"] == "tokens"
    info = call(gateway_url, "/tokenizer_info").json
    assert (info["eos_token"], info["chat_template"]) == ("<|end|>", tiny_oracle.tokenizer.chat_template)


def test_probes_the_version_and_a_cors_preflight_are_answered(gateway_url):
    for method, path in (("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping")):
        assert call(gateway_url, path, method=method).status == 200
    assert call(gateway_url, "/version").json == {"version": version("minedraft-triton")}
    asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert call(gateway_url, CHAT, method="OPTIONS", headers=asking).headers["access-control-allow-origin"] == "*"


def test_a_request_id_comes_from_the_header_or_else_the_body(gateway_url):
    body = {"messages": HI, "request_id": "from-body", **GREEDY}
    reply = call(gateway_url, CHAT, body, headers={"X-Request-Id": "from-header"})
    assert (reply.json["id"], reply.headers["x-request-id"]) == ("chatcmpl-from-header", "from-header")
    reply = call(gateway_url, CHAT, body)
    assert reply.json["id"] == reply.headers["x-request-id"] == "chatcmpl-from-body"
    assert call(gateway_url, "/nothing", headers={"X-Request-Id": "lost"}).headers["x-request-id"] == "lost"


def test_usage_counts_the_cached_tokens(gateway_url, tiny_server):
    body, block = {"prompt": secrets.token_hex(100), **GREEDY}, tiny_server.probe.control().verifier.block_size
    counts = [call(gateway_url, COMPLETIONS, body).json["usage"]["prompt_tokens_details"] for _ in range(2)]
    assert counts == [{"cached_tokens": 0}, {"cached_tokens": 199 // block * block}]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
def test_a_cache_salt_and_a_priority_reach_the_engine_from_every_api(gateway_url, route):
    text = secrets.token_hex(50)
    prompts = {COMPLETIONS: {"prompt": text}, "/v1/responses": {"input": text}}
    body = prompts.get(route, {"messages": [{"role": "user", "content": text}]}) | {"max_tokens": 1, "priority": 0}
    usages = [call(gateway_url, route, body | {"cache_salt": salt}).json["usage"] for salt in "aba"]
    assert usages[0] == usages[1] != usages[2]  # in the count of cached tokens
    for reply in (
        call(gateway_url, route, body | {"priority": -1}),
        call(gateway_url, route, body, headers={"X-Vllm-Priority": "-1"}),
    ):
        assert reply.status == 400 and "--scheduling-policy priority" in reply.json["error"]["message"]


def test_allowed_token_ids_and_bad_words_restrict_the_answer(gateway_url, tiny_oracle):
    body = {
        "messages": HI,
        "allowed_token_ids": tiny_oracle.encode("ab"),
        "max_tokens": 30,
        "temperature": 50,
        "seed": 0,
    }
    free, restricted = (call(gateway_url, CHAT, body | {"bad_words": words}).json for words in ([], ["aa"]))
    texts = [answer["choices"][0]["message"]["content"] for answer in (free, restricted)]
    assert [(set(text), "aa" in text) for text in texts] == [({"a", "b"}, True), ({"a", "b"}, False)]


def test_a_prediction_changes_no_token_and_usage_counts_its_tokens(gateway_url, tiny_oracle):
    letters = tiny_oracle.encode("abcdefghijklmnopqrstuvwxyz")
    body = {"messages": HI, "allowed_token_ids": letters, "max_tokens": 60, "temperature": 50, "seed": 0}
    text = call(gateway_url, CHAT, body).json["choices"][0]["message"]["content"]
    parts = [{"type": "text", "text": part} for part in (text[:30], "???", text[33:])]
    body |= {"prediction": {"type": "content", "content": parts}, "stream_options": {"include_usage": True}}
    *events, last = call(gateway_url, CHAT, body | {"stream": True}).events
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == text
    counts = last["usage"]["completion_tokens_details"]
    assert 0 < counts["accepted_prediction_tokens"] <= 57 and counts["rejected_prediction_tokens"] > 0
    wrong = call(gateway_url, CHAT, body | {"prediction": {"type": "content", "content": "?" * 60}}).json
    assert wrong["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] == 0  # the drafter is not asked
    assert call(gateway_url, CHAT, body | {"prediction": {"type": "file"}}).json["error"]["param"] == "prediction"


def test_the_prompt_text_is_returned_and_missing_features_are_refused_unless_they_are_off(gateway_url):
    off = {"thinking_token_budget": -1, "watermarking": False, "kv_transfer_params": {}, "mm_payload": "tensors"}
    body = {"messages": HI, "max_tokens": 3, "return_prompt_text": True, **off}
    expected = "<|start|>user\nHi<|end|><|start|>assistant\n"
    assert call(gateway_url, CHAT, body).json["prompt_text"] == expected
    first, *rest = call(gateway_url, CHAT, body | {"stream": True}).events
    assert first["prompt_text"] == expected and not any("prompt_text" in event for event in rest)
    for name, value in (("thinking_token_budget", 0), ("chat_template", "{{ 1 }}"), ("logprob_token_ids", [1])):
        error = call(gateway_url, CHAT, body | {name: value}).json["error"]
        assert error["param"] == name and "is not supported; " in error["message"]


def test_token_ids_are_returned_whole_and_streamed(gateway_url, tiny_oracle):
    prompt = tiny_oracle.chat("Hi")
    ids = tiny_oracle.greedy(prompt, 6)
    wanted = {"return_token_ids": True, "return_tokens_as_token_ids": True, **GREEDY}
    answer = call(gateway_url, CHAT, {"messages": HI, "logprobs": True, **wanted}).json
    (choice,), names = answer["choices"], [f"token_id:{id_}" for id_ in ids]
    assert (answer["prompt_token_ids"], choice["token_ids"]) == (prompt, ids)
    assert [each["token"] for each in choice["logprobs"]["content"]] == names
    events = call(gateway_url, CHAT, {"messages": HI, "stream": True, **wanted}).events
    assert [event.get("prompt_token_ids") for event in events] == [prompt] + [None] * (len(events) - 1)
    assert [id_ for event in events for id_ in event["choices"][0]["token_ids"]] == ids
    choice = call(gateway_url, COMPLETIONS, {"prompt": [[9], prompt], "logprobs": 0, **wanted}).json["choices"][1]
    assert (choice["prompt_token_ids"], choice["token_ids"], choice["logprobs"]["tokens"]) == (prompt, ids, names)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"truncate_prompt_tokens": 4}, "ant\n"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, "<|start|>us"),
        ({"truncate_prompt_tokens": -1, "max_tokens": 8446, "ignore_eos": False, **ENDS_SOON}, "t\n"),
        ({"add_generation_prompt": False}, "<|start|>user\nHi<|end|>"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "<|start|>user\nHi"),
        (
            {
                "documents": [{"text": "x"}],
                "verbosity": "low",
                "vllm_xargs": {"a": 1},
                "guided_decoding_backend": "auto",
            },
            "<|start|>user\nHi<|end|><|start|>assistant\n",
        ),
    ],
    ids=range(6),
)
def test_fields_that_shape_the_prompt(gateway_url, tiny_oracle, fields, expected):
    answer = call(gateway_url, CHAT, {"messages": HI, "return_token_ids": True, **GREEDY, **fields}).json
    assert answer["prompt_token_ids"] == tiny_oracle.encode(expected)
    assert answer["usage"]["prompt_tokens"] == len(answer["prompt_token_ids"])


def test_reasoning_can_be_left_out(gateway_url):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    body = {"messages": HI, "tools": tools, "include_reasoning": False, **saying("<think>hm</think>yes")}
    assert call(gateway_url, CHAT, body).json["choices"][0]["message"] == {"role": "assistant", "content": "yes"}


def test_allowed_tools_limits_a_required_call(gateway_url):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    body = {"messages": HI, "tools": tools, "tool_choice": choice, "n": 24, "temperature": 50, "seed": 0, **ENDS_SOON}
    messages = [each["message"] for each in call(gateway_url, CHAT, body).json["choices"]]
    assert {message["tool_calls"][0]["function"]["name"] for message in messages} == {"b", "c"}


def test_the_older_functions_form_finishes_a_loop(gateway_url, tiny_oracle):
    body = {"messages": HI, "functions": [{"name": "weather", "parameters": SCHEMA}]}
    (choice,) = call(gateway_url, CHAT, body | saying(CALL + CALL)).json["choices"]
    function = choice["message"]["function_call"]
    assert (choice["finish_reason"], function["name"]) == ("function_call", "weather")
    assert json.loads(function["arguments"]) == {"north": True} and "tool_calls" not in choice["message"]
    body["messages"] = [*HI, choice["message"], {"role": "function", "name": "weather", "content": "snow"}]
    prompt = tiny_oracle.decode(call(gateway_url, "/tokenize", body).json["tokens"])
    assert '{"north": true}' in prompt and "snow" in prompt


def test_a_stream_escapes_what_clients_would_take_for_a_line_break(gateway_url):
    text = "a\u2028b\u2029c\x85é"
    events = call(gateway_url, COMPLETIONS, {"prompt": "x", "stream": True, "max_tokens": 30, **saying(text)}).events
    assert "".join(event["choices"][0]["text"] for event in events) == text


@pytest.mark.slow
def test_the_gateway_command_takes_vllms_server_options(tiny_server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *subject]
    subprocess.run(openssl, check=True, capture_output=True)
    flags = ["--url", tiny_server.grpc, "--metrics-url", tiny_server.server.addresses.url("metrics"), "--port", "0"]
    flags += ["--served-model-name", "one", "two", "--api-key", "k1", "k2", "--root-path", "/llm"]
    flags += ["--allowed-origins", '["https://app.test"]', "--ssl-certfile", certificate]
    failed = minedraft("gateway", *flags)
    assert failed.returncode == 1 and f"Cannot set up TLS from {certificate}" in failed.stderr
    command = [*MINEDRAFT, "gateway", *flags, "--ssl-keyfile", key]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            url, context = (
                urlsplit(gateway.stdout.readline().split()[-1]),
                ssl.create_default_context(cafile=certificate),
            )
            connection = http.client.HTTPSConnection(url.netloc, timeout=60, context=context)

            def ask(path, body=None, **headers):
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                response = connection.getresponse()
                return response.status, response.headers, response.read().decode()

            assert url.scheme == "https" and "vllm:num_requests_running" in ask("/metrics")[2]
            assert [ask(path, Authorization="Bearer k3")[0] for path in ("/v1/models", "/tokenizer_info")] == [401] * 2
            listed = json.loads(ask("/llm/v1/models", Authorization="Bearer k1")[2])
            assert [model["id"] for model in listed["data"]] == ["one", "two"]
            message = {"model": "two", "messages": HI, "max_tokens": 1}
            assert json.loads(ask("/llm/v1/messages", message)[2])["error"]["type"] == "authentication_error"
            assert json.loads(ask("/v1/messages", message, **{"x-api-key": "k2"})[2])["model"] == "one"
            allowed = [
                ask("/version", Origin=each)[1]["access-control-allow-origin"] for each in ("https://app.test", "x")
            ]
            assert allowed == ["https://app.test", None]
            connection.close()
        finally:
            gateway.terminate()


def test_reasoning_tags_reach_the_grammar_and_a_model_without_reasoning_gets_none(gateway_url):
    tagged = {"prompt": "x", "reasoning_tags": ["", "ab"], "logit_bias": {"68": 100, "69": 100}, "max_tokens": 60}
    answer = call(gateway_url, "/v1/completions", tagged | saying("yes") | {"temperature": 9, "seed": 0}).json
    assert answer["choices"][0]["text"].endswith("abyes")
    body = {"messages": HI, "reasoning_effort": "high", **saying("yes")}
    assert call(gateway_url, CHAT, body).json["choices"][0]["message"] == {"role": "assistant", "content": "yes"}
