"""Tools on the way in: what the model is told of them, and the grammar that forces a call."""

import contextlib
import json
import re
from typing import Any

from minedraft.gateway.bodies import ChatBody, Function, Tool, converted
from minedraft.gateway.errors import invalid

Message = dict[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, answer in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def callable_functions(body: ChatBody) -> list[Function]:
    functions = [converted(tool, Tool, f"tools[{index}]").function for index, tool in enumerate(body.tools)]
    choice = body.tool_choice
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name][:1]
    if not functions and choice not in ("none", "auto"):
        raise invalid("tool_choice", "needs a function that is in tools")
    return [] if choice == "none" else functions


def call_opening(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


def call_grammar(functions: list[Function], *, several: bool, or_else: dict[str, Any] | None) -> str:
    """In Lark: calls as JSON Lines, or else JSON of that schema. It has no tags, so it suits any tokenizer."""
    start = "call" + ' ("\\n" call)*' * several + ("" if or_else is None else " | content")
    rules = [f"start: {start}", f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
    for index, function in enumerate(functions):
        # In JSON's own lexemes: the lexer never backs out of a longer one, which would shut the content out.
        lexemes = re.findall(r'"(?:\\.|[^"])*"|[:,] |\{', call_opening(function.name))
        opening = " ".join(json.dumps(each, ensure_ascii=False) for each in lexemes)
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        # A schema of its own for each function, since a `$ref` counts from the root.
        rules.append(_json_rule(f"arguments_{index}", {"type": "object", **(function.parameters or _NO_PARAMETERS)}))
    return "\n".join(rules if or_else is None else [*rules, _json_rule("content", or_else)])


def _json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def for_template(message: Message) -> Message:
    """Templates know no `developer`, and take a call's arguments as an object."""
    message = {name: value for name, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    if calls := converted(message.get("tool_calls", []), list[dict[str, Any]], "messages.tool_calls"):
        message["tool_calls"] = [{**call, "function": _with_parsed_arguments(call.get("function"))} for call in calls]
    return message


def _with_parsed_arguments(given: Any) -> dict[str, Any]:
    function = converted(given, dict[str, Any], "messages.tool_calls.function")
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return {**function, "arguments": json.loads(function.get("arguments") or "{}")}
    return function


def spelled_out(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """For a template that knows no tools: the same conversation in the Hermes format, as plain text."""
    messages = [_spelled_out(message) for message in messages]
    if not tools:
        return messages
    text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if messages[0].get("role") == "system":
        text = f"{_text_of(messages.pop(0))}\n\n{text}"
    return [{"role": "system", "content": text}, *messages]


def _spelled_out(message: Message) -> Message:
    if message.get("role") == "tool":
        return {"role": "user", "content": f"<tool_response>\n{_text_of(message)}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = ({key: call["function"].get(key) for key in ("name", "arguments")} for call in message["tool_calls"])
    parts = [
        _text_of(message),
        *(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls),
    ]
    return {"role": message.get("role"), "content": "\n".join(filter(None, parts))}


def _text_of(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    parts = converted(content, list[dict[str, Any]], "messages.content")
    return "\n".join(converted(part.get("text"), str, "messages.content.text") for part in parts)
