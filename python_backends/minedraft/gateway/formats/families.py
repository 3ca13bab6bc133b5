"""Chooses a model's output format from its chat template."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from minedraft.gateway.formats import json_calls, tagged_calls
from minedraft.gateway.formats.events import Reasoning, ToolCall
from minedraft.gateway.formats.harmony import CHANNEL, MESSAGE, HarmonyParser
from minedraft.gateway.formats.json_calls import Schemas
from minedraft.gateway.formats.parsers import CallFormat, Parser, Start, TagParser, Tags
from minedraft.gateway.formats.response_template import ResponseTemplate, TemplateParser
from minedraft_client import ServerInfo

logger = logging.getLogger(__name__)

_NAME, _ARGUMENTS = "the function's name", '{"a parameter": "its value"}'
_DEEPSEEK_EXAMPLE = "{}{}%s{}%s{}{}".format(*json_calls.DEEPSEEK)

HERMES = CallFormat(
    "hermes",
    ("<tool_call>",),
    json_calls.read_hermes,
    f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_ARGUMENTS}}}\n</tool_call>',
)
CALL_FORMATS = (
    HERMES,
    CallFormat("qwen_xml", ("<tool_call>",), tagged_calls.read_qwen_xml),
    CallFormat("glm", ("<tool_call>",), tagged_calls.read_glm),
    CallFormat("gemma4", ("<|tool_call>",), tagged_calls.read_gemma4),
    CallFormat("mistral", ("[TOOL_CALLS]",), json_calls.read_mistral),
    CallFormat("kimi", json_calls.KIMI[:2], json_calls.read_kimi),
    CallFormat(
        "deepseek_v31",
        json_calls.DEEPSEEK[:2],
        functools.partial(json_calls.read_deepseek, fenced=False),
        _DEEPSEEK_EXAMPLE % ("function_name", _ARGUMENTS),
    ),
    CallFormat(
        "deepseek_v3",
        json_calls.DEEPSEEK[:2],
        functools.partial(json_calls.read_deepseek, fenced=True),
        _DEEPSEEK_EXAMPLE % ("function", f"function_name\n```json\n{_ARGUMENTS}\n```"),
    ),
    CallFormat("llama3", ("<|python_tag|>",), json_calls.read_llama, untagged=True),
)
THINK = ("<think>", "</think>")
OTHER_REASONING_TAGS = (("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))  # Mistral's and Gemma 4's
_HARMONY_REASONING = (f"{CHANNEL}analysis{MESSAGE}", f"<|end|><|start|>assistant{CHANNEL}final{MESSAGE}")

_SAMPLE_SCHEMAS: Mapping[str, Any] = {"sample": {}}  # for `ServerInfo.sample_call`


@dataclass(frozen=True)
class OutputFormat:
    """How a model writes reasoning and calls. `template`, or else `harmony`, replaces the tags and `calls`."""

    reasoning: tuple[Tags, ...] = (THINK,)
    calls: CallFormat = HERMES
    harmony: bool = False
    template: ResponseTemplate | None = None

    def parser(self, schemas: Schemas, prefix: str = "", *, mid_text: bool = False) -> Parser:
        """Makes a parser for output that follows `prefix`, the prompt's end. Without `schemas` it finds no calls."""
        if self.template:
            return TemplateParser(self.template, schemas, prefix)
        if self.harmony:
            return HarmonyParser(schemas, mid_text=mid_text)
        closed = prefix.endswith(tuple(closing for _, closing in self.reasoning))
        return TagParser(self.reasoning, self.calls, schemas, Start(self.open_reasoning(prefix), closed, mid_text))

    def open_reasoning(self, prefix: str) -> Tags | None:
        """The tags of the reasoning block that `prefix` ends in, if any."""
        for opening, closing in self.reasoning:
            if prefix.rstrip().endswith(opening) or (prefix.startswith(opening) and closing not in prefix):
                return opening, closing
        return None

    def grammar_tags(self, chat_template: str, prefix: str) -> Tags | None:
        """The `reasoning_tags` that let the model reason between `prefix` and a grammar, or None if it cannot."""
        if self.harmony:
            return _HARMONY_REASONING
        opened = self.open_reasoning(prefix)
        tags = opened or next((each for each in reversed(self.reasoning) if each[1] in chat_template), None)
        if tags is None or prefix.rstrip().endswith(tags[1]):
            return None
        return "" if opened else tags[0], tags[1] + "\n\n" * (tags == THINK)

    def needs_special_tokens(self, special_tokens: list[str], *, with_calls: bool) -> bool:
        """Whether the detokenizer would skip any of this format's tags."""
        if self.template:
            return True
        tags = [CHANNEL] if self.harmony else [tag for pair in self.reasoning for tag in pair]
        tags += self.calls.openers * with_calls
        return any(token in tag for token in special_tokens for tag in tags)


@functools.lru_cache(maxsize=64)
def choose_format(server: ServerInfo) -> OutputFormat:
    """Returns the format that reads back the call that the chat template wrote, or else Hermes.

    A checkpoint's response template comes first, unless a built-in format reads the same. Those also handle tags
    inside arguments, which a response template cannot.
    """
    source = server.chat_template
    reasoning = (THINK, *(tags for tags in OTHER_REASONING_TAGS if tags[0] in source))
    candidates = [OutputFormat(reasoning, calls) for calls in CALL_FORMATS]
    if not server.template_takes_tools:  # then the gateway has to show the model the format
        candidates = [each for each in candidates if each.calls.example]
    if CHANNEL in source and MESSAGE in source:
        candidates = [OutputFormat(harmony=True)]
    built_in = next((each for each in candidates if _read_sample(each, server.sample_call)), candidates[0])
    if server.response_template is None:
        return built_in
    try:
        own = OutputFormat(template=ResponseTemplate(server.response_template))
    except (ValueError, TypeError) as error:
        logger.warning("the model's response_template is invalid, so its chat template decides the format: %s", error)
        return built_in
    return built_in if _reads_the_same(own, built_in, server.sample_call) else own


def _read_sample(format_: OutputFormat, sample: str) -> list[tuple[str, str]]:
    events = format_.parser(_SAMPLE_SCHEMAS).feed(sample, "stop")
    return [(each.name, each.arguments) for each in events if isinstance(each, ToolCall) and each.name == "sample"]


def _reads_the_same(own: OutputFormat, built_in: OutputFormat, sample: str) -> bool:
    assert own.template is not None
    tags = [(f"{CHANNEL}analysis{MESSAGE}", "<|end|>")] if built_in.harmony else built_in.reasoning
    same_reasoning = not own.template.has_reasoning or any(
        Reasoning("x") in own.parser({}).feed(f"{opening}\nx{closing}", "stop") for opening, closing in tags
    )
    calls = _read_sample(built_in, sample)
    return same_reasoning and bool(calls) and calls == _read_sample(own, sample)
