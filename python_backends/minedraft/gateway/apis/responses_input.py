"""Translates a request to OpenAI's Responses API into a conversation."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

import msgspec

from minedraft.gateway import limits
from minedraft.gateway.apis.response_store import ResponseStore, find_item
from minedraft.gateway.bodies import MAX_BODY_BYTES, Name, convert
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


class Part(msgspec.Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""


class MessageItem(msgspec.Struct, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class ReasoningItem(msgspec.Struct, tag="reasoning"):
    content: list[Part] | None = None
    summary: list[Part] | None = None


class CallItem(msgspec.Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class CallOutputItem(msgspec.Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem


class Tool(msgspec.Struct):
    type: Literal["function"]  # the other types are tools that OpenAI defines or runs
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedTool(msgspec.Struct, tag="function"):
    name: str


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: Name | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextConfig(msgspec.Struct):
    format: TextFormat | None = msgspec.field(default_factory=lambda: TextFormat("text"))
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(msgspec.Struct):
    effort: Name | None = None


class ResponsesBody(ConversationBody, kw_only=True, dict=True):
    ignored = frozenset({"client_metadata", "max_tool_calls", "stream_options"})
    field_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "logprobs": "top_logprobs",
    }

    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    tools: list[Tool] = []
    tool_choice: ToolMode | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[Name, Annotated[str, msgspec.Meta(max_length=512)]], msgspec.Meta(max_length=16)] = {}
    include_reasoning: bool = True  # vLLM's extension

    def load_stored(self, store: ResponseStore) -> int:
        """Looks up the previous response and the items that `input` refers to. Returns their size in bytes."""
        limits.check("input", len(self._items), MAX_MESSAGES, "items")
        self._previous = None
        if self.previous_response_id:
            self._previous = store.get(self.previous_response_id, "previous_response_id")
        self._referenced: dict[int, bytes] = {}  # by index in `input`
        for index, item in enumerate(self._items):
            if item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item):
                param = f"input[{index}].id"
                self._referenced[index] = find_item(store, convert(item.get("id"), str, param), param)
        limits.check("input", size := sum(map(len, self._referenced.values())), MAX_BODY_BYTES, "referenced bytes")
        return size + (self._previous.num_bytes if self._previous else 0)

    @property
    def _items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @cached_property
    def history(self) -> list[Json]:
        """The messages of the previous response, if there is one, and then those of `input`. Needs `load_stored`."""
        messages: list[Json] = []
        if previous := self._previous:
            output = [msgspec.json.decode(item) for item in previous.output_items]
            messages = [*msgspec.json.decode(previous.messages), *_messages(output)]
        items = list(self._items)
        for index, stored in self._referenced.items():
            items[index] = msgspec.json.decode(stored)
        return [*messages, *_messages(items)]

    def conversation(self, sampling: Parameters) -> Conversation:
        if self.background:
            raise invalid("background", "is not supported; stream the response instead")
        if not (self.history or self.instructions):
            raise invalid("input", "is missing")
        conversation = Conversation(
            messages=with_system_text(self.instructions, self.history),
            sampling=self._sampling(single_choice(sampling)),
            template_options=self.template_options(self.reasoning.effort, verbosity=self.text.verbosity),
            tools=[function_tool(tool.name, tool.description, tool.parameters) for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
        )
        match choice := self.tool_choice:
            case NamedTool():
                conversation.require_call(choice.name)
            case AllowedTools():
                conversation.tool_choice = choice.mode
                conversation.allowed_tools = [tool.name for tool in choice.tools]
            case _:
                conversation.tool_choice = choice
        return conversation

    def _sampling(self, sampling: Parameters) -> Parameters:
        if self.max_output_tokens is not None:
            sampling["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            sampling["logprobs"] = self.top_logprobs
        if self.truncation == "auto":
            if self.max_output_tokens is None:
                raise invalid("truncation", "can be auto only with max_output_tokens, which says what room to leave")
            sampling["truncate_prompt_tokens"] = -1
        if (wanted := self.text.format) and wanted.type != "text":
            sampling["response_format"] = {"type": wanted.type, "json_schema": {"schema": wanted.schema}}
        return sampling


def _messages(given: list[Json]) -> Iterator[Json]:
    """Yields chat messages. The items of one turn of the assistant make one message."""
    for from_assistant, group in itertools.groupby(itertools.starmap(_validate, enumerate(given)), _is_from_assistant):
        items = list(group)
        if from_assistant:
            calls = [item for item in items if isinstance(item, CallItem)]
            yield assistant_message(
                [_text_of(item.content) for item in items if isinstance(item, MessageItem)],
                [_text_of(item.content or item.summary or "") for item in items if isinstance(item, ReasoningItem)],
                [function_call(call.call_id, call.name, call.arguments) for call in calls],
            )
            continue
        for item in items:
            if isinstance(item, CallOutputItem):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": _text_of(item.output)}
            elif isinstance(item, MessageItem):
                yield {"role": item.role, "content": _text_of(item.content)}


def _validate(index: int, item: Json) -> Item:
    kind: Any = Item
    return cast(Item, convert(item | {"type": item.get("type") or "message"}, kind, f"input[{index}]"))


def _is_from_assistant(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


def _text_of(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)
