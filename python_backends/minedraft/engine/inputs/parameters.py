"""Parses a request's sampling parameters, in the forms that clients of Triton's LLM backends send."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from minedraft.engine.inputs import limits, structured
from minedraft.engine.inputs.limits import parse_json
from minedraft.errors import InvalidRequestError

TokenId = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingParameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A request's validated parameters. docs/requests.md describes each."""

    max_tokens: Annotated[int, Meta(ge=0)] | None = 16  # None: until the context is full
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    allowed_token_ids: tuple[TokenId, ...] = ()  # empty allows all
    bad_words: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[TokenId, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)] | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1: to what leaves room for max_tokens
    truncation_side: Literal["left", "right"] = "left"
    chat_template_kwargs: dict[str, Any] = {}
    structured_outputs: structured.Constraint | None = None
    prediction: str | tuple[TokenId, ...] = ()  # the expected output
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0  # lower goes first
    cache_salt: Annotated[str, Meta(min_length=1, max_length=limits.MAX_CACHE_SALT_LENGTH)] | None = None
    lora_name: str | None = None


ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "stop_words": "stop",
}
# Unsupported parameters, and the values that leave each one off. Null and empty values are always accepted.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "beam_width": (1,),
    "best_of": (1,),
    "detokenize": (True,),
    "early_stopping": (False,),
    "echo": (False,),
    "embedding_bias_words": (),
    "embedding_request": (),
    "extra_args": (),
    "image": (),
    "length_penalty": (1, 0),
    "logits_processors": (),
    "return_context_logits": (False,),
    "return_generation_logits": (False,),
    "spaces_between_special_tokens": (True, False),
    "use_beam_search": (False,),
}
# These matter only to the client, or tune another engine's speed. None can change an output.
_IGNORED = frozenset(
    [
        "guided_decoding_backend",
        "id",
        "max_retries",
        "model",  # unless the server has adapters; see `InputProcessor`
        "num_draft_tokens",
        "pad_id",
        "stream",
        "use_draft_logits",
        "user",
        "vllm_xargs",  # only vLLM's plug-ins read it
    ]
)
# /generate takes only scalars as parameters, so these may arrive as JSON text.
_JSON_TEXT_FIELDS = ("logit_bias", "stop_token_ids", "allowed_token_ids", "chat_template_kwargs")
_MAX_LENGTHS = {
    "stop": (limits.MAX_STOP_STRINGS, "strings"),
    "bad_words": (limits.MAX_BAD_WORDS, "strings"),
    "stop_token_ids": (limits.MAX_STOP_TOKEN_IDS, "ids"),
    "logit_bias": (limits.MAX_LOGIT_BIASES, "entries"),
}
_MAX_STRING_LENGTHS = {"stop": limits.MAX_STOP_STRING_LENGTH, "bad_words": limits.MAX_BAD_WORD_LENGTH}
# Clients of earlier releases send these with an empty value of any type, which leaves them off.
_OFF_IF_EMPTY = ("allowed_token_ids", "bad_words", "lora_name", "prompt_logprobs")
_EMPTY: tuple[object, ...] = ("", [], [""], {})
PARAMETER_NAMES = frozenset({*SamplingParameters.__struct_fields__, *ALIASES, *_NEUTRAL, *structured.KEYS})


def parse_parameters(raw: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> SamplingParameters:
    """Resolves aliases, converts and validates. Raises an error that names the first bad parameter.

    `defaults` are the server's, for parameters that are left out or null.
    """
    values: dict[str, Any] = {}
    for key, value in raw.items():
        name = ALIASES.get(key, key)
        if key in _IGNORED or key in structured.KEYS or (value is None and name != "max_tokens"):
            continue
        if key in _OFF_IF_EMPTY and value in _EMPTY:
            continue
        if key in _NEUTRAL:
            _check_neutral(key, value, raw)
        elif name in _MAX_STRING_LENGTHS:
            strings = value if isinstance(value, list) else [value]
            values[name] = [*values.get(name, ()), *(string for string in strings if string != "")]
        elif name in values and values[name] != value:
            raise InvalidRequestError(f"{name} is given twice, under two names, with different values")
        else:
            values[name] = parse_json(value, key) if name in _JSON_TEXT_FIELDS and isinstance(value, str) else value
    values |= {name: value for name, value in (defaults or {}).items() if values.get(name) is None}
    if isinstance(values.get("stop_token_ids"), int):
        values["stop_token_ids"] = [values["stop_token_ids"]]
    if isinstance(values.get("prediction"), dict):
        values["prediction"] = _predicted_text(values["prediction"])
    if isinstance(values.get("logprobs"), bool):  # as in OpenAI's chat API
        values["logprobs"] = 0 if values["logprobs"] else None
    if isinstance(values.get("seed"), float) and abs(values["seed"]) > 2**53:
        # Triton's /generate turns an integer of 2^63 or more into a float, which would be another seed.
        raise InvalidRequestError("seed arrived rounded, as a float; send a seed this large as a string")
    for name, (limit, unit) in _MAX_LENGTHS.items():
        if isinstance(values.get(name), list | dict):
            limits.check(name, len(values[name]), limit, unit)
    try:
        parameters = msgspec.convert(values, SamplingParameters, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_validation_message(str(error), values)) from None
    if parameters.max_tokens is not None and parameters.min_tokens > parameters.max_tokens:
        raise InvalidRequestError(
            f"min_tokens ({parameters.min_tokens!s:.40}) exceeds max_tokens ({parameters.max_tokens!s:.40})"
        )
    if parameters.seed is not None and not -(2**63) <= parameters.seed < 2**64:
        raise InvalidRequestError("seed must fit in 64 bits")
    if parameters.truncate_prompt_tokens == 0:
        raise InvalidRequestError("truncate_prompt_tokens cannot be 0: send the number of tokens to keep, or -1")
    for name, limit in _MAX_STRING_LENGTHS.items():
        limits.check(name, max(map(len, getattr(parameters, name)), default=0), limit, "characters in one string")
    return msgspec.structs.replace(parameters, structured_outputs=structured.read_constraint(raw))


def _predicted_text(prediction: dict[str, Any]) -> str:
    """Reads OpenAI's form, whose content is a string or a list of text parts."""
    content = prediction.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
    if prediction.get("type") != "content" or len(texts) < len(parts):
        raise InvalidRequestError('prediction must be {"type": "content", "content": a string or a list of text parts}')
    return "".join(texts)


def _check_neutral(name: str, value: Any, raw: Mapping[str, Any]) -> None:
    """Raises unless the value of an unsupported parameter leaves its feature off."""
    if value in _EMPTY or (name == "best_of" and str(value) == str(raw.get("n"))):
        return
    if isinstance(value, str) and len(value) < 32:
        with contextlib.suppress(InvalidRequestError):
            value = parse_json(value.lower(), name)
    if value not in _NEUTRAL[name]:
        allowed = " or ".join(["leave it out", *(f"send {json.dumps(each)}" for each in _NEUTRAL[name][:1])])
        raise InvalidRequestError(f"{name} is not supported; {allowed}")


def _validation_message(message: str, values: Mapping[str, Any]) -> str:
    """Rewrites a msgspec error so that it starts with the parameter's name."""
    if unknown := re.search(r"unknown field `(.*)`", message, re.DOTALL):
        return f"{unknown[1][:80]} is not a known parameter"
    problem, _, path = message.partition(" - at ")
    field = re.search(r"\$\.(\w+)", path)
    if field is None:
        return message
    problem = problem[0].lower() + problem[1:200].replace("`", "")
    return f"{field[1]} cannot be {json.dumps(values[field[1]])[:80]}: {problem}"
