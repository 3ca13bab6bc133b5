"""Whatever is not a command's result goes to standard error."""

import sys


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
