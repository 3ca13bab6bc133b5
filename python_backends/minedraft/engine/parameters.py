"""A request's sampling parameters, as the clients of Triton's LLM backends send them."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from minedraft.engine import limits, structured
from minedraft.engine.limits import parse_json
from minedraft.errors import InvalidRequestError

TokenId = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class SamplingParameters(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16  # None: until the context is full
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[TokenId, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: Annotated[int, Meta(ge=0, le=limits.LOGPROBS)] | None = None
    add_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    structured_outputs: structured.Constraint | None = None


_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "stop_words": "stop",
}
# Features that we lack, and the values that ask for none of them. Null and empty values always pass.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": (),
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
    "lora_name": (),
    "prompt_logprobs": (),
    "return_context_logits": (False,),
    "return_generation_logits": (False,),
    "spaces_between_special_tokens": (True, False),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}
# These are for the client, or tune another engine's speed; none can change an output.
_IGNORED = frozenset({"id", "model", "user", "stream", "max_retries", "pad_id", "num_draft_tokens", "use_draft_logits"})
# /generate takes only scalars as parameters, so these may arrive as JSON text.
_JSON_TEXTS = ("logit_bias", "stop_token_ids", "chat_template_kwargs")


def parse_parameters(given: Mapping[str, Any]) -> SamplingParameters:
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = _ALIASES.get(key, key)
        if key in _IGNORED or key in structured.KEYS or (value is None and name != "max_tokens"):
            continue
        if key in _NEUTRAL:
            _check_neutral(key, value, given)
        elif name == "stop":
            stops = value if isinstance(value, list) else [value]
            values["stop"] = [*values.get("stop", ()), *(stop for stop in stops if stop != "")]
        elif name in values and values[name] != value:
            raise InvalidRequestError(f"{name} is given twice, under two names, with different values")
        else:
            values[name] = parse_json(value, key) if name in _JSON_TEXTS and isinstance(value, str) else value
    if isinstance(values.get("stop_token_ids"), int):
        values["stop_token_ids"] = [values["stop_token_ids"]]
    if isinstance(values.get("logprobs"), bool):  # OpenAI's chat form
        values["logprobs"] = 0 if values["logprobs"] else None
    try:
        parameters = msgspec.convert(values, SamplingParameters, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(_explain(str(error), values)) from None
    if parameters.max_tokens is not None and parameters.min_tokens > parameters.max_tokens:
        raise InvalidRequestError(f"min_tokens ({parameters.min_tokens}) exceeds max_tokens ({parameters.max_tokens})")
    if parameters.seed is not None and not -(2**63) <= parameters.seed < 2**64:
        raise InvalidRequestError("seed must fit in 64 bits")
    limits.check("stop", len(parameters.stop), limits.STOP_STRINGS, "strings")
    limits.check(
        "stop", max(map(len, parameters.stop), default=0), limits.STOP_STRING_LENGTH, "characters in one string"
    )
    limits.check("stop_token_ids", len(parameters.stop_token_ids), limits.STOP_TOKEN_IDS, "ids")
    limits.check("logit_bias", len(parameters.logit_bias), limits.LOGIT_BIASES, "entries")
    return msgspec.structs.replace(parameters, structured_outputs=structured.read_constraint(given))


def _check_neutral(name: str, value: Any, given: Mapping[str, Any]) -> None:
    if value in ("", [], [""], {}) or (name == "best_of" and str(value) == str(given.get("n"))):
        return
    if isinstance(value, str):
        with contextlib.suppress(InvalidRequestError):
            value = parse_json(value.lower(), name)
    if value not in _NEUTRAL[name]:
        allowed = " or ".join(["leave it out", *(f"send {json.dumps(each)}" for each in _NEUTRAL[name][:1])])
        raise InvalidRequestError(f"{name} is not supported; {allowed}")


def _explain(message: str, values: Mapping[str, Any]) -> str:
    if unknown := re.search(r"unknown field `(.*)`", message, re.DOTALL):
        return f"{unknown[1][:80]} is not a known parameter"
    problem, _, place = message.partition(" - at ")
    field = re.search(r"\$\.(\w+)", place)
    if field is None:
        return message
    return (
        f"{field[1]} cannot be {json.dumps(values[field[1]])[:80]}: {problem[0].lower()}{problem[1:].replace('`', '')}"
    )
