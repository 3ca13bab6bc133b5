"""What is kept of a request once it has ended: a line in the log, and a count if it went wrong."""

import logging
import re

from minedraft.engine import metrics as names
from minedraft.engine.request import Request
from minedraft.errors import CancelledError, DeadlineError, InvalidRequestError, OverloadedError, UnavailableError
from minedraft.serving.failures import code_of

logger = logging.getLogger(__name__)


def count_failure(metrics: names.Metrics, error: Exception, *, admitted: bool) -> None:
    match error:
        case CancelledError():
            pass
        case DeadlineError():
            metrics.add(names.TIMEOUTS)
        case InvalidRequestError():
            metrics.add(names.REJECTIONS, 1, "invalid")
        case OverloadedError():
            metrics.add(names.REJECTIONS, 1, "queue_full")
        case UnavailableError() if not admitted:
            metrics.add(names.REJECTIONS, 1, "unavailable")
        case _:
            metrics.add(names.ERRORS)


def log_request(id_: str, request: Request | None, error: Exception | None, seconds: float) -> None:
    """An error's text may quote the prompt, so only its code is logged."""
    choices = request.choices if request else []
    logger.info(
        "request %s: %s, %d prompt tokens, %d output tokens, %.3f s",
        re.sub(r"[^\w.:/@=+-]", "_", id_[:100], flags=re.ASCII),
        code_of(error) if error else "/".join(sorted({str(choice.finish_reason) for choice in choices})),
        len(request.prompt) if request else 0,
        sum(choice.output_length for choice in choices),
        seconds,
    )
