"""Files of prompts: text with one to a line, JSON Lines, or a JSON list (Spec-Bench and ShareGPT too)."""

import codecs
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minedraft.errors import MineDraftError

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PROMPT_KEYS = ("messages", "prompt", "text_input", "text", "turns", "conversations")


@dataclass(frozen=True)
class PromptRecord:
    place: str  # such as "line 3"
    prompt: str | list[dict[str, Any]]  # text, or chat messages
    fields: dict[str, Any] = field(default_factory=dict)  # a JSON record's other keys


def read_prompts(name: str) -> list[PromptRecord]:
    """`-` is standard input."""
    try:
        raw = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise MineDraftError(f"Cannot read '{name}': {error.strerror}.") from None
    try:
        records = _parse(_decode(raw), Path(name).suffix.lower())
    except ValueError as error:
        raise MineDraftError(f"{name}: {error}") from None
    if not records:
        raise MineDraftError(f"{name} has no prompts.")
    return records


def _decode(raw: bytes) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw.count(0) > len(raw) / 4:  # UTF-16 without its mark
        encoding = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"line {line} is not valid {encoding.upper()} (byte 0x{raw[error.start]:02x}). Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError("it has NUL characters, so it is not text. Save the file as UTF-8.")
    return text.removesuffix("\x1a")  # DOS's end of file


def _parse(text: str, suffix: str) -> list[PromptRecord]:
    # Not splitlines, which also splits at characters that JSON strings may hold. Joined files have marks inside.
    numbered = enumerate((line.strip().removeprefix("\ufeff").strip() for line in re.split(r"\r*\n|\r", text)), 1)
    lines = [(f"line {number}", line) for number, line in numbered if line]
    if not lines:
        return []
    whole = "\n".join(line for _, line in lines)
    starts_as_record = re.match(rf'\{{\s*"({"|".join(_PROMPT_KEYS)})"\s*:', whole)
    starts_as_json = suffix != ".txt" and re.match(r'(\[\s*)?\{\s*"', whole)
    if not (suffix in (".json", ".jsonl", ".ndjson") or starts_as_record or starts_as_json):
        return [PromptRecord(place, line) for place, line in lines]
    try:
        document = json.loads(whole)
    except ValueError:
        return [_record(place, _json(place, line)) for place, line in lines]
    if isinstance(document, list):
        return [_record(f"entry {number}", entry) for number, entry in enumerate(document, 1)]
    return [_record(lines[0][0], document)]


def _json(place: str, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place} is not valid JSON ({error.msg}, column {error.colno}). Write one JSON object on each line."
        ) from None


def _record(place: str, entry: Any) -> PromptRecord:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    key = next((key for key in _PROMPT_KEYS if key in entry), None) if isinstance(entry, dict) else None
    if key is None:
        raise ValueError(f'{place} has no prompt: it needs a "prompt" or "messages" key.')
    prompt = entry[key]
    if key == "turns" and isinstance(prompt, list):
        prompt = next(iter(prompt), None)
    elif key == "conversations" and isinstance(prompt, list):
        turns = [turn for turn in prompt if isinstance(turn, dict)]
        prompt = next((turn.get("value") for turn in turns if turn.get("from") in ("human", "user")), "")
    if not isinstance(prompt, list if key == "messages" else str):
        raise ValueError(f'{place}: "{key}" must be {"a list" if key == "messages" else "text"}.')
    return PromptRecord(place, prompt, {name: value for name, value in entry.items() if name != key})
