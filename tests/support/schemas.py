"""JSON schemas that allow only short values, so that even a random model completes them quickly."""

_WORD = {"type": "string", "maxLength": 6}


def _record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    _record(name=_WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    _record(tags={"type": "array", "items": {"enum": ["red", "green", "聪"]}, "minItems": 1, "maxItems": 4}),
    _record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, done={"type": ["boolean", "null"]}),
    _record(home={"$ref": "#/$defs/place"})
    | {"$defs": {"place": _record(city=_WORD, since={"type": "string", "format": "date"})}},
    {"anyOf": [_record(error=_WORD), {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 5}]},
]
