"""JSON schema keywords that constrain nothing, and the errors for those that cannot be enforced."""

import llguidance
import pytest

from minedraft.engine.inputs.schemas import simplify
from minedraft.engine.inputs.structured import read_constraint
from minedraft.gateway.prepared_chat import PreparedChat
from minedraft_client import InvalidRequestError, ServerInfo

NEUTRAL = [
    {"type": "object", "propertyNames": {"type": "string"}},
    {"type": "object", "propertyNames": {"type": "string", "format": "path", "title": "A"}},
    {"type": "string", "format": "path"},
    {"type": "string", "format": "uri-reference", "maxLength": 2**63, "pattern": None},
    {"type": "string", "uniqueItems": True, "propertyNames": {"pattern": "a"}},
    {"type": "array", "uniqueItems": False, "minContains": 2, "unevaluatedItems": True},
    {"type": "array", "uniqueItems": True, "maxItems": 1, "contains": {"const": 1}, "minContains": 0},
    {"type": "object", "dependentRequired": {"a": []}, "dependencies": {}, "dependentSchemas": {"a": {}}},
    {"type": "object", "unevaluatedProperties": False, "additionalProperties": False, "required": None},
    {"if": {"type": "string"}, "then": {}, "not": False, "$dynamicAnchor": "a"},
    {"anyOf": [{"not": {}}, {"type": "array", "items": {"format": "binary"}}]},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"$schema": "http://json-schema.org/schema#", "type": "string"},
]
BINDING = [
    {"type": "array", "uniqueItems": True},
    {"type": "object", "propertyNames": {"maxLength": 2}},
    {"type": "array", "contains": {}},
    {"if": {"type": "string"}, "else": {"const": 1}},
    {"type": "string", "pattern": "(?=a)"},
]


def problem(parameters):
    return llguidance.LLMatcher.validate_grammar(read_constraint(parameters).grammar())


def forced(*schemas, sampling=None, **options):
    functions = [
        {"name": f"f{index}", "parameters": {"properties": {"a": schema}, "required": ["a"]}}
        for index, schema in enumerate(schemas)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return PreparedChat(ServerInfo(), [], sampling or {}, tools=tools, **{"tool_choice": "required", **options})


def refusal(chat):
    text = " ".join(problem(chat.parameters).split())[:300]  # as the server shortens it
    return chat.failure(InvalidRequestError(f"structured_outputs.grammar cannot be used: {text}"))


@pytest.mark.parametrize("schema", NEUTRAL)
def test_a_keyword_that_constrains_nothing_is_accepted(schema):
    assert problem({"guided_json": schema}) == problem(forced(schema).parameters) == ""


@pytest.mark.parametrize("schema", BINDING)
def test_a_keyword_that_cannot_be_enforced_is_refused_at_its_own_field(schema):
    assert problem({"guided_json": schema})
    response_format = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    errors = [
        refusal(forced({}, schema, {})),
        refusal(forced({}, {}, schema, allowed_tools=["f2"])),
        refusal(forced({}, sampling=response_format, tool_choice="auto")),
    ]
    assert [error.param for error in errors] == ["tools[1]", "tools[2]", "response_format"]
    assert not any(word in str(error) for error in errors for word in ("%json", "call_", " | "))


def test_names_and_values_that_look_like_keywords_are_kept():
    schema = {
        "properties": {"format": {"type": "string", "format": "date"}, "if": {"const": None}},
        "enum": [{"format": "path", "uniqueItems": False}],
    }
    assert simplify(schema) == schema
