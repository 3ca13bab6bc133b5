"""Reads a Triton request's tensors and parameters into Python values."""

import sys
from typing import Any

from minedraft.engine.inputs import limits
from minedraft.engine.inputs.limits import parse_json
from minedraft.errors import InvalidRequestError
from minedraft.media import media_problem
from minedraft.request_limits import MAX_PARAMETER_BYTES

PROMPT_FIELDS = ("text_input", "messages", "input_ids")

_COMMAND_PREFIX = "minedraft_"
# Tensors that add to the sampling parameters, since /generate has no other way to send a list.
_PARAMETER_TENSORS = ("stop", "stop_words", "bad_words", "stop_token_ids")


class RequestInputs:
    """Copies of a request's inputs, which stay valid after `execute` returns. Sizes are checked before copying.

    `oneshot` and `preprocess` pass no `max_prompt_bytes`, and leave that check to the orchestrator.
    """

    def __init__(self, request: Any, max_prompt_bytes: int = sys.maxsize) -> None:
        self.max_prompt_bytes = max_prompt_bytes
        self.num_bytes = self.prompt_bytes = 0  # in all, and of that in the prompt
        self.tensors: dict[str, list[Any]] = {}  # flattened
        for tensor in request.inputs():
            name, array = tensor.name(), tensor.as_numpy().reshape(-1)
            if has_strings := array.dtype == object:
                limits.check(name, len(array), limits.MAX_TENSOR_STRINGS, "strings")
                if name == "image" and any(array):
                    raise InvalidRequestError(f"image {media_problem(name)}")
            size = sum(map(len, array)) + len(array) - 1 if has_strings else array.nbytes
            limits.check(name, size, max_prompt_bytes if name in PROMPT_FIELDS else MAX_PARAMETER_BYTES, "bytes")
            self.num_bytes += size
            self.prompt_bytes += size * (name in PROMPT_FIELDS)
            self.tensors[name] = [_decode(name, value) for value in array] if has_strings else array.tolist()
        try:
            text = request.parameters() or "{}"
        except UnicodeDecodeError:
            raise InvalidRequestError("parameters is not valid UTF-8") from None
        limits.check("parameters", len(text), MAX_PARAMETER_BYTES, "bytes")
        self.num_bytes += len(text)
        parameters = parse_json(text, "parameters")
        timeout = str(parameters.pop("timeout", request.timeout()))  # /generate leaves it among the parameters
        if not (timeout.isdecimal() and len(timeout) < 19):
            raise InvalidRequestError("timeout must be a whole number of microseconds")
        self.timeout_us = int(timeout)  # 0 if there is none
        # The parameters that are named minedraft_*, without that prefix. `OrchestratorModel` lists them.
        self.commands = {
            key.removeprefix(_COMMAND_PREFIX): value
            for key, value in parameters.items()
            if key.startswith(_COMMAND_PREFIX)
        }
        self.parameters = {
            key: value for key, value in parameters.items() if not key.startswith((_COMMAND_PREFIX, "triton_"))
        }

    def scalar(self, name: str, default: Any = None) -> Any:
        """The value of a one-element tensor, or `default` if it was not sent."""
        values = self.tensors.get(name)
        if values is not None and len(values) != 1:
            raise InvalidRequestError(f"{name} must have one element, not {len(values)}")
        return values[0] if values else default

    def parameter_object(self) -> dict[str, Any]:
        """The `sampling_parameters` tensor if there is one, else the request's parameters, as in vllm_backend."""
        text = self.scalar("sampling_parameters")
        parameters = parse_json(text, "sampling_parameters") if text else dict(self.parameters)
        if not isinstance(parameters, dict):
            raise InvalidRequestError("sampling_parameters must be a JSON object")
        return parameters

    def sampling_parameters(self) -> dict[str, Any]:
        """`parameter_object` plus the sampling parameters that were sent as tensors of their own."""
        parameters = self.parameter_object()
        parameters.update({name: self.tensors[name] for name in _PARAMETER_TENSORS if name in self.tensors})
        if options := self.scalar("chat_template_kwargs"):
            parameters["chat_template_kwargs"] = options
        return parameters


def _decode(name: str, value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} is not valid UTF-8") from None
