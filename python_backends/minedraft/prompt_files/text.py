"""Reads a user's file as text or JSON. Errors in the content are a ValueError that names the line."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from minedraft.errors import MineDraftError


def read_bytes(name: str) -> bytes:
    """Reads a file, or standard input if `name` is `-`."""
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise MineDraftError(f"Cannot read '{name}': {error.strerror}.") from None


def decode(content: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and ends every line with a newline alone.

    Older encodings cannot be told apart, so they are an error, not a guess.
    """
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = _with_newlines(error.object[: error.start].decode(error.encoding, "replace")).count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {error.encoding.upper()} (byte 0x{error.object[error.start]:02x}). "
            "Save the file as UTF-8; in a spreadsheet, choose CSV UTF-8."
        ) from None
    text = _with_newlines(text).removesuffix("\x1a")  # the DOS end-of-file character
    if "\0" in text:
        line = line_at(text, text.index("\0"))
        raise ValueError(f"line {line} has a NUL character, so it is not text. Save the file as UTF-8.")
    return re.sub("^\ufeff+", "", text, flags=re.MULTILINE)  # concatenated files have a byte order mark each


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def parse_json(text: str, first_line: int = 1) -> Any:
    """Parses one JSON value, whose text starts on `first_line` of its file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        position, problem, before = error.pos, error.msg.removesuffix(" at"), text[: error.pos].rstrip()
        # Python points after these two, which is often on a later line.
        if before.endswith(",") and text[position : position + 1] in ("]", "}"):
            position, problem = len(before) - 1, "a comma after the last item"
        elif position == len(text):
            position, problem = len(before), "it ends too early"
        line, column = first_line - 1 + line_at(text, position), position - text.rfind("\n", 0, position)
        raise ValueError(f"line {line} is not valid JSON ({problem}, column {column}).") from None
    except (ValueError, RecursionError):
        raise ValueError(f"the JSON from line {first_line} is nested too deeply, or has too long a number.") from None


def _with_newlines(text: str) -> str:
    # A file that was converted to Windows' line ends twice has two carriage returns.
    return re.sub(r"\r{0,2}\n|\r", "\n", text) if "\r" in text else text
