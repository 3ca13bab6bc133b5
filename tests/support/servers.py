"""Starts real servers, and calls them without `minedraft_client`."""

import contextlib
import http.client
import json
import os
import queue
import subprocess
import sys
import tempfile
import time

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from minedraft.bench.probe import Probe
from minedraft.cli.deployment import deployment_from
from minedraft.cli.main import build_parser
from minedraft.engine.metrics import definitions as names
from minedraft.gateway.app import Gateway
from minedraft.gateway.server import running_gateway
from minedraft.launch.addresses import Addresses, listen
from minedraft.launch.server import running_server
from support.gates import installing, make_gates

MINEDRAFT = [sys.executable, "-m", "minedraft"]
TRITONSERVER = os.environ.get("TRITONSERVER")  # another release to test, instead of the bundled one


def eventually(condition, seconds=90):
    """Waits until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.1)
    return result


def minedraft(*arguments, **options):
    """Runs the command to its end, and captures its output."""
    return subprocess.run(
        [*MINEDRAFT, *map(str, arguments)], capture_output=True, text=True, timeout=300, check=False, **options
    )


def deployment(*flags, **engine):
    """The deployment that `minedraft serve` makes of these flags."""
    return deployment_from(build_parser().parse_args(["serve", *map(str, flags)]), **engine)


class Served:
    """A running `Server`. If `serving` started it, it also has its workers' gates and its engine's settings."""

    def __init__(self, server, gates=(None, None), settings=None):
        self.server, self._settings = server, settings
        self.verifier, self.drafter = gates
        self.probe = Probe(server)
        self.http, self.grpc = server.addresses.url("http"), server.addresses.url("grpc")
        self.http_address, self.grpc_address = self.http.removeprefix("http://"), self.grpc.removeprefix("grpc://")

    def post(self, model, body, route="generate"):
        """POSTs `body` as JSON, and returns the response without reading it."""
        connection = http.client.HTTPConnection(self.http_address, timeout=60)
        connection.request("POST", f"/v2/models/{model}/{route}", json.dumps(body), {"Connection": "close"})
        return connection.getresponse()

    def generate(self, model="orchestrator", /, **body):
        with self.post(model, body) as response:
            return response.status, json.loads(response.read())

    def events(self, model="orchestrator", /, **body):
        with self.post(model, {"stream": True, **body}, "generate_stream") as response:
            return [json.loads(line[5:]) for line in response if line.startswith(b"data:")]

    def grpc_stream(self, model, tensors, **options):
        """Sends one request on a tritonclient gRPC stream, and returns all of its responses."""
        results, responses = queue.Queue(), []
        with grpcclient.InferenceServerClient(self.grpc_address) as client:
            client.start_stream(lambda result, error: results.put(error or result))
            client.async_stream_infer(model, infer_inputs(grpcclient, tensors), **options)
            while not (responses and responses[-1].get_response().parameters["triton_final_response"].bool_param):
                responses.append(results.get(timeout=60))
                if isinstance(responses[-1], Exception):
                    raise responses[-1]
        return responses

    @contextlib.contextmanager
    def in_mode(self, mode):
        """Switches the engine to `mode` for the block."""
        self.probe.control(mode=mode)
        try:
            yield
        finally:
            self.probe.control(mode=self._settings.mode)

    def requests_received(self):
        """How many requests the orchestrator has taken in. They count even while a paused worker blocks the engine."""
        (statistics,) = json.loads(self.server.ask("models/orchestrator/stats"))["model_stats"]
        return statistics["inference_stats"]["success"]["count"]

    def settled(self):
        """Waits until no request is open and the metrics have stopped changing, and returns them."""
        last, deadline = None, time.monotonic() + 60
        while time.monotonic() < deadline:
            scrape = self.probe.scrape()
            ours = {name: series for name, series in scrape.series.items() if ":" in name and "heartbeats" not in name}
            if ours == last and not scrape.get(names.RUNNING) and not scrape.get(names.WAITING):
                return scrape
            last = ours
            time.sleep(0.4)
        raise AssertionError("the server never became idle")


def infer_inputs(protocol, tensors):
    """Converts scalars and arrays to the inputs of `protocol`, which is tritonclient.grpc or tritonclient.http."""
    inputs = []
    for name, value in tensors.items():
        array = np.array([value], dtype=object if isinstance(value, str) else None) if np.isscalar(value) else value
        inputs.append(protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


@contextlib.contextmanager
def serving(*flags):
    """Starts a server on loopback, with gated workers and a mode that can be switched."""
    wanted = deployment(*flags, bench_controls=True)
    with contextlib.ExitStack() as stack:
        gates = make_gates(stack.enter_context(tempfile.TemporaryDirectory()))
        with installing(gates):
            server = stack.enter_context(running_server(wanted, Addresses(), print, TRITONSERVER))
        yield Served(server, gates, wanted.engine)


@contextlib.contextmanager
def gateway_for(url):
    """Starts an OpenAI gateway in front of the server at `url`, and yields its base URL."""
    with listen("127.0.0.1", 0, "openai") as listener, running_gateway(Gateway(url, None, None), listener, 1):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
