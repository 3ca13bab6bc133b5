"""Tools on the way in: what the model is told of them, and the grammar that forces a call."""

import contextlib
import json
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


def forcing_grammar(body: ChatBody) -> str | None:
    """In Lark, for calls as JSON Lines; None if the model may choose. It has no tags, so it suits any tokenizer."""
    functions = [converted(tool, Tool, f"tools[{index}]").function for index, tool in enumerate(body.tools)]
    choice = body.tool_choice
    if choice in ("none", "auto"):
        return None
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name][:1]
    if not functions:
        raise invalid("tool_choice", "needs a function that is in tools")
    more = '("\\n" call)*' if choice == "required" and body.parallel_tool_calls else ""
    calls = " | ".join(f"call_{index}" for index in range(len(functions)))
    return "\n".join([f"start: call {more}", f"call: {calls}", *(_rules(*each) for each in enumerate(functions))])


def _rules(index: int, function: Function) -> str:
    opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
    # A schema of its own for each function, since a `$ref` counts from the root.
    schema = {"type": "object", **(function.parameters or _NO_PARAMETERS), "x-guidance": _LAYOUT}
    return (
        f'call_{index}: {json.dumps(opening, ensure_ascii=False)} arguments_{index} "}}"\n'
        f"arguments_{index}: %json {json.dumps(schema)}"
    )


def for_template(message: Message) -> Message:
    """Templates know no `developer`, and take a call's arguments as an object."""
    message = {name: value for name, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    for call in converted(message.get("tool_calls", []), list[dict[str, Any]], "messages.tool_calls"):
        function = call["function"] = converted(call.get("function"), dict[str, Any], "messages.tool_calls.function")
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function.get("arguments") or "{}")
    return message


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
