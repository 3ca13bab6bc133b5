"""Errors whose text is written for the user."""


class MineDraftError(Exception):
    """Shown as one message, without a traceback."""


class StartupError(MineDraftError):
    """The settings, the models or the machine do not allow a start."""


class InvalidRequestError(MineDraftError):
    """The request is at fault. The text names the field."""


class CancelledError(MineDraftError):
    """The client no longer wants the answer."""


class GrammarError(MineDraftError):
    """A grammar is invalid or too complex, or cannot go on from an answer."""


class UnavailableError(MineDraftError):
    """The server cannot take or finish the request now."""


class OverloadedError(UnavailableError):
    """The queue is full."""


class DeadlineError(MineDraftError):
    """The request's time is up."""


class WorkerError(MineDraftError):
    """A call to the drafter or the verifier failed."""


class WorkerLostError(WorkerError):
    """The worker is dead, hung or replaced, and its KV is gone."""


# `minedraft serve` finds these in the server's log and shows the user the rest of the line.
PROGRESS_MARK = "[minedraft] "
FAILURE_MARK = "[minedraft failed] "
