"""Parsing and validating a request's sampling parameters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minedraft.engine.inputs.parameters import SamplingParameters, parse_parameters
from minedraft.errors import InvalidRequestError
from minedraft_client import Parameters


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (
            {"max_tokens": "100", "min_tokens": "100", "temperature": "0.5"},
            {"max_tokens": 100, "min_tokens": 100, "temperature": 0.5},
        ),
        ({"ignore_eos": "false"}, {}),
        ({"ignore_eos": "True", "max_tokens": 8.0}, {"ignore_eos": True, "max_tokens": 8}),
        ({"stop": "x"}, {"stop": ("x",)}),
        ({"stop": ["x", ""], "stop_words": ["y"]}, {"stop": ("x", "y")}),
        ({"stop_words": [""], "bad_words": [""], "max_tokens": 2000}, {"max_tokens": 2000}),
        ({"stop_words": "", "bad_words": "", "id": "42"}, {}),
        (
            {
                "n": 1,
                "presence_penalty": 0,
                "frequency_penalty": 0,
                "top_p": 1,
                "ignore_eos": False,
                "seed": -1,
                "stop": None,
            },
            {"seed": -1},
        ),
        (
            {
                "best_of": "1",
                "use_beam_search": "False",
                "length_penalty": "1.0",
                "lora_name": None,
                "logit_bias": None,
            },
            {},
        ),
        ({"best_of": 2, "n": 2, "top_k": -1}, {"n": 2, "top_k": -1}),
        ({"logit_bias": {"7": "-1.5"}, "stop_token_ids": "[3]"}, {"logit_bias": {7: -1.5}, "stop_token_ids": (3,)}),
        ({"max_tokens": None, "random_seed": 2**64 - 1}, {"max_tokens": None, "seed": 2**64 - 1}),
        ({"logprobs": False}, {}),
    ],
)
def test_aliases_strings_and_neutral_values_are_accepted(sent, expected):
    assert parse_parameters(sent) == SamplingParameters(**expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, "hot", "nan", "inf", [1])),
        *(("max_tokens", value) for value in (-1, 1.5, "")),
        *(("logit_bias", value) for value in ({"x": 1}, {"-1": 1}, {"1": 101}, "{", [1])),
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", -2),
        ("min_p", 2),
        ("n", 0),
        ("n", 129),
        ("min_tokens", 17),
        ("seed", 2**64),
        ("repetition_penalty", 0),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("logprobs", 21),
        ("stop", 5),
        ("stop_token_ids", [-1]),
        ("ignore_eos", "maybe"),
        ("chat_template_kwargs", []),
        ("temprature", 1),
        ("best_of", 3),
        *(("bad_words", value) for value in ([5], ["x" * 257], ["x"] * 1025)),
        *(("allowed_token_ids", value) for value in ([-1], "[", ["x"])),
        *(("priority", value) for value in (0.5, 2**63, "high")),
        *(("cache_salt", value) for value in ("", 5, "x" * 1025)),
        ("use_beam_search", True),
        ("prompt_logprobs", 21),
    ],
)
def test_a_bad_value_raises_an_error_that_names_the_parameter(name, value):
    with pytest.raises(InvalidRequestError, match=f"^{name} "):
        parse_parameters({name: value})


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("12a-", max_size=3), inner, max_size=3),
)


@given(name=st.sampled_from([*SamplingParameters.__struct_fields__, "best_of", "echo"]), value=json_values)
def test_any_json_value_is_accepted_or_raises_an_error_that_names_the_parameter(name, value):
    try:
        assert isinstance(parse_parameters({name: value}), SamplingParameters)
    except InvalidRequestError as error:
        assert name in str(error)


def test_the_client_declares_the_same_parameters_as_the_server():
    others = "response_format", "reasoning_tags", "id", "return_prompt_tokens"
    assert set(Parameters.__annotations__) == {*SamplingParameters.__struct_fields__, *others}


def test_an_error_does_not_repeat_a_huge_number_in_full():
    with pytest.raises(InvalidRequestError, match=r"min_tokens \(9{40}\) exceeds max_tokens \(5\)"):
        parse_parameters({"min_tokens": int("9" * 900), "max_tokens": 5})


def test_an_error_does_not_repeat_a_long_path_in_full():
    with pytest.raises(InvalidRequestError, match=r"^logit_bias is not valid JSON: .{200}$"):
        parse_parameters({"logit_bias": "[" * 300 + "1e999" + "]" * 300})
