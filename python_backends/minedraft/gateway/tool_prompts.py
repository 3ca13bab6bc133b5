"""Puts tools into the prompt, and builds the grammar that forces a tool call."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from minedraft.gateway.bodies import convert
from minedraft.gateway.errors import invalid

Message = dict[str, Any]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, answer in this form:
{example}"""
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_JSON_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    parameters: dict[str, Any] | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


def callable_functions(
    tools: Sequence[dict[str, Any]], choice: str, allowed: Sequence[str] | None
) -> dict[int, Function]:
    """Validates the tools. Returns the functions that the model may call, by their index in `tools`."""
    functions = {index: convert(tool, _Tool, f"tools[{index}]").function for index, tool in enumerate(tools)}
    if allowed is not None:
        names = set(allowed)
        if names - {function.name for function in functions.values()}:
            raise invalid("tool_choice", "needs a function that is in tools")
        functions = {index: function for index, function in functions.items() if function.name in names}
    if not functions and choice == "required":
        raise invalid("tool_choice", "needs a function that is in tools")
    return {} if choice == "none" else functions


def call_prefix(name: str) -> str:
    """The text of a forced call, up to its arguments."""
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


def call_grammar(functions: list[Function], *, multiple: bool, content_schema: dict[str, Any] | None) -> str:
    """Builds a Lark grammar for calls as JSON Lines or, given `content_schema`, alternatively JSON of that schema.

    The grammar has no <tool_call> tags, so it works with any tokenizer.
    """
    start = "call" + ' ("\\n" call)*' * multiple + ("" if content_schema is None else " | content")
    rules = [f"start: {start}", f"call: {' | '.join(f'call_{index}' for index in range(len(functions)))}"]
    for index, function in enumerate(functions):
        # Split the prefix into JSON tokens. The lexer does not backtrack, so one long literal would reject
        # content that starts with the same characters.
        lexemes = re.findall(r'"(?:\\.|[^"])*"|[:,] |\{', call_prefix(function.name))
        prefix = " ".join(json.dumps(each, ensure_ascii=False) for each in lexemes)
        rules.append(f'call_{index}: {prefix} arguments_{index} "}}"')
        # Each function gets a separate schema, because a `$ref` is resolved from the schema's root.
        rules.append(_json_rule(f"arguments_{index}", {"type": "object", **(function.parameters or _NO_PARAMETERS)}))
    return "\n".join(rules if content_schema is None else [*rules, _json_rule("content", content_schema)])


def function_at_line(line: int) -> int:
    """The index of the function that a line of `call_grammar` belongs to. The content's comes after the last."""
    return max(0, (line - 3) // 2)


def _json_rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps(schema | {'x-guidance': _JSON_WHITESPACE})}"


def normalize_message(message: Message) -> Message:
    """Adapts a message to chat templates, which have no `developer` role and do not expect null fields."""
    message = {name: value for name, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
    return message


def describe_tools(messages: list[Message], tools: Sequence[dict[str, Any]], example: str) -> list[Message]:
    """Writes the tools and an example call into the system message, for a template that does not take tools."""
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = _INSTRUCTIONS.format(tools=lines, example=example)
    if messages and messages[0].get("role") == "system":
        return [{"role": "system", "content": f"{text_of(messages[0])}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def text_of(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    parts = convert(content, list[dict[str, Any]], "messages.content")
    return "\n".join(convert(part.get("text"), str, "messages.content.text") for part in parts)
