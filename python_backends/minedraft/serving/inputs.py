"""Reading a request's tensors and parameters."""

import sys
from typing import Any

from minedraft.engine import limits
from minedraft.engine.limits import parse_json
from minedraft.errors import InvalidRequestError

PROMPT_FIELDS = ("text_input", "messages", "input_ids")

_OWN_PREFIX = "minedraft_"
# Tensors that add to the sampling parameters, since /generate has no other way to send a list.
_PARAMETER_TENSORS = ("stop", "stop_words", "bad_words", "stop_token_ids")


class Inputs:
    """Plain Python copies, which outlive the request. Sizes are checked before anything is copied.

    A model in front of the orchestrator leaves the prompt's limit to that.
    """

    def __init__(self, request: Any, most_prompt_bytes: int = sys.maxsize) -> None:
        self.most_prompt_bytes = most_prompt_bytes
        self.size = 0  # in bytes
        self.lists: dict[str, list[Any]] = {}
        for tensor in request.inputs():
            name, array = tensor.name(), tensor.as_numpy().reshape(-1)
            size = sum(map(len, array)) + len(array) - 1 if array.dtype == object else array.nbytes
            limits.check(name, size, most_prompt_bytes if name in PROMPT_FIELDS else limits.PARAMETER_BYTES, "bytes")
            self.size += size
            self.lists[name] = [_text(name, value) for value in array.tolist()]
        try:
            text = request.parameters() or "{}"
        except UnicodeDecodeError:
            raise InvalidRequestError("parameters is not valid UTF-8") from None
        limits.check("parameters", len(text), limits.PARAMETER_BYTES, "bytes")
        self.size += len(text)
        parameters = parse_json(text, "parameters")
        timeout = str(parameters.pop("timeout", request.timeout()))  # /generate leaves it among the parameters
        if not (timeout.isdecimal() and len(timeout) < 19):
            raise InvalidRequestError("timeout must be a whole number of microseconds")
        self.timeout = int(timeout)  # or 0
        self.own = {
            key.removeprefix(_OWN_PREFIX): value for key, value in parameters.items() if key.startswith(_OWN_PREFIX)
        }
        self.parameters = {
            key: value for key, value in parameters.items() if not key.startswith((_OWN_PREFIX, "triton_"))
        }

    def one(self, name: str, default: Any = None) -> Any:
        values = self.lists.get(name)
        if values is not None and len(values) != 1:
            raise InvalidRequestError(f"{name} must have one element, not {len(values)}")
        return values[0] if values else default

    def parameter_object(self) -> dict[str, Any]:
        """As in Triton's vLLM backend, the tensor replaces the request's parameters."""
        text = self.one("sampling_parameters")
        given = parse_json(text, "sampling_parameters") if text else dict(self.parameters)
        if not isinstance(given, dict):
            raise InvalidRequestError("sampling_parameters must be a JSON object")
        return given

    def sampling_parameters(self) -> dict[str, Any]:
        given = self.parameter_object()
        given.update({name: self.lists[name] for name in _PARAMETER_TENSORS if name in self.lists})
        if options := self.one("chat_template_kwargs"):
            given["chat_template_kwargs"] = options
        return given


def _text(name: str, value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InvalidRequestError(f"{name} is not valid UTF-8") from None
