"""Reads the JSON files of a checkpoint, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from minedraft.errors import StartupError

_MAX_REASON = 300  # characters; some libraries quote a whole file or list every model type


def reason_of(error: BaseException) -> str:
    """The first paragraph of a library's error, on one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split()).removesuffix(".")
    if isinstance(error, KeyError) or not text:  # a KeyError's text is only the key
        text = f"{type(error).__name__} {text}".strip()
    return text if len(text) <= _MAX_REASON else f"{text[:_MAX_REASON]}..."


def file_error(file: Path, reason: str) -> StartupError:
    return StartupError(f"Cannot read '{file}': {reason}.")


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in a JSON file, or an empty one if there is no such file."""
    if not (file.exists() or file.is_symlink()):
        return {}
    try:
        value = json.loads(file.read_bytes())
    except OSError as error:
        raise file_error(file, error.strerror or reason_of(error)) from None
    except (ValueError, RecursionError) as error:
        raise file_error(file, f"it is not valid JSON ({reason_of(error)})") from None
    if not isinstance(value, dict):
        raise file_error(file, "it is not a JSON object")
    return value


def check_eos_ids(folder: Path, vocab_size: int) -> None:
    """Raises unless the first config file with an `eos_token_id` has token ids there, and the other has integers."""
    in_use = True
    for file in (folder / "generation_config.json", folder / "config.json"):
        if (value := read_json(file).get("eos_token_id")) in (None, []):
            continue
        for id_ in value if isinstance(value, list) else [value]:
            if type(id_) is not int or (in_use and not 0 <= id_ < vocab_size):
                raise file_error(
                    file, f"eos_token_id has {json.dumps(id_)[:80]}, and token ids run from 0 to {vocab_size - 1}"
                )
        in_use = False
