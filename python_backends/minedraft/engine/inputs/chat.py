"""Applies the model's chat template to chat messages."""

from collections.abc import Mapping
from typing import Any

from minedraft.engine.inputs import chat_probe
from minedraft.engine.inputs.chat_history import Message, adapt, validate_message
from minedraft.errors import InvalidRequestError, StartupError

# Clients may not set these: apply_chat_template would take them as its own options, and a template is code.
_RESERVED_TEMPLATE_KEYS = frozenset(
    [
        "chat_template",
        "conversation",
        "messages",
        "tokenize",
        "sanitize_control_tokens",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    ]
)


def configure_chat(tokenizer: Any, template: str | None, default_options: Mapping[str, Any]) -> None:
    """Replaces the tokenizer's chat template with the Jinja source `template`, and sets defaults for its variables.

    Call it before `read_eos_ids`, which reads the template.
    """
    if reserved := _RESERVED_TEMPLATE_KEYS.intersection(default_options):
        raise StartupError(f"The chat template's default arguments may not set {min(reserved)}.")
    tokenizer.default_chat_template_kwargs = dict(default_options)
    if template is None:
        return
    tokenizer.chat_template = template
    try:
        text = render_chat(tokenizer, [chat_probe.USER], {})
    except InvalidRequestError as error:
        raise StartupError(
            f"The given chat template cannot be used: {str(error).partition(': ')[2] or error}"
        ) from None
    if chat_probe.QUESTION not in text:
        raise StartupError("The given chat template does not write the messages. Is it a misspelt file name?")


def render_chat(tokenizer: Any, messages: Any, options: dict[str, Any]) -> str:
    """Validates the messages and returns the prompt text. `options` are the request's `chat_template_kwargs`."""
    if not tokenizer.chat_template:
        raise InvalidRequestError("messages needs a chat template, and this model has none; send text_input")
    if not (isinstance(messages, list) and messages):
        raise InvalidRequestError("messages must be a JSON list that is not empty")
    options = _validate_options({**getattr(tokenizer, "default_chat_template_kwargs", {}), **options})
    conversation = [validate_message(index, message) for index, message in enumerate(messages)]
    tools = options.get("tools")
    try:
        traits = chat_probe.probe(tokenizer, tokenizer.get_chat_template(tools=tools), bool(tools))
        if tools and traits.needs_tool_fields:
            options["tools"] = [_with_all_fields(tool) for tool in tools]
        return str(tokenizer.apply_chat_template(adapt(conversation, traits), tokenize=False, **options))
    except Exception as error:  # a template may raise anything
        raise InvalidRequestError(f"messages do not suit the model's chat template: {error}") from None


def describe_template(tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of `ServerInfo` that describe the chat template, for the gateway, which has no tokenizer."""
    if not tokenizer.chat_template:
        return {}
    options = {**options, "continue_final_message": False}

    def text_after(marker: str, messages: list[Message], **extra_options: Any) -> str:
        try:
            return render_chat(tokenizer, messages, options | extra_options).rpartition(marker)[2]
        except InvalidRequestError:  # the client gets this error when it sends the real request
            return ""

    tools, turn = chat_probe.TOOLS, chat_probe.tool_turn()
    source = tokenizer.get_chat_template(tools=tools)  # a checkpoint may have a second template for tools
    traits = chat_probe.probe(tokenizer, source, True)
    before_call = text_after(chat_probe.QUESTION, turn[:1], tools=tools, add_generation_prompt=True)
    call = text_after(chat_probe.QUESTION, turn[:2], tools=tools, add_generation_prompt=False)
    return {
        "generation_prompt": text_after(chat_probe.QUESTION, turn[:1]),
        "tool_generation_prompt": text_after(chat_probe.RESULT, turn, tools=tools),
        "template_takes_tools": traits.takes_tools,
        "chat_template": source,
        "sample_call": call.removeprefix(before_call) if traits.writes_calls else "",
        "short_call_ids": traits.call_ids == "short",
        "special_tokens": [token.content for token in tokenizer.added_tokens_decoder.values() if token.special],
        "response_template": tokenizer.response_template,
    }


def _validate_options(options: dict[str, Any]) -> dict[str, Any]:
    """Checks the options that transformers reads itself, and fills in `add_generation_prompt`."""
    if reserved := _RESERVED_TEMPLATE_KEYS.intersection(options):
        raise InvalidRequestError(f"chat_template_kwargs may not set {min(reserved)}")
    continues = options.get("continue_final_message")
    if continues and options.get("add_generation_prompt"):
        raise InvalidRequestError("continue_final_message cannot be combined with add_generation_prompt")
    for name in ("tools", "documents"):
        value = options.get(name)
        if value is not None and not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
            raise InvalidRequestError(f"{name} must be a list of objects")
    return {"add_generation_prompt": not continues, **options}


def _with_all_fields(tool: dict[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in tool.get("function", tool).items() if value is not None}
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function} if "function" in tool else function
