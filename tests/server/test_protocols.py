"""Raw tritonclient and plain HTTP, as the clients of Triton's vLLM and TensorRT-LLM backends use them."""

import json
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from minedraft.engine.metrics import definitions as names
from support.servers import eventually, infer_inputs

TEXT = "Hello, wörld"
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
ENDLESS = json.dumps({"temperature": 0, "max_tokens": 2000, "ignore_eos": True, "n": 16})
RETURN_FLAGS = {
    f"return_{name}": True
    for name in (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
        "token_ids",
    )
}


@pytest.fixture(scope="module")
def expected(tiny_oracle):
    ids = tiny_oracle.greedy(tiny_oracle.encode(TEXT), 24)
    return ids, tiny_oracle.decode(ids)


def column(responses, name):
    return [response.as_numpy(name)[0] for response in responses]


def test_a_grpc_stream_returns_the_vllm_backends_tensors(tiny_server, tiny_oracle, expected, slow_generation):
    parameters = json.dumps({**GREEDY, "max_tokens": "24", "logprobs": 2})
    responses = tiny_server.grpc_stream(
        "orchestrator", {"text_input": TEXT, "stream": True, "sampling_parameters": parameters, **RETURN_FLAGS}
    )
    assert 1 < len(responses) < 24
    assert "".join(text.decode() for text in column(responses, "text_output")) == expected[1]
    assert [token for ids in column(responses, "token_ids") for token in json.loads(ids)] == expected[0]
    assert column(responses, "finish_reason") == [b"None"] * (len(responses) - 1) + [b"length"]
    assert sum(column(responses, "num_output_tokens")) == 24
    assert set(column(responses, "num_input_tokens")) == {len(TEXT.encode())}
    positions = [position for text in column(responses, "logprobs") for position in json.loads(text)]
    reference = tiny_oracle.logits(tiny_oracle.encode(TEXT), expected[0]).log_softmax(1).max(1).values
    sampled = [position[str(token)] for position, token in zip(positions, expected[0], strict=True)]
    assert [entry["logprob"] for entry in sampled] == pytest.approx(reference.tolist(), abs=1e-4)
    assert {(entry["rank"], len(position)) for entry, position in zip(sampled, positions, strict=True)} == {(1, 2)}
    assert column(responses, "cumulative_logprob")[-1] == pytest.approx(float(reference.sum()), abs=1e-3)


def test_an_unstreamed_answer_is_one_response_that_starts_with_the_prompt(tiny_server, expected):
    (response,) = tiny_server.grpc_stream(
        "orchestrator", {"text_input": TEXT}, parameters={**GREEDY, "temperature": "0"}
    )
    assert response.as_numpy("text_output").tolist() == [(TEXT + expected[1]).encode()]
    assert [output.name for output in response.get_response().outputs] == ["text_output"]


def test_only_the_requested_outputs_come_back(tiny_server):
    (response,) = tiny_server.grpc_stream(
        "orchestrator", {"text_input": TEXT, **RETURN_FLAGS}, outputs=[grpcclient.InferRequestedOutput("token_ids")]
    )
    assert [output.name for output in response.get_response().outputs] == ["token_ids"]


@pytest.mark.parametrize("protocol", [grpcclient, httpclient])
def test_oneshot_serves_unary_calls(tiny_server, expected, protocol):
    address = tiny_server.grpc_address if protocol is grpcclient else tiny_server.http_address
    tensors = {"text_input": TEXT, "exclude_input_in_output": True, **RETURN_FLAGS}
    with protocol.InferenceServerClient(address) as client:
        result = client.infer(
            "oneshot", infer_inputs(protocol, {**tensors, "sampling_parameters": json.dumps({**GREEDY, "n": 2})})
        )
        assert result.as_numpy("text_output").tolist() == [expected[1].encode()] * 2
        assert result.as_numpy("num_output_tokens").tolist() == [24, 24]
        result = client.infer("oneshot", infer_inputs(protocol, tensors), parameters={**GREEDY, "temperature": 0.0})
        assert json.loads(result.as_numpy("token_ids")[0]) == expected[0]
        for bad, field in (({"sampling_parameters": '{"top_p": 7}'}, "top_p"), ({"stream": True}, "stream")):
            with pytest.raises(InferenceServerException, match=f"INVALID_ARG: {field}") as caught:
                client.infer("oneshot", infer_inputs(protocol, {**tensors, **bad}))
            assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


def test_oneshot_serves_more_calls_at_once_than_triton_has_bls_threads(tiny_server, expected):
    body = {"text_input": TEXT, "return_token_ids": True, **GREEDY, "max_tokens": 100}
    received = tiny_server.requests_received()
    with ThreadPoolExecutor(70) as pool, tiny_server.verifier.paused():
        answers = pool.map(lambda _: tiny_server.generate("oneshot", **body), range(70))
        eventually(lambda: tiny_server.requests_received() >= received + 70, 30)
    assert all(status == 200 and json.loads(answer["token_ids"])[:24] == expected[0] for status, answer in answers)


def test_generate_and_generate_stream_give_the_targets_output(tiny_server, expected):
    status, answer = tiny_server.generate(
        id="7", text_input=TEXT, parameters={**GREEDY, "stop_words": [""], "bad_words": [""]}
    )
    assert (status, answer["id"], answer["text_output"]) == (200, "7", TEXT + expected[1])
    events = tiny_server.events(text_input=TEXT, return_finish_reason=True, **GREEDY)
    assert ("".join(event["text_output"] for event in events), events[-1]["finish_reason"]) == (expected[1], "length")


def test_the_payloads_of_litellm_and_genai_perf_are_accepted(tiny_server):
    counted = {"return_num_output_tokens": True}
    parameters = {"max_tokens": 1, "bad_words": [""], "stop_words": [""], "max_retries": 2}
    for model in ("orchestrator", "ensemble"):
        _, answer = tiny_server.generate(model, text_input=TEXT, parameters=parameters, stream=False, **counted)
        assert answer["num_output_tokens"] == 1
    inputs = [("text_input", "BYTES", TEXT), ("max_tokens", "INT32", 1), ("return_num_output_tokens", "BOOL", True)]
    body = {"inputs": [{"name": name, "shape": [1], "datatype": kind, "data": [value]} for name, kind, value in inputs]}
    with tiny_server.post("oneshot", body, "infer") as response:
        outputs = {output["name"]: output["data"] for output in json.loads(response.read())["outputs"]}
    assert outputs["num_output_tokens"] == [1] and outputs["text_output"][0].startswith(TEXT)

    fixed = json.dumps({"max_tokens": "9", "min_tokens": "9"})
    tensors = {"text_input": TEXT, "exclude_input_in_output": True, "stream": True, "sampling_parameters": fixed}
    assert sum(column(tiny_server.grpc_stream("orchestrator", tensors | counted), "num_output_tokens")) == 9
    (event,) = tiny_server.events(text_input=[TEXT], max_tokens=1, stop_words=[], **counted)
    assert event["num_output_tokens"] == 1


def test_stop_strings_and_stop_ids_end_the_output_over_http(tiny_server, expected):
    stop = next(letter for letter in expected[1][5:] if letter.isascii() and letter not in expected[1][:5])
    common = {
        "text_input": TEXT,
        "exclude_input_in_output": True,
        "return_finish_reason": True,
        "return_token_ids": True,
        **GREEDY,
    }
    for given in (stop, ["never", stop]):
        _, answer = tiny_server.generate(stop=given, **common)
        assert (answer["text_output"], answer["finish_reason"]) == (expected[1].partition(stop)[0], "stop")
    _, answer = tiny_server.generate(stop_token_ids=[expected[0][6]], **common)
    assert json.loads(answer["token_ids"]) == expected[0][: expected[0].index(expected[0][6]) + 1]


def test_messages_and_input_ids_are_accepted_as_prompts(tiny_server, tiny_oracle):
    prompt = tiny_oracle.encode("<|start|>user\nHi<|end|><|start|>pirate\n")
    messages = json.dumps([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
    for given in ({"input_ids": prompt}, {"messages": messages, "chat_template_kwargs": '{"speaker": "pirate"}'}):
        _, answer = tiny_server.generate(**given, **GREEDY, return_num_input_tokens=True)
        assert (answer["text_output"], answer["num_input_tokens"]) == (
            tiny_oracle.decode(tiny_oracle.greedy(prompt, 24)),
            len(prompt),
        )


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "text_input"),
        ({"text_input": ""}, "text_input"),
        ({"text_input": "x" * 8448}, "text_input has 8448 tokens"),
        ({"text_input": "x", "input_ids": [5]}, "exactly one"),
        ({"input_ids": [5, 99999]}, "input_ids"),
        ({"messages": "[{"}, "messages"),
        ({"messages": '[{"role": "user"}]'}, "messages[0]"),
        (
            {"messages": '[{"role": "user", "content": "x"}]', "chat_template_kwargs": '{"chat_template": "x"}'},
            "chat_template_kwargs",
        ),
        ({"text_input": "x", "sampling_parameters": "[1]"}, "sampling_parameters"),
        ({"text_input": "x", "sampling_parameters": "[" * 100_000}, "sampling_parameters"),
        ({"text_input": "x", "temperature": -0.5}, "temperature"),
        ({"text_input": "x", "colour": "red"}, "colour"),
        ({"text_input": "x", "bad_words": ["no" * 200]}, "bad_words"),
        ({"text_input": "x", "priority": -1}, "--scheduling-policy priority"),
        ({"text_input": "x", "image": "aGk="}, "image"),
        ({"text_input": "x", "exclude_input_in_output": False}, "exclude_input_in_output"),
    ],
)
def test_a_bad_request_gets_400_before_any_response(tiny_server, body, field):
    with tiny_server.post("orchestrator", {"stream": True, **body}, "generate_stream") as response:
        assert response.status == 400
        assert field in response.read().decode().partition("INVALID_ARG: ")[2]


@pytest.mark.parametrize("model", ["oneshot", "ensemble"])
def test_an_error_after_the_acknowledgement_reaches_a_unary_caller(tiny_server, model):
    for extra in range(4):
        with tiny_server.post(model, {"text_input": "x" * (8448 + extra), "max_tokens": 1}, "generate") as response:
            assert response.status == 400 and f"has {8448 + extra} tokens" in response.read().decode()


def test_bytes_that_are_not_utf8_are_refused(tiny_server):
    with pytest.raises(InferenceServerException, match="INVALID_ARG: text_input is not valid UTF-8"):
        tiny_server.grpc_stream("orchestrator", {"text_input": np.array([b"\xff"], dtype=object)})


def row(value, dtype=object):
    return np.array([value if isinstance(value, list) else [value]], dtype)


def test_the_ensemble_takes_tensorrt_llms_tensors(tiny_server, tiny_oracle, expected):
    tensors = {
        "text_input": row(TEXT),
        "max_tokens": row(24, np.int32),
        "end_id": row(-1, np.int32),
        "stop_words": row(""),
        "bad_words": row(""),
    }
    responses = tiny_server.grpc_stream(
        "ensemble", {**tensors, "stream": row(True, bool), "return_log_probs": row(True, bool)}
    )
    responses = [response for response in responses if response.as_numpy("text_output") is not None]
    assert "".join(response.as_numpy("text_output").item().decode() for response in responses) == expected[1]
    logprobs = np.concatenate([response.as_numpy("output_log_probs").ravel() for response in responses])
    assert len(logprobs) == 24 and responses[-1].as_numpy("cum_log_probs").item() == pytest.approx(
        logprobs.sum(), abs=1e-3
    )
    assert (
        0
        < responses[-1].as_numpy("total_accepted_draft_tokens").item()
        <= responses[-1].as_numpy("total_draft_tokens").item()
    )

    sampled = {
        "temperature": row(0.7, np.float32),
        "top_p": row(0.9, np.float32),
        "top_k": row(0, np.int32),
        "random_seed": row(9, np.uint64),
    }
    response = tiny_server.grpc_stream("ensemble", {**tensors, **sampled, "num_return_sequences": row(2, np.int32)})[0]
    _, same = tiny_server.generate(text_input=TEXT, **{**GREEDY, "temperature": 0.7, "top_p": 0.9, "seed": 9, "n": 2})
    assert [text.decode() for text in response.as_numpy("text_output").ravel()] == same["text_output"]


def test_the_ensemble_generates_streams_and_rejects_beam_search_over_http(tiny_server, expected):
    body = {"text_input": TEXT, "max_tokens": 24, "bad_words": "", "stop_words": "", "ignore_eos": True}
    assert tiny_server.generate("ensemble", **body)[1]["text_output"] == TEXT + expected[1]
    assert "".join(event["text_output"] for event in tiny_server.events("ensemble", **body)) == expected[1]
    status, answer = tiny_server.generate("ensemble", **body, beam_width=4)
    assert status == 400 and "beam_width" in answer["error"]


def disconnect_http(server):
    with server.post(
        "orchestrator", {"text_input": TEXT, "stream": True, "sampling_parameters": ENDLESS}, "generate_stream"
    ) as response:
        assert response.readline().startswith(b"data:")


def disconnect_grpc(server):
    results = queue.Queue()
    with grpcclient.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        client.async_stream_infer(
            "orchestrator",
            infer_inputs(grpcclient, {"text_input": TEXT, "stream": True, "sampling_parameters": ENDLESS}),
        )
        assert not isinstance(results.get(timeout=60), Exception)
        client.stop_stream(cancel_requests=True)


def disconnect_oneshot(server):
    with (
        grpcclient.InferenceServerClient(server.grpc_address) as client,
        pytest.raises(InferenceServerException, match="Deadline"),
    ):
        client.infer(
            "oneshot",
            infer_inputs(grpcclient, {"text_input": TEXT, "sampling_parameters": ENDLESS}),
            client_timeout=0.2,
        )


@pytest.mark.parametrize(
    ("disconnect", "times"), [(disconnect_http, 20), (disconnect_grpc, 20), (disconnect_oneshot, 3)]
)
def test_a_client_that_disconnects_stops_its_generation(tiny_server, expected, disconnect, times):
    before = tiny_server.settled()
    with tiny_server.verifier.slowed():
        for _ in range(times):
            disconnect(tiny_server)
        after = tiny_server.settled()
    assert after.get(names.FINISHED, "abort") - before.get(names.FINISHED, "abort") == 16 * times
    assert after.get(names.BLOCKS_USED) == 0
    assert tiny_server.generate(text_input=TEXT, **GREEDY)[1]["text_output"] == TEXT + expected[1]


@pytest.mark.slow
def test_the_real_perf_analyzer_measures_both_models(tiny_server):
    before = tiny_server.settled()
    script = Path(__file__).parents[2] / "scripts" / "perf_analyzer.py"
    flags = [
        "--grpc",
        tiny_server.grpc_address,
        "--http",
        tiny_server.http_address,
        "--requests",
        "8",
        "--output-tokens",
        "30",
        "--json",
    ]
    result = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    streamed, unary = json.loads(result.stdout)
    assert (streamed["model"], streamed["requests"], unary["model"], unary["requests"]) == (
        "orchestrator",
        8,
        "oneshot",
        8,
    )
    assert 0 < streamed["first_token_seconds"] < streamed["latency_seconds"]
    assert streamed["tokens_per_second"] > 0 and unary["tokens_per_second"] > 0
    assert tiny_server.settled().get(names.GENERATION_TOKENS) - before.get(names.GENERATION_TOKENS) == 2 * 8 * 30
