"""Converts exceptions to Triton error responses.

A message starts with its code, as in "INVALID_ARG: ...", because gRPC streams and Triton's /generate route pass on
the text of an error but not its code.
"""

import re
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.errors import CancelledError, DeadlineError, InvalidRequestError, MineDraftError

# Starts the error of an internal model that can still be used. Any other error means that the model is lost.
RECOVERABLE_PREFIX = "[recoverable] "

_CODES = (
    (InvalidRequestError, "INVALID_ARG"),
    (CancelledError, "CANCELLED"),
    (DeadlineError, "DEADLINE_EXCEEDED"),
    (MineDraftError, "UNAVAILABLE"),
)


def error_code(error: Exception) -> str:
    return next((code for kind, code in _CODES if isinstance(error, kind)), "INTERNAL")


def error_response(error: Exception) -> Any:
    return _response(error_code(error), _reason(error))


def error_text(error: Exception) -> str:
    return f"{error_code(error)}: {_reason(error)}"


def refusal_response() -> Any:
    """An internal model's response to any caller but its orchestrator."""
    return _response("INVALID_ARG", "this model serves only its orchestrator; call orchestrator, oneshot or ensemble")


def forwarded_error(message: str) -> Any:
    """The response that passes on a BLS callee's error, with the code that its message names."""
    match = re.search(rf"({'|'.join(code for _, code in _CODES)}|INTERNAL): (.*)", message, re.DOTALL)
    return _response(match[1], match[2]) if match else _response("UNAVAILABLE", message)


def _reason(error: Exception) -> str:
    return repr(error) if error_code(error) == "INTERNAL" else str(error)


def _response(code: str, text: str) -> Any:
    status = getattr(pb_utils.TritonError, code, pb_utils.TritonError.UNAVAILABLE)  # Triton lacks DEADLINE_EXCEEDED
    return pb_utils.InferenceResponse(error=pb_utils.TritonError(f"{code}: {text}", status))
