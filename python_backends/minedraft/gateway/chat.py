"""/v1/chat/completions."""

import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any

from minedraft.gateway import tools
from minedraft.gateway.bodies import ChatBody
from minedraft.gateway.errors import ApiError, invalid
from minedraft.gateway.job import Job, Json, by_rank
from minedraft.gateway.parsing import THINK, ForcedParser, HermesParser, Parser
from minedraft_client import Choice, ClientError, Parameters, ServerInfo, TokenLogprob


def template_options(body: ChatBody) -> dict[str, Any]:
    if not (effort := body.reasoning_effort):
        return dict(body.chat_template_kwargs)
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", **body.chat_template_kwargs}


class ChatJob(Job):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: ChatBody, given: Parameters, server: ServerInfo) -> None:
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self._functions = functions = tools.callable_functions(body)
        schema = _schema_of(given) if functions and body.tool_choice == "auto" else None
        self._forced = bool(functions) and (body.tool_choice != "auto" or schema is not None)
        self._constrained = _constrained(given)
        self._thinking = server.generation_prompt.rstrip().endswith(THINK) and not self._constrained
        self._one_call = not body.parallel_tool_calls
        self._top = body.top_logprobs or 0
        self._parsers: dict[int, Parser] = {}
        self._call_counts: Counter[int] = Counter()

        messages, options = [tools.for_template(message) for message in body.messages], template_options(body)
        offered = [] if body.tool_choice == "none" else body.tools
        if not server.template_takes_tools:
            messages = tools.spelled_out(messages, offered)
        elif offered:
            options["tools"] = offered
        parameters: Parameters = {"max_tokens": None, **given, "chat_template_kwargs": options}
        if body.max_completion_tokens is not None:
            parameters["max_tokens"] = body.max_completion_tokens
        if body.logprobs:
            parameters["logprobs"] = self._top
        if self._forced:
            parameters.pop("response_format", None)
            several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
            grammar = tools.call_grammar(functions, several=several, or_else=schema)
            parameters["structured_outputs"] = {"grammar": grammar}
        elif functions:  # some tokenizers count the tags as special
            parameters.setdefault("skip_special_tokens", False)
        super().__init__(model, body, [messages], parameters)

    def failure(self, error: ClientError) -> ApiError:
        if self._forced and str(error).startswith("structured_outputs.grammar "):
            return invalid("tools", str(error).partition(" ")[2])
        return super().failure(error)

    def whole_choice(self, prompt: int, index: int, choice: Choice) -> Json:
        message = {"content": "", **self._delta(index, choice)}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return {"message": message, **self._rest(index, choice)}

    def chunk_choices(self, prompt: int, index: int, choice: Choice) -> Iterable[Json]:
        delta = self._delta(index, choice)
        wanted = delta or choice.logprobs or choice.finish_reason
        return [{"delta": delta, **self._rest(index, choice)}] if wanted else []

    def _delta(self, index: int, choice: Choice) -> Json:
        delta: Json = {}
        if index not in self._parsers:
            self._parsers[index] = self._new_parser()
            delta["role"] = "assistant"
        piece = self._parsers[index].feed(choice.text, final=choice.finish_reason is not None)
        if piece.content:
            delta["content"] = piece.content
        if piece.reasoning:  # clients know it by either name
            delta["reasoning"] = delta["reasoning_content"] = piece.reasoning
        for function in piece.calls:
            if not (self._one_call and self._call_counts[index]):
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
                delta.setdefault("tool_calls", []).append({"index": self._call_counts[index], **call})
                self._call_counts[index] += 1
        return delta

    def _new_parser(self) -> Parser:
        if self._forced:
            return ForcedParser(function.name for function in self._functions)
        if self._constrained and not self._functions:
            return Parser()
        return HermesParser(with_calls=bool(self._functions), thinking=self._thinking)

    def _rest(self, index: int, choice: Choice) -> Json:
        called = choice.finish_reason == "stop" and self._call_counts[index]
        content = [
            {**_logprob(position[token]), "top_logprobs": [_logprob(each) for each in by_rank(position)[: self._top]]}
            for position, token in zip(choice.logprobs or (), choice.token_ids, strict=False)
        ]
        return {
            "index": index,
            "logprobs": None if choice.logprobs is None else {"content": content},
            "finish_reason": "tool_calls" if called else choice.finish_reason,
        }


def _schema_of(parameters: Parameters) -> dict[str, Any] | None:
    match parameters.get("response_format"):
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    return None


def _constrained(parameters: Parameters) -> bool:
    if parameters.get("response_format") not in (None, {}, {"type": "text"}):
        return True
    return any(value for name, value in parameters.items() if name.startswith(("structured_outputs", "guided_")))


def _logprob(entry: TokenLogprob) -> Json:
    whole = "\ufffd" not in entry.decoded_token  # the server does not send the bytes of part of a character
    return {
        "token": entry.decoded_token,
        "logprob": entry.logprob,
        "bytes": list(entry.decoded_token.encode()) if whole else None,
    }
