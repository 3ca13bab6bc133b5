"""Finds what a chat template needs of a conversation. A template is a program, so this renders sample conversations."""

import functools
from dataclasses import replace
from typing import Any

from minedraft.engine.inputs.chat_history import Message, TemplateTraits, adapt

# Each part of the samples has a text that no template contains.
QUESTION, RESULT = "minedraft_question", "minedraft_result"
_ARGUMENT, _SECOND, _ANSWER, _THOUGHT, _TOOL = (f"minedraft_{part}" for part in ("one", "two", "text", "idea", "tool"))
_SHORT_ID, _LONG_ID = "a1b2c3d4e", "call_0123456789abcdef"

_SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "Any text."}},
    "required": ["text"],
}
TOOLS = [{"type": "function", "function": {"name": "sample", "description": _TOOL, "parameters": _SCHEMA}}]
USER = {"role": "user", "content": QUESTION}


def tool_turn(*arguments: str, id_: str = _SHORT_ID, **fields: Any) -> list[Message]:
    """A question, an assistant's message with a call of `sample` for each argument, and their results."""
    calls = [
        {"id": f"{id_[:-1]}{index}", "type": "function", "function": {"name": "sample", "arguments": {"text": text}}}
        for index, text in enumerate(arguments or [_ARGUMENT])
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": RESULT} for call in calls]
    return [USER, {"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


@functools.lru_cache(maxsize=8)
def probe(tokenizer: Any, source: str, with_tools: bool) -> TemplateTraits:
    """Returns the traits of the template `source`, in requests with or without tools."""
    traits = TemplateTraits()

    def render(messages: list[Message], tools: Any = TOOLS if with_tools else None, **changes: Any) -> str:
        conversation = adapt(messages, replace(traits, **changes))
        try:
            return str(tokenizer.apply_chat_template(conversation, tools=tools, chat_template=source, tokenize=False))
        except Exception:  # a template may raise anything
            return ""

    if not render([USER]):  # it needs a variable or a message that the samples lack, so they show nothing
        return TemplateTraits(takes_tools="tools" in source)
    if _TOOL not in (text := render([USER], TOOLS)) and text.count("sample") == render([USER], None).count("sample"):
        traits = replace(traits, takes_tools=False)
    elif not render([USER], [{"type": "function", "function": {"name": "sample"}}]):
        traits = replace(traits, needs_tool_fields=True)

    for as_text in (False, True):
        text = render(tool_turn()[:2], arguments_as_text=as_text)
        if _ARGUMENT in text and repr(_ARGUMENT) not in text:  # Jinja writes an object as Python does
            traits = replace(traits, arguments_as_text=as_text)
            break
    else:
        traits = replace(traits, writes_calls=False)
    if RESULT not in render(tool_turn()):
        traits = replace(traits, writes_results=False)

    if traits.writes_calls:
        if not render(tool_turn(id_=_LONG_ID)):
            traits = replace(traits, call_ids="short")
        elif "<|tool_call_argument_begin|>" in text:
            traits = replace(traits, call_ids="index" if _SHORT_ID[:-1] in text else "index_in_message")
        if not all(each in render(tool_turn(_ARGUMENT, _SECOND)) for each in (_ARGUMENT, _SECOND)):
            traits = replace(traits, parallel_calls=False)
        if not (text := render(tool_turn(content=_ANSWER, reasoning=_THOUGHT))):
            traits = replace(traits, content_with_reasoning=False)
        elif _THOUGHT in text and text.find(_ANSWER) > text.find(RESULT) >= 0:
            traits = replace(traits, content_after_results=True)

    answered = [USER, {"role": "assistant", "content": _ANSWER, "reasoning": _THOUGHT}]
    text = render(answered, reasoning_as_part=True)
    if _THOUGHT not in render(answered) and _THOUGHT in text and not any(f"{q}{_THOUGHT}{q}" in text for q in "'\""):
        traits = replace(traits, reasoning_as_part=True)
    return traits
