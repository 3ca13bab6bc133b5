"""`minedraft serve` under faults, overload, strangers and signals."""

import asyncio
import contextlib
import ctypes
import json
import os
import shutil
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import openai
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

import soak
from minedraft.cli.main import build_parser
from minedraft.engine import metrics as names
from minedraft.errors import MineDraftError
from minedraft.machine import is_alive
from minedraft_client import (
    AsyncClient,
    AuthenticationError,
    Client,
    Completion,
    DeadlineExceededError,
    UnavailableError,
)
from support.commands import Serve, eventually
from support.servers import gateway_for, infer_inputs

PROMPT = list(range(10, 50))  # fills two blocks, so that a prefix hit on lost KV would show
LONG = {"temperature": 0, "max_tokens": 200, "ignore_eos": True, "n": 3}
ENDLESS = {"temperature": 0, "max_tokens": 450, "ignore_eos": True, "n": 128}


@pytest.fixture(scope="module")
def drafter_weights(tiny_folders, tmp_path_factory):
    return shutil.copytree(tiny_folders[1], tmp_path_factory.mktemp("own") / "drafter") / "model.safetensors"


@pytest.fixture(scope="module")
def operated(tiny_folders, drafter_weights, tmp_path_factory):
    flags = ("--model", tiny_folders[0], "--draft-model", drafter_weights.parent, *soak.FLAGS)
    limits = ("--worker-timeout", 4, "--max-queued-tokens", 40_000, "--shutdown-timeout", 8)
    with Serve(tmp_path_factory.mktemp("serve"), *flags, *limits, api_key="se=cr:et") as served:
        yield served


def status(url, body=None, headers=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers or {})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def healthy(served):
    """By the command, with no key."""
    arguments = build_parser().parse_args(["health", "--url", served.http, "--metrics-url", served.metrics])
    with contextlib.suppress(MineDraftError):
        arguments.run(arguments)
        return True
    return False


def idle(served):
    eventually(lambda: not any(map(served.scrape().get, (names.RUNNING, names.WAITING, names.BLOCKS_USED))))


def hang(process):
    """Stops only its main thread, as a deadlock would: Triton's heartbeat goes on, so only our watchdog can tell."""
    seize, interrupt = 0x4206, 0x4207
    if any(ctypes.CDLL(None).ptrace(request, process.pid, 0, 0) for request in (seize, interrupt)):
        pytest.skip("ptrace is not allowed here")

    def reap():  # a tracer hears of the end first, and the parent only after it
        while os.WIFSTOPPED(os.waitpid(process.pid, 0)[1]):
            pass

    return reap


def test_a_dead_reloader_is_replaced(operated):
    """First, so that the next tests need the new one."""
    dead = operated.model("reloader")
    dead.kill()
    eventually(lambda: operated.processes().get("reloader", dead) != dead)
    eventually(lambda: status(f"{operated.http}/v2/models/reloader/ready") == 200)
    assert operated.process.poll() is None and healthy(operated)


@pytest.mark.parametrize(
    ("worker", "fault"), [*product(("drafter", "verifier"), ("killed", "frozen")), ("verifier", "hung")]
)
def test_streams_outlive_a_worker_with_the_same_tokens(operated, tiny_oracle, worker, fault):
    expected, process, before = tiny_oracle.greedy(PROMPT, 200), operated.model(worker), operated.scrape()
    with operated.client() as client, operated.client(operated.http) as other, ThreadPoolExecutor(3) as pool:
        streams = [each.stream(PROMPT, **LONG) for each in (client, other)]
        firsts = [next(stream) for stream in streams]
        if fault == "hung":
            pool.submit(hang(process))
        else:
            process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        rests = [pool.submit(list, stream) for stream in streams]
        if worker == "drafter":
            eventually(lambda: operated.scrape().get(names.WITHOUT_DRAFTER))
            assert healthy(operated)
        else:
            eventually(lambda: status(f"{operated.http}/v2/health/ready") != 200)
            assert not healthy(operated) and status(operated.openai.replace("/v1", "/health")) == 503
        for first, rest in zip(firsts, rests, strict=True):
            assert [choice.token_ids for choice in Completion.join([first, *rest.result()]).choices] == [expected] * 3

        eventually(lambda: operated.scrape().get(names.RELOADS, worker) > before.get(names.RELOADS, worker))
        again = client.generate(PROMPT, temperature=0, max_tokens=30, ignore_eos=True)
    assert again.token_ids == expected[:30] and again.accepted_tokens
    after = operated.scrape()
    assert after.get(names.FAILURES, worker) > before.get(names.FAILURES, worker)  # so it was in mid-stream
    assert not is_alive(process) and healthy(operated) and status(f"{operated.http}/v2/health/ready") == 200
    assert (fault == "hung") <= (f"the {worker} does not answer, so its process is ended" in operated.log)


def test_a_drafter_that_cannot_be_loaded_costs_only_speed(operated, tiny_oracle, drafter_weights):
    reloads, hidden = operated.scrape().get(names.RELOADS), drafter_weights.rename(drafter_weights.with_name("hidden"))
    drafter_weights.write_bytes(b"torn")
    operated.model("drafter").kill()
    eventually(lambda: "Cannot load the weights" in operated.log)
    hidden.rename(drafter_weights)
    with operated.client() as client:
        assert client.generate(PROMPT, temperature=0, ignore_eos=True).token_ids == tiny_oracle.greedy(PROMPT, 16)
    assert healthy(operated)
    eventually(lambda: operated.scrape().get(names.RELOADS) > reloads)


def test_the_key_guards_inference_and_no_probe(operated):
    for url in (operated.http, operated.grpc):
        for key in (None, "wrong"):
            with Client(url, api_key=key) as client, pytest.raises(AuthenticationError):
                client.generate("x")
    body = {"text_input": "x", "max_tokens": 1}
    for route in ("orchestrator/generate", "oneshot/generate", "oneshot/infer", "ensemble/generate", "verifier/infer"):
        assert status(f"{operated.http}/v2/models/{route}", body) == 403
    with pytest.raises(openai.AuthenticationError) as caught:
        openai.OpenAI(base_url=operated.openai, api_key="wrong").models.list()
    assert caught.value.code == "invalid_api_key"
    with gateway_for(operated.grpc) as without_the_key:
        assert status(f"{without_the_key}/models") == 502
    assert (
        openai.OpenAI(base_url=operated.openai, api_key=operated.api_key)
        .completions.create(model="tiny", prompt="x")
        .choices
    )
    open_routes = (f"{operated.http}/v2/health/ready", operated.metrics, operated.openai.replace("/v1", "/health"))
    assert [status(url) for url in open_routes] == [200] * 3 and healthy(operated)


def test_a_refusal_keeps_its_cause_however_soon_it_comes(operated):
    """It races the request itself, which loses about one time in six."""

    async def ask_often():
        async with AsyncClient(operated.grpc) as client:
            for _ in range(300):
                with pytest.raises(AuthenticationError):
                    await client.check_health()

    asyncio.run(ask_often())


def test_even_a_client_with_the_key_cannot_manage_the_server_or_call_a_worker(operated):
    routes = (
        "repository/index",
        "repository/models/verifier/unload",
        "systemsharedmemory/unregister",
        "logging",
        "trace/setting",
    )
    assert {status(f"{operated.http}/v2/{route}", {"a": 1}, operated.headers) for route in routes} == {403}
    drain = {"stream": False, "minedraft_drain": operated.api_key}
    assert status(f"{operated.http}/v2/models/orchestrator/generate", drain, operated.headers) == 400

    headers = {"triton-grpc-protocol-authorization": f"Bearer {operated.api_key}"}
    with grpcclient.InferenceServerClient(operated.grpc.removeprefix("grpc://")) as client:
        for call in (
            client.get_model_repository_index,
            client.unregister_system_shared_memory,
            client.get_log_settings,
            client.get_trace_settings,
        ):
            with pytest.raises(InferenceServerException, match="restricted"):
                call(headers=headers)
        pid = operated.model("orchestrator").pid
        guesses = [np.array([pid, descriptor], "<u4").tobytes() + bytes(32) + b"\xc0" for descriptor in range(24)]
        for model in ("verifier", "drafter", "reloader"):
            for message in (b"\xc0", *guesses):
                with pytest.raises(InferenceServerException, match="serves only its orchestrator"):
                    client.infer(
                        model, infer_inputs(grpcclient, {"message": np.frombuffer(message, np.uint8)}), headers=headers
                    )


def test_each_request_gets_one_log_line_with_its_id_and_without_its_prompt(operated):
    with operated.client() as client:
        client.generate("my private words", max_tokens=3, ignore_eos=True, id="first")
        with pytest.raises(ValueError, match="private"):
            client.generate("my private words", top_p="private", id="second\n[minedraft failed] x")
    eventually(lambda: "request second_" in operated.log)
    (first,), (second,) = ([line for line in operated.log.splitlines() if name in line] for name in ("first", "second"))
    assert first.startswith("request first: length, 16 prompt tokens, 3 output tokens") and "INVALID_ARG" in second
    assert "private" not in operated.log + str(operated.scrape().series)


@pytest.mark.parametrize(("prompt", "n", "most", "bound"), [([5], 1, 167, "requests"), (PROMPT * 10, 30, 3, "tokens")])
def test_a_full_queue_refuses_at_once_and_is_not_ill_health(operated, prompt, n, most, bound):
    before = operated.scrape()
    with operated.client() as client, contextlib.ExitStack() as streams:
        next(streams.enter_context(client.stream([5], **ENDLESS)))
        for _ in range(most):
            streams.enter_context(client.stream(prompt, n=n))
        eventually(lambda: operated.scrape().get(names.WAITING) > 100 + most * n)
        with pytest.raises(UnavailableError, match=f"the queue is full: \\d+ {bound}"):
            client.generate(prompt, n=n)
        client.check_health()
        assert healthy(operated)
    idle(operated)
    assert operated.scrape().get(names.REJECTIONS, "queue_full") == before.get(names.REJECTIONS, "queue_full") + 1


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("orchestrator/generate", {"input_ids": [5]}, 400),  # Triton 2.51's for any error on this route
        ("oneshot/infer", {"inputs": [{"name": "input_ids", "shape": [1], "datatype": "INT32", "data": [5]}]}, 503),
    ],
)
def test_a_requests_own_deadline_ends_it(operated, route, body, expected):
    before = operated.scrape().get(names.TIMEOUTS)
    body = body | {"parameters": {"timeout": 300_000, **ENDLESS}}
    assert status(f"{operated.http}/v2/models/{route}", body, operated.headers) in {expected, 503}
    eventually(lambda: operated.scrape().get(names.TIMEOUTS) == before + 1)
    idle(operated)


def test_a_short_soak(operated, tiny_oracle):
    assert sum(soak.soak(operated, tiny_oracle, 400)["requests"].values()) == 400


def test_sigterm_lets_streams_finish_within_the_grace_period_and_leaves_nothing(operated, tiny_oracle):
    """The last test of this server."""
    expected = tiny_oracle.greedy(PROMPT, 200)
    gateway = openai.OpenAI(base_url=operated.openai, api_key=operated.api_key, max_retries=0)
    with operated.leaving_nothing(), operated.client() as client, operated.client(operated.http) as other:
        streams = [each.stream(PROMPT, **LONG | {"n": 1}) for each in (client, other)]
        firsts = [next(stream) for stream in streams]
        events = gateway.completions.create(
            model="tiny", prompt=PROMPT, stream=True, temperature=0, max_tokens=200, extra_body={"ignore_eos": True}
        )
        too_long = client.stream([5], **ENDLESS)
        next(too_long)
        operated.process.terminate()

        eventually(lambda: status(f"{operated.http}/v2/health/ready") != 200)
        with pytest.raises(UnavailableError, match="shutting down"):
            client.generate("x")
        assert not healthy(operated)
        for first, stream in zip(firsts, streams, strict=True):
            assert Completion.join([first, *stream]).token_ids == expected
        assert "".join(event.choices[0].text for event in events) == tiny_oracle.decode(expected)
        with pytest.raises(UnavailableError, match="shutting down"):
            list(too_long)
        assert operated.process.wait(60) == 0


def test_the_default_deadline_holds_and_a_dead_orchestrator_ends_serve(tiny_folders, tmp_path):
    with (
        Serve(tmp_path, "--model", tiny_folders[0], "--request-timeout", 1, "--openai-port", 0) as served,
        served.leaving_nothing(),
    ):
        orchestrator = served.model("orchestrator")
        with served.client() as client:
            with pytest.raises(DeadlineExceededError, match="not finished in"):
                client.generate([5], **ENDLESS | {"max_tokens": None})
            complete = partial(
                openai.OpenAI(base_url=served.openai, api_key="none", max_retries=0).completions.create,
                model="",
                prompt="x",
                n=128,
                max_tokens=8000,
                extra_body={"ignore_eos": True},
            )
            with pytest.raises(openai.InternalServerError) as whole:
                complete()
            with pytest.raises(openai.APIError) as in_mid_stream:
                list(complete(stream=True))
            assert (whole.value.status_code, whole.value.code, in_mid_stream.value.code) == (504, "timeout", "timeout")
            assert healthy(served)
            stream = client.stream([5], **ENDLESS)
            next(stream)
            orchestrator.kill()
            with pytest.raises(UnavailableError):
                list(stream)
        assert served.process.wait(60) == 1 and served.log.splitlines()[-1].startswith("minedraft: The server stopped")


def test_killing_serve_outright_leaves_no_orphan(tiny_folders, tmp_path):
    with Serve(tmp_path, "--model", tiny_folders[0]) as served, served.leaving_nothing():
        served.model("verifier").suspend()  # which could not even notice that its parent has gone
        time.sleep(0.1)
        served.process.kill()
