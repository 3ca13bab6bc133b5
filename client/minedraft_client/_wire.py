"""Requests and responses in the orchestrator's tensors, for both protocols."""

import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

import grpc
import numpy as np
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from minedraft_client._errors import (
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    UnavailableError,
    from_message,
)
from minedraft_client._types import Choice, Completion, Parameters, Prompt, ServerInfo, TokenLogprob

MODEL = "orchestrator"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),  # by default a server that is back goes unnoticed for two minutes
]
_OWN_PREFIX = "minedraft_"
_SWITCHES = ("finish_reason", "logprobs", "num_input_tokens", "token_ids", "perf_metrics")
_OUTPUTS = (
    "text_output",
    "finish_reason",
    "logprobs",
    "num_input_tokens",
    "token_ids",
    "total_draft_tokens",
    "total_accepted_draft_tokens",
)


@dataclass(frozen=True)
class Endpoint:
    over_grpc: bool
    secure: bool
    address: str
    path: str  # of the HTTP stream

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.hostname:
            raise ValueError(f"'{url}' is not a server's URL; write grpc://HOST:PORT or http://HOST:PORT")
        path = f"{parts.path.rstrip('/')}/v2/models/{MODEL}/generate_stream"
        return cls(parts.scheme.startswith("grpc"), parts.scheme.endswith("s"), parts.netloc, path)


def headers_for(endpoint: Endpoint, headers: Mapping[str, str] | None, api_key: str | None) -> dict[str, str]:
    name = "triton-grpc-protocol-authorization" if endpoint.over_grpc else "authorization"
    given = {name.lower(): value for name, value in (headers or {}).items()}
    return {name: f"Bearer {api_key}", **given} if api_key else given


def question(name: str, chat_template_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """For the orchestrator itself, which answers with text. An earlier release knows only the ping."""
    parameters = json.dumps({"chat_template_kwargs": chat_template_kwargs}, default=dict)
    return {"sampling_parameters": parameters, f"{_OWN_PREFIX}ping": True, f"{_OWN_PREFIX}{name}": True}


def server_info(text: str) -> ServerInfo:
    told = json.loads(text or "{}")
    return ServerInfo(**{field.name: told[field.name] for field in fields(ServerInfo) if field.name in told})


def inputs_for(prompt: Prompt, parameters: Parameters) -> dict[str, Any]:
    """Every request streams: only then can the server notice, over HTTP, that its client has gone."""
    inputs: dict[str, Any] = {"stream": True, **{f"return_{name}": True for name in _SWITCHES}}
    try:
        inputs["sampling_parameters"] = json.dumps(parameters, default=dict)
        if isinstance(prompt, str):
            inputs["text_input"] = prompt.encode().decode()
        elif not len(prompt):
            raise InvalidRequestError("the prompt is empty")
        elif isinstance(prompt[0], Mapping):
            inputs["messages"] = json.dumps(list(prompt), default=dict)
        else:
            inputs["input_ids"] = [operator.index(token) for token in prompt]  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"the prompt or a parameter cannot be sent: {error}") from None
    if any(not 0 <= token < 2**31 for token in inputs.get("input_ids", ())):
        raise InvalidRequestError("input_ids has a token id that is out of range")
    return inputs


def grpc_call(channel: Any, inputs: dict[str, Any], headers: Mapping[str, str], timeout: float | None) -> Any:
    """A gRPC stream for each request, since Triton cancels only whole streams.

    The request goes with the call's opening. If it were written afterwards and the server had already refused
    the call, grpc.aio would report the failed write in place of the server's reason.
    """
    method = channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        request_serializer=service_pb2.ModelInferRequest.SerializeToString,
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )
    return method(_grpc_request(inputs), timeout=timeout, metadata=tuple(headers.items()))


def _grpc_request(inputs: dict[str, Any]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=MODEL)
    for name, value in inputs.items():
        if name.startswith(_OWN_PREFIX):
            request.parameters[name].bool_param = value
            continue
        if isinstance(value, str):
            array = np.array([value.encode()], dtype=object)
            raw = serialize_byte_tensor(array).item()
        else:
            array = np.array(value, np.int32) if isinstance(value, list) else np.array([value])
            raw = array.tobytes()
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(raw)
    for name in _OUTPUTS:
        request.outputs.add(name=name)
    return request


def grpc_chunk(response: Any) -> Completion:
    if response.error_message:
        raise from_message(response.error_message)
    answer = response.infer_response
    outputs = zip(answer.outputs, answer.raw_output_contents, strict=True)
    return _chunk({output.name: _values(output.datatype, raw) for output, raw in outputs})


def _values(datatype: str, raw: bytes) -> list[Any]:
    """Of a string tensor, or of one count. Through `InferResult`, a chunk takes five times as long."""
    if datatype != "BYTES":
        return [int.from_bytes(raw, "little")]
    texts, end = [], 0
    while end < len(raw):
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        texts.append(raw[start:end].decode())
    return texts


def grpc_error(error: Any, endpoint: Endpoint) -> ClientError:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceededError()
    if error.code() == grpc.StatusCode.UNAVAILABLE and "is restricted" not in str(error.details()):
        return unreachable(endpoint, error.details())
    return from_message(error.details() or str(error.code()))


def http_chunk(line: bytes) -> Completion | None:
    if not line.startswith(b"data:"):
        return None
    event = json.loads(line[5:])
    if "error" in event:
        raise from_message(event["error"])
    # Triton writes a tensor of one element as a scalar.
    return _chunk({name: value if isinstance(value, list) else [value] for name, value in event.items()})


def http_error(status: int, body: bytes) -> ClientError:
    try:
        message = json.loads(body.removeprefix(b"data:"))["error"]
    except (ValueError, KeyError, TypeError):
        message = f"HTTP {status}: {body[:200].decode(errors='replace')}"
    return from_message(message, {400: InvalidRequestError, 503: UnavailableError}.get(status, ClientError))


def unreachable(endpoint: Endpoint, cause: object) -> UnavailableError:
    return UnavailableError(
        f"no answer from the {'gRPC' if endpoint.over_grpc else 'HTTP'} server at {endpoint.address}: {cause}"
    )


def cut_off(endpoint: Endpoint) -> UnavailableError:
    return unreachable(endpoint, "the stream ended before the answer did")


def _chunk(outputs: dict[str, list[Any]]) -> Completion:
    if "token_ids" not in outputs:  # the answer to a `question`
        return Completion([Choice(outputs["text_output"][0], [], "stop", None)], 0, 0, 0)
    columns = (outputs[name] for name in ("text_output", "token_ids", "finish_reason", "logprobs"))
    choices = [
        Choice(text, json.loads(ids), None if reason == "None" else reason, _logprobs(logprobs))
        for text, ids, reason, logprobs in zip(*columns, strict=True)
    ]
    return Completion(
        choices,
        outputs["num_input_tokens"][0],
        outputs["total_draft_tokens"][0],
        outputs["total_accepted_draft_tokens"][0],
    )


def _logprobs(text: str) -> list[dict[int, TokenLogprob]] | None:
    positions = json.loads(text)
    if positions is None:
        return None
    return [{int(id_): TokenLogprob(**entry) for id_, entry in position.items()} for position in positions]
