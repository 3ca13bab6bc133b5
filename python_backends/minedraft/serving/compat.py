"""Workarounds for bugs and gaps in Triton 2.51, the bundled server, and the version check that turns them off.

A workaround is turned off only from a release whose source or notes show the fix. With no known fix, or on a server
of unknown version, it stays on. Only 2.51 has been run, so the code for newer releases is untested.

This module does not import triton_python_backend_utils, because `launch` uses it from outside Triton.
"""

import contextlib
import functools
import json
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import psutil

from minedraft.machine import anonymous_file

# The version check


class Fix(Enum):
    """A change in Triton that makes a workaround unnecessary, and the first release that has it."""

    ARRAYS_FREED_WITH_GIL = (2, 53)  # container 24.12, python_backend pull request 390
    SERVER_READINESS_ASKS_MODELS = (2, 68)  # 26.04


def has_fix(fix: Fix, server_pid: int | None = None) -> bool:
    """Whether the server has `fix`. The default server is this process's parent, as it is in a Python model."""
    version = server_version(server_pid or os.getppid())
    return version is not None and version >= fix.value


@functools.cache
def server_version(pid: int) -> tuple[int, int] | None:
    """The major and minor version of the Triton that runs in process `pid`, or None if it cannot be told.

    The Python backend has no call for this. NVIDIA's builds have a TRITON_VERSION file beside the `lib` folder that
    holds libtritonserver.so; the bundled wheel has none. The container's environment variables are not used, because
    the bundled server can run in that container too.
    """
    with contextlib.suppress(OSError):
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
        if library := re.search(r" (/.*/libtritonserver\.so)$", maps, re.MULTILINE):
            text = (Path(library[1]).parent.parent / "TRITON_VERSION").read_text(errors="replace")
            # A development build such as 2.57.0dev may predate its release's fixes, so it does not match.
            if version := re.fullmatch(r"(\d+)\.(\d+)\.\d+", text.strip()):
                return int(version[1]), int(version[2])
    return None


# BLS responses are freed without the GIL

_MAX_HELD = 16


class BlsResponseHolder:
    """Keeps finished BLS response iterators alive until the stub's cleanup thread has dropped its reference.

    That thread does not take the GIL. If its reference is the last one, it frees the NumPy arrays of the responses
    and corrupts the heap.
    """

    def __init__(self) -> None:
        self._needed = not has_fix(Fix.ARRAYS_FREED_WITH_GIL)
        self._held: deque[object] = deque()

    def hold(self, responses: object) -> None:
        if self._needed:
            self._held.append(responses)

    def is_cancelled(self, sender: Any) -> bool:
        """Calls `sender.is_cancelled()`, and releases the responses that were held before the call.

        The check runs on the cleanup thread, which works in order, so earlier cleanups are done when it returns.
        """
        count = len(self._held)
        cancelled = bool(sender.is_cancelled())
        for _ in range(count):
            self._held.popleft()
        return cancelled

    def release_if_many(self, sender: Any) -> None:
        """Bounds what is held when no request lives long enough to be polled. `sender` must still be open."""
        if len(self._held) >= _MAX_HELD:
            self.is_cancelled(sender)


# BLS loses an error that is not the first response (no known fix)
#
# `oneshot` sends a ticket, a random string, with each request. The orchestrator reports an error as an ordinary
# response whose `text_output` starts with the ticket, which no generated text can do.


def error_as_text(ticket: str, message: str) -> str:
    return ticket + message


def error_from_text(ticket: str, text: str) -> str | None:
    """The error message in a response's `text_output`, or None if that is ordinary output."""
    return text.removeprefix(ticket) if text.startswith(ticket) else None


# A BLS call cannot be cancelled before 2.57 (container 25.04)
#
# `oneshot` sends a second request, whose `minedraft_cancel` parameter is the first one's ticket. From 26.03 Triton
# refuses that request while the orchestrator is not ready, so `cancel` is used wherever it exists.


def _bls_can_cancel() -> bool:
    return hasattr(getattr(sys.modules.get("c_python_backend_utils"), "ResponseIterator", None), "cancel")


def bls_canceller(responses: Any, cancel_by_ticket: Callable[[], None]) -> Callable[[], None]:
    """The function that cancels the decoupled BLS call that returned `responses`."""
    return responses.cancel if _bls_can_cancel() else cancel_by_ticket  # `cancel` is untested


class TicketRegistry:
    """The orchestrator's side of cancelling by ticket: the open requests of `oneshot`."""

    def __init__(self) -> None:
        self._cancellers: dict[str, Callable[[], None]] = {}

    def add(self, ticket: str, cancel: Callable[[], None]) -> None:
        self._cancellers[ticket] = cancel

    def remove(self, ticket: str) -> None:
        self._cancellers.pop(ticket, None)

    def cancel(self, ticket: str) -> None:
        """Does nothing if the request has already ended."""
        if cancel := self._cancellers.get(ticket):
            cancel()

    def needs_polling(self, ticket: str) -> bool:
        """Whether the request can be cancelled through Triton, so that its response sender must be polled."""
        return ticket not in self._cancellers or _bls_can_cancel()


# A failed load through BLS can crash the caller or the server, and leaves the server unready (no known fix)
#
# So a drafter that fails while `reloader` loads it reports a successful load, and fails its calls instead. Any other
# load must still fail. To tell the two apart, `reloader` holds an anonymous file open during its loads.

_RELOAD_MARKER = "minedraft-reloading"


@contextlib.contextmanager
def marking_reload(model: str) -> Iterator[None]:
    """Makes `being_reloaded` true for `model` in the server's other processes."""
    descriptor = anonymous_file(f"{_RELOAD_MARKER}-{model}")
    try:
        yield
    finally:
        os.close(descriptor)


def being_reloaded(model: str) -> bool:
    """Whether `reloader` is loading `model` now. Scans the open files of the server's child processes."""
    marker = f"/memfd:{_RELOAD_MARKER}-{model} (deleted)"
    for sibling in psutil.Process(os.getppid()).children():
        with contextlib.suppress(OSError):
            if marker in map(os.readlink, Path(f"/proc/{sibling.pid}/fd").iterdir()):
                return True
    return False


# /v2/health/ready does not call a model's `is_ready`
#
# It fails only while a model is loading or has failed to load. To take a draining server out of a load balancer,
# `serve` loads `reloader` again with a parameter that makes the load fail.

_FAIL_LOAD_PARAMETER = "draining"


def clear_readiness(server_pid: int, request: Callable[[str, Any], str], reloader: str = "reloader") -> None:
    """Makes /v2/health/ready fail on a draining server. `request(route, body)` calls its HTTP API as the owner."""
    if has_fix(Fix.SERVER_READINESS_ASKS_MODELS, server_pid):
        return  # untested: the orchestrator's `is_ready` is already false
    config = json.loads(request(f"models/{reloader}/config", None))
    config["parameters"] = {_FAIL_LOAD_PARAMETER: {"string_value": "true"}}
    request(f"repository/models/{reloader}/unload", {})
    request(f"repository/models/{reloader}/load", {"parameters": {"config": json.dumps(config)}})


def load_must_fail(parameters: Mapping[str, str]) -> bool:
    """Whether these config parameters of `reloader` come from `clear_readiness`."""
    return _FAIL_LOAD_PARAMETER in parameters


# BLS errors can be told apart only by their wording (no known fix)
#
# From 2.57 BLS keeps the callee's error code, but these errors come from Triton and not from the callee.


def is_server_exiting(message: str) -> bool:
    return "Server not ready" in message


def is_model_unloaded(message: str) -> bool:
    return "is not ready" in message


def is_model_control_disabled(message: str) -> bool:
    """Whether a load was refused because the server does not run with --model-control-mode=explicit."""
    return "not allowed" in message
