"""Errors whose messages are written for the user."""


class MineDraftError(Exception):
    """The base class. It is shown as one message, without a traceback."""


class StartupError(MineDraftError):
    """The server cannot start with these settings or models, or on this machine."""


class InvalidRequestError(MineDraftError):
    """The request is invalid. The message starts with the field's name."""


class CancelledError(MineDraftError):
    """The client cancelled the request or disconnected."""


class GrammarError(MineDraftError):
    """A grammar is invalid or too complex, or allows no next token."""


class UnavailableError(MineDraftError):
    """The server cannot accept or finish the request now."""


class OverloadedError(UnavailableError):
    """The queue is full."""


class DeadlineError(MineDraftError):
    """The request passed its deadline."""


class WorkerError(MineDraftError):
    """A call to the drafter or the verifier failed."""


class WorkerLostError(WorkerError):
    """The worker died, hung or was reloaded, so its KV cache is lost."""


# Prefixes of log lines. `minedraft serve` finds them in Triton's log and shows the user the rest of the line.
PROGRESS_MARK = "[minedraft] "
FAILURE_MARK = "[minedraft failed] "
