"""Reads flags from a file: the YAML of vLLM's --config, or the model.json of Triton's vLLM backend."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from minedraft.errors import MineDraftError
from minedraft.prompt_files.text import decode, parse_json, read_bytes


def read_flags(name: str, is_switch: Callable[[str], bool]) -> list[str]:
    """Returns the file's settings as the words of a command line."""
    words = []
    for key, value in _read_mapping(name).items():
        flag = "--" + str(key).lstrip("-").partition(".")[0].replace("_", "-") + "".join(str(key).partition(".")[1:])
        if flag in ("--config", "--model-json"):
            raise MineDraftError(f"Cannot read '{name}': it names another file with {key}.")
        if is_switch(flag) and isinstance(value, str):  # vllm_backend's samples have "true" in quotes
            value = {"true": True, "false": False}.get(value.lower(), value)
        if value is None or value == []:
            continue
        if is_switch(flag) and not isinstance(value, bool):
            raise MineDraftError(f"Cannot read '{name}': {key} must be true or false, not {value!r}.")
        if isinstance(value, bool) and "." not in flag:
            opposite = flag.replace("--no-", "--", 1) if flag.startswith("--no-") else flag.replace("--", "--no-", 1)
            words += [flag] if value else [opposite] if is_switch(opposite) else []
        elif isinstance(value, list) and not (flag.startswith("--allowed-") or "." in flag):  # those take JSON
            words += [flag, *map(_as_word, value)]
        else:
            words.append(f"{flag}={_as_word(value)}")
    return words


def _read_mapping(name: str) -> dict[Any, Any]:
    try:
        text = decode(read_bytes(name))
        values = parse_json(text) if name.lower().endswith(".json") else yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise MineDraftError(f"Cannot read '{name}': {line} is not valid YAML ({error.problem}).") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise MineDraftError(f"Cannot read '{name}': {str(error).splitlines()[0]}") from None
    if not isinstance(values, dict):
        raise MineDraftError(f"Cannot read '{name}': it must map the names of flags to values, as in 'port: 8000'.")
    return values


def _as_word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
