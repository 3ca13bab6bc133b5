"""From a prompt and parameters to a request that the engine can run, or the reason why not."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minedraft.checkpoints.vocabulary import load_tokenizer, read_eos_ids
from minedraft.engine.parameters import SamplingParameters
from minedraft.engine.request import Output, Request, ServedModel
from minedraft.engine.text import Vocabulary
from minedraft.errors import InvalidRequestError
from minedraft.protocol import WorkerInfo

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


class Intake:
    def __init__(self, verifier: WorkerInfo, share_prefixes: bool) -> None:
        folder = Path(verifier.folder)
        self.tokenizer = load_tokenizer(verifier.name, folder)
        # A tokenizer.json may carry settings from training.
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        eos_ids = read_eos_ids(folder, self.tokenizer)
        self.model = ServedModel(
            Vocabulary(self.tokenizer), verifier.vocab_size, verifier.max_model_len, eos_ids, share_prefixes
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL, which the engine's loop needs meanwhile.
        ids: list[int] = self.tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return ids

    def request(
        self,
        field: str,
        prompt: list[int],
        parameters: SamplingParameters,
        stream: bool,
        deliver: Callable[[Request, Output], None],
    ) -> Request:
        """`field` is the input that the prompt came from."""
        if not prompt:
            raise InvalidRequestError(f"{field} is empty")
        if len(prompt) >= self.model.max_model_len:
            raise InvalidRequestError(
                f"{field} has {len(prompt)} tokens, which leaves no room for an answer "
                f"in the context of {self.model.max_model_len}"
            )
        self._check_ids(field, prompt)
        self._check_ids("stop_token_ids", parameters.stop_token_ids)
        self._check_ids("logit_bias", list(parameters.logit_bias))
        if parameters.min_tokens and len({*parameters.stop_token_ids, *self.model.eos_ids}) >= self.model.vocab_size:
            raise InvalidRequestError("min_tokens cannot be met: stop_token_ids names every token")
        return Request(self.model, prompt, parameters, stream, deliver)

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        for id_ in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id_ < self.model.vocab_size:
                raise InvalidRequestError(
                    f"{field} has the token id {id_}; ids run from 0 to {self.model.vocab_size - 1}"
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
