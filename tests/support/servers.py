"""Real servers, and raw ways to call them."""

import contextlib
import http.client
import json
import queue
import subprocess
import sys
import time

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from minedraft.bench.probe import Probe
from minedraft.cli.deployment import deployment_from
from minedraft.cli.main import build_parser
from minedraft.gateway.app import Gateway
from minedraft.gateway.server import running_gateway
from minedraft.launch.addresses import Addresses, listen
from minedraft.launch.server import running_server

MINEDRAFT = [sys.executable, "-m", "minedraft"]


def minedraft(*arguments, **options):
    return subprocess.run(
        [*MINEDRAFT, *map(str, arguments)], capture_output=True, text=True, timeout=300, check=False, **options
    )


def deployment(*flags, **engine):
    return deployment_from(build_parser().parse_args(["serve", *map(str, flags)]), **engine)


class Served:
    def __init__(self, server):
        self.server = server
        self.probe = Probe(server)
        self.http, self.grpc = server.addresses.url("http"), server.addresses.url("grpc")
        self.http_address, self.grpc_address = self.http.removeprefix("http://"), self.grpc.removeprefix("grpc://")

    def post(self, model, body, route="generate"):
        """The open response."""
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
        """Every response to one request, by raw tritonclient."""
        results, responses = queue.Queue(), []
        with grpcclient.InferenceServerClient(self.grpc_address) as client:
            client.start_stream(lambda result, error: results.put(error or result))
            client.async_stream_infer(model, infer_inputs(grpcclient, tensors), **options)
            while not (responses and responses[-1].get_response().parameters["triton_final_response"].bool_param):
                responses.append(results.get(timeout=60))
                if isinstance(responses[-1], Exception):
                    raise responses[-1]
        return responses

    def settled(self):
        """The metrics once nothing runs and they have stopped changing."""
        last, deadline = None, time.monotonic() + 60
        while time.monotonic() < deadline:
            scrape = self.probe.scrape()
            ours = {name: series for name, series in scrape.series.items() if ":" in name and "heartbeats" not in name}
            if ours == last and not ours["vllm:num_requests_running"][0][1]:
                return scrape
            last = ours
            time.sleep(0.4)
        raise AssertionError("the server never became idle")


def infer_inputs(protocol, tensors):
    inputs = []
    for name, value in tensors.items():
        array = np.array([value], dtype=object if isinstance(value, str) else None) if np.isscalar(value) else value
        inputs.append(protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


@contextlib.contextmanager
def serving(*flags, tritonserver=None):
    """A server whose mode can be switched."""
    with running_server(deployment(*flags, bench_controls=True), Addresses(), print, tritonserver) as server:
        yield Served(server)


@contextlib.contextmanager
def gateway_for(url):
    with listen("127.0.0.1", 0, "openai") as listener, running_gateway(Gateway(url, None, None), listener, 1):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
