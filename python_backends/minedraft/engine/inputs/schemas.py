"""Removes the keywords of a JSON schema that constrain nothing, since llguidance refuses any that it cannot enforce."""

from itertools import groupby
from typing import Any

from minedraft.engine.inputs import limits

# To JSON Schema, a format is an annotation. llguidance enforces these and refuses the others.
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_ANNOTATIONS = frozenset(["$comment", "default", "deprecated", "description", "examples", "title"])
# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_APPLICATORS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_SCHEMA_MAPS = ("$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties")
_ARRAY_KEYWORDS = ("contains", "maxContains", "minContains", "unevaluatedItems", "uniqueItems")
_OBJECT_KEYWORDS = ("dependencies", "dependentRequired", "dependentSchemas", "propertyNames", "unevaluatedProperties")
_MAX_SIZE = 2**31 - 1  # no output reaches this length
_HUGE_NUMBER, _MAX_NUMBER = 2**62, 2**53 - 1


def simplify(schema: Any) -> Any:
    """Returns a schema that llguidance can compile more often. Whatever matches it also matches `schema`."""
    if isinstance(schema, list):
        return [simplify(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    _check_size(schema)
    schema = {key: _simplify_value(key, value) for key, value in schema.items()}
    if _allows_anything(schema.get("not")):  # zod writes `undefined` so
        return False
    return {key: value for key, value in schema.items() if not _is_redundant(key, value, schema)}


def _check_size(schema: dict[str, Any]) -> None:
    properties, listed = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict) and len(properties) > limits.MAX_OPTIONAL_PROPERTIES:
        required = set(map(str, listed)) if isinstance(listed, list) else set()
        runs = (len(list(run)) for is_required, run in groupby(properties, required.__contains__) if not is_required)
        limits.check("an object", max(runs, default=0), limits.MAX_OPTIONAL_PROPERTIES, "optional properties in a row")


def _simplify_value(key: str, value: Any) -> Any:
    if key in _APPLICATORS:
        return simplify(value)
    if key in _SCHEMA_MAPS and isinstance(value, dict):
        return {name: simplify(each) for name, each in value.items()}
    # Schema generators write the limits of int64 and float64, which llguidance cannot turn into a regex.
    if key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float) and value > _HUGE_NUMBER:
        return _MAX_NUMBER
    if key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float) and value < -_HUGE_NUMBER:
        return -_MAX_NUMBER
    return value


def _is_redundant(key: str, value: Any, schema: dict[str, Any]) -> bool:
    """Whether `schema` allows the same values without this keyword."""
    if value is None:
        return key != "const"
    if (key in _ARRAY_KEYWORDS and _excludes(schema, "array")) or (
        key in _OBJECT_KEYWORDS and _excludes(schema, "object")
    ):
        return True
    match key:
        case "$schema":  # llguidance would try to fetch any but the standard drafts
            return "json-schema.org/draft" not in str(value)
        case "$dynamicAnchor" | "$recursiveAnchor" | "$vocabulary":
            return True
        case "format":
            return value not in _FORMATS
        case "maxItems" | "maxLength" | "maxProperties":
            return isinstance(value, int | float) and value >= _MAX_SIZE
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains" | "minContains" | "maxContains":
            return "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema)
        case "propertyNames":
            rest = value
            if isinstance(value, dict):
                rest = {k: v for k, v in value.items() if (k, v) not in (("type", "string"), ("minLength", 0))}
            return _allows_anything(rest)
        case "unevaluatedItems":
            return _allows_anything(value) or isinstance(schema.get("items"), dict | bool)
        case "unevaluatedProperties":
            return _allows_anything(value) or isinstance(schema.get("additionalProperties"), dict | bool)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(each == [] or _allows_anything(each) for each in value.values())
        case "if" | "then" | "else":
            return "if" not in schema or all(_allows_anything(schema.get(name, True)) for name in ("then", "else"))
        case "not":
            return value is False
    return False


def _allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)


def _excludes(schema: dict[str, Any], kind: str) -> bool:
    declared = schema.get("type", kind)
    return kind not in (declared if isinstance(declared, list) else [declared])
