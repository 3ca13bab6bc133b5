"""`oneshot` against the traps of decoupled BLS."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.commands import eventually

# The real model, which also notes the thread that frees each array it was sent, and tells when asked.
OBSERVED = """
import json, threading, weakref
import triton_python_backend_utils as pb_utils
from minedraft.serving import oneshot
from minedraft.serving.outputs import text_response

watchers, freed_by, failure = [], [], oneshot._failure

def observed_failure(response, ticket):
    for tensor in response.output_tensors():
        watchers.append(weakref.ref(tensor.as_numpy(), lambda _: freed_by.append(threading.current_thread().name)))
    return failure(response, ticket)

oneshot._failure = observed_failure

class TritonPythonModel(oneshot.OneshotModel):
    def execute(self, requests):
        if requests[0].request_id() != "report":
            return super().execute(requests)
        report = text_response(json.dumps({"arrays": len(watchers), "freed_by": freed_by}))
        requests[0].get_response_sender().send(report, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture
def observed(tiny_server):
    ask = tiny_server.server.ask
    config = json.loads(ask("models/oneshot/config")) | {"name": "observed"}
    files = {"config": json.dumps(config), "file:1/model.py": base64.b64encode(OBSERVED.encode()).decode()}
    ask("repository/models/observed/load", {"parameters": files})
    yield "observed"
    ask("repository/models/observed/unload", {})


def test_responses_are_freed_soon_and_only_by_threads_that_hold_the_gil(tiny_server, observed):
    def generate(_=None):
        assert tiny_server.generate(observed, text_input="hi", max_tokens=1)[0] == 200

    def report():
        stream = {"name": "stream", "shape": [1], "datatype": "BOOL", "data": [False]}
        answer = tiny_server.server.ask(f"models/{observed}/infer", {"id": "report", "inputs": [stream]})
        return json.loads(json.loads(answer)["outputs"][0]["data"][0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(generate, range(200)))
    assert report()["arrays"] == 400  # an acknowledgement and an answer each
    eventually(lambda: generate() or len(report()["freed_by"]) >= 400)
    # Python calls a thread that it did not start a dummy.
    assert not [name for name in report()["freed_by"] if name.startswith("Dummy")]
