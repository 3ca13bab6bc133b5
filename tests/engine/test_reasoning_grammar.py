"""Reasoning before the output that a grammar constrains, from the gateway's request to its parser."""

import json

import pytest

from minedraft.engine.inputs.chat import describe_template
from minedraft.engine.inputs.grammar_check import GrammarCompiler
from minedraft.engine.inputs.parameters import parse_parameters
from minedraft.errors import GrammarError, InvalidRequestError
from minedraft.gateway.prepared_chat import PreparedChat
from minedraft.sampling.grammar import GrammarMatcher
from minedraft_client import ClientError, ServerInfo
from support import models
from support.engines import Harness
from support.fuzz_text import parse
from support.scripted import SCHEMA
from support.templates import FAMILIES

USER = [{"role": "user", "content": "Question"}]
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
ANSWER, THOUGHT = '{"north": true}', "1 < 2, {so}\n\nnorth 🦉"
OPENS = "{% if add_generation_prompt %}<think>\n{% endif %}"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


class Model:
    """A family's tokenizer, the gateway's requests for it, and the server's grammars."""

    def __init__(self, folder, name, template_end="", added=()):
        self.tokenizer = models.byte_tokenizer()
        # In Harmony, <|end|> ends reasoning, so another token must end the turn.
        self.tokenizer.chat_template = FAMILIES[name].template.replace("<|end|>{% endfor", "<eos>{% endfor")
        self.tokenizer.chat_template += template_end
        self.tokenizer.add_special_tokens({"eos_token": "<eos>"})
        self.tokenizer.add_tokens(list(FAMILIES[name].special), special_tokens=True)
        self.tokenizer.add_tokens(list(added))
        self.tokenizer.save_pretrained(folder)
        models.tiny_config(eos_token_id=self.tokenizer.eos_token_id).save_pretrained(folder)
        self._compiler = GrammarCompiler(str(folder), len(self.tokenizer))

    def chat(self, sampling, thinking=True, **fields):
        options = {} if thinking is None else {"enable_thinking": thinking}
        server = ServerInfo(**describe_template(self.tokenizer, options))
        return PreparedChat(server, USER, sampling, template_options=options, **fields)

    def allows(self, chat, *texts):
        """Whether the output may be these texts, each tokenized by itself, and then end."""
        constraint, eos = parse_parameters(chat.parameters).structured_outputs, self.tokenizer.eos_token_id
        matcher = GrammarMatcher(self._compiler.compile(constraint, (eos,)))
        matcher.append([id_ for text in texts for id_ in self.tokenizer.encode(text)])
        try:
            return matcher.allowed()[eos]
        except GrammarError:
            return False


@pytest.mark.parametrize(
    ("model", "opening", "closing"),
    [
        (("hermes",), "<think>\n", "\n</think>\n\n"),
        (("hermes", OPENS, ("<think>", "</think>")), "", "\n</think>\n\n"),
        pytest.param(("mistral_list",), "[THINK]", "[/THINK]", marks=pytest.mark.slow),
        pytest.param(("gemma4",), "<|channel>thought\n", "<channel|>", marks=pytest.mark.slow),
        pytest.param(("harmony",), "<|channel|>analysis<|message|>", FINAL, marks=pytest.mark.slow),
    ],
)
def test_the_grammar_starts_after_the_reasoning_and_the_parser_separates_them(tmp_path, model, opening, closing):
    model, block = Model(tmp_path, *model), opening + THOUGHT + closing
    call = f'{{"name": "f", "arguments": {ANSWER}}}'
    for chat, answer, expected in (
        (model.chat(AS_JSON), ANSWER, (THOUGHT, ANSWER, [])),
        (model.chat({"guided_regex": "\n+a"}), "\na", (THOUGHT, "\na", [])),
        (model.chat({}, tools=[TOOL], tool_choice="required"), call, (THOUGHT, "", [("f", ANSWER)])),
    ):
        assert model.allows(chat, block + answer) and model.allows(chat, answer) == bool(opening)
        assert not model.allows(chat, block + "x" + answer) and not model.allows(chat, opening + THOUGHT)
        assert not model.allows(chat, opening + "a", *closing, "x" + closing + answer)  # the tag, letter by letter
        skip = chat.parameters.get("skip_special_tokens", True)
        text = model.tokenizer.decode(model.tokenizer.encode(block + answer), skip_special_tokens=skip)
        assert all(parse(chat.parser(), text, [cut]) == expected for cut in range(len(text)))
        assert parse(chat.parser(), opening + "hm", reason="length") == ("hm", "", [])


def test_reasoning_comes_first_only_if_it_is_asked_for_and_the_prompt_allows_it(tmp_path):
    model, closed = Model(tmp_path, "hermes"), Model(tmp_path / "closed", "hermes", OPENS + "</think>\n\n")
    assert model.chat(AS_JSON, None, reason_by_default=True).parameters["reasoning_tags"]
    for chat in (
        model.chat({}),
        model.chat(AS_JSON, None),
        model.chat(AS_JSON, False, reason_by_default=True),
        closed.chat(AS_JSON),
    ):
        assert "reasoning_tags" not in chat.parameters


def test_a_schema_that_cannot_be_enforced_still_names_its_tool(tmp_path):
    bad = {"name": "g", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    model = Model(tmp_path, "hermes")
    chat = model.chat({}, tools=[TOOL, {"type": "function", "function": bad}], tool_choice="required")
    with pytest.raises(InvalidRequestError) as raised:
        model.allows(chat, "")
    assert chat.failure(ClientError(str(raised.value))).param == "tools[1]"


@pytest.mark.parametrize("tags", [["a"], ["a", " "], [1, 2], "a", ["", "a" * 257]])
def test_bad_tags_are_refused_by_name(tags):
    with pytest.raises(InvalidRequestError, match=r"^reasoning_tags"):
        parse_parameters({**AS_JSON, "reasoning_tags": tags})


@pytest.mark.slow
def test_drafts_across_the_closing_tag_change_no_token(tiny_pair, tiny_oracle):
    bias = dict.fromkeys(tiny_oracle.encode("ab"), 12)
    parameters = {**AS_JSON, "reasoning_tags": ["", "ab\n"], "logit_bias": bias, "temperature": 3, "max_tokens": 200}
    for seed in range(3):
        plain = Harness(tiny_pair[0]).generate([9, 8, 7], seed=seed, **parameters)
        assert Harness(*tiny_pair).generate([9, 8, 7], seed=seed, **parameters).ids == plain.ids
        assert set(json.loads(plain.text.partition("ab\n")[2])) == {"north"}
