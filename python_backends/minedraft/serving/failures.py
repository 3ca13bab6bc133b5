"""Errors as Triton responses.

A message starts with its code, as in "INVALID_ARG: ...", because a gRPC stream and an older
server's BLS pass on only the text.
"""

import re
from typing import Any

import triton_python_backend_utils as pb_utils

from minedraft.errors import CancelledError, InvalidRequestError, MineDraftError

_CODES = ((InvalidRequestError, "INVALID_ARG"), (CancelledError, "CANCELLED"), (MineDraftError, "UNAVAILABLE"))


def error_response(error: Exception) -> Any:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), "INTERNAL")
    return _response(code, str(error) if code != "INTERNAL" else repr(error))


def forwarded_error(message: str) -> Any:
    """The response for an error that a BLS callee sent."""
    match = re.search(r"(INVALID_ARG|CANCELLED|UNAVAILABLE|INTERNAL): (.*)", message, re.DOTALL)
    return _response(match[1], match[2]) if match else _response("UNAVAILABLE", message)


def _response(code: str, text: str) -> Any:
    return pb_utils.InferenceResponse(
        error=pb_utils.TritonError(f"{code}: {text}", getattr(pb_utils.TritonError, code))
    )
