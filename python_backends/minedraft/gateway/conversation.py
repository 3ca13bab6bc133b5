"""The one form that chat completions, Responses and Anthropic's messages are all translated to and from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minedraft.gateway import limits
from minedraft.gateway.bodies import Body, Name
from minedraft.gateway.errors import ApiError, invalid, to_api_error
from minedraft.gateway.formats.events import Event, ToolCall
from minedraft.gateway.formats.parsers import Parser
from minedraft.gateway.generation import Generation, Json
from minedraft.gateway.prepared_chat import PreparedChat
from minedraft.request_limits import MAX_JSON_VALUES, MAX_MESSAGES, count_json_values
from minedraft_client import Choice, ClientError, Parameters, ServerInfo

ToolMode = Literal["auto", "none", "required"]


@dataclass(kw_only=True)
class Conversation:
    """What the model is asked. Messages and tools have the form of chat completions, which templates expect."""

    messages: list[Json]
    sampling: Parameters
    template_options: Json
    tools: list[Json] = field(default_factory=list)
    tool_choice: ToolMode = "auto"
    allowed_tools: Sequence[str] | None = None  # by name
    parallel_tool_calls: bool = True

    def require_call(self, name: str) -> None:
        """Makes the answer one call of this function."""
        self.tool_choice, self.allowed_tools, self.parallel_tool_calls = "required", [name], False

    def check_sizes(self) -> None:
        """Checks the limits that do not depend on the server."""
        limits.check("messages", len(self.messages), MAX_MESSAGES, "messages")
        limits.check("tools", len(self.tools), limits.MAX_TOOLS, "tools")
        limits.check("tool_choice", len(self.allowed_tools or ()), limits.MAX_TOOLS, "tools")
        options = dict(self.template_options)
        named = {"tools": self.tools, "documents": options.pop("documents", None), "chat_template_kwargs": options}
        limits.check_parameters({**self.sampling, **named})

    def prepare(self, server: ServerInfo, reason_by_default: bool = False) -> PreparedChat:
        """Adapts the conversation to the model. `server` must have been described with `template_options`."""
        limits.check_prompt("messages", self.messages, server)
        # Templates take a call's arguments parsed, and the body's count of values saw each as one string.
        arguments = [text for message in self.messages for text in _call_arguments(message)]
        if sum(map(len, arguments)) > MAX_JSON_VALUES:
            values = sum(map(count_json_values, arguments))
            limits.check("messages", values, MAX_JSON_VALUES, "JSON values in the arguments of tool calls")
        return PreparedChat(
            server,
            self.messages,
            {"max_tokens": None, **self.sampling},
            tools=self.tools,
            tool_choice=self.tool_choice,
            allowed_tools=self.allowed_tools,
            parallel_tool_calls=self.parallel_tool_calls,
            template_options=self.template_options,
            reason_by_default=reason_by_default,
        )


@dataclass(frozen=True)
class ChatRequest:
    """A conversation that is ready to send."""

    model: str  # the name for responses
    conversation: Conversation
    prepared: PreparedChat


class ConversationBody(Body, kw_only=True):
    """The body of a route that takes a conversation."""

    chat_template_kwargs: Json = {}

    def conversation(self, sampling: Parameters) -> Conversation:
        """Translates the request. `sampling` has the body's other fields."""
        raise NotImplementedError

    def template_options(self, reasoning_effort: Name | None, **variables: Any) -> Json:
        """The chat template's variables. The request's `chat_template_kwargs` override those that fields imply."""
        implied = {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        given = {name: value for name, value in variables.items() if value is not None}
        return (implied if reasoning_effort else {}) | given | self.chat_template_kwargs


class ConversationGeneration(Generation):
    """Parses each choice's text into events, which a subclass formats."""

    def __init__(self, body: ConversationBody, chat: ChatRequest) -> None:
        self._chat, self._field_names = chat.prepared, body.field_names
        self._has_tools = bool(chat.conversation.tools)
        self._parsers: dict[int, Parser] = {}
        super().__init__(chat.model, body, [self._chat.messages], self._chat.parameters)

    def add_events(self, index: int, events: list[Event], choice: Choice, finish_reason: str | None) -> Iterable[Json]:
        """Takes what a chunk completes. `finish_reason` is "stop", "length" or "tool_calls" in the choice's last."""
        raise NotImplementedError

    def add(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        if (parser := self._parsers.get(index)) is None:
            parser = self._parsers[index] = self._chat.parser()
        events = [_encodable(event) for event in parser.feed(choice.text, choice.finish_reason)]
        return self.add_events(index, events, choice, parser.finish_reason if choice.finish_reason else None)

    def failure(self, error: ClientError) -> ApiError:
        # A forced call's grammar repeats the tools, so the parameters can be too large though the body was not.
        names = {"sampling_parameters": "tools"} if self._has_tools else {}
        return (self._chat.failure(error) or to_api_error(error)).renamed({**names, **self._field_names})


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def function_call(id_: str, name: str, arguments: str) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(texts: list[str], reasoning: list[str], calls: list[Json]) -> Json:
    extras = {"reasoning_content": "\n".join(filter(None, reasoning)), "tool_calls": calls}
    return {"role": "assistant", "content": "\n".join(texts)} | {name: value for name, value in extras.items() if value}


def with_system_text(text: str | None, messages: list[Json]) -> list[Json]:
    """Joins `text` and the leading system messages into one, as many templates allow only one."""
    count = next((i for i, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages))
    texts = [each for each in (text, *(message["content"] for message in messages[:count])) if each]
    return [{"role": "system", "content": "\n\n".join(texts)}] * bool(texts) + messages[count:]


def single_choice(sampling: Parameters) -> Parameters:
    """Returns a copy of the parameters, for an API whose response has room for only one choice."""
    for name in ("n", "num_return_sequences"):
        if sampling.get(name, 1) != 1:
            raise invalid(name, "must be 1 on this route")
    if "prompt_logprobs" in sampling:
        raise invalid("prompt_logprobs", "is not supported on this route; use chat completions")
    return sampling.copy()


def _call_arguments(message: Json) -> Iterable[str]:
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            yield text


def _encodable(event: Event) -> Event:
    """Escapes lone surrogates, which a model can write as JSON escapes and UTF-8 cannot hold."""
    if not isinstance(event, ToolCall):
        return event
    name, arguments = (text.encode(errors="backslashreplace").decode() for text in (event.name, event.arguments))
    return replace(event, name=name, arguments=arguments)
