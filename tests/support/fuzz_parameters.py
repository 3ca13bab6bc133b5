"""Fuzzes a request's parameters: they are accepted with values that a worker can take, or an error names one."""

import json
import math

import msgspec
from hypothesis import strategies as st

from minedraft.engine.inputs.limits import parse_json
from minedraft.engine.inputs.parameters import PARAMETER_NAMES, parse_parameters
from minedraft.errors import InvalidRequestError
from support.fuzzing import NUMBERS, mutate_bytes, mutate_value

_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}}
_VALID = (
    {"max_tokens": 5, "min_tokens": 1, "n": 2, "best_of": 2, "seed": 3, "logprobs": 2},
    {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "repetition_penalty": 1.1, "presence_penalty": 1},
    {"stop": ["a", "b"], "stop_words": "c", "stop_token_ids": [1, 2], "logit_bias": {"5": -2.5}, "ignore_eos": True},
    {"max_new_tokens": "7", "stop_token_ids": "[9]", "echo": "false", "chat_template_kwargs": {"tools": [_SCHEMA]}},
    {"structured_outputs": {"json": _SCHEMA}},
    {"guided_decoding": json.dumps({"choice": ["x", "y"], "backend": "any"})},
    {"guided_choice": ["x"]},
    {"guided_decoding_guide": "a+", "guided_decoding_guide_type": "regex"},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}}},
    {"response_format": {"type": "grammar", "grammar": 'start: "a"'}},
)
_LEAVES = (*NUMBERS, 10**30, None, True, False, [], {}, [""], [[]], [None], {"": 0}, _SCHEMA, "", "é", "\0", "a" * 2000)
_TEXTS = ("nan", "inf", "-1", "1e400", "true", "null", "[1]", "{}", '{"1": 1e999}', "[" * 2000, '"\\ud800"', "json")
_PIECES = (b"[", b"{", b'{"a":', b'"', b",", b"\\ud800", b"\\u0000", b"NaN", b"9", b"e", b"\xff", b"null")
_NAMES = sorted(PARAMETER_NAMES)


def parameters(rng):
    for _ in range(5):
        raw = rng.choice(_VALID) | rng.choice(_VALID[:4])
        for _ in range(rng.randrange(3)):
            raw = raw | {rng.choice(_NAMES): rng.choice((*_LEAVES, *_TEXTS))} if rng.random() < 0.4 else raw
            raw = changed if isinstance(changed := mutate_value(rng, raw, _LEAVES + _TEXTS), dict) else raw
        text = json.dumps(raw).encode()
        _check(mutate_bytes(rng, text, _PIECES) if rng.random() < 0.3 else text)


def _check(text):
    raw = {}
    try:
        if not isinstance(raw := parse_json(text, "sampling_parameters"), dict):
            return
        parsed = parse_parameters(raw)
    except InvalidRequestError as error:
        assert str(error).startswith(("sampling_parameters", *_NAMES, *(key[:80] for key in raw))), (error, text)
        assert len(str(error)) < 500, error
        return
    values = [*msgspec.structs.astuple(parsed), *parsed.logit_bias.values()]
    assert all(math.isfinite(value) for value in values if isinstance(value, float)), text
    assert parsed.n >= 1 and parsed.temperature >= 0 and 0 < parsed.top_p <= 1 and all(parsed.stop), text


TARGETS = {"parameters": (st.randoms(use_true_random=True), parameters)}
