"""`minedraft serve` under worker faults, overload, unauthorized calls and signals."""

import asyncio
import contextlib
import json
import shutil
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

import soak
from minedraft.cli.main import build_parser
from minedraft.engine.metrics import definitions as names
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
from support.commands import Serve
from support.gates import Gate
from support.servers import eventually, gateway_for, infer_inputs, serving

PROMPT = list(range(10, 50))  # fills two blocks, so a prefix-cache hit on lost KV would change the output
LONG = {"temperature": 0, "max_tokens": 200, "ignore_eos": True, "n": 3}
# Takes over a thousand passes, so it outlasts any test that slows the verifier.
ENDLESS = {"temperature": 0, "max_tokens": 450, "ignore_eos": True, "n": 128}


@pytest.fixture(scope="module")
def drafter_weights(tiny_folders, tmp_path_factory):
    return shutil.copytree(tiny_folders[1], tmp_path_factory.mktemp("own") / "drafter") / "model.safetensors"


@pytest.fixture(scope="module")
def fault_server(tiny_folders, drafter_weights, tmp_path_factory):
    """Every test leaves it healthy and idle. Together they may reload each worker five times, the server's limit."""
    flags = ("--model", tiny_folders[0], "--draft-model", drafter_weights.parent, *soak.FLAGS)
    limits = ("--worker-timeout", 4, "--max-queued-tokens", 40_000)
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
    """Whether `minedraft health` passes, given no API key."""
    arguments = build_parser().parse_args(["health", "--url", served.http, "--metrics-url", served.metrics])
    with contextlib.suppress(MineDraftError):
        arguments.run(arguments)
        return True
    return False


def wait_until_idle(served):
    eventually(lambda: not any(map(served.scrape().get, (names.RUNNING, names.WAITING, names.BLOCKS_USED))))


def test_serve_replaces_a_dead_reloader_and_the_new_one_reloads_a_worker(fault_server):
    dead, reloads = fault_server.model("reloader"), fault_server.scrape().get(names.RELOADS, "verifier")
    dead.kill()
    eventually(lambda: fault_server.processes().get("reloader", dead) != dead)
    eventually(lambda: status(f"{fault_server.http}/v2/models/reloader/ready") == 200)
    assert fault_server.process.poll() is None and healthy(fault_server)

    fault_server.model("verifier").kill()
    eventually(lambda: fault_server.scrape().get(names.RELOADS, "verifier") > reloads)
    assert healthy(fault_server)


@pytest.mark.parametrize(
    ("worker", "fault"), [*product(("drafter", "verifier"), ("killed", "frozen")), ("verifier", "hung")]
)
def test_streams_continue_with_the_same_tokens_after_a_worker_is_lost(fault_server, tiny_oracle, worker, fault):
    """Triton notices a killed or frozen process. In a hung one its heartbeat goes on, so only the watchdog can."""
    expected, process, before = tiny_oracle.greedy(PROMPT, 200), fault_server.model(worker), fault_server.scrape()
    gate, timeout_message = getattr(fault_server, worker), f"the {worker} does not answer, so its process is ended"
    timeouts = fault_server.log.count(timeout_message)
    with (
        fault_server.client() as client,
        fault_server.client(fault_server.http) as other,
        ThreadPoolExecutor(2) as pool,
    ):
        with fault_server.verifier.slowed(0.2):
            streams = [each.stream(PROMPT, **LONG) for each in (client, other)]
            firsts = [next(stream) for stream in streams]
            with gate.paused():
                eventually(gate.is_holding)  # so that the fault hits a call, in mid-stream
                if fault == "hung":
                    eventually(lambda: not is_alive(process))
                else:
                    process.send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        rests = [pool.submit(list, stream) for stream in streams]
        if worker == "drafter":
            eventually(lambda: fault_server.scrape().get(names.WITHOUT_DRAFTER))
            assert healthy(fault_server)
        else:
            eventually(lambda: status(f"{fault_server.http}/v2/health/ready") != 200)
            assert not healthy(fault_server) and status(fault_server.openai.replace("/v1", "/health")) == 503
        for first, rest in zip(firsts, rests, strict=True):
            assert [choice.token_ids for choice in Completion.join([first, *rest.result()]).choices] == [expected] * 3

        eventually(lambda: fault_server.scrape().get(names.RELOADS, worker) > before.get(names.RELOADS, worker))
        again = client.generate(PROMPT, temperature=0, max_tokens=30, ignore_eos=True)
    assert again.token_ids == expected[:30] and again.accepted_tokens
    assert fault_server.scrape().get(names.FAILURES, worker) > before.get(names.FAILURES, worker)
    assert not is_alive(process) and healthy(fault_server) and status(f"{fault_server.http}/v2/health/ready") == 200
    if fault == "hung":
        assert fault_server.log.count(timeout_message) > timeouts


def test_requests_are_served_while_the_drafter_cannot_be_loaded(fault_server, tiny_oracle, drafter_weights):
    reloads, hidden = (
        fault_server.scrape().get(names.RELOADS),
        drafter_weights.rename(drafter_weights.with_name("hidden")),
    )
    try:
        drafter_weights.write_bytes(b"torn")
        fault_server.model("drafter").kill()
        eventually(lambda: "Cannot load the weights" in fault_server.log)
    finally:
        hidden.rename(drafter_weights)
    with fault_server.client() as client:
        assert client.generate(PROMPT, temperature=0, ignore_eos=True).token_ids == tiny_oracle.greedy(PROMPT, 16)
    assert healthy(fault_server)
    eventually(lambda: fault_server.scrape().get(names.RELOADS) > reloads)


def test_the_api_key_is_needed_for_inference_but_not_for_health_checks(fault_server):
    for url in (fault_server.http, fault_server.grpc):
        for key in (None, "wrong"):
            with Client(url, api_key=key) as client, pytest.raises(AuthenticationError):
                client.generate("x")
    body = {"text_input": "x", "max_tokens": 1}
    for route in ("orchestrator/generate", "oneshot/generate", "oneshot/infer", "ensemble/generate", "verifier/infer"):
        assert status(f"{fault_server.http}/v2/models/{route}", body) == 403
    with pytest.raises(openai.AuthenticationError) as caught:
        openai.OpenAI(base_url=fault_server.openai, api_key="wrong").models.list()
    assert caught.value.code == "invalid_api_key"
    with gateway_for(fault_server.grpc) as without_the_key:
        assert status(f"{without_the_key}/models") == 502
    assert (
        openai.OpenAI(base_url=fault_server.openai, api_key=fault_server.api_key)
        .completions.create(model="tiny", prompt="x")
        .choices
    )
    open_routes = (
        f"{fault_server.http}/v2/health/ready",
        fault_server.metrics,
        fault_server.openai.replace("/v1", "/health"),
    )
    assert [status(url) for url in open_routes] == [200] * 3 and healthy(fault_server)


def test_the_async_client_always_reports_a_missing_key_as_an_authentication_error(fault_server):
    """The server's refusal can arrive before the client has sent its request, about one time in six."""

    async def ask_often():
        async with AsyncClient(fault_server.grpc) as client:
            for _ in range(300):
                with pytest.raises(AuthenticationError):
                    await client.check_health()

    asyncio.run(ask_often())


def test_even_a_client_with_the_key_cannot_manage_the_server_or_call_a_worker(fault_server):
    routes = (
        "repository/index",
        "repository/models/verifier/unload",
        "systemsharedmemory/unregister",
        "logging",
        "trace/setting",
    )
    assert {status(f"{fault_server.http}/v2/{route}", {"a": 1}, fault_server.headers) for route in routes} == {403}
    drain = {"stream": False, "minedraft_drain": fault_server.api_key}
    assert status(f"{fault_server.http}/v2/models/orchestrator/generate", drain, fault_server.headers) == 400

    headers = {"triton-grpc-protocol-authorization": f"Bearer {fault_server.api_key}"}
    with grpcclient.InferenceServerClient(fault_server.grpc.removeprefix("grpc://")) as client:
        for call in (
            client.get_model_repository_index,
            client.unregister_system_shared_memory,
            client.get_log_settings,
            client.get_trace_settings,
        ):
            with pytest.raises(InferenceServerException, match="restricted"):
                call(headers=headers)
        pid = fault_server.model("orchestrator").pid
        guesses = [np.array([pid, descriptor], "<u4").tobytes() + bytes(32) + b"\xc0" for descriptor in range(24)]
        for model in ("verifier", "drafter", "reloader"):
            for message in (b"\xc0", *guesses):
                with pytest.raises(InferenceServerException, match="serves only its orchestrator"):
                    client.infer(
                        model, infer_inputs(grpcclient, {"message": np.frombuffer(message, np.uint8)}), headers=headers
                    )


def test_each_request_gets_one_log_line_with_its_id_and_without_its_prompt(fault_server):
    with fault_server.client() as client:
        client.generate("my private words", max_tokens=3, ignore_eos=True, id="logged-ok")
        with pytest.raises(ValueError, match="private"):
            client.generate("my private words", top_p="private", id="logged-bad\n[minedraft failed] x")
    eventually(lambda: "request logged-bad_" in fault_server.log)
    lines = fault_server.log.splitlines()
    (ok,), (bad,) = ([line for line in lines if name in line] for name in ("logged-ok", "logged-bad"))
    assert ok.startswith("request logged-ok: length, 16 prompt tokens, 3 output tokens") and "INVALID_ARG" in bad
    assert "private" not in fault_server.log + str(fault_server.scrape().series)


@pytest.mark.parametrize(
    ("prompt", "n", "capacity", "bound"), [([5], 1, 167, "requests"), (PROMPT * 10, 30, 3, "tokens")]
)
def test_a_full_queue_rejects_requests_and_the_server_stays_healthy(fault_server, prompt, n, capacity, bound):
    before = fault_server.scrape()
    with fault_server.verifier.slowed(0.2), fault_server.client() as client, contextlib.ExitStack() as streams:
        next(streams.enter_context(client.stream([5], **ENDLESS)))
        for _ in range(capacity):
            streams.enter_context(client.stream(prompt, n=n))
        eventually(lambda: fault_server.scrape().get(names.WAITING) > 100 + capacity * n)
        with pytest.raises(UnavailableError, match=f"the queue is full: \\d+ {bound}"):
            client.generate(prompt, n=n)
        client.check_health()
        assert healthy(fault_server)
    wait_until_idle(fault_server)
    assert fault_server.scrape().get(names.REJECTIONS, "queue_full") == before.get(names.REJECTIONS, "queue_full") + 1


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("orchestrator/generate", {"input_ids": [5]}, 400),  # Triton 2.51 gives 400 for any error on this route
        ("oneshot/infer", {"inputs": [{"name": "input_ids", "shape": [1], "datatype": "INT32", "data": [5]}]}, 503),
    ],
)
def test_a_request_ends_at_its_own_timeout(fault_server, route, body, expected):
    before = fault_server.scrape().get(names.TIMEOUTS)
    body = body | {"parameters": {"timeout": 300_000, **ENDLESS}}
    with fault_server.verifier.slowed():
        assert status(f"{fault_server.http}/v2/models/{route}", body, fault_server.headers) in {expected, 503}
    eventually(lambda: fault_server.scrape().get(names.TIMEOUTS) == before + 1)
    wait_until_idle(fault_server)


def test_mixed_requests_under_overload_get_correct_answers_and_leak_nothing(fault_server, tiny_oracle):
    with fault_server.verifier.slowed(0.005):  # so that a queue forms, in which cancellations take effect
        assert sum(soak.soak(fault_server, tiny_oracle, 400)["requests"].values()) == 400


@pytest.mark.slow
def test_sigterm_lets_streams_finish_within_the_grace_period_and_leaves_nothing(tiny_folders, tiny_oracle, tmp_path):
    expected, greedy = tiny_oracle.greedy(PROMPT, 100), {"temperature": 0, "max_tokens": 100}
    flags = ("--model", tiny_folders[0], "--draft-model", tiny_folders[1], *soak.FLAGS, "--shutdown-timeout", 12)
    with (
        Serve(tmp_path, *flags, api_key="key") as served,
        served.leaving_nothing(),
        served.client() as client,
        served.client(served.http) as other,
        served.verifier.slowed(0.02),  # at this pace ENDLESS outlasts the grace period, and the others do not
    ):
        gateway = openai.OpenAI(base_url=served.openai, api_key=served.api_key, max_retries=0)
        with served.verifier.slowed(0.3):
            events = gateway.completions.create(
                model="tiny", prompt=PROMPT, stream=True, extra_body={"ignore_eos": True}, **greedy
            )
            streams = [each.stream(PROMPT, ignore_eos=True, **greedy) for each in (client, other)]
            firsts = [next(stream) for stream in streams]
            too_long = client.stream([5], **ENDLESS)
            next(too_long)
            with served.verifier.paused():
                assert served.scrape().get(names.FINISHED) == 0
                served.process.terminate()
                eventually(lambda: status(f"{served.http}/v2/health/ready") != 200)
                eventually(lambda: not healthy(served))
                with pytest.raises(UnavailableError, match="shutting down"):
                    client.generate("x")

        for first, stream in zip(firsts, streams, strict=True):
            assert Completion.join([first, *stream]).token_ids == expected
        assert "".join(event.choices[0].text for event in events) == tiny_oracle.decode(expected)
        with pytest.raises(UnavailableError, match="shutting down"):
            list(too_long)
        assert served.process.wait(60) == 0


@pytest.mark.slow
def test_requests_end_at_the_default_timeout_and_serve_exits_if_the_orchestrator_dies(tiny_folders, tmp_path):
    with (
        Serve(tmp_path, "--model", tiny_folders[0], "--request-timeout", 1, "--openai-port", 0) as served,
        served.leaving_nothing(),
        served.verifier.slowed(),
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


@pytest.mark.slow
def test_sigkill_to_serve_leaves_no_process_or_shared_memory(tiny_folders, tmp_path):
    with Serve(tmp_path, "--model", tiny_folders[0]) as served, served.leaving_nothing():
        verifier = served.model("verifier")
        verifier.suspend()  # so that it cannot notice that its parent has died, and exit by itself
        eventually(lambda: verifier.status() == psutil.STATUS_STOPPED)
        served.process.kill()


DEADLY_SEED = 0xDEAD_5EED_DEAD_5EED
# The first and third time that it gets the seed, it hangs. The second time, it crashes.
DEADLY_MODEL = f"""
import os, time
from pathlib import Path

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        message = next(each for each in requests[0].inputs() if each.name() == "message")
        if {DEADLY_SEED.to_bytes(8, "big")} in message.as_numpy().tobytes():
            with Path(__file__).with_name("losses").open("a") as losses:
                losses.write("x")
                crashes = losses.tell() == 2
            os._exit(1) if crashes else time.sleep(3600)
        return super().execute(requests)
"""


@pytest.mark.slow
def test_a_request_that_hangs_or_crashes_the_verifier_fails_alone(tiny_folders, tiny_oracle, monkeypatch):
    install = Gate.install

    def install_deadly(gate, repository):
        install(gate, repository)
        if gate.worker == "verifier":
            with (repository / "verifier" / "1" / "model.py").open("a") as model:
                model.write(DEADLY_MODEL)

    monkeypatch.setattr(Gate, "install", install_deadly)
    flags = ("--model", tiny_folders[0], "--dtype", "float32", "--worker-timeout", 4)
    with serving(*flags) as served, Client(served.grpc) as client:
        with served.verifier.slowed(0.2):
            streams = [client.stream(PROMPT, **LONG | {"n": 1}) for _ in range(7)]
            firsts = [next(stream) for stream in streams]
            with pytest.raises(UnavailableError, match="lost 3 times"):
                client.generate([5, 6], temperature=1, seed=DEADLY_SEED)
        for first, stream in zip(firsts, streams, strict=True):
            assert Completion.join([first, *stream]).token_ids == tiny_oracle.greedy(PROMPT, 200)
        eventually(lambda: served.probe.scrape().get(names.RELOADS, "verifier") == 3)
