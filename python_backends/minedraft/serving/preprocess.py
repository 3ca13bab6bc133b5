"""The `preprocess` model: TensorRT-LLM's tensors to the orchestrator's, as the first step of `ensemble`."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import InvalidRequestError
from minedraft.serving.failures import error_response
from minedraft.serving.inputs import Inputs
from minedraft.serving.outputs import strings

_LISTS = ("stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights")
_NOT_SAMPLING = (
    "text_input",
    "stream",
    "exclude_input_in_output",
    "return_perf_metrics",
    "return_num_input_tokens",
    "return_num_output_tokens",
)


class PreprocessModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [_respond(request) for request in requests]


def _respond(request: Any) -> Any:
    try:
        inputs = Inputs(request)
        stream, given = inputs.one("stream", False), _sampling_parameters(inputs)
        arrays = {
            "prompt": strings([inputs.one("text_input")]),
            "sampling_parameters": strings([json.dumps(given)]),
            "streaming": np.array([stream]),
            "exclude_input": np.array([stream or inputs.one("exclude_input_in_output", False)]),
            # An ensemble answers only once it has every output, so all are switched on.
            "always": np.array([True]),
        }
        requested = request.requested_output_names()
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, array[None]) for name, array in arrays.items() if name in requested]
        )
    except Exception as error:
        return error_response(error)


def _sampling_parameters(inputs: Inputs) -> dict[str, Any]:
    given = dict(inputs.parameters)
    for name in inputs.lists.keys() - _NOT_SAMPLING:
        value = given[name] = inputs.lists[name] if name in _LISTS else inputs.one(name)
        if isinstance(value, float):
            if not np.isfinite(value):
                raise InvalidRequestError(f"{name} must be a finite number")
            given[name] = float(str(np.float32(value)))  # 0.7 as the client wrote it, not 0.699999988
    given.pop("embedding_bias_weights", None)  # without its words, which are refused, it means nothing
    if given.pop("return_log_probs", False):
        given["logprobs"] = 0
    if (end_id := given.pop("end_id", None)) is not None:
        # It replaces the model's own, and -1 is how load tools ask for none.
        given.update(ignore_eos=True, stop_token_ids=[] if end_id == -1 else [end_id])
    # TensorRT-LLM is greedy unless top_k or top_p says otherwise, and 0 means "not set" for both.
    if given.get("top_p") == 0:
        del given["top_p"]
    if "top_p" not in given and not given.get("top_k"):
        given["top_k"] = 1
    return given
