"""Errors whose text is written for the user."""


class MineDraftError(Exception):
    """Shown as one message, without a traceback."""


class StartupError(MineDraftError):
    """The settings, the models or the machine do not allow a start."""


class InvalidRequestError(MineDraftError):
    """The request is at fault. The text names the field."""


class CancelledError(MineDraftError):
    """The client no longer wants the answer."""


class WorkerError(MineDraftError):
    """A call to the drafter or the verifier failed."""


# `minedraft serve` finds these in the server's log and shows the user the rest of the line.
PROGRESS_MARK = "[minedraft] "
FAILURE_MARK = "[minedraft failed] "
