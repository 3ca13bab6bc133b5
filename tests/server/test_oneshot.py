"""`oneshot` frees its BLS responses safely on Triton 2.51, and is not shut out by later releases' readiness check."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from minedraft.launch import server
from support.servers import eventually, serving

# The real model, changed to record which thread frees each array that it receives. The request id "report" gets that.
OBSERVED = """
import json, threading, weakref
import triton_python_backend_utils as pb_utils
from minedraft.serving import oneshot
from minedraft.serving.frontend.outputs import text_response

watchers, freed_by, error_message = [], [], oneshot._error_message

def observed_error_message(response, ticket):
    for tensor in response.output_tensors():
        watchers.append(weakref.ref(tensor.as_numpy(), lambda _: freed_by.append(threading.current_thread().name)))
    return error_message(response, ticket)

oneshot._error_message = observed_error_message

class TritonPythonModel(oneshot.OneshotModel):
    def execute(self, requests):
        if requests[0].request_id() != "report":
            return super().execute(requests)
        counts = {"arrays": len(watchers), "freed_by": freed_by, "held": len(self._holder._held)}
        report = text_response(json.dumps(counts))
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


def read_report(server, observed):
    stream = {"name": "stream", "shape": [1], "datatype": "BOOL", "data": [False]}
    answer = server.ask(f"models/{observed}/infer", {"id": "report", "inputs": [stream]})
    return json.loads(json.loads(answer)["outputs"][0]["data"][0])


def test_responses_are_freed_soon_and_only_by_threads_that_hold_the_gil(tiny_server, observed):
    def generate(_=None):
        assert tiny_server.generate(observed, text_input="hi", max_tokens=1)[0] == 200

    report = partial(read_report, tiny_server.server, observed)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(generate, range(200)))
    assert report()["arrays"] == 400  # an acknowledgement and an answer each
    eventually(lambda: generate() or len(report()["freed_by"]) >= 400)
    # Python names a thread that it did not start "Dummy-N". The stub's cleanup thread is one.
    assert not [name for name in report()["freed_by"] if name.startswith("Dummy")]


def test_only_refused_requests_do_not_pile_up(tiny_server, observed):
    held = 0  # the peak, because the count is 0 just after each release
    for _ in range(100):
        assert tiny_server.generate(observed, text_input="hi", top_p=7)[0] == 400
        held = max(held, read_report(tiny_server.server, observed)["held"])
    assert 0 < held <= 20


# Triton 2.51 never calls `is_ready`. This orchestrator applies it to BLS calls, as Triton does from 26.03.
GATED_BY_READINESS = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        for request in requests:
            if "minedraft_ticket" not in request.parameters() or self.is_ready():
                super().execute([request])
            else:
                refusal = pb_utils.InferenceResponse(error=pb_utils.TritonError("Model is not ready."))
                request.get_response_sender().send(refusal, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.mark.slow
def test_a_request_waits_for_a_lost_verifier_although_readiness_gates_bls(tiny_folders, monkeypatch):
    def write_gated(deployment, folder, write=server.write_repository, **options):
        write(deployment, folder, **options)
        with (folder / "orchestrator/1/model.py").open("a") as model:
            model.write(GATED_BY_READINESS)

    monkeypatch.setattr(server, "write_repository", write_gated)
    request = {"text_input": "hi", "max_tokens": 4, "temperature": 0}
    with serving("--model", tiny_folders[0]) as served:
        before = served.generate("oneshot", **request)
        served.server.processes()["verifier"].kill()
        eventually(lambda: served.generate(stream=False, minedraft_health=True)[0] != 200)
        assert before[0] == 200 and served.generate("oneshot", **request) == before
