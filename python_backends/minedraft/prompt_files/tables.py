"""Reads prompts from CSV, as spreadsheets save it: with commas, semicolons or tabs, and perhaps a title."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from minedraft.prompt_files.records import PromptRecord, to_record
from minedraft.prompt_files.text import parse_json

_DELIMITERS = ",;\t|"
# For a table of one column, where a spreadsheet leaves the other locales' delimiters unquoted.
_NO_DELIMITER = "\uffff"
_PROMPT_COLUMNS = ("prompt", "messages", "text_input", "text")
_MAX_TITLE_ROWS = 20
_MAX_CELL = 2**31 - 1  # the csv module's default of 128 KB is less than a long prompt
_NAME = re.compile(r"(?!\d+$)[\w#.()-]{0,40}( [\w#.()-]{1,40}){0,2}")  # what a column is called, and a prompt is not


class _Row(NamedTuple):
    line: int  # its first
    cells: list[str]


def starts_with_header(text: str) -> bool:
    """Whether text without a table's suffix starts with column names. Excel saves tab-separated text as .txt."""
    _, header, title_rows = _find_header(text)
    names = set(map(_column_name, header.cells)) if header else set()
    return bool(header and not title_rows and "prompt" in names and all(map(_NAME.fullmatch, header.cells)))


def read_table(text: str) -> list[PromptRecord]:
    """Returns a record for each row below the header. Its other cells are text, under their columns' names."""
    delimiter, header, title_rows = _find_header(text)
    if header is None:
        return _without_header(text)
    names = [name or f"column_{number}" for number, name in enumerate(_trimmed(header.cells), 1)]
    normal_names = list(map(_column_name, names))
    if len(set(normal_names)) < len(names):
        raise ValueError(f"line {header.line} has two columns of the same name.")
    key = next(key for key in _PROMPT_COLUMNS if key in normal_names)
    rows = islice(_rows(text, delimiter), title_rows + 1, None)
    # Joined files repeat their header, and a table from a chat ends with a Markdown fence.
    return [_to_record(row, normal_names, key) for row in rows if row.cells not in (header.cells, ["```"])]


def _to_record(row: _Row, names: list[str], key: str) -> PromptRecord:
    if not len(_trimmed(row.cells)) <= len(names) <= len(row.cells):
        raise ValueError(
            f"line {row.line} has {len(row.cells)} cells, and the header has {len(names)}. "
            "Put double quotes around a cell that holds the delimiter or a line break."
        )
    place, cells = f"line {row.line}", dict(zip(names, row.cells, strict=False))
    if cells.get("messages"):
        return to_record(place, cells | {"messages": parse_json(cells["messages"], row.line)})
    cells.pop("messages", None)
    return PromptRecord(place, cells.pop(key, ""), dict(cells))


def _without_header(text: str) -> list[PromptRecord]:
    """Reads a single column of prompts. It refuses a file that may have several columns, or a header of other names."""
    rows = list(_rows(text, _NO_DELIMITER)) if _has_one_column(text) else None
    if rows is None or (rows and _NAME.fullmatch(rows[0].cells[0])):
        number, line = next((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        raise ValueError(
            f'line {number} ({line.strip()[:80]}) names no column "prompt". Add or rename that header, '
            "or give the file the suffix .txt if each line is a prompt."
        )
    return [PromptRecord(f"line {row.line}", _NO_DELIMITER.join(row.cells)) for row in rows]


def _has_one_column(text: str) -> bool:
    return all(len(row.cells) == 1 for each in _DELIMITERS for row in _rows(text, each, strict=False))


def _find_header(text: str) -> tuple[str, _Row | None, int]:
    """Returns the delimiter, the first row that names a prompt column, and the number of rows above it."""
    found: list[tuple[str, _Row, int]] = []
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        with contextlib.suppress(ValueError):
            for index, row in enumerate(islice(_rows(text, delimiter, strict=False), _MAX_TITLE_ROWS)):
                names = set(map(_column_name, row.cells))
                # Below the first row, only a row of names is a header: "text" may well be a value.
                is_later_header = "prompt" in names and all(map(_NAME.fullmatch, row.cells))
                if is_later_header if index else names.intersection(_PROMPT_COLUMNS):
                    found.append((delimiter, row, index))
                    break
    if not found:
        return _NO_DELIMITER, None, 0
    # With the wrong delimiter, a line inside a quoted cell below the header can look like a header too.
    first_delimiter = min(found, key=lambda each: each[1].line)[0]
    row_starts = {row.line for row in islice(_rows(text, first_delimiter, strict=False), 2 * _MAX_TITLE_ROWS)}
    return max((each for each in found if each[1].line in row_starts), key=lambda each: len(each[1].cells))


def _rows(text: str, delimiter: str, *, strict: bool = True) -> Iterator[_Row]:
    """Yields the rows that are not blank, without the spaces around their cells."""
    csv.field_size_limit(_MAX_CELL)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            # Excel's "sep=;" names the delimiter, which the header shows too.
            if "".join(cells).strip() and not (line == 1 and re.fullmatch("sep=.?", "".join(cells))):
                yield _Row(line, [cell.strip(" \t\xa0") for cell in cells])
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"line {line} has a quoted cell that is not closed, or that has text after its closing quote. "
            'Inside a quoted cell, write " as "".'
        ) from None


def _column_name(cell: str) -> str:
    """The form that a parameter has: "Max Tokens" is max_tokens."""
    return re.sub(r"[\s-]+", "_", cell.strip().casefold())


def _trimmed(cells: list[str]) -> list[str]:
    """The cells without the empty ones at the end, which a spreadsheet adds for columns that were once used."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)]
