"""Encodes requests and decodes responses as the orchestrator's tensors, for both gRPC and HTTP."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import quote, urlsplit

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
from minedraft_client._types import Choice, Completion, Parameters, Prompt, ServerInfo, Tokenization, TokenLogprob

MODEL = "orchestrator"
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),  # by default, reconnecting may take two minutes
]
_CONTROL_PREFIX = "minedraft_"
_RETURN_FLAGS = ("finish_reason", "logprobs", "num_input_tokens", "token_ids", "perf_metrics")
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
    """A parsed server URL."""

    over_grpc: bool
    secure: bool
    address: str
    path: str  # of the HTTP generate_stream route
    model: str

    @classmethod
    def parse(cls, url: str, model: str) -> "Endpoint":
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        if parts.scheme not in ("grpc", "grpcs", "http", "https") or not parts.hostname:
            raise ValueError(f"'{url}' is not a server's URL; write grpc://HOST:PORT or http://HOST:PORT")
        path = f"{parts.path.rstrip('/')}/v2/models/{quote(model, safe='')}/generate_stream"
        return cls(parts.scheme.startswith("grpc"), parts.scheme.endswith("s"), parts.netloc, path, model)


def headers_for(endpoint: Endpoint, headers: Mapping[str, str] | None, api_key: str | None) -> dict[str, str]:
    name = "triton-grpc-protocol-authorization" if endpoint.over_grpc else "authorization"
    extra = {name.lower(): value for name, value in (headers or {}).items()}
    return {name: f"Bearer {api_key}", **extra} if api_key else extra


def control_inputs(name: str, chat_template_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Builds a request such as `describe` or `health`, which the orchestrator answers itself, with text.

    It also sets `minedraft_ping`, the only control parameter that older servers know.
    """
    parameters = json.dumps({"chat_template_kwargs": chat_template_kwargs}, default=dict)
    return {"sampling_parameters": parameters, f"{_CONTROL_PREFIX}ping": True, f"{_CONTROL_PREFIX}{name}": True}


def tokenize_inputs(prompt: Prompt, parameters: Parameters, with_strs: bool) -> dict[str, Any]:
    flags = {f"{_CONTROL_PREFIX}token_strs": True} if with_strs else {}
    return control_inputs("tokenize") | _prompt_inputs(prompt, parameters) | flags


def detokenize_inputs(token_ids: Sequence[int]) -> dict[str, Any]:
    return control_inputs("detokenize") | (_prompt_inputs(token_ids, {}) if len(token_ids) else {})


def tokenizer_answer(text: str) -> dict[str, Any]:
    if not text:
        raise ClientError("the server is too old to answer for its tokenizer")
    return dict(json.loads(text))


def tokenization(answer: dict[str, Any]) -> Tokenization:
    """The server names each distinct token once, because parsing a string for every token would hold the GIL."""
    ids = [id_ for text in answer["token_id_slices"] for id_ in json.loads(text)]
    names = {int(id_): name for id_, name in answer.get("token_strs", {}).items()}
    return Tokenization(ids, [names[id_] for id_ in ids] if "token_strs" in answer else None)


def server_info(text: str) -> ServerInfo:
    reported = json.loads(text or "{}")
    return ServerInfo(**{field.name: reported[field.name] for field in fields(ServerInfo) if field.name in reported})


def inputs_for(prompt: Prompt, parameters: Parameters) -> dict[str, Any]:
    """Builds the input tensors of a generation request.

    Every request streams, because over HTTP the server notices a disconnected client only when it writes.
    """
    inputs: dict[str, Any] = {"stream": True, **{f"return_{name}": True for name in _RETURN_FLAGS}}
    scores = parameters.get("prompt_logprobs") is not None
    if scores or parameters.get("logprobs") is not None:  # on request only: older clients fail on an unknown key
        inputs[f"{_CONTROL_PREFIX}token_bytes"] = True
    if scores or parameters.get("return_prompt_tokens"):
        inputs[f"{_CONTROL_PREFIX}prompt_tokens"] = True
    return inputs | {f"{_CONTROL_PREFIX}details": True} | _prompt_inputs(prompt, parameters)


def _prompt_inputs(prompt: Prompt, parameters: Parameters) -> dict[str, Any]:
    sent = {name: value for name, value in parameters.items() if name != "return_prompt_tokens"}
    try:
        inputs: dict[str, Any] = {"sampling_parameters": json.dumps(sent, default=dict)}
        if isinstance(prompt, str):
            inputs["text_input"] = prompt.encode().decode()
        elif not len(prompt):
            raise InvalidRequestError("the prompt is empty")
        elif isinstance(prompt[0], Mapping):
            inputs["messages"] = json.dumps(list(prompt), default=dict)
        else:
            inputs["input_ids"] = list(map(operator.index, prompt))  # type: ignore[arg-type]
    except (TypeError, UnicodeEncodeError) as error:
        raise InvalidRequestError(f"the prompt or a parameter cannot be sent: {error}") from None
    if (ids := inputs.get("input_ids")) and not 0 <= min(ids) <= max(ids) < 2**31:
        raise InvalidRequestError("input_ids has a token id that is out of range")
    return inputs


def grpc_call(
    channel: Any, model: str, inputs: dict[str, Any], headers: Mapping[str, str], timeout: float | None
) -> Any:
    """Starts a request on a gRPC stream of its own, because Triton can cancel only whole streams.

    The request is sent as the call opens. If it were written afterwards and the server had already rejected
    the call, grpc.aio would report the failed write instead of the server's reason.
    """
    method = channel.unary_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        request_serializer=service_pb2.ModelInferRequest.SerializeToString,
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )
    return method(_grpc_request(model, inputs), timeout=timeout, metadata=tuple(headers.items()))


def _grpc_request(model: str, inputs: dict[str, Any]) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        if name.startswith(_CONTROL_PREFIX):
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
    """Decodes a string tensor or a single integer. tritonclient's `InferResult` takes five times as long."""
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
    """Decodes one line of a server-sent event stream. Returns None for a line without data."""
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


def truncated(endpoint: Endpoint) -> UnavailableError:
    return unreachable(endpoint, "the stream ended before the answer did")


def _chunk(outputs: dict[str, list[Any]]) -> Completion:
    if "token_ids" not in outputs:  # the response to a control request
        return Completion([Choice(outputs["text_output"][0], [], "stop", None)], 0, 0, 0)
    # With minedraft_details, `token_ids` has one more entry than there are choices. An older server does not add it.
    # With minedraft_prompt_tokens, the first response has three more: the prompt's ids, texts and logprobs.
    count = len(outputs["text_output"])
    details = outputs["token_ids"][count:]
    cached_tokens, stop_reasons = json.loads(details[0]) if details else (0, [None] * count)
    columns = (outputs[name][:count] for name in ("text_output", "token_ids", "finish_reason", "logprobs"))
    choices = [
        Choice(text, json.loads(ids), None if reason == "None" else reason, _logprobs(logprobs), stop_reason)
        for text, ids, reason, logprobs, stop_reason in zip(*columns, stop_reasons, strict=True)
    ]
    return Completion(
        choices,
        outputs["num_input_tokens"][0],
        outputs["total_draft_tokens"][0],
        outputs["total_accepted_draft_tokens"][0],
        cached_tokens,
        *([json.loads(details[1]), json.loads(details[2]), _logprobs(details[3])] if details[1:] else []),
    )


def _token_logprob(entry: dict[str, Any]) -> TokenLogprob:
    text = entry["decoded_token"]  # the server sends `bytes` only where they are not this text's
    return TokenLogprob(entry["logprob"], entry["rank"], text, bytes(entry.get("bytes", text.encode())))


def _logprobs(text: str) -> list[Any] | None:
    """Decodes a list with a map from token id to logprob for each position. A prompt's first position has none."""
    return None if text == "null" else list(json.loads(text, object_hook=_logprob_object))


def _logprob_object(entries: dict[str, Any]) -> TokenLogprob | dict[int, TokenLogprob]:
    """Called by the parser for each object. As it is Python code, other threads can run during a long parse."""
    return _token_logprob(entries) if "logprob" in entries else {int(id_): entry for id_, entry in entries.items()}
