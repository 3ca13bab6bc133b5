"""Reads tritonserver's log as it grows, and truncates it when it gets large."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from minedraft.errors import FAILURE_MARK, PROGRESS_MARK

_MAX_BYTES = 16 << 20
# Matches a mark only at the start of a message, because the rest of a line may hold text from a client.
_MODEL_MESSAGE = re.compile(rf'[IWE]\d+ \S+ \d+ \S+\] "?({re.escape(PROGRESS_MARK)}|{re.escape(FAILURE_MARK)})(.*)')
_TRITON_LINE = re.compile(r"[IWE]\d{4} |[+|]|$")  # a message, a row of a table, or nothing
_NO_GPU = re.compile(r"has kind KIND_GPU but|specifies invalid or unsupported gpu id")


class LogReader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.first_error: str | None = None  # the first load error that Triton itself logged
        self.last_output: str | None = None  # the last line that a process printed outside Triton's logger
        self.gpu_refusal: str | None = None  # why Triton refused a KIND_GPU instance
        self._file = path.open("rb")
        self._partial_line = b""

    def new_messages(self) -> Iterator[tuple[Literal["progress", "failure"], str]]:
        """Yields the kind and text of each message that the models have logged since the last call."""
        *lines, self._partial_line = (self._partial_line + self._file.read()).split(b"\n")
        if self._file.tell() > _MAX_BYTES:
            os.truncate(self.path, 0)  # the server writes in append mode, so it continues at the start
            self._file.seek(0)
        for line in (each.decode(errors="replace") for each in lines):
            if match := _MODEL_MESSAGE.match(line):
                yield "failure" if match[1] == FAILURE_MARK else "progress", _unescape(match[2])
            elif not self.gpu_refusal and _NO_GPU.search(line):
                self.gpu_refusal = _unescape(line.rpartition('] "')[2].strip()).splitlines()[0]
            elif "failed to load" in line or line.startswith("error"):
                self.first_error = self.first_error or _unescape(line.rpartition('] "')[2].strip()).splitlines()[0]
            elif not _TRITON_LINE.match(line):
                self.last_output = line.strip()

    def close(self) -> None:
        self._file.close()


def _unescape(text: str) -> str:
    """Decodes a message that Triton wrote as a JSON string. `text` lacks the opening quote."""
    try:
        return str(json.loads(f'"{text.strip()}'))
    except ValueError:
        return text
