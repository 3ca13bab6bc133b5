import pytest
from hypothesis import given
from hypothesis import strategies as st

from minedraft.engine.parameters import SamplingParameters, parse_parameters
from minedraft.errors import InvalidRequestError
from minedraft_client import Parameters


@pytest.mark.parametrize(
    ("sent", "meant"),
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
def test_what_real_clients_send_is_understood(sent, meant):
    assert parse_parameters(sent) == SamplingParameters(**meant)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, "hot", "nan", "inf", [1])),
        *(("max_tokens", value) for value in (0, 1.5, "")),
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
        ("bad_words", ["x"]),
        ("use_beam_search", True),
        ("lora_name", "a"),
        ("prompt_logprobs", 0),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError, match=f"^{name} "):
        parse_parameters({name: value})


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("12a-", max_size=3), inner, max_size=3),
)


@given(name=st.sampled_from([*SamplingParameters.__struct_fields__, "best_of", "echo"]), value=json_values)
def test_any_json_is_accepted_or_refused_by_name(name, value):
    try:
        assert isinstance(parse_parameters({name: value}), SamplingParameters)
    except InvalidRequestError as error:
        assert name in str(error)


def test_the_client_knows_every_parameter():
    assert set(Parameters.__annotations__) == {*SamplingParameters.__struct_fields__, "response_format", "id"}
