"""Text survives the API on a real server: token strings, bytes and offsets, end tokens, and text near tool calls."""

import json

import openai
import pytest

from support import models
from support.servers import gateway_for, serving
from support.templates import FAMILIES
from support.tokenizers import sentencepiece_tokenizer

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
WORD, EOS, TOOL_CALLS = 5, 263, 268  # "▁b", "<|end|>" and "[TOOL_CALLS]" in the `mistral` fixture


def connect(url):
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


@pytest.fixture
def sdk(gateway_url):
    with connect(gateway_url) as client:
        yield client


@pytest.fixture(scope="module")
def mistral_server(tmp_path_factory):
    """A model with a SentencePiece tokenizer and Mistral's format. Its config files name the wrong EOS."""
    folder, tokenizer, family = tmp_path_factory.mktemp("mistral"), sentencepiece_tokenizer(), FAMILIES["mistral_list"]
    tokenizer.add_tokens(["<|end|>", "<|start|>", *sorted(family.special, key=len)], special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|end|>", family.template
    assert tokenizer.convert_tokens_to_ids(["▁b", "<|end|>", "[TOOL_CALLS]"]) == [WORD, EOS, TOOL_CALLS]
    model = models.tiny_model(models.tiny_config(vocab_size=len(tokenizer), eos_token_id=0))
    model.generation_config.eos_token_id = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with serving("--model", folder, "--dtype", "float32", "--served-model-name", "tiny") as served:
        yield served


@pytest.fixture(scope="module")
def mistral(mistral_server):
    with gateway_for(mistral_server.grpc) as url, connect(url) as client:
        yield client


def chat(sdk, messages=HI, **request):
    return sdk.chat.completions.create(model="tiny", messages=messages, **request).choices[0]


def saying(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text"), [([], "a🦉é b"), (["é "], "a🦉")])
def test_logprobs_join_to_the_text_even_inside_a_character(sdk, stream, stop, text):
    request = {"logprobs": True, "top_logprobs": 5, "stop": stop, "stream": stream, **saying("a🦉é b")}
    answer = sdk.chat.completions.create(model="tiny", messages=HI, **request)
    choices = [each.choices[0] for each in (answer if stream else [answer])]
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert b"".join(bytes(token.bytes) for token in tokens) == text.encode()
    assert "".join(token.token for token in tokens) == text
    assert all(top.bytes is not None for token in tokens for top in token.top_logprobs)


def test_an_argument_may_hold_the_closing_tag(sdk):
    call = {"name": "f", "arguments": {"text": "a </tool_call> b"}}
    message = chat(
        sdk, tools=TOOLS, **saying(f"Use <tool_call>.\n<tool_call>{json.dumps(call)}</tool_call> Ok")
    ).message
    assert [json.loads(each.function.arguments) for each in message.tool_calls or ()] == [call["arguments"]]
    assert message.content == "Use <tool_call>.\n Ok"


def test_a_forced_call_that_is_cut_off_is_not_content(sdk):
    tools = [{"type": "function", "function": {"name": "f"}}]
    never_end = dict.fromkeys(models.EOS_IDS, -100)
    answer = chat(sdk, tools=tools, tool_choice="required", logit_bias=never_end, max_tokens=50)
    assert (answer.message.content, len(answer.message.tool_calls), answer.finish_reason) == (None, 1, "length")


def test_only_a_keyword_that_constrains_something_is_refused(sdk):
    def forced(schema):
        tools = [*TOOLS, {"type": "function", "function": {"name": "g", "parameters": {"properties": {"a": schema}}}}]
        return chat(sdk, tools=tools, tool_choice="required", max_tokens=1)

    assert forced({"propertyNames": {"type": "string"}, "format": "path"}).finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        forced({"uniqueItems": True})
    assert caught.value.param == "tools[1]" and "%json" not in str(caught.value)


@pytest.mark.slow
def test_sentencepiece_tokens_keep_their_leading_space(mistral_server, mistral):
    request = {"max_tokens": 3, "logit_bias": {WORD: 100}, "logprobs": 1}
    (choice,) = mistral.completions.create(model="tiny", prompt="a", **request).choices
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (" b b b", [" b"] * 3, [0, 2, 4])
    _, answer = mistral_server.generate(text_input="a", sampling_parameters=json.dumps(request), return_logprobs=True)
    entries = [position[str(WORD)] for position in json.loads(answer["logprobs"])]
    assert [(entry["decoded_token"], len(entry)) for entry in entries] == [(" b", 3)] * 3


@pytest.mark.slow
def test_the_tokenizers_eos_ends_an_answer(mistral):
    answer = chat(mistral, logit_bias={EOS: 100}, max_tokens=5)
    assert (answer.message.content, answer.finish_reason) == ("", "stop")


@pytest.mark.slow
def test_a_second_turn_works_under_a_template_that_checks_call_ids(mistral):
    tools = [{"type": "function", "function": {"name": "f"}}]
    message = chat(mistral, tools=tools, tool_choice=tools[0]).message
    (call,) = message.tool_calls
    history = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert chat(mistral, history, tools=tools, max_tokens=1).finish_reason
    assert len(call.id) == 9 and call.id.isalnum()


@pytest.mark.slow
def test_tags_that_are_special_tokens_reach_the_parser(mistral):
    calls = json.dumps('[{"name": "f", "arguments": {"text": "é"}}]', ensure_ascii=False)
    grammar = {"structured_outputs": {"grammar": f'start: "ab" <[{TOOL_CALLS}]> {calls}'}}
    answer = chat(mistral, tools=TOOLS, extra_body=grammar | {"skip_special_tokens": True})
    assert (answer.message.content, answer.message.tool_calls[0].function.arguments) == ("ab", '{"text": "é"}')
