"""Reads the records of a JSON list or of JSON Lines."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from minedraft.prompt_files.records import PromptRecord, to_record
from minedraft.prompt_files.text import parse_json

_decode_at = json.JSONDecoder().raw_decode
_SEPARATORS = re.compile(r"[\s,]*")


def read_json_records(text: str) -> list[PromptRecord]:
    # Editors also pad lines with spaces that JSON does not allow, such as U+00A0. Columns stay as they are.
    lines = [line.strip().rjust(len(line.rstrip())) for line in text.split("\n")]
    text = "\n".join(lines)
    if text.lstrip().startswith("["):
        parse_json(text)
        entries = enumerate(_values(text[: text.rindex("]")], text.index("[") + 1), 1)
        return [to_record(f"line {line} (entry {number})", value) for number, (line, value) in entries]
    try:
        values = list(_values(text, 0))  # an object may take several lines
    except (ValueError, RecursionError):
        # In JSON Lines, a line that ends too early would be blamed on the next, so each is parsed alone.
        if not any(map(_is_object, lines)):
            parse_json(text)
        values = [(number, parse_json(line, number)) for number, line in enumerate(lines, 1) if line]
    return [to_record(f"line {line}", value) for line, value in values]


def _values(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Yields the JSON values from `position` on, each with its first line. Commas between them are skipped."""
    line, counted = 1, 0
    while (gap := _SEPARATORS.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        value, position = _decode_at(text, start)
        yield line, value


def _is_object(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return line.startswith("{") and bool(parse_json(line))
    return False
