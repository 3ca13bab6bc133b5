"""Tries a grammar in a child process before any worker sees it.

A compilation cannot be interrupted. Some take minutes, and a long chain of rules overflows the stack.
"""

import functools
import os
import resource
import signal
import threading
import warnings

import msgspec

from minedraft.engine.structured import Constraint
from minedraft.errors import InvalidRequestError
from minedraft.protocol import Grammar, Sampling
from minedraft.sampling.grammar import Matchers, token_index

_CPU_SECONDS = 1.0  # each worker will spend as much, while other requests wait
_WALL_SECONDS = 30
_STACK_BYTES = 2 << 20  # well below a worker's


@functools.lru_cache(maxsize=128)
def tried_grammar(constraint: Constraint, folder: str, vocab_size: int) -> str:
    """Its text in llguidance's form. Raises if it is invalid or too complex."""
    token_index(folder, vocab_size)  # here, so that every child inherits it
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe:
        with open(writing, "wb", buffering=0) as result, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # a child that meets a held lock ends by its alarm
            if (child := os.fork()) == 0:
                try:
                    _limit_this_process()
                    work = threading.Thread(target=lambda: result.write(_attempt(constraint, folder, vocab_size)))
                    work.start()
                    work.join()
                finally:
                    os._exit(0)
        reply = pipe.read()
    status = os.waitpid(child, 0)[1]
    usable, text = msgspec.msgpack.decode(reply) if reply and not status else (False, "it is too large or too complex")
    if not usable:
        raise InvalidRequestError(f"{constraint.field} cannot be used: {text}")
    return str(text)


def _limit_this_process() -> None:
    for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGSEGV):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    signal.alarm(_WALL_SECONDS)
    threading.stack_size(_STACK_BYTES)


def _attempt(constraint: Constraint, folder: str, vocab_size: int) -> bytes:
    try:
        text = constraint.grammar()
        Matchers().allowed(Sampling(grammar=Grammar(0, text, (0,), folder, vocab_size)), [])
    except Exception as error:
        return msgspec.msgpack.encode((False, str(error)[:300]))
    return msgspec.msgpack.encode((True, text))
