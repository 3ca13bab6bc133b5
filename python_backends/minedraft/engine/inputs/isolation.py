"""Runs work of unknown cost in a child process, where it does not hold the engine's GIL and can be killed."""

import gc
import os
import resource
import signal
import threading
import warnings
from collections.abc import Callable

import msgspec

from minedraft.errors import InvalidRequestError, UnavailableError

_WALL_SECONDS = 30
_STACK_BYTES = 2 << 20  # well below a worker's stack size

# A child that inherited another child's pipe would keep it open, and its reader waiting.
_fork_lock = threading.Lock()


class TooComplexError(Exception):
    """The child ran out of CPU time or overflowed its stack."""


def run_in_child(work: Callable[[], str], cpu_seconds: float) -> str:
    """Returns `work()`. If that raises, so does this: an `InvalidRequestError` with the same message."""
    with _fork_lock, warnings.catch_warnings():
        # Python warns that a fork with threads may deadlock. If the child does, its alarm kills it.
        warnings.simplefilter("ignore", DeprecationWarning)
        read_fd, write_fd = os.pipe()
        try:
            if (child := os.fork()) == 0:
                _run_and_exit(work, cpu_seconds, write_fd)
        except OSError as error:
            os.close(read_fd)
            raise UnavailableError(f"the server cannot start a process now: {error}") from None
        finally:
            os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        reply = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if exit_code == -signal.SIGALRM:
        raise UnavailableError("the server is too busy to read the request; try again later")
    if exit_code or not reply:
        raise TooComplexError
    succeeded, text = msgspec.msgpack.decode(reply, type=tuple[bool, str])
    if not succeeded:
        raise InvalidRequestError(text)
    return text


def _run_and_exit(work: Callable[[], str], cpu_seconds: float, write_fd: int) -> None:
    """Limits CPU time, wall time and the stack, and runs `work`. Exceeding a limit kills the process."""

    def reply() -> None:
        try:
            result = True, work()
        except Exception as error:
            result = False, str(error)
        with open(write_fd, "wb") as pipe:
            pipe.write(msgspec.msgpack.encode(result))

    try:
        gc.disable()  # a collection would write to every object of the parent, and so copy its pages
        for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGSEGV):
            signal.signal(number, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.alarm(_WALL_SECONDS)
        threading.stack_size(_STACK_BYTES)  # it applies only to new threads
        thread = threading.Thread(target=reply)
        thread.start()
        thread.join()
    finally:
        os._exit(0)
