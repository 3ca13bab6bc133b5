"""The parameters that ask for structured output, in the spellings of vLLM, OpenAI and TensorRT-LLM."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

import llguidance
import msgspec

from minedraft.engine import limits
from minedraft.errors import InvalidRequestError

Kind = Literal["json", "regex", "choice", "grammar"]

_KINDS = ("json", "regex", "choice", "grammar")
_OBJECTS = ("structured_outputs", "guided_decoding")
_GUIDE, _GUIDE_TYPE = "guided_decoding_guide", "guided_decoding_guide_type"
_GUIDE_KINDS = {"json": "json_object", "json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}
KEYS = frozenset([*_OBJECTS, "response_format", _GUIDE, _GUIDE_TYPE, *(f"guided_{kind}" for kind in _KINDS)])
# One layout, since a model that may write any whitespace can do so without end.
_JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class Constraint(msgspec.Struct, frozen=True):
    field: str  # the parameter that asked for it
    kind: Kind
    text: str

    def grammar(self) -> str:
        """In llguidance's form; not yet checked."""
        if self.kind == "json":
            return llguidance.LLMatcher.grammar_from_json_schema(self.text, defaults=_JSON_LAYOUT)
        return llguidance.grammar_from(self.kind, self.text)


def read_constraint(given: Mapping[str, Any]) -> Constraint | None:
    asked = list(_asked({key: given[key] for key in KEYS if given.get(key) not in (None, "", [], [""])}))
    if len(asked) > 1:
        raise InvalidRequestError(f"{asked[0][0]} and {asked[1][0]} both constrain the output; send one")
    if not asked:
        return None
    field, kind, value = asked[0]
    if kind == "json_object":
        kind, value = "json", {"type": "object"}
    if kind in ("json", "choice"):
        value = _parsed(value, field)
    if kind == "json" and not isinstance(value, dict | bool):
        raise InvalidRequestError(f"{field} must be a JSON schema")
    if kind == "choice" and not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
        raise InvalidRequestError(f"{field} must be a list of strings that is not empty")
    if kind in ("regex", "grammar") and not isinstance(value, str):
        raise InvalidRequestError(f"{field} must be a string")
    text = value if isinstance(value, str) else json.dumps({} if value is True else value, ensure_ascii=False)
    limits.check(field, len(text.encode()), limits.GRAMMAR_BYTES, "bytes")
    return Constraint(field, cast(Kind, kind), text)


def _asked(given: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The parameter, the kind and the value of each constraint."""
    for name in _OBJECTS:
        for kind, value in _object(given.get(name, {}), name).items():
            if value is None or value is False or kind == "backend":
                continue
            if kind not in (*_KINDS, "json_object"):
                raise InvalidRequestError(
                    f"{name}.{kind[:80]} is not supported; use {', '.join(_KINDS)} or json_object"
                )
            yield f"{name}.{kind}", kind, value
    yield from ((f"guided_{kind}", kind, given[f"guided_{kind}"]) for kind in _KINDS if f"guided_{kind}" in given)
    if _GUIDE_TYPE in given or _GUIDE in given:
        if (guide_kind := _GUIDE_KINDS.get(str(given.get(_GUIDE_TYPE)))) is None:
            raise InvalidRequestError(f"{_GUIDE_TYPE} must be one of {', '.join(_GUIDE_KINDS)}")
        yield _GUIDE, guide_kind, given.get(_GUIDE)
    wanted = _object(given.get("response_format", {}), "response_format")
    match wanted.get("type") if wanted else "text":
        case "text":
            pass
        case "json_schema":
            yield (
                "response_format",
                "json",
                _object(wanted.get("json_schema"), "response_format.json_schema").get("schema"),
            )
        case "json_object" | "regex" | "choice" | "grammar" as named:
            yield "response_format", named, wanted.get(named)
        case _:
            raise InvalidRequestError(
                "response_format.type must be text, json_object, json_schema, regex, choice or grammar"
            )


def _parsed(value: Any, field: str) -> Any:
    return limits.parse_json(value, field) if isinstance(value, str) else value


def _object(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value := _parsed(value, field), dict):
        raise InvalidRequestError(f"{field} must be a JSON object")
    return value
