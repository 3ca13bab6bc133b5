"""The `preprocess` model: the first step of `ensemble`, which converts TensorRT-LLM's inputs to the orchestrator's."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from minedraft.errors import InvalidRequestError
from minedraft.serving.errors import error_response
from minedraft.serving.frontend.inputs import RequestInputs
from minedraft.serving.frontend.outputs import string_array

_LIST_INPUTS = ("stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights")
_NON_SAMPLING_INPUTS = (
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
        inputs = RequestInputs(request)
        stream, parameters = inputs.scalar("stream", False), _sampling_parameters(inputs)
        arrays = {
            "prompt": string_array([inputs.scalar("text_input")]),
            "sampling_parameters": string_array([json.dumps(parameters)]),
            "streaming": np.array([stream]),
            "exclude_input": np.array([stream or inputs.scalar("exclude_input_in_output", False)]),
            # Feeds every `return_*` input, because an ensemble responds only once it has all of its outputs.
            "always": np.array([True]),
        }
        requested = request.requested_output_names()
        return pb_utils.InferenceResponse(
            [pb_utils.Tensor(name, array[None]) for name, array in arrays.items() if name in requested]
        )
    except Exception as error:
        return error_response(error)


def _sampling_parameters(inputs: RequestInputs) -> dict[str, Any]:
    """Converts TensorRT-LLM's sampling tensors to a `sampling_parameters` object."""
    parameters = dict(inputs.parameters)
    for name in inputs.tensors.keys() - _NON_SAMPLING_INPUTS:
        value = parameters[name] = inputs.tensors[name] if name in _LIST_INPUTS else inputs.scalar(name)
        if isinstance(value, float):
            if not np.isfinite(value):
                raise InvalidRequestError(f"{name} must be a finite number")
            parameters[name] = float(str(np.float32(value)))  # 0.7 as the client wrote it, not 0.699999988
    parameters.pop("embedding_bias_weights", None)  # meaningless without embedding_bias_words, which is refused
    if parameters.pop("return_log_probs", False):
        parameters["logprobs"] = 0
    if (end_id := parameters.pop("end_id", None)) is not None:
        # end_id replaces the model's EOS token. Load generators send -1 to ask for none.
        parameters.update(ignore_eos=True, stop_token_ids=[] if end_id == -1 else [end_id])
    # TensorRT-LLM is greedy unless top_k or top_p says otherwise, and 0 means "not set" for both.
    if parameters.get("top_p") == 0:
        del parameters["top_p"]
    if "top_p" not in parameters and not parameters.get("top_k"):
        parameters["top_k"] = 1
    return parameters
