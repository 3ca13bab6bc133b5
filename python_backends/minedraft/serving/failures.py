"""Errors as Triton responses.

A message starts with its code, as in "INVALID_ARG: ...", because a gRPC stream and an older
server's BLS pass on only the text.
"""

import re
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.errors import CancelledError, DeadlineError, InvalidRequestError, MineDraftError

SURVIVED = "[survived] "  # before an internal model's error, if the model is still fit for use

_CODES = (
    (InvalidRequestError, "INVALID_ARG"),
    (CancelledError, "CANCELLED"),
    (DeadlineError, "DEADLINE_EXCEEDED"),
    (MineDraftError, "UNAVAILABLE"),
)


def code_of(error: Exception) -> str:
    return next((code for kind, code in _CODES if isinstance(error, kind)), "INTERNAL")


def error_response(error: Exception) -> Any:
    return _response(code_of(error), _reason(error))


def error_text(error: Exception) -> str:
    return f"{code_of(error)}: {_reason(error)}"


def refusal_response() -> Any:
    return _response("INVALID_ARG", "this model serves only its orchestrator; call orchestrator, oneshot or ensemble")


def forwarded_error(message: str) -> Any:
    """The response for an error that a BLS callee sent."""
    match = re.search(rf"({'|'.join(code for _, code in _CODES)}|INTERNAL): (.*)", message, re.DOTALL)
    return _response(match[1], match[2]) if match else _response("UNAVAILABLE", message)


def _reason(error: Exception) -> str:
    return repr(error) if code_of(error) == "INTERNAL" else str(error)


def _response(code: str, text: str) -> Any:
    status = getattr(pb_utils.TritonError, code, pb_utils.TritonError.UNAVAILABLE)  # Triton has none for a deadline
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{code}: {text}", status))
