"""Reads files of prompts: plain text with one on each line, CSV, JSON Lines or a JSON list, Spec-Bench and ShareGPT."""

import re
from pathlib import Path

from minedraft.errors import MineDraftError
from minedraft.prompt_files.json_records import read_json_records
from minedraft.prompt_files.records import PROMPT_KEYS, PromptRecord
from minedraft.prompt_files.tables import read_table, starts_with_header
from minedraft.prompt_files.text import decode, read_bytes

__all__ = ["PromptRecord", "parse_prompts", "read_prompts"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".rtf", ".parquet", ".gz", ".zip")
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"')
_PROMPT_KEY = re.compile(rf'"({"|".join(PROMPT_KEYS)})"\s*:')


def read_prompts(name: str) -> list[PromptRecord]:
    """Reads every prompt of a file, or of standard input if `name` is `-`."""
    return parse_prompts(name, read_bytes(name))


def parse_prompts(name: str, content: bytes) -> list[PromptRecord]:
    """Parses a file's content in the format that its name or its start shows. An error names the line."""
    suffix = Path(name).suffix.lower()
    if suffix in _BINARY_SUFFIXES:
        raise MineDraftError(f"{name} is not a text file. Save its prompts as CSV UTF-8, JSON Lines or plain text.")
    try:
        text = decode(content)
        if suffix in _JSON_SUFFIXES or _starts_as_json(text, suffix):
            records = read_json_records(text)
        elif suffix in _TABLE_SUFFIXES or starts_with_header(text):
            records = read_table(text)
        else:
            # str.splitlines would also split at characters that a prompt may hold, such as U+2028.
            lines = enumerate(map(str.strip, text.split("\n")), 1)
            records = [PromptRecord(f"line {number}", line) for number, line in lines if line]
    except ValueError as error:
        raise MineDraftError(f"{name}: {error}") from None
    if not records:
        raise MineDraftError(f"{name} has no prompts.")
    return records


def _starts_as_json(text: str, suffix: str) -> bool:
    """A prompt in a .txt file may itself start with JSON, so there the first object must have a prompt's key."""
    if start := _JSON_OBJECT.match(text):
        first_object = text[start.end() - 1 :].partition("}")[0]
        return suffix != ".txt" or bool(_PROMPT_KEY.search(first_object))
    return suffix != ".txt" and bool(re.match(r'\s*\[\s*"', text)) and text.rstrip().endswith("]")
