"""Texts that the tiny random model can be made to write, and a tool for them to call."""

SCHEMA = {
    "type": "object",
    "properties": {"north": {"type": "boolean"}},
    "required": ["north"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"north": true}}\n</tool_call>'
REASONS_AND_CALLS = f"<think>\nIs it cold?\n</think>\n\nLet me look.\n{CALL}\n{CALL}"
ENDS_SOON = {"logit_bias": {2: 100}}  # EOS comes as soon as a grammar allows it


def saying(text):
    """Extra body fields that force this output: a `choice` constraint with one option."""
    return {"structured_outputs": {"choice": [text]}}
