"""Turns a conversation and its tools into a request for the server, and makes the parsers of its output."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from minedraft.gateway import tool_prompts
from minedraft.gateway.errors import ApiError, invalid
from minedraft.gateway.formats.families import choose_format
from minedraft.gateway.formats.parsers import ForcedCallParser, Parser
from minedraft.gateway.tool_prompts import Message
from minedraft_client import ClientError, Parameters, ServerInfo

_GRAMMAR_ERROR = "structured_outputs.grammar "


class PreparedChat:
    """The `messages` and `parameters` to send for one conversation. Messages and tools are in OpenAI's chat form.

    `allowed_tools` limits calls to those names. `template_options` are the ones that `server` was described with.
    Reasoning may come before a grammar's output if those options ask for it, or with `reason_by_default`.
    """

    def __init__(
        self,
        server: ServerInfo,
        messages: Sequence[Message],
        sampling: Parameters,
        *,
        tools: Sequence[dict[str, Any]] = (),
        tool_choice: Literal["auto", "none", "required"] = "auto",
        allowed_tools: Sequence[str] | None = None,
        parallel_tool_calls: bool = True,
        template_options: Mapping[str, Any] | None = None,
        reason_by_default: bool = False,
    ) -> None:
        self._server, self._format, self._single_call = server, choose_format(server), not parallel_tool_calls
        self._functions = functions = tool_prompts.callable_functions(tools, tool_choice, allowed_tools)
        self._schemas = {function.name: function.parameters or {} for function in functions.values()}
        self._content_schema = _response_schema(sampling) if functions and tool_choice == "auto" else None
        # Forced calls are enforced by a grammar. Otherwise calls are parsed out of free text.
        self._forced = bool(functions) and (tool_choice == "required" or self._content_schema is not None)

        options = dict(template_options or {})
        self.messages = [tool_prompts.normalize_message(message) for message in messages]
        self._mid_text = bool(options.get("continue_final_message"))
        self._prefix = self._prompt_end()
        # A grammar cannot keep the model to `allowed_tools` under `auto`, so it is shown no others.
        shown = [tools[index] for index in functions] if tool_choice != "required" else list(tools)
        if shown and server.template_takes_tools:
            options["tools"] = shown
        elif shown:
            self.messages = tool_prompts.describe_tools(self.messages, shown, self._format.calls.example)
        self.parameters: Parameters = {**sampling, "chat_template_kwargs": options}

        constraint = _constraint(sampling)
        # A client's grammar may itself close the reasoning that the prompt opened.
        tags = self._format.open_reasoning(self._prefix)
        reasons = tags is not None and tags[1] in constraint and _response_schema(sampling) is None
        self._grammar_tags = None
        if "reasoning_tags" in sampling:
            raise invalid("reasoning_tags", "is chosen from the chat template on this route; send reasoning_effort")
        wants_reasoning = options.get("enable_thinking", options.get("thinking", reason_by_default))
        if wants_reasoning and (self._forced or (constraint and not reasons)) and not self._mid_text:
            self._grammar_tags = self._format.grammar_tags(server.chat_template, self._prefix)
        if self._grammar_tags:
            self.parameters["reasoning_tags"] = list(self._grammar_tags)
            if self._format.needs_special_tokens(list(server.special_tokens), with_calls=False):
                self.parameters["skip_special_tokens"] = False
        if constraint and not reasons:
            self._prefix = ""
        self._unparsed = bool(constraint) and not (functions or reasons)
        if self._forced:
            self.parameters.pop("response_format", None)
            grammar = tool_prompts.call_grammar(
                list(functions.values()), multiple=parallel_tool_calls, content_schema=self._content_schema
            )
            self.parameters["structured_outputs"] = {"grammar": grammar}
        elif not self._unparsed:
            if self._format.needs_special_tokens(list(server.special_tokens), with_calls=bool(functions)):
                self.parameters["skip_special_tokens"] = False
            elif functions:  # an argument may quote a special token
                self.parameters.setdefault("skip_special_tokens", False)

    def parser(self) -> Parser:
        """Makes the parser of one choice."""
        parser: Parser
        if self._forced:
            parser = ForcedCallParser(self._schemas, allow_content=self._content_schema is not None)
        elif self._unparsed:
            parser = Parser()
        else:
            parser = self._format.parser(self._schemas, self._prefix, mid_text=self._mid_text)
        parser.single_call, parser.short_call_ids = self._single_call, self._server.short_call_ids
        parser.grammar_tags = self._grammar_tags
        return parser

    def failure(self, error: ClientError) -> ApiError | None:
        """Translates the server's refusal of the grammar for forced calls, so that it names the client's own field."""
        if not (self._forced and str(error).startswith(_GRAMMAR_ERROR)):
            return None
        problem = str(error).removeprefix(_GRAMMAR_ERROR)
        # llguidance writes "at LINE(COLUMN): PROBLEM", and then quotes the grammar's lines with their numbers.
        if not (found := re.search(r"at (\d+)\(\d+\): (.*?)(?:\s\d+ \||\Z)", problem, re.DOTALL)):
            return invalid("tools", problem)
        indices, position = list(self._functions), tool_prompts.function_at_line(int(found[1]))
        field = f"tools[{indices[position]}]" if position < len(indices) else "response_format"
        return invalid(field, f"cannot be used: {found[2].strip()}")

    def _prompt_end(self) -> str:
        """The text of the prompt that tells whether the output starts inside reasoning."""
        last = self.messages[-1] if self.messages else {}
        if self._mid_text:
            text = tool_prompts.text_of(last).lstrip()
            # Elsewhere in the text a tag is only quoted.
            return text if self._format.template or text.startswith(tuple(dict(self._format.reasoning))) else ""
        if last.get("role") == "tool" and self._server.chat_template:
            return self._server.tool_generation_prompt
        return self._server.generation_prompt


def _response_schema(parameters: Parameters) -> dict[str, Any] | None:
    """The JSON schema that `response_format` requires, if any."""
    match parameters.get("response_format"):
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    return None


def _constraint(parameters: Parameters) -> str:
    """The request's structured output parameters as text, or an empty string if it has none."""
    names = ("response_format", "structured_outputs", "guided_")
    return "".join(
        str(value)
        for name, value in parameters.items()
        if name.startswith(names) and name != "guided_decoding_backend" and value and value != {"type": "text"}
    )
