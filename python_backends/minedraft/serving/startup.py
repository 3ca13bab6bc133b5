"""Helpers for a model's `initialize`: reading its config, logging through Triton, and reporting a failed start."""

import contextlib
import gc
import json
import locale
import logging
import os
import sys
from collections.abc import Iterator, Mapping

import triton_python_backend_utils as pb_utils

from minedraft.errors import FAILURE_MARK, PROGRESS_MARK, MineDraftError
from minedraft.imports import gc_paused


class _TritonLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = PROGRESS_MARK + _printable(self.format(record))
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(message)
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(message)
        else:
            pb_utils.Logger.log_info(message)


def _printable(text: str) -> str:
    """Restores the letters of paths, which the stub's Python reads as surrogates. Triton refuses those."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def parameters_of(args: Mapping[str, str]) -> dict[str, str]:
    """The `parameters` of the model's config.pbtxt, from the arguments of `initialize`."""
    return {
        name: value["string_value"] for name, value in json.loads(args["model_config"]).get("parameters", {}).items()
    }


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Sets up the process and its logging, and reports a `MineDraftError` as a one-line load failure.

    Enter it before importing torch or transformers, which read their environment variables at import.
    """
    sys.path[:] = filter(None, sys.path)  # "" is the working folder, where a file such as kernels.py would be run
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # the stub leaves it at ASCII, for text files and pipes too
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # an idle thread must not spin on the other worker's core
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("minedraft")
    logger.handlers, logger.propagate = [_TritonLogHandler()], False
    logger.setLevel(logging.INFO)
    with gc_paused():
        try:
            yield
        except MineDraftError as error:
            pb_utils.Logger.log_error(FAILURE_MARK + _printable(str(error)))
            raise pb_utils.TritonModelException(_printable(str(error))) from None
        finally:
            gc.freeze()  # otherwise each full collection would stall a step to scan all of torch's objects
