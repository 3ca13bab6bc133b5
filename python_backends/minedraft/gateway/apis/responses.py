"""Formats the answer of OpenAI's /v1/responses route, and stores it."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from minedraft.gateway.apis.openai import encoded, token_logprobs
from minedraft.gateway.apis.response_store import ResponseStore, StoredResponse, item_id
from minedraft.gateway.apis.responses_input import ResponsesBody
from minedraft.gateway.conversation import ChatRequest, ConversationGeneration
from minedraft.gateway.errors import ApiError
from minedraft.gateway.formats.events import Content, Event, Reasoning, ToolCall
from minedraft.gateway.generation import Json
from minedraft_client import Choice

# The request's fields that a response repeats.
_REPEATED = (
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
)


@dataclass
class _TextItem:
    """A message or a reasoning item that is still growing. It has one content part."""

    id: str
    is_message: bool
    texts: list[str] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)

    @property
    def part_type(self) -> str:
        return "output_text" if self.is_message else "reasoning_text"

    def logprob_field(self, logprobs: list[msgspec.Raw]) -> Json:
        return {"logprobs": logprobs} if self.is_message else {}

    def part(self, logprobs: list[msgspec.Raw]) -> Json:
        extras = {"annotations": [], "logprobs": logprobs} if self.is_message else {}
        return {"type": self.part_type, "text": "".join(self.texts), **extras}

    def item(self, status: str, content: list[Json]) -> Json:
        kind = {"type": "message", "role": "assistant"} if self.is_message else {"type": "reasoning", "summary": []}
        return {"id": self.id, **kind, "status": status, "content": content}


class ResponseGeneration(ConversationGeneration):
    """Formats the one choice as output items. A run of events of one kind makes one item."""

    id_prefix = "resp_"
    named_events = True

    def __init__(self, body: ResponsesBody, chat: ChatRequest, store: ResponseStore) -> None:
        super().__init__(body, chat)
        # The id is all that guards a stored response, so the client's own names the request only in the log.
        self.id = self.id_prefix + secrets.token_hex(16)
        self.parameters["id"] = f"{self.id}:{body.request_id}" if body.request_id else self.id
        self._store, self._history = store, msgspec.json.encode(body.history) if body.store else None
        self._repeated = {name: encoded(getattr(body, name)) for name in _REPEATED}
        self._top_logprobs, self._with_reasoning = body.top_logprobs, body.include_reasoning
        self._numbers = itertools.count()
        self._status: str | None = None  # None before the first chunk
        self._output: list[Json] = []  # the items that have ended, so their number is the next item's index
        self._output_without_logprobs: list[bytes] = []
        self._open: _TextItem | None = None
        self._held_logprobs: list[msgspec.Raw] = []  # of tokens whose text the parser still holds back
        self._held_tokens, self._reasoning_tokens = 0, 0.0

    def add_events(self, index: int, events: list[Event], choice: Choice, finish_reason: str | None) -> Iterator[Json]:
        if self._status is None:
            self._status = "in_progress"
            yield self._event("response.created", response=self.result())
            yield self._event("response.in_progress", response=self.result())
        self._held_logprobs += token_logprobs(choice, self._top_logprobs)
        self._count_reasoning(events, len(choice.token_ids))
        for event in events:
            if isinstance(event, ToolCall):
                yield from self._add_call(event)
            elif event.text and (self._with_reasoning or isinstance(event, Content)):
                yield from self._add_text(event)
        if events:
            self._held_logprobs = []
        if finish_reason:
            self._status = "incomplete" if finish_reason == "length" else "completed"

    def finish(self) -> Iterator[Json]:
        yield from self._end_text(str(self._status))
        response = self.result()
        if self._history is not None:
            stored = StoredResponse(msgspec.json.encode(response), self._history, self._output_without_logprobs)
            self._store.put(self.id, stored)
        yield self._event(f"response.{self._status}", response=response)

    def result(self) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if self._status == "in_progress" else self._usage(),
            **{name: self.parameters.get(name) for name in ("temperature", "top_p")},
            **self._repeated,
        }

    def error_events(self, error: ApiError) -> Iterable[Json]:
        self._status = "failed"
        failed = self.result() | {"error": {"code": "server_error", "message": str(error)}}
        # OpenAI's SDK raises on an event that has an `error` object, and other clients read the flat fields.
        fields: Json = {"message": str(error), "code": error.code, "param": error.param, **error.openai_body()}
        return [self._event("error", **fields), self._event("response.failed", response=failed)]

    def _count_reasoning(self, events: list[Event], num_tokens: int) -> None:
        """The parser sees no tokens, so those of a chunk with several events are shared by the length of their text."""
        self._held_tokens += num_tokens
        if total := sum(len(each.arguments if isinstance(each, ToolCall) else each.text) for each in events):
            share = sum(len(each.text) for each in events if isinstance(each, Reasoning)) / total
            self._reasoning_tokens += share * self._held_tokens
            self._held_tokens = 0

    def _add_text(self, event: Content | Reasoning) -> Iterator[Json]:
        is_message, item = isinstance(event, Content), self._open
        if item is None or item.is_message != is_message:
            yield from self._end_text("completed")
            item = self._open = _TextItem(self._item_id("msg" if is_message else "rs"), is_message)
            yield self._item_event("output_item.added", item=item.item("in_progress", []))
            yield self._part_event("content_part.added", item, part=item.part([]))
        logprobs: list[msgspec.Raw] = []
        if is_message:
            logprobs, self._held_logprobs = self._held_logprobs, []
        item.texts.append(event.text)
        item.logprobs += logprobs
        yield self._part_event(f"{item.part_type}.delta", item, delta=event.text, **item.logprob_field(logprobs))

    def _end_text(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        part, self._open = item.part(item.logprobs), None
        yield self._part_event(f"{item.part_type}.done", item, text=part["text"], **item.logprob_field(item.logprobs))
        yield self._part_event("content_part.done", item, part=part)
        yield self._end_item(item.item(status, [part]), item.item(status, [item.part([])]))

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._end_text("completed")
        item = {"id": self._item_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        yield self._item_event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield self._item_event("function_call_arguments.delta", item_id=item["id"], delta=call.arguments)
        yield self._item_event(
            "function_call_arguments.done", item_id=item["id"], name=call.name, arguments=call.arguments
        )
        item |= {"arguments": call.arguments, "status": "completed"}
        yield self._end_item(item, item)

    def _end_item(self, item: Json, without_logprobs: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        self._output_without_logprobs.append(msgspec.json.encode(without_logprobs))
        return event

    def _item_id(self, prefix: str) -> str:
        return item_id(prefix, self.id, len(self._output))

    def _part_event(self, kind: str, item: _TextItem, **fields: Any) -> Json:
        return self._item_event(kind, item_id=item.id, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(f"response.{kind}", output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": round(self._reasoning_tokens)},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        }
