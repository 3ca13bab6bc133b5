"""Translates a request to Anthropic's Messages API into a conversation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from minedraft.gateway import limits
from minedraft.gateway.bodies import Name
from minedraft.gateway.conversation import (
    Conversation,
    ConversationBody,
    ToolMode,
    assistant_message,
    function_call,
    function_tool,
    single_choice,
    with_system_text,
)
from minedraft.gateway.errors import invalid
from minedraft.gateway.generation import Json
from minedraft.request_limits import MAX_MESSAGES
from minedraft_client import Parameters

_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class Text(msgspec.Struct, tag="text"):
    text: str


class TextSource(msgspec.Struct):
    type: Literal["text"]
    data: str


class Document(msgspec.Struct, tag="document"):
    source: TextSource
    title: str | None = None
    context: str | None = None


class Thinking(msgspec.Struct, tag="thinking"):
    thinking: str


class RedactedThinking(msgspec.Struct, tag="redacted_thinking"):
    """Reasoning that only Anthropic's own models can read."""


class ToolUse(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class ToolResult(msgspec.Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | Document] | None = None


class UserMessage(msgspec.Struct, tag_field="role", tag="user"):
    content: str | list[Text | Document | ToolResult]


class AssistantMessage(msgspec.Struct, tag_field="role", tag="assistant"):
    content: str | list[Text | Thinking | RedactedThinking | ToolUse]


class SystemMessage(msgspec.Struct, tag_field="role", tag="system"):
    content: str | list[Text]


class Tool(msgspec.Struct, kw_only=True):
    type: Literal["custom"] | None = None  # the other types are tools that Anthropic defines or runs
    name: Annotated[str, msgspec.Meta(min_length=1)]
    input_schema: Json
    description: str | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Name | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Name | None = None
    format: OutputFormat | None = None


class CountTokensBody(ConversationBody, kw_only=True):
    ignored = frozenset({"cache_control", "context_management", "inference_geo", "speed"})
    field_names: ClassVar[Mapping[str, str]] = {"stop": "stop_sequences", "response_format": "output_config.format"}

    messages: Annotated[list[UserMessage | AssistantMessage | SystemMessage], msgspec.Meta(min_length=1)]
    system: str | list[Text] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = msgspec.field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`

    def conversation(self, sampling: Parameters) -> Conversation:
        limits.check("messages", len(self.messages), MAX_MESSAGES, "messages")
        sampling = single_choice(sampling)
        if wanted := self.output_config.format or self.output_format:
            sampling["response_format"] = {"type": "json_schema", "json_schema": {"schema": wanted.schema}}
        messages = with_system_text(_text_of(self.system), [each for turn in self.messages for each in _convert(turn)])
        # A last assistant message is a prefill, which the answer continues.
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        if is_prefill and not last["content"]:
            is_prefill, messages = False, messages[:-1]
        options = self.template_options(
            self.output_config.effort,
            enable_thinking=self.thinking and self.thinking.type != "disabled",
            continue_final_message=is_prefill or None,
        )
        conversation = Conversation(
            messages=messages,
            sampling=sampling,
            template_options=options,
            tools=[function_tool(tool.name, tool.description, tool.input_schema) for tool in self.tools],
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )
        if self.tool_choice.type != "tool":
            conversation.tool_choice = _TOOL_MODES[self.tool_choice.type]
        elif self.tool_choice.name:
            conversation.require_call(self.tool_choice.name)
        else:
            raise invalid("tool_choice.name", "is missing")
        return conversation


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] = []

    def conversation(self, sampling: Parameters) -> Conversation:
        stops: Any = {"stop": self.stop_sequences} if self.stop_sequences else {}
        return super().conversation({**sampling, "max_tokens": self.max_tokens, **stops})


def _convert(message: UserMessage | AssistantMessage | SystemMessage) -> Iterator[Json]:
    """Yields the chat messages for one of Anthropic's. Each tool result is a message of its own."""
    blocks = [Text(message.content)] if isinstance(message.content, str) else message.content
    texts = [_text_of([block]) for block in blocks if isinstance(block, Text | Document)]
    if isinstance(message, AssistantMessage):
        calls = [
            function_call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            for block in blocks
            if isinstance(block, ToolUse)
        ]
        yield assistant_message(texts, [block.thinking for block in blocks if isinstance(block, Thinking)], calls)
        return
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": _text_of(result.content or "")}
    if texts or not results:
        yield {"role": "user" if isinstance(message, UserMessage) else "system", "content": "\n".join(texts)}


def _text_of(content: str | Sequence[Text | Document]) -> str:
    if isinstance(content, str):
        return content
    texts: list[str] = []
    for block in content:
        if isinstance(block, Text):
            texts.append(block.text)
        else:
            texts += filter(None, (block.title, block.context, block.source.data))
    return "\n".join(texts)
