"""Formats the answer of Anthropic's /v1/messages route."""

import secrets
from collections.abc import Iterable, Iterator

import msgspec

from minedraft.gateway.apis.anthropic_input import MessagesBody
from minedraft.gateway.conversation import ChatRequest, ConversationGeneration
from minedraft.gateway.errors import ApiError
from minedraft.gateway.formats.events import Content, Event, ToolCall
from minedraft.gateway.generation import Json
from minedraft_client import Choice

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessageGeneration(ConversationGeneration):
    """Formats the one choice as content blocks. A run of events of one kind makes one block."""

    id_prefix = "msg_"
    named_events = True

    def __init__(self, body: MessagesBody, chat: ChatRequest) -> None:
        super().__init__(body, chat)
        self._hide_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._started = False
        self._blocks: list[Json] = []  # those that have ended, so their number is the next block's index
        self._open_kind: str | None = None  # "text" or "thinking"
        self._open_texts: list[str] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def add_events(self, index: int, events: list[Event], choice: Choice, finish_reason: str | None) -> Iterator[Json]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self.result() | {"content": []}}
        for event in events:
            if isinstance(event, ToolCall):
                yield from self._add_call(event)
            else:
                yield from self._add_text("text" if isinstance(event, Content) else "thinking", event.text)
        if finish_reason == "stop" and isinstance(choice.stop_reason, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
        elif finish_reason:
            self._ending["stop_reason"] = _STOP_REASONS[finish_reason]

    def finish(self) -> Iterator[Json]:
        yield from self._end_text()
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def result(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**message, "content": self._blocks, **self._ending, "usage": self._usage()}

    def error_events(self, error: ApiError) -> Iterable[Json]:
        return [error.anthropic_body()]

    def _add_text(self, kind: str, text: str) -> Iterator[Json]:
        if text and kind != self._open_kind:
            yield from self._end_text()
            self._open_kind = kind
            block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            yield self._event("start", content_block=block)
        if text and not (kind == "thinking" and self._hide_thinking):
            self._open_texts.append(text)
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _end_text(self) -> Iterator[Json]:
        if (kind := self._open_kind) is None:
            return
        block = {"type": kind, kind: "".join(self._open_texts)}
        if kind == "thinking":  # nothing checks it, but clients send back only reasoning that has a signature
            block["signature"] = secrets.token_hex(16)
            yield self._event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        yield self._event("stop")
        self._blocks.append(block)
        self._open_kind, self._open_texts = None, []

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._end_text()
        try:
            arguments = msgspec.json.decode(call.arguments, type=Json)
        except (ValueError, RecursionError):  # `input` must be an object, and the model may write anything
            arguments = {"raw_arguments": call.arguments}
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block=block | {"input": {}})
        text = msgspec.json.encode(arguments).decode()
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        yield self._event("stop")
        self._blocks.append(block | {"input": arguments})

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,  # Anthropic's counts do not overlap
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.output_tokens,
        }
