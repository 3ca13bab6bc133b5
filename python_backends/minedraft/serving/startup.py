"""What every model does in `initialize`: read its settings, log through Triton, and fail in one line."""

import contextlib
import gc
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping

import triton_python_backend_utils as pb_utils

from minedraft.errors import FAILURE_MARK, PROGRESS_MARK, MineDraftError


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log = pb_utils.Logger
        write = (
            log.log_error
            if record.levelno >= logging.ERROR
            else log.log_warn
            if record.levelno >= logging.WARNING
            else log.log_info
        )
        write(PROGRESS_MARK + self.format(record))


def parameters_of(args: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value["string_value"] for name, value in json.loads(args["model_config"]).get("parameters", {}).items()
    }


def without_torch() -> None:
    """For a model that needs only transformers' tokenizers, which would import torch: seconds, and 200 MB."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Enter before importing torch or transformers, which read these variables once."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # an idle thread must not spin on the other worker's core
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("minedraft")
    logger.handlers, logger.propagate = [_TritonLog()], False
    logger.setLevel(logging.INFO)
    gc.disable()  # imports make a great many objects, and all of them stay
    try:
        yield
    except MineDraftError as error:
        pb_utils.Logger.log_error(FAILURE_MARK + str(error))
        raise pb_utils.TritonModelException(str(error)) from None
    finally:
        gc.freeze()  # or each full collection would stop a step to walk all of torch's objects
        gc.enable()
