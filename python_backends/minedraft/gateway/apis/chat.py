"""The /v1/chat/completions route."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from minedraft.gateway.apis.openai import Envelope, StreamOptions, encoded, token_logprobs
from minedraft.gateway.apis.scoring import NumLogprobs, prompt_logprobs
from minedraft.gateway.bodies import Name
from minedraft.gateway.conversation import (
    ChatRequest,
    Conversation,
    ConversationBody,
    ConversationGeneration,
    ToolMode,
    function_call,
)
from minedraft.gateway.errors import invalid
from minedraft.gateway.formats.events import Content, Event, Reasoning, ToolCall
from minedraft.gateway.generation import Json
from minedraft.gateway.tool_prompts import text_of
from minedraft.media import find_media
from minedraft_client import Choice, Completion, Parameters


class FunctionName(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct, tag="function"):
    function: FunctionName


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class AllowedToolsChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ChatBody(ConversationBody, kw_only=True):
    messages: Annotated[list[Json], msgspec.Meta(min_length=1)]
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Json] = []
    tool_choice: ToolMode | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    modalities: list[Literal["text"]] = []
    # OpenAI's older form of tools, with at most one call in an answer.
    functions: list[Json] = []
    function_call: Literal["none", "auto"] | FunctionName = "auto"
    # vLLM's extensions.
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Json] | None = None
    echo: bool = False
    include_reasoning: bool = True
    prompt_logprobs: NumLogprobs | None = None
    return_prompt_text: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def conversation(self, sampling: Parameters) -> Conversation:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        if self.functions and self.tools:
            raise invalid("functions", "cannot be combined with tools")
        for index, message in enumerate(self.messages):  # before the size limits, which an inline image may exceed
            if media := find_media(message):
                raise invalid(f"messages[{index}].{media[0]}", media[1])
        sampling = sampling.copy()
        if self.max_completion_tokens is not None:
            sampling["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            sampling["logprobs"] = self.top_logprobs
        if self.prompt_logprobs is not None:
            sampling["prompt_logprobs"] = self.prompt_logprobs
        elif self.echo and self.logprobs:
            sampling["prompt_logprobs"] = self.top_logprobs
        conversation = Conversation(
            messages=_with_tool_calls(self.messages),
            sampling=sampling,
            template_options=self.template_options(
                self.reasoning_effort,
                verbosity=self.verbosity,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                documents=self.documents,
            ),
            tools=self.tools or [{"type": "function", "function": function} for function in self.functions],
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
        )
        match choice := self.function_call if self.functions else self.tool_choice:
            case NamedTool(function=FunctionName(name=name)) | FunctionName(name=name):
                conversation.require_call(name)
            case AllowedToolsChoice(allowed_tools=allowed):
                conversation.tool_choice = allowed.mode
                conversation.allowed_tools = [tool.function.name for tool in allowed.tools]
            case str():
                conversation.tool_choice = choice
        return conversation


def _with_tool_calls(messages: list[Json]) -> list[Json]:
    """Rewrites the older `function_call` field and `function` role as a tool call and its result."""
    rewritten, call_id = [], ""
    for index, message in enumerate(messages):
        if call := message.get("function_call"):
            call_id = f"call_{index}"
            calls = [{"id": call_id, "type": "function", "function": call}]
            message = {**message, "function_call": None, "tool_calls": calls}
        elif message.get("role") == "function":
            message = {**message, "role": "tool", "tool_call_id": call_id, "content": message.get("content") or ""}
        rewritten.append(message)
    return rewritten


class ChatGeneration(ConversationGeneration):
    """Formats each choice as an assistant message."""

    id_prefix = "chatcmpl-"

    def __init__(self, body: ChatBody, chat: ChatRequest) -> None:
        super().__init__(body, chat)
        self.prompt_token_ids = {} if body.return_token_ids else None
        # The body is not kept, because it may be much larger than the prompt.
        self._top_logprobs, self._tokens_as_ids = body.top_logprobs, body.return_tokens_as_token_ids
        self._with_reasoning, self._as_function_call = body.include_reasoning, bool(body.functions)
        self._envelope = Envelope(self, body.stream_options, "chat.completion", "chat.completion.chunk")
        self._call_counts: Counter[int] = Counter()  # it has an entry for each choice that has started
        self._chunks_so_far: defaultdict[int, list[Json]] = defaultdict(list)  # only if the request does not stream
        self._finished: dict[int, msgspec.Raw] = {}
        self._echo = _echoed_message(chat.conversation) if body.echo else ""
        self._prompt_fields: Json = {}
        self._with_prompt_text = body.return_prompt_text
        if body.return_prompt_text:
            self.parameters["return_prompt_tokens"] = True

    def start(self, prompt: int, chunk: Completion) -> None:
        if self._with_prompt_text:
            self._prompt_fields["prompt_text"] = "".join(chunk.prompt_token_texts or ())
        if (num_top := self.parameters.get("prompt_logprobs")) is not None:
            self._prompt_fields["prompt_logprobs"] = prompt_logprobs(chunk, num_top)
        if self.prompt_token_ids is not None:
            self._prompt_fields["prompt_token_ids"] = self.prompt_token_ids[prompt]

    def add_events(self, index: int, events: list[Event], choice: Choice, finish_reason: str | None) -> Iterable[Json]:
        extras = {} if self._call_counts else self._prompt_fields
        logprobs = token_logprobs(choice, self._top_logprobs, as_ids=self._tokens_as_ids)
        called_function = self._as_function_call and finish_reason == "tool_calls"
        chunk: Json = {
            "index": index,
            "delta": self._delta(index, events),
            "logprobs": None if choice.logprobs is None else {"content": logprobs},
            "finish_reason": "function_call" if called_function else finish_reason,
        }
        if finish_reason:
            chunk["stop_reason"] = choice.stop_reason
        if self.prompt_token_ids is not None:
            chunk["token_ids"] = choice.token_ids
        if self.stream:
            has_news = chunk["delta"] or logprobs or finish_reason or chunk.get("token_ids")
            return [self._envelope.chunk(chunk) | extras] if has_news else []
        self._chunks_so_far[index].append(chunk)
        if finish_reason:
            self._finished[index] = encoded(_join(self._chunks_so_far.pop(index)))
        return []

    def finish(self) -> Iterable[Json]:
        return self._envelope.last_chunks()

    def result(self) -> Json:
        choices = [self._finished[index] for index in sorted(self._finished)]
        return self._envelope.response(choices) | self._prompt_fields

    def _delta(self, index: int, events: list[Event]) -> Json:
        delta: Json = {} if index in self._call_counts else {"role": "assistant"}
        self._call_counts[index] += 0
        if content := self._echo * bool(delta) + "".join(event.text for event in events if isinstance(event, Content)):
            delta["content"] = content
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        if reasoning and self._with_reasoning:  # clients read either field
            delta["reasoning"] = delta["reasoning_content"] = reasoning
        for event in events:
            if isinstance(event, ToolCall):
                call = function_call(event.id, event.name, event.arguments)
                if self._as_function_call:
                    delta["function_call"] = call["function"]
                else:
                    delta.setdefault("tool_calls", []).append({"index": self._call_counts[index], **call})
                self._call_counts[index] += 1
        return delta


def _echoed_message(conversation: Conversation) -> str:
    """The last message's text, if the answer has its role or continues it."""
    last, options = conversation.messages[-1], conversation.template_options
    opens_turn = options.get("add_generation_prompt", not options.get("continue_final_message"))
    return text_of(last) if last.get("content") and (last.get("role") == "assistant" or not opens_turn) else ""


def _join(chunks: list[Json]) -> Json:
    """Joins a choice's stream chunks into its unstreamed form."""
    deltas = [chunk.pop("delta") for chunk in chunks]
    message: dict[str, Any] = {"content": ""}
    for delta in deltas:
        message |= delta
    for name in message.keys() & ("content", "reasoning", "reasoning_content"):
        message[name] = "".join(delta.get(name, "") for delta in deltas)
    if "tool_calls" in message:
        message["tool_calls"] = [call for delta in deltas for call in delta.get("tool_calls", ())]
        for call in message["tool_calls"]:
            del call["index"]
    if message.keys() & ("tool_calls", "function_call"):
        message["content"] = message["content"] or None
    choice = {**chunks[-1], "message": message}
    if choice["logprobs"]:
        choice["logprobs"] = {"content": [entry for chunk in chunks for entry in chunk["logprobs"]["content"]]}
    if "token_ids" in choice:
        choice["token_ids"] = [id_ for chunk in chunks for id_ in chunk["token_ids"]]
    return choice
