"""Follows tritonserver's log, and keeps the file small."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from minedraft.errors import FAILURE_MARK, PROGRESS_MARK

_MOST_BYTES = 16 << 20
# Only at the start of a message: further on there may be a client's text.
_OURS = re.compile(rf'[IWE]\d+ \S+ \d+ \S+\] "?({re.escape(PROGRESS_MARK)}|{re.escape(FAILURE_MARK)})(.*)')


class Log:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.first_error: str | None = None  # Triton's own
        self._file = path.open("rb")
        self._unfinished = b""

    def news(self) -> Iterator[tuple[Literal["progress", "failure"], str]]:
        """What our models have said since the last call."""
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        if self._file.tell() > _MOST_BYTES:
            os.truncate(self.path, 0)  # the server appends, so it starts again at the top
            self._file.seek(0)
        for line in (each.decode(errors="replace") for each in lines):
            if match := _OURS.match(line):
                yield "failure" if match[1] == FAILURE_MARK else "progress", _unescape(match[2])
            elif "failed to load" in line or line.startswith("error"):
                self.first_error = self.first_error or _unescape(line.rpartition('] "')[2].strip()).splitlines()[0]

    def close(self) -> None:
        self._file.close()


def _unescape(text: str) -> str:
    """Triton writes each message as a JSON string; `text` is the rest of one."""
    try:
        return str(json.loads(f'"{text.strip()}'))
    except ValueError:
        return text
