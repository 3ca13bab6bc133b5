"""The `reloader` model. Loading a model blocks all else in the process that asks, so the orchestrator asks this one."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.serving.credentials import Doorkeeper
from minedraft.serving.failures import SURVIVED, refusal_response
from minedraft.serving.reloading import announcing_reload
from minedraft.serving.startup import parameters_of

_UNLOAD_SECONDS = 30


class ReloaderModel:
    """`message` is a worker's name."""

    def initialize(self, args: Mapping[str, str]) -> None:
        # Only a model that failed to load makes an older server say that it is not ready.
        if "draining" in parameters_of(args):
            raise pb_utils.TritonModelException("the server is shutting down")
        self._door = Doorkeeper()

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        name = self._door.opened(pb_utils.get_input_tensor_by_name(request, "message").as_numpy().data)
        if name is None:
            return refusal_response()
        try:
            _reload(bytes(name).decode())
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{SURVIVED}{str(error).splitlines()[0]}"))
        return pb_utils.InferenceResponse([pb_utils.Tensor("reply", np.zeros(1, np.uint8))])


def _reload(name: str) -> None:
    pb_utils.unload_model(name)
    deadline = time.monotonic() + _UNLOAD_SECONDS
    while pb_utils.is_model_ready(name) and time.monotonic() < deadline:
        time.sleep(0.05)
    with announcing_reload():
        pb_utils.load_model(name)
