"""One prompt of a file, and how it is found among a record's keys."""

from dataclasses import dataclass, field
from typing import Any

PROMPT_KEYS = ("messages", "prompt", "text_input", "text", "turns", "conversations")  # in order of preference


@dataclass(frozen=True)
class PromptRecord:
    """One prompt of a file."""

    place: str  # its location in the file, such as "line 3"
    prompt: str | list[dict[str, Any]]  # text, or chat messages
    fields: dict[str, Any] = field(default_factory=dict)  # a record's other keys, or a row's other cells


def to_record(place: str, entry: Any) -> PromptRecord:
    """Extracts the prompt of a record. Spec-Bench and ShareGPT records give their first user turn."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    key = next((key for key in PROMPT_KEYS if entry.get(key) is not None), None) if isinstance(entry, dict) else None
    if key is None:
        raise ValueError(f'{place} has no prompt: it needs a "prompt" or "messages" key that is not null.')
    prompt = entry[key]
    if key == "turns" and isinstance(prompt, list):
        prompt = next(iter(prompt), None)
    elif key == "conversations" and isinstance(prompt, list):
        prompt = _first_user_turn([turn for turn in prompt if isinstance(turn, dict)])
    if not isinstance(prompt, list if key == "messages" else str):
        raise ValueError(f'{place}: "{key}" must be {"a list" if key == "messages" else "text"}.')
    return PromptRecord(place, prompt, {name: value for name, value in entry.items() if name != key})


def _first_user_turn(turns: list[dict[str, Any]]) -> Any:
    """ShareGPT's turns have `from` and `value`. Many copies of it use OpenAI's `role` and `content`."""
    users = (turn for turn in turns if turn.get("from", turn.get("role")) in ("human", "user"))
    return next((turn.get("value", turn.get("content")) for turn in users), "")
