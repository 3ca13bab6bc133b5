"""Reading a request's tensors and parameters."""

from typing import Any

from minedraft.engine.parameters import parse_json
from minedraft.errors import InvalidRequestError

_OWN_PREFIX = "minedraft_"
# Tensors that add to the sampling parameters, since /generate has no other way to send a list.
_PARAMETER_TENSORS = ("stop", "stop_words", "bad_words", "stop_token_ids")


class Inputs:
    """Plain Python copies, which outlive the request."""

    def __init__(self, request: Any) -> None:
        self.lists: dict[str, list[Any]] = {
            tensor.name(): [_text(tensor.name(), value) for value in tensor.as_numpy().reshape(-1).tolist()]
            for tensor in request.inputs()
        }
        try:
            parameters = parse_json(request.parameters() or "{}", "parameters")
        except UnicodeDecodeError:
            raise InvalidRequestError("parameters is not valid UTF-8") from None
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
