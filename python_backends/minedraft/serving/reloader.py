"""The `reloader` model: reloads a worker for the orchestrator.

It is a model of its own because `pb_utils.load_model` blocks every thread of the process that calls it.
"""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.serving import compat
from minedraft.serving.auth import CallerAuth
from minedraft.serving.errors import RECOVERABLE_PREFIX, refusal_response
from minedraft.serving.startup import parameters_of

_UNLOAD_TIMEOUT_SECONDS = 30


class ReloaderModel:
    """The `message` input is the caller's auth header, followed by the name of the model to reload."""

    def initialize(self, args: Mapping[str, str]) -> None:
        if compat.load_must_fail(parameters_of(args)):
            raise pb_utils.TritonModelException("the server is shutting down")
        self._auth = CallerAuth()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        name = self._auth.authenticate(pb_utils.get_input_tensor_by_name(request, "message").as_numpy().data)
        if name is None:
            return refusal_response()
        try:
            _reload(bytes(name).decode())
        except pb_utils.TritonModelException as error:
            message = RECOVERABLE_PREFIX + str(error).splitlines()[0]
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(message))
        return pb_utils.InferenceResponse([pb_utils.Tensor("reply", np.zeros(1, np.uint8))])


def _reload(name: str) -> None:
    pb_utils.unload_model(name)
    deadline = time.monotonic() + _UNLOAD_TIMEOUT_SECONDS
    while pb_utils.is_model_ready(name) and time.monotonic() < deadline:
        time.sleep(0.05)
    with compat.marking_reload(name):
        pb_utils.load_model(name)
