"""Parses the structured output parameters of vLLM, OpenAI and TensorRT-LLM into one form."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

import llguidance
import msgspec

from minedraft.engine.inputs import limits
from minedraft.engine.inputs.schemas import simplify
from minedraft.errors import InvalidRequestError

Kind = Literal["json", "regex", "choice", "grammar"]

_KINDS = ("json", "regex", "choice", "grammar")
_OBJECT_KEYS = ("structured_outputs", "guided_decoding")
_GUIDE, _GUIDE_TYPE = "guided_decoding_guide", "guided_decoding_guide_type"
_GUIDE_KINDS = {"json": "json_object", "json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
_TAGS = "reasoning_tags"
_MAX_TAG_LENGTH = 256
KEYS = frozenset([*_OBJECT_KEYS, "response_format", _GUIDE, _GUIDE_TYPE, _TAGS, *(f"guided_{kind}" for kind in _KINDS)])
# Keys of vLLM's object that ask for what is always done, or that choose its library.
_IGNORED_OPTIONS = ("backend", "disable_any_whitespace", "disable_fallback")
# Whitespace is fixed, because a model that is allowed any whitespace may generate it forever.
_JSON_WHITESPACE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}
_SCHEMA_RULE = re.compile(r"^(\w+: *%json *)(\{.*\})$", re.MULTILINE)  # in Lark, as in the gateway's grammars


class Constraint(msgspec.Struct, frozen=True):
    """What the output must match: a JSON schema, a regex, a list of choices or a grammar."""

    field: str  # the request parameter that it came from
    kind: Kind
    text: str
    reasoning_tags: tuple[str, str] | None = None  # of a block that may come first

    def grammar(self) -> str:
        """Converts the constraint to an llguidance grammar, without `reasoning_tags` and without validating it."""
        if self.kind == "json":
            return llguidance.LLMatcher.grammar_from_json_schema(_simplified(self.text), defaults=_JSON_WHITESPACE)
        if self.kind == "grammar":
            return llguidance.grammar_from(
                self.kind, _SCHEMA_RULE.sub(lambda rule: rule[1] + _simplified(rule[2]), self.text)
            )
        return llguidance.grammar_from(self.kind, self.text)


def _simplified(schema: str) -> str:
    try:
        return json.dumps(simplify(json.loads(schema)))
    except ValueError:  # llguidance says what is wrong, and where
        return schema


def read_constraint(raw: Mapping[str, Any]) -> Constraint | None:
    """Returns the constraint in a request's parameters, if any. Raises if it is malformed, or if there are several."""
    found = list(_find_constraints({key: raw[key] for key in KEYS if raw.get(key) not in (None, "", [], [""])}))
    if len(found) > 1:
        raise InvalidRequestError(f"{found[0][0]} and {found[1][0]} both constrain the output; send one")
    if not found:
        return None
    field, kind, value = found[0]
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind in ("json", "choice"):
        value = _parse_if_text(value, field)
    if kind == "json" and not isinstance(value, dict | bool):
        raise InvalidRequestError(f"{field} must be a JSON schema")
    if kind == "choice" and not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        raise InvalidRequestError(f"{field} must be a list of strings that is not empty")
    if kind in ("regex", "grammar") and not isinstance(value, str):
        raise InvalidRequestError(f"{field} must be a string")
    text = value if isinstance(value, str) else json.dumps({} if value is True else value, ensure_ascii=False)
    limits.check(field, len(text.encode()), limits.MAX_GRAMMAR_BYTES, "bytes")
    return Constraint(field, cast(Kind, kind), text, _reasoning_tags(raw.get(_TAGS) or None))


def _reasoning_tags(value: Any) -> tuple[str, str] | None:
    match _parse_if_text(value, _TAGS):
        case None:
            return None
        case [str(opening), str(closing)] if closing.strip():
            limits.check(_TAGS, max(len(opening), len(closing)), _MAX_TAG_LENGTH, "characters in one tag")
            return opening, closing
    raise InvalidRequestError(f"{_TAGS} must be a list of an opening tag, which may be empty, and a closing tag")


def _find_constraints(raw: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields the parameter name, the kind and the value of each constraint."""
    for name in _OBJECT_KEYS:
        for kind, value in _as_object(raw.get(name, {}), name).items():
            if value is None or value is False or kind in _IGNORED_OPTIONS:
                continue
            if kind not in (*_KINDS, "json_object"):
                raise InvalidRequestError(
                    f"{name}.{kind[:80]} is not supported; use {', '.join(_KINDS)} or json_object"
                )
            yield f"{name}.{kind}", kind, value
    yield from ((f"guided_{kind}", kind, raw[f"guided_{kind}"]) for kind in _KINDS if f"guided_{kind}" in raw)
    if _GUIDE_TYPE in raw or _GUIDE in raw:
        if (guide_kind := _GUIDE_KINDS.get(str(raw.get(_GUIDE_TYPE)))) is None:
            raise InvalidRequestError(f"{_GUIDE_TYPE} must be one of {', '.join(_GUIDE_KINDS)}")
        yield _GUIDE, guide_kind, raw.get(_GUIDE)
    response_format = _as_object(raw.get("response_format", {}), "response_format")
    match response_format.get("type") if response_format else "text":
        case "text":
            pass
        case "json_schema":
            yield (
                "response_format",
                "json",
                _as_object(response_format.get("json_schema"), "response_format.json_schema").get("schema"),
            )
        case "json_object" | "regex" | "choice" | "grammar" as named:
            yield "response_format", named, response_format.get(named)
        case _:
            raise InvalidRequestError(
                "response_format.type must be text, json_object, json_schema, regex, choice or grammar"
            )


def _parse_if_text(value: Any, field: str) -> Any:
    return limits.parse_json(value, field) if isinstance(value, str) else value


def _as_object(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value := _parse_if_text(value, field), dict):
        raise InvalidRequestError(f"{field} must be a JSON object")
    return value
