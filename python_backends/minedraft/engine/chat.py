"""Chat messages through the model's template."""

from typing import Any

from minedraft.errors import InvalidRequestError

# apply_chat_template would take these as its own options, and a template sent by a client is code.
_RESERVED_TEMPLATE_KEYS = frozenset(
    [
        "chat_template",
        "conversation",
        "messages",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    ]
)


def render_chat(tokenizer: Any, messages: Any, options: dict[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise InvalidRequestError("messages needs a chat template, and this model has none; send text_input")
    if not (isinstance(messages, list) and messages):
        raise InvalidRequestError("messages must be a JSON list that is not empty")
    if reserved := _RESERVED_TEMPLATE_KEYS.intersection(options):
        raise InvalidRequestError(f"chat_template_kwargs may not set {min(reserved)}")
    conversation = [_plain_message(index, message) for index, message in enumerate(messages)]
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return str(tokenizer.apply_chat_template(conversation, tokenize=False, **options))
    except Exception as error:  # a template may raise anything
        raise InvalidRequestError(f"messages do not suit the model's chat template: {error}") from None


def describe_template(tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What a gateway, which has no tokenizer, must know of it. Found by trying, since a template is a program."""
    mark = "minedraft_mark"
    tool = {
        "type": "function",
        "function": {"name": f"{mark}tool", "description": "", "parameters": {"type": "object", "properties": {}}},
    }

    def rendered(**more: Any) -> str:
        try:
            return render_chat(tokenizer, [{"role": "user", "content": mark}], options | more)
        except InvalidRequestError:  # the request itself will be told why
            return ""

    return {
        "generation_prompt": rendered().rpartition(mark)[2],
        "template_takes_tools": f"{mark}tool" in rendered(tools=[tool]),
    }


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """Templates of text models expect `content` as one string."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise InvalidRequestError(f"messages[{index}] must be an object with a role")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InvalidRequestError(f"messages[{index}] must have text as its content")
    return {**message, "content": content}
