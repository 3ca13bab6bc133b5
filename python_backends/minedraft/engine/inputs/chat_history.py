"""Rewrites earlier tool calls, results and reasoning into a form that a chat template accepts and does not drop."""

import contextlib
import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from minedraft.errors import InvalidRequestError
from minedraft.media import find_media

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these
_JSON = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template needs of a conversation. The defaults describe one that takes OpenAI's messages."""

    takes_tools: bool = True
    needs_tool_fields: bool = False  # it fails on a tool without `description` or `parameters`
    writes_calls: bool = True
    writes_results: bool = True
    parallel_calls: bool = True
    arguments_as_text: bool = False
    # "short" is nine letters and digits. Kimi's are "functions.NAME:INDEX", counted in the message or the conversation.
    call_ids: Literal["any", "short", "index_in_message", "index"] = "any"
    content_with_reasoning: bool = True  # a message with calls may have both
    content_after_results: bool = False  # it writes such a message's text after the results, and then ends the turn
    reasoning_as_part: bool = False  # it reads reasoning from a `thinking` part of the content


def validate_message(index: int, message: Any) -> Message:
    """Returns a copy of the message whose `content` is one string, and whose calls' arguments are objects."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise InvalidRequestError(f"messages[{index}] must be an object with a role")
    if media := find_media(message):
        raise InvalidRequestError(f"messages[{index}].{' '.join(media)}")
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InvalidRequestError(f"messages[{index}].tool_calls must be a list")
        message["tool_calls"] = [_validate_call(index, call) for call in calls]
    content = message.get("content")
    if content is None and calls:
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequestError(f"messages[{index}] must have text as its content")
    return {**message, "content": content}


def _validate_call(index: int, call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InvalidRequestError(f"messages[{index}].tool_calls must each have a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # a model may have written invalid JSON
            arguments = msgspec.json.decode(arguments)
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def adapt(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Rewrites validated messages for a template with these traits."""
    has_calls = any("tool_calls" in message for message in messages)
    # A template that knows nothing of tools may still write any role's name, which its model has never seen.
    inline_results = not traits.writes_results or (has_calls and not (traits.writes_calls or traits.takes_tools))
    if not traits.writes_calls:
        messages = [_inline_calls(message) for message in messages]
    elif has_calls:
        if not traits.parallel_calls:
            messages = _split_parallel_calls(messages)
        if traits.call_ids != "any":
            messages = _rename_calls(messages, traits.call_ids)
    if inline_results:
        messages = _inline_results(messages)
    if traits.content_after_results:
        messages = _keep_turn_open(messages)
    return [_adapt_assistant(message, traits) if message["role"] == "assistant" else message for message in messages]


def _adapt_assistant(message: Message, traits: TemplateTraits) -> Message:
    message, calls = dict(message), message.get("tool_calls")
    reasoning = _reasoning_of(message)
    if reasoning and calls and message["content"] and not traits.content_with_reasoning:
        reasoning, message["content"] = f"{reasoning}\n{message['content']}", ""
    if reasoning and traits.reasoning_as_part:
        message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    elif reasoning:
        message.update(dict.fromkeys(_REASONING_FIELDS, reasoning))
    if calls and traits.arguments_as_text:
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": _as_text(call["function"]["arguments"])}}
            for call in calls
        ]
    return message


def _reasoning_of(message: Message) -> str:
    return next((text for name in _REASONING_FIELDS if isinstance(text := message.get(name), str) and text), "")


def _keep_turn_open(messages: list[Message]) -> list[Message]:
    """If the model is to answer results, moves the text that came with their calls into the reasoning before them."""
    index = len(messages) - 1
    while index > 0 and messages[index]["role"] == "tool":
        index -= 1
    message = messages[index]
    if index == len(messages) - 1 or "tool_calls" not in message:
        return messages
    reasoning = "\n".join(filter(None, [_reasoning_of(message), message["content"]]))
    return [*messages[:index], {**message, "content": "", "reasoning_content": reasoning}, *messages[index + 1 :]]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else _JSON.encode(value)


def _inline_calls(message: Message) -> Message:
    """Writes a message's calls into its content, in the Hermes format."""
    if "tool_calls" not in message:
        return message
    calls = [f"<tool_call>\n{_as_text(call['function'])}\n</tool_call>" for call in message["tool_calls"]]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _inline_results(messages: list[Message]) -> list[Message]:
    """Writes results as user messages. Adjacent ones are merged, since a template may need roles to alternate."""
    merged: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
        if after_result and message["role"] in ("tool", "user"):
            merged[-1][1].append(text)
        else:
            merged.append(({"role": "user"} if is_result else message, [text]))
        after_result = is_result
    return [{**message, "content": "\n".join(texts)} for message, texts in merged]


def _split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Gives each call a message of its own, followed by its result."""
    split: list[Message] = []
    index = 0
    while index < len(messages):
        message, calls = messages[index], messages[index].get("tool_calls", [])
        index += 1
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while index < len(messages) and messages[index]["role"] == "tool":
            results.append(messages[index])
            index += 1
        positions = {str(call.get("id")): position for position, call in enumerate(calls)}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [{**message, "tool_calls": calls[:1]}]
        for order, result in enumerate(results):
            known = positions.get(str(result.get("tool_call_id"))) if len(positions) == len(calls) else None
            turns[min(order, len(calls) - 1) if known is None else known].append(result)
        split += [each for turn in turns for each in turn]
    return split


def _rename_calls(messages: list[Message], style: str) -> list[Message]:
    """Replaces the ids of calls, and of their results, with ids in the template's style."""
    new_ids: dict[str, str] = {}
    renamed, count = [], 0
    for message in map(dict, messages):
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            old, number = str(call.get("id")), count if style == "index" else index
            new_ids[old] = _short_id(old) if style == "short" else f"functions.{call['function']['name']}:{number}"
            calls.append({**call, "id": new_ids[old]})
            count += 1
        if calls:
            message["tool_calls"] = calls
        if message["role"] == "tool":
            old = str(message.get("tool_call_id"))
            message["tool_call_id"] = _short_id(old) if style == "short" else new_ids.get(old, old)
        renamed.append(message)
    return renamed


def _short_id(id_: str) -> str:
    """Nine letters and digits. The same id always gives the same, so that the prefix cache still matches."""
    return id_ if re.fullmatch("[A-Za-z0-9]{9}", id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]
