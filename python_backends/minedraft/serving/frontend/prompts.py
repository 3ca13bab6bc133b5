"""Turns a request's text, messages or token ids into the prompt's tokens."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import msgspec

from minedraft.engine.inputs import limits
from minedraft.engine.inputs.chat import render_chat
from minedraft.engine.inputs.isolation import TooComplexError, run_in_child
from minedraft.engine.inputs.parameters import SamplingParameters
from minedraft.engine.inputs.processor import InputProcessor
from minedraft.errors import InvalidRequestError
from minedraft.request_limits import MAX_JSON_VALUES, MAX_MESSAGES, count_json_values
from minedraft.serving.frontend.inputs import PROMPT_FIELDS, RequestInputs
from minedraft.serving.frontend.lanes import Lane

# Above this many JSON values, a chat template runs in a child process. Some templates scan all messages for each one.
_MAX_MESSAGE_VALUES = 2048
_MAX_OPTION_VALUES = 16384
# A call's arguments are JSON inside a string, so their values are not counted. These two bound them.
_MAX_MESSAGE_CHARACTERS = 1 << 18
_MAX_MESSAGE_COMMAS = 16384
_TEMPLATE_CPU_SECONDS = 5


@dataclass(frozen=True)
class Prompt:
    source: str  # the name of the input that it came in
    text: str | None
    tokens: list[int]


def read_prompt(
    inputs: RequestInputs, parameters: SamplingParameters, processor: InputProcessor, *, must_fit: bool
) -> Generator[Lane, None, Prompt]:
    """Renders, tokenizes and truncates the prompt. With `must_fit`, a text far beyond the context is refused early."""
    sources = [name for name in PROMPT_FIELDS if name in inputs.tensors]
    if len(sources) != 1:
        raise InvalidRequestError("send exactly one of text_input, messages and input_ids")
    if (source := sources[0]) == "input_ids":
        return Prompt(source, None, processor.truncate(inputs.tensors[source], parameters))
    text = inputs.scalar(source)
    if source == "messages":
        text = yield from _render(text, inputs, parameters, processor)
    if must_fit and parameters.truncate_prompt_tokens is None:
        processor.check_text_fits(source, text)
    # A chat template writes its own special tokens.
    tokens = processor.encode(text, add_special_tokens=source == "text_input" and parameters.add_special_tokens)
    return Prompt(source, text, processor.truncate(tokens, parameters))


def has_many_options(parameters: SamplingParameters) -> bool:
    """Whether the template's variables, such as the tools, are too many to render under the engine's GIL."""
    return count_json_values(msgspec.json.encode(parameters.chat_template_kwargs)) > _MAX_OPTION_VALUES


def render_in_child(render: Callable[[], str]) -> Generator[Lane, None, str]:
    """Calls a function that runs the chat template, in a child process."""
    yield Lane.SLOW
    try:
        return run_in_child(render, _TEMPLATE_CPU_SECONDS)
    except TooComplexError:
        problem = f"take the model's chat template more than {_TEMPLATE_CPU_SECONDS} s; send fewer"
        raise InvalidRequestError(f"messages {problem}") from None


def _render(
    messages: str, inputs: RequestInputs, parameters: SamplingParameters, processor: InputProcessor
) -> Generator[Lane, None, str]:
    def render() -> str:
        parsed = limits.parse_json(messages, "messages")
        limits.check("messages", len(parsed) if isinstance(parsed, list) else 0, MAX_MESSAGES, "messages")
        text = render_chat(processor.tokenizer, parsed, parameters.chat_template_kwargs)
        limits.check("messages", len(text.encode()), inputs.max_prompt_bytes, "bytes once its template is applied")
        return text

    limits.check("messages", values := count_json_values(messages), MAX_JSON_VALUES, "JSON values")
    is_long = len(messages) > _MAX_MESSAGE_CHARACTERS or messages.count(",") > _MAX_MESSAGE_COMMAS
    if values > _MAX_MESSAGE_VALUES or is_long or has_many_options(parameters):
        return (yield from render_in_child(render))
    return render()
